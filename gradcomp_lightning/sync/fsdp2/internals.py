"""Everything that we use of FSDP2's private attributes: its shards, and how to take its all-reduce between replicas
off its hands. `tests/test_internals.py` pins each.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradcomp_lightning.torch_compat import after_backward, backward_id, is_dtensor, plain_name

_RECIPE = "Shard with fully_shard(module, mesh=hybrid_mesh()), or on another 2-D mesh of (replicas, shards)."
_OLDEST_TORCH = "2.11"
_STATE_ATTRIBUTES = ("_is_root", "_pre_backward", "_root_post_backward_final_callback", "_state_ctx")
_GROUP_ATTRIBUTES = (
    "_all_reduce_hook",
    "_is_hsdp",
    "all_reduce_grads",
    "fsdp_params",
    "gradient_divide_factor",
    "mesh_info",
    "post_forward_mesh_info",
)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Importing it takes a second, and whoever uses it already has.
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return [module for module in model.modules() if isinstance(module, kinds)]


def is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and bool(_fsdp_modules(model))


def roots_of(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that `fully_shard` was applied to."""
    if hasattr(module, "_get_fsdp_state"):
        return [module]
    return [root for child in module.children() for root in roots_of(child)]


def reshard(module: nn.Module) -> None:
    """Drop the whole parameters that FSDP keeps, so that the next forward pass gathers the shards anew.

    FSDP's own `reshard()` does nothing inside a method such as `generate`, which gathers and then calls `forward`.
    """
    for each in _fsdp_modules(module):
        for group in _parameter_groups(each._get_fsdp_state()):
            group._to_sharded()


class ShardedModel:
    """A model that `fully_shard` has sharded on a 2-D mesh. Building this changes nothing, and refuses all others."""

    def __init__(self, model: nn.Module) -> None:
        modules = _fsdp_modules(model)
        if not modules or not all(hasattr(module, "_get_fsdp_state") for module in modules):
            found = "FullyShardedDataParallel (FSDP1) cannot be compressed" if modules else "The model is not sharded"
            raise ValueError(f"{found}. {_RECIPE}")
        self.first_module: nn.Module = modules[0]
        self._modules = {module._get_fsdp_state(): module for module in modules}
        self._states = list(self._modules)
        _check_torch(self._states)
        if any("_root_post_backward_final_callback" in vars(state) for state in self._states):
            raise ValueError("This model is already compressed. Call remove() on its earlier sync first.")
        self._groups = [group for state in self._states for group in _parameter_groups(state)]
        for group in self._groups:
            _check_group(group)
        meshes = {group.mesh_info.mesh for group in self._groups}
        if len(meshes) != 1 or any(len(_parameter_groups(state)) > 1 for state in self._states):
            raise ValueError("Compression needs all of a model's modules sharded on the same mesh.")
        info = self._groups[0].mesh_info
        self.replicas: dist.ProcessGroup = info.replicate_process_group
        self.shards: dist.ProcessGroup = info.shard_process_group
        self.device: torch.device = self._groups[0].device

        # FSDP swaps a module's parameters, so each is known by its place.
        places = {(p._module_info.module, p._module_info.param_name): p for g in self._groups for p in g.fsdp_params}
        names = {}
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if (module, name) in places:
                    names[places[module, name]] = plain_name(f"{path}.{name}")
                elif parameter.requires_grad and not is_dtensor(parameter):
                    raise ValueError(
                        f"{f'{path}.{name}'.lstrip('.')!r} is outside every sharded module, so nothing would average "
                        "its gradient. Apply fully_shard to the whole model last."
                    )
        self._trained: dict[str, Any] = {}
        self.names_by_module: list[list[str]] = []
        """The trainable parameters that FSDP reduces together, for each sharded module. Parents come first."""
        for state in self._states:
            own = [p for group in _parameter_groups(state) for p in group.fsdp_params if p.sharded_param.requires_grad]
            self._trained |= {names[p]: p for p in own}
            self.names_by_module.append([names[p] for p in own])
        self._frozen = {name: p for p, name in names.items() if name not in self._trained}
        self._changes: list[tuple[Any, str, object, object]] = []
        """The attributes that we have set: each one's owner and name, our value, and the one before."""
        self._wrapped: list[tuple[Any, str]] = []

    @property
    def parameters(self) -> dict[str, Any]:
        """The trainable DTensors, as the optimizer sees them. A backward pass usually reduces the last one first."""
        return {name: parameter.sharded_param for name, parameter in self._trained.items()}

    def parameter(self, name: str) -> Any:
        return self._trained[name].sharded_param

    def gathered(self, name: str) -> Tensor:
        """The whole parameter that the forward pass uses, or the sharded one before the first."""
        return getattr(self._trained[name], "_unsharded_param", self.parameter(name))

    @property
    def reduces_between_replicas(self) -> bool:
        """Whether FSDP would do so in this backward pass. Its own switches for accumulating gradients turn that off."""
        last = any(_ends_iteration(state) for state in self._states if state._is_root)
        return last and any(group.all_reduce_grads for group in self._groups)

    def take_over(
        self, before_module: Callable[[], None], reduced: Callable[[int], None], after_backward_pass: Callable[[], None]
    ) -> None:
        """FSDP now averages inside a replica only.

        Args:
            before_module: Runs on the model's stream, as the backward pass of each sharded module starts.
            reduced: Gets an index into `names_by_module` once FSDP has queued that module's reduce-scatter. It runs on
                the stream on which FSDP then adds the result to `.grad`.
            after_backward_pass: Runs once every `.grad` is complete: as the pass ends, or under manual finalization
                when the user has finalized it.
        """
        due: list[bool] = []

        def once() -> None:
            if due:
                due.clear()
                self._check_unchanged()
                after_backward_pass()

        def follow(state: Any, final_callback: Callable[[], None]) -> Callable[[], None]:
            def callback() -> None:
                final_callback()
                if _ends_iteration(state):
                    due.append(True)
                    # Queued, because a model may have several roots, each with a callback still to run.
                    after_backward(once)

            return callback

        def follow_by_hand(state: Any, end_iteration: Callable[[], None]) -> Callable[[], None]:
            def method() -> None:
                end_iteration()
                others_go_on = any(each._state_ctx.manual_backward_finalization_active for each in self._states)
                if _is_finalized_by_hand(state) and not others_go_on:
                    due.append(True)
                    once()

            return method

        def precede(pre_backward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            @torch.compiler.disable
            def hook(gradient: Tensor) -> Tensor:
                before_module()
                return pre_backward(gradient)

            return hook

        def all_reduce_hook(index: int, users: Callable[[Tensor], None] | None, output: Tensor) -> None:
            if not output.is_cpu:  # With no all-reduce of its own, FSDP frees it while this stream may still read it.
                output.record_stream(torch.accelerator.current_stream(output.device))
            if users is not None:
                users(output)
            reduced(index)

        for index, (state, module) in enumerate(self._modules.items()):
            self._wrap(state, "_pre_backward", precede)
            self._wrap(state, "_root_post_backward_final_callback", functools.partial(follow, state))
            if hasattr(module, "finalize_backward"):
                self._wrap(state, "_end_backward_iteration", functools.partial(follow_by_hand, state))
            for group in _parameter_groups(state):
                with self._changing(group):
                    module.set_all_reduce_hook(functools.partial(all_reduce_hook, index, group._all_reduce_hook))
                    _switch_off_all_reduce(module, group)

    def _wrap(self, state: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        setattr(state, name, wrapper(getattr(state, name)))
        self._wrapped.append((state, name))

    @contextmanager
    def _changing(self, group: Any) -> Iterator[None]:
        """Note which of a group's attributes the block sets. FSDP's setters have no getters."""
        before = dict(vars(group))
        yield
        self._changes += [(group, k, v, before[k]) for k, v in vars(group).items() if v is not before[k]]

    def give_back(self) -> None:
        """Undo `take_over`. What the user has set since then stays."""
        for group, name, ours, before in self._changes:
            if getattr(group, name) is ours:
                setattr(group, name, before)
        for state, name in self._wrapped:
            delattr(state, name)
        self._changes, self._wrapped = [], []

    def _check_unchanged(self) -> None:
        for group in self._groups:
            _check_divisor(group)
        for name, parameter in self._frozen.items():
            if parameter.sharded_param.grad is not None:
                raise ValueError(
                    f"{name!r} was frozen when compression began, so its gradient would not reach the other replicas. "
                    "Start with it unfrozen, and freeze it afterwards."
                )


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    # Earlier releases of torch have one group at most.
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _check_torch(states: list[Any]) -> None:
    """An attribute that FSDP no longer reads would leave its all-reduce on, or ours off, without any error."""
    missing = {name for state in states for name in _STATE_ATTRIBUTES if not hasattr(state, name)}
    if all(hasattr(state, "_fsdp_param_groups") or hasattr(state, "_fsdp_param_group") for state in states):
        groups = [group for state in states for group in _parameter_groups(state)]
        missing |= {name for group in groups for name in _GROUP_ATTRIBUTES if not hasattr(group, name)}
    else:
        missing.add("_fsdp_param_groups")
    if missing or torch.__version__ < _OLDEST_TORCH:
        cause = f"its FSDP2 lacks {', '.join(sorted(missing))}" if missing else f"it needs {_OLDEST_TORCH} or later"
        raise RuntimeError(
            f"Compression of sharded models does not fit torch {torch.__version__}: {cause}. Install torch 2.16, "
            "or a newer release of gradcomp-lightning."
        )


def _is_finalized_by_hand(state: Any) -> bool:
    return getattr(state._state_ctx, "manual_backward_finalization", False)


def _ends_iteration(state: Any) -> bool:
    """Whether a root completes its gradients now. Under manual finalization, that is outside any backward pass."""
    return backward_id() < 0 if _is_finalized_by_hand(state) else state._state_ctx.is_last_backward


def _takes_custom_all_reduce() -> bool:
    return hasattr(sys.modules["torch.distributed.fsdp"].FSDPModule, "set_custom_all_reduce")


def _as_if_replicas_agreed(tensor: Tensor, group: dist.ProcessGroup, op: dist.ReduceOp, async_op: bool = False) -> None:
    """An all-reduce that sends nothing. The mean of its results over the replicas is the result of a real one."""
    if op == dist.ReduceOp.SUM:
        tensor.mul_(group.size())


def _switch_off_all_reduce(module: Any, group: Any) -> None:
    """Earlier releases of torch have no public switch that still fills `.grad`. They get a mesh that only shards."""
    if _takes_custom_all_reduce():
        module.set_custom_all_reduce(_as_if_replicas_agreed)
        return
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo

    info = group.mesh_info
    group.mesh_info = plain = FSDPMeshInfo(info.mesh, shard_mesh_dim=info.shard_mesh_dim)
    vars(plain).update({name: getattr(info, name) for name in vars(plain)})
    if group.post_forward_mesh_info == info:
        group.post_forward_mesh_info = plain


def _check_divisor(group: Any) -> None:
    if group.gradient_divide_factor is not None and not _takes_custom_all_reduce():
        raise ValueError(
            f"With torch {torch.__version__}, compression takes the mean over replicas. Scale the loss in place of "
            "set_gradient_divide_factor(), or install torch 2.16."
        )


def _check_group(group: Any) -> None:
    if not group._is_hsdp or group.mesh_info.replicate_mesh_size == 1:
        raise ValueError(f"This sharded model has no replicas between which gradients could be compressed. {_RECIPE}")
    _check_divisor(group)
    for parameter in group.fsdp_params:
        if parameter.sharded_param.device_mesh.ndim != 2:
            raise ValueError("Compression does not serve FSDP2 combined with tensor or expert parallelism.")
        if parameter.offload_to_cpu and group.device.type != "cpu":
            raise ValueError("Compression does not serve FSDP2's CPU offloading, which moves gradients off the device.")
