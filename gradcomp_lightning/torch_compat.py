"""Everything that we use of torch's private or undocumented attributes, other than DDP's and FSDP2's.

Those two have an `internals.py` beside their drivers. `tests/test_internals.py` pins each use.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import SequentialLR
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def uncompiled(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` puts around it."""
    return getattr(module, "_orig_mod", module)


def plain_name(name: str) -> str:
    """A dotted name without any such wrapper, so that a state loads whether or not the model is compiled."""
    return name.lstrip(".").replace("_orig_mod.", "")


def is_norm_layer(module: nn.Module) -> bool:
    """Whether it is a batch or instance normalization, which may keep running statistics."""
    return isinstance(module, _NormBase)


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a state dict. Unlike `state_dict()`, this runs no hooks."""
    return {
        plain_name(f"{path}.{name}"): buffer
        for path, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in owner._non_persistent_buffers_set
    }


class _ReduceWithoutOurHooks:
    """The `__reduce_ex__` of one of a module's hook tables. `pickle` and `copy` look for it on the instance."""

    def __init__(self, table: Mapping[int, object]) -> None:
        self._table = weakref.ref(table)
        self.ours: set[int] = set()

    def __call__(self, protocol: int) -> tuple[object, ...]:
        others = [(key, hook) for key, hook in (self._table() or {}).items() if key not in self.ours]
        return OrderedDict, (), None, None, iter(others)


def transient(handle: RemovableHandle) -> RemovableHandle:
    """Keep a module hook out of the module's copies and pickles, which then load without this package."""
    for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
        table = reference()
        vars(table).setdefault("__reduce_ex__", _ReduceWithoutOurHooks(table)).ours.add(handle.id)  # type: ignore[arg-type]
    return handle


def to_front(handle: RemovableHandle) -> RemovableHandle:
    """Have a hook run before the others. Autograd goes by the order of insertion, and ignores `move_to_end`."""
    hooks: Any = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """The hooks that `parameter.register_hook` has added."""
    return list((parameter._backward_hooks or {}).values())


def version_of(tensor: Tensor) -> int:
    """Autograd's count of the tensor's changes in place. A tensor that was made in inference mode has none."""
    of_shard = version_of(local_shard(tensor)) if is_dtensor(tensor) else 0  # It is counted apart.
    return 0 if tensor.is_inference() else tensor._version + of_shard


def stored_values(tensor: Tensor) -> Tensor:
    """A view of the entries of a sparse COO tensor, coalesced or not. A dense tensor is returned as it is."""
    return tensor._values() if tensor.is_sparse else tensor


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")  # Importing DTensor takes about a second.


def local_shard(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_data(tensor: Tensor) -> Tensor:
    """The entries that this rank holds. Like `.data`, it hides a write from a graph that is kept for another pass."""
    return local_shard(tensor).data


def sharded_like(shard: Tensor, whole: Any) -> Tensor:
    """The inverse of `local_shard`: a DTensor that is laid out as `whole`, if that is one. It needs no other rank."""
    if not is_dtensor(whole):
        return shard
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(shard, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")


def backward_id() -> int:
    """A number for the backward pass that is running; -1 outside any."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, or now if there is none."""
    if backward_id() < 0:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def step_pre_hooks(optimizer: object) -> Mapping[int, object] | None:
    """An optimizer's hooks by handle id. None for the frameworks' wrappers, which never run `Optimizer.__init__`."""
    return getattr(optimizer, "__dict__", {}).get("_optimizer_step_pre_hooks")


def scale_left_in_gradients(scaler: GradScaler, optimizer: Optimizer) -> Tensor | None:
    """The loss scale, unless `scaler` has already unscaled this optimizer's gradients."""
    stage = scaler._per_optimizer_states[id(optimizer)]["stage"]
    return scaler._get_scale_async() if stage.name == "READY" else None


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def gloo_group(store: dist.Store, rank: int, size: int, host: str, patience: timedelta) -> dist.ProcessGroup:
    """A group outside torch's world that listens on `host`. `patience` is for connecting; transfers have no limit."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], patience
    backend = gloo(store, rank, size, options)
    backend._set_default_timeout(timedelta(days=1))
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def schedulers_inside(scheduler: object) -> list[Any]:
    """Those that a `SequentialLR` steps in turn."""
    return scheduler._schedulers if isinstance(scheduler, SequentialLR) else []


def collectives_in(group: Any) -> int:
    """How many collectives this rank has started in a process group."""
    return group._get_sequence_number_for_group()


def collectives_so_far(but: dist.ProcessGroup | None = None) -> int:
    """How many collectives this rank has started, in all process groups `but` one."""
    groups: Any = dist.distributed_c10d._world.pg_names
    return sum(collectives_in(group) for group in groups if group is not but)


def process_group_count() -> int:
    """The count of process groups that torch hashes into the name of a group that only its members make."""
    c10d = dist.distributed_c10d
    # torch 2.16 counts the groups that this rank has asked for, and 2.13 those that it is in.
    if "group_count" in c10d._hash_ranks_to_str.__code__.co_names:
        return c10d._world.group_count
    return len(c10d._world.pg_names)
