"""Tensors that travel together: how they are sorted into groups, and the state of each group."""

import functools
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.engine.exchange import Exchange, Task
from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.methods.balance import row_norms
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep
from gradcomp_lightning.needs import Need
from gradcomp_lightning.ops import Layout, Shape

# A model is cut into about this many groups, so that one is on the link while the next is encoded.
_GROUPS = 3
# A rank's part of a sharded group is small, so a large model's groups grow for as long as there are this many.
_SHARDED_GROUPS = 24
# Entries per group: fewer would be all overhead; more would cost memory and overlap with backward.
# A GPU pays for every launch, so its groups are larger.
_SMALLEST, _LARGEST_ON_CPU, _LARGEST_ON_GPU = 2**19, 2**22, 2**25


class TensorInfo(NamedTuple):
    """A tensor that the engine averages."""

    name: str
    shape: Shape
    dtype: torch.dtype
    need: Need = Need.NOTHING
    whole: Shape | None = None
    """If `shape` is that of a shard, and the exchange's machine has the other shards: the shape of them all."""
    dim: int = 0
    """The axis along which it is sharded."""


@functools.cache
def payload_bytes(method: CompressionMethod, shape: Shape) -> int | None:
    """The size of one tensor's payload. None if that depends on its values."""
    fields = method.codec([shape], CodecContext()).fields().values()
    if any(field.length is None for field in fields):
        return None
    return sum(field.dtype.itemsize * (field.length or 0) for field in fields)


def copy_by_dtype(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, a fused copy into mixed dtypes is slow, and some releases of torch get it wrong."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        chosen = [index for index, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[index] for index in chosen], [sources[index] for index in chosen])


class Group:
    """Tensors that go dense, in their own dtype."""

    method: CompressionMethod | None = None

    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        self.infos = list(infos)
        self.names = [info.name for info in infos]
        self.dense_layout = Layout([info.shape for info in infos])
        self.entries = self.dense_layout.size
        """Its weight in the stages of a backward pass."""


class Scratch:
    """One fp32 buffer through which groups stage their tensors, one group at a time."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(0, device=device)
        self._views: dict[Layout, tuple[Tensor, list[Tensor]]] = {}

    def lend(self, layout: Layout) -> tuple[Tensor, list[Tensor]]:
        if layout not in self._views:
            if len(self._buffer) < layout.size:
                self._views.clear()
                self._buffer = self._buffer.new_empty(layout.size)
            flat = self._buffer[: layout.size]
            self._views[layout] = flat, layout.views(flat)
        return self._views[layout]

    def release(self) -> None:
        """Let go of the memory. The next group gets other memory."""
        self._views.clear()
        self._buffer = self._buffer.new_empty(0)


def context_for(name: str, seed: int, device: torch.device | str = "cpu") -> CodecContext:
    """The context of the group that starts with the tensor `name`."""
    return CodecContext(device, zlib.crc32(f"{seed}:{name}".encode()) >> 1)


def freed_while_waiting(buffer: Tensor, task: Task[None]) -> Task[None]:
    """Run a codec's task, and take `buffer`'s memory away during each transfer. `CodecStep` allows that."""
    storage = buffer.untyped_storage()
    nbytes = storage.nbytes()
    for work in task:
        if frees := storage.resizable():  # It is not, once numpy has seen it.
            storage.resize_(0)
        yield work
        if frees:
            storage.resize_(nbytes)


class Recipe(NamedTuple):
    """How a group is compressed."""

    method: CompressionMethod
    context: CodecContext
    decay: float
    residual_dtype: torch.dtype


class CompressedGroup(Group):
    """Tensors that share a method: their codec, its state, and their residual unless `decay` is 0."""

    method: CompressionMethod

    def __init__(self, infos: Sequence[TensorInfo], recipe: Recipe) -> None:
        super().__init__(infos)
        self.method, self.context, self.decay, residual_dtype = recipe
        self.codec = self.new_codec()
        self._residual_names, self.layout = self._residual_layout()
        self.residual: Tensor | None = None
        self.residuals: dict[str, Tensor] = {}
        if self.decay:
            self.set_residual(self.layout.zeros(residual_dtype))
        self.method_state = self.codec.create_state() if self.codec_shapes else {}
        self.sq_norms = torch.zeros(2, device=self.context.device)
        """The `Source.sq_norms` of the latest step."""

    @property
    def codec_shapes(self) -> dict[str, Shape]:
        """What this rank's codec works on, by tensor name."""
        return {info.name: info.shape for info in self.infos}

    def new_codec(self) -> Codec:
        first = self.infos[0]
        return self.method.codec(list(self.codec_shapes.values()) or [first.whole or first.shape], self.context)

    def _residual_layout(self) -> tuple[list[str], Layout]:
        return self.names, self.codec.layout

    def set_residual(self, flat: Tensor) -> None:
        self.residual = flat
        self.residuals = dict(zip(self._residual_names, self.layout.views(flat), strict=True))

    def own_rows(self, name: str, tensor: Tensor) -> Tensor:
        """The part of a tensor of `name`'s shape that its entry in `residuals` belongs to."""
        return tensor

    def whole_residuals(self) -> dict[str, Tensor]:
        return self.residuals

    def state(self, copy: bool = False) -> dict[str, dict[str, Tensor]]:
        """Views or copies of the state, by tensor name and then by kind."""
        state: dict[str, dict[str, Tensor]] = {name: {} for name in self.names}
        if self.residual is not None:
            views = self.layout.views(self.residual.clone()) if copy else self.residuals.values()
            for name, view in zip(self._residual_names, views, strict=True):
                state[name]["residual"] = view
        for kind, buffer in self.method_state.items():
            views = self.codec.split_state(buffer.clone() if copy else buffer)
            for name, view in zip(self.codec_shapes, views, strict=True):
                state[name][kind] = view
        return state

    def reset(self) -> None:
        if self.residual is not None:
            self.residual.zero_()
        self.method_state = self.codec.create_state() if self.codec_shapes else {}

    def row_norms(self, values: Tensor) -> Tensor | None:
        """For `CodecStep.row_norms`, from the flat gradient."""
        return row_norms(self.layout, values) if self.codec.balances_rows else None

    def run(self, exchange: Exchange, step: CodecStep, frees: bool) -> Task[None]:
        """One step of the codec. `frees`: `step.out` is ours alone, and holds no memory during a transfer."""
        if self.codec_shapes:
            task = exchange.run(self.codec, step, self.method_state)
            yield from freed_while_waiting(step.out, task) if frees else task

    def fits_codec(self, tensors: list[Tensor]) -> bool:
        """Whether the codec can work on the caller's memory, with no copy into the scratch buffer."""
        if len(tensors) > 1 or self.layout.padded or not tensors[0].is_contiguous():
            return False
        dtype = tensors[0].dtype
        return dtype == torch.float32 or (self.codec.takes_half and dtype in (torch.bfloat16, torch.float16))


def group_capacity(entries: int, device: torch.device, ranks: int) -> tuple[int, int]:
    """The entries at which a group of a model with so many is full, and those that no further tensor may exceed."""
    largest = _LARGEST_ON_CPU if device.type == "cpu" else _LARGEST_ON_GPU
    smallest = _SMALLEST * max(ranks // 2, 1)  # A collective has a header for each peer.
    return min(max(entries // _GROUPS, smallest), largest), largest


def plan_groups(
    infos: Sequence[TensorInfo],
    routes: Mapping[str, CompressionMethod | None],
    device: torch.device,
    ranks: int,
    shards: int = 1,
    apart: Collection[str] = (),
) -> list[tuple[CompressionMethod | None, list[TensorInfo]]]:
    """Groups of one method (None: dense) and one dtype, filled in the order of backward: last tensor first.

    They follow from the list of tensors alone, so that DDP's buckets never affect a result. The tensors named in
    `apart` share no group with the others. Each rank holds one of `shards` parts of every tensor.
    """
    entries = sum(math.prod(info.shape) for info in infos)
    scale = min(max(entries // (_SHARDED_GROUPS * group_capacity(entries, device, ranks)[1]), 1), shards)
    capacity, largest = (scale * each for each in group_capacity(entries, device, ranks))
    groups: list[tuple[CompressionMethod | None, list[TensorInfo]]] = []
    filling: dict[object, tuple[list[TensorInfo], int]] = {}
    for info in reversed(infos):
        method, size = routes[info.name], math.prod(info.shape)
        together = method is not None and method.whole_model
        key = (method, None if together else info.dtype, method is not None and info.need, info.name in apart)
        members, filled = filling.get(key, ([], 0))
        if not members or (not together and (filled >= capacity or filled + size > largest)):
            members, filled = [], 0
            groups.append((method, members))
        members.append(info)
        filling[key] = members, filled + size
    # Equal shapes side by side, for codecs that batch them.
    return [(method, sorted(members, key=lambda info: info.shape)) for method, members in groups]
