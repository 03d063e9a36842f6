"""Tensors that travel together: how they are sorted into groups, and the state of each group."""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.methods.codec import CodecContext
from gradcomp_lightning.needs import Need
from gradcomp_lightning.ops import Layout, Shape

# A model is cut into about this many groups, so that one is on the link while the next is encoded.
_GROUPS = 3
# Entries per group: fewer would be all overhead; more would cost memory and overlap with backward.
# A GPU pays for every launch, so its groups are larger.
_SMALLEST, _LARGEST_ON_CPU, _LARGEST_ON_GPU = 2**19, 2**22, 2**25


class TensorInfo(NamedTuple):
    """A tensor that the engine averages."""

    name: str
    shape: Shape
    dtype: torch.dtype
    need: Need = Need.NOTHING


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


class CompressedGroup(Group):
    """Tensors that share a method: their codec, its state, and their residual unless `decay` is 0."""

    method: CompressionMethod

    def __init__(
        self,
        infos: Sequence[TensorInfo],
        method: CompressionMethod,
        context: CodecContext,
        decay: float,
        residual_dtype: torch.dtype,
    ) -> None:
        super().__init__(infos)
        self.method = method
        self.context = context
        self.decay = decay
        self.codec = method.codec([info.shape for info in infos], context)
        self.layout = self.codec.layout
        self.residual = self.layout.zeros(residual_dtype) if decay else None
        self.residuals: dict[str, Tensor] = {}
        if self.residual is not None:
            self.residuals = dict(zip(self.names, self.layout.views(self.residual), strict=True))
        self.method_state = self.codec.create_state()
        self.sq_norms = torch.zeros(2, device=context.device)
        """The `Source.sq_norms` of the latest step."""

    def state(self, copy: bool = False) -> dict[str, dict[str, Tensor]]:
        """Views or copies of the state, by tensor name and then by kind."""
        parts = {}
        if self.residual is not None:
            parts["residual"] = self.layout.views(self.residual.clone()) if copy else list(self.residuals.values())
        for kind, buffer in self.method_state.items():
            parts[kind] = self.codec.split_state(buffer.clone() if copy else buffer)
        return {name: {kind: views[index] for kind, views in parts.items()} for index, name in enumerate(self.names)}

    def reset(self) -> None:
        if self.residual is not None:
            self.residual.zero_()
        self.method_state = self.codec.create_state()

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
    infos: Sequence[TensorInfo], methods: Mapping[str, CompressionMethod], device: torch.device, ranks: int
) -> list[tuple[CompressionMethod | None, list[TensorInfo]]]:
    """Groups of one method (None: dense) and one dtype, filled in the order of backward: last tensor first.

    They follow from the list of tensors alone, so that DDP's buckets never affect a result.
    """
    capacity, largest = group_capacity(sum(math.prod(info.shape) for info in infos), device, ranks)
    route = functools.cache(lambda method, shape, dtype: method.for_tensor(shape, dtype))
    groups: list[tuple[CompressionMethod | None, list[TensorInfo]]] = []
    filling: dict[object, tuple[list[TensorInfo], int]] = {}
    for info in reversed(infos):
        method, size = route(methods[info.name], info.shape, info.dtype), math.prod(info.shape)
        together = method is not None and method.whole_model
        key = (method, None if together else info.dtype, method is not None and info.need)
        members, filled = filling.get(key, ([], 0))
        if not members or (not together and (filled >= capacity or filled + size > largest)):
            members, filled = [], 0
            groups.append((method, members))
        members.append(info)
        filling[key] = members, filled + size
    # Equal shapes side by side, for codecs that batch them.
    return [(method, sorted(members, key=lambda info: info.shape)) for method, members in groups]
