"""Counts the memory that a config takes beyond plain training, by running the real code on meta tensors.

It needs no GPU, and allocates nothing large on the host either. It counts live storages, so it sees neither the
workspace inside a kernel nor what an allocator or NCCL reserves.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import triton
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.arithmetic import meta_as_gpu
from gradcomp_lightning.cli import rehearsal
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import ConfigLike, resolve_config
from gradcomp_lightning.engine import device as device_module
from gradcomp_lightning.local_sgd import probe
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.ops import Shape

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
# Ops on a larger host storage are skipped, so its pages are never touched.
_LARGE_BYTES = 2**22


class Footprint(NamedTuple):
    """The bytes of one rank."""

    device: int
    """The peak."""
    held: int
    """The most that stays on the device through a forward pass, when the activations need their room."""
    host: int


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


class LiveBytes(TorchDispatchMode):
    """The bytes of the storages that were made in this block and are alive, and their peak, by type of device."""

    def __init__(self) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self._sizes: dict[int, int] = {}
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, nbytes: int) -> None:
            resize(storage, nbytes)
            if id(storage) in self._sizes:
                self._set(id(storage), storage.device.type, nbytes)

        self._following_resizes = mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count)

    def __enter__(self) -> "LiveBytes":
        self._following_resizes.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._following_resizes.stop()

    def _set(self, key: int, kind: str, nbytes: int) -> None:
        self.live[kind] += nbytes - self._sizes.get(key, 0)
        self.peak[kind] = max(self.peak[kind], self.live[kind])
        self._sizes[key] = nbytes

    def _free(self, key: int, kind: str) -> None:
        self.live[kind] -= self._sizes.pop(key)

    def run(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:  # It comes back with the shards.
            return NotImplemented
        if op.is_view and op != aten.lift_fresh.default:
            return op(*args, **kwargs)
        inputs = [] if op == aten.lift_fresh.default else _tensors([args, list(kwargs.values())])
        result = self.run(op, args, kwargs, inputs)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            storage, kind = tensor.untyped_storage(), tensor.device.type
            if id(storage) not in self._sizes:
                if id(storage) in given:
                    continue
                weakref.finalize(storage, self._free, id(storage), kind)
            self._set(id(storage), kind, storage.nbytes())
        return result


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each_tensor(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def _blank(like: Tensor, device: torch.device) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return tensor.zero_() if tensor.is_cpu and tensor.nbytes <= _LARGE_BYTES else tensor


class _MetaBytes(LiveBytes):
    """Whatever the host reads from the device is zero: no overflow, no mask, and no write to the weights."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}
        """By op and arguments, since working out a shape is slow."""

    def run(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        on_meta = any(tensor.is_meta for tensor in inputs)
        device = kwargs.get("device") or (META if on_meta else CPU)
        small = all(tensor.untyped_storage().nbytes() <= _LARGE_BYTES for tensor in inputs)
        is_real = not on_meta and device == CPU and small and op not in (aten.zeros.default, aten.full.default)
        if is_real or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op in (aten._local_scalar_dense.default, aten.equal.default):
            return op(*(torch.zeros((), dtype=tensor.dtype) for tensor in inputs))
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        key = op, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            on_device = {"device": META} if "device" in kwargs else {}
            self._results[key] = op(*_each_tensor(lambda tensor: _blank(tensor, META), args), **kwargs | on_device)
        result = self._results[key]
        if not inputs and device == CPU and result.nbytes <= _LARGE_BYTES:
            return op(*args, **kwargs)
        return _each_tensor(lambda tensor: _blank(tensor, device), result)


class _Transfer(dist.Work):
    """It keeps its tensors until it is waited for, as NCCL's does."""

    def __init__(self, tensors: Any) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.tensors = None
        return True


class _Peers(dist.ProcessGroup):
    """A process group whose collectives move nothing."""

    def _collective(self, *args: Any, **_: Any) -> _Transfer:
        return _Transfer(args)

    allreduce = broadcast = allgather = all_gather_single = all_to_all_single = reduce_scatter_single = _collective
    reduce = _allgather_base = alltoall_base = _reduce_scatter_base = _collective


def _link(machines: int, ranks_per_machine: int) -> Link:
    def over(ranks: int, *meter: Any) -> Link:
        return Link(_Peers(0, ranks), META, *meter)

    link = over(machines * ranks_per_machine)
    if machines > 1 and ranks_per_machine > 1:
        link.inside, link.between = over(ranks_per_machine), over(machines, link.meter)
    return link


@functools.cache
def _mesh(replicas: int, shards: int) -> DeviceMesh:
    mesh = DeviceMesh("cpu", torch.arange(replicas * shards).view(replicas, shards), _init_backend=False, _rank=0)
    mesh.get_group = lambda dim: _Peers(0, mesh.size(dim))
    return mesh


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def _without_a_cluster() -> Iterator[None]:
    event = SimpleNamespace(synchronize=_nothing, wait=_nothing, query=lambda: True)
    with (
        meta_as_gpu(),
        mock.patch.object(triton.JITFunction, "run", _nothing),
        mock.patch.object(device_module, "_mark", lambda *_, **__: event),
        mock.patch.object(dist, "get_world_size", lambda *_: 0),  # No link is the world's, so none makes new groups.
        mock.patch.object(probe, "_UPDATES", 0),  # It reads a few samples, and never ends on weights that do not move.
    ):
        yield


def _parameter(shape: Shape, dtype: torch.dtype, replicas: int, shards: int) -> nn.Parameter:
    """With a gradient. With `shards`, it is a DTensor as FSDP2 makes it."""

    def blank() -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device=META)
        if shards == 1:
            return whole
        shard, placements = torch.empty_like(whole.chunk(shards)[0]), [Replicate(), Shard(0)]
        return DTensor.from_local(shard, _mesh(replicas, shards), placements, shape=whole.shape, stride=whole.stride())

    parameter = nn.Parameter(blank())
    parameter.grad = blank()
    return parameter


def count(
    shapes: Sequence[Shape],
    config: ConfigLike,
    dtype: torch.dtype = torch.float32,
    *,
    machines: int = 2,
    ranks_per_machine: int = 1,
    shards: int = 1,
    then: Callable[[Any], object] = _nothing,
) -> Footprint:
    """Rank 0's memory while AdamW trains parameters of these shapes, up to where all fragments have had a round.

    Args:
        shapes: Those of the whole parameters.
        config: Any but "auto".
        dtype: Of the parameters.
        machines: How many there are.
        ranks_per_machine: The replicas in each.
        shards: Into how many FSDP2 cuts a replica.
        then: Gets the averager at the end, and is counted too. An example is `LocalSGD.consolidate`.
    """
    config = resolve_config(config)
    module = nn.ParameterList(_parameter(shape, dtype, machines * ranks_per_machine, shards) for shape in shapes)
    link, held = _link(machines, ranks_per_machine), 0
    with _without_a_cluster(), _MetaBytes() as counter:
        averager, optimizer = rehearsal.start(module, link, config)
        for _ in range(1 + config.local_steps + (averager.delay if isinstance(averager, LocalSGD) else 0)):
            rehearsal.step(averager, optimizer, update=_nothing)  # The update is plain training.
            held = max(held, counter.live["meta"])
        then(averager)
    return Footprint(counter.peak["meta"], held, counter.peak["cpu"])
