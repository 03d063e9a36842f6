"""Which rank of a machine compresses which tensor, or which rows of it. All ranks work that out alike, from shapes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradcomp_lightning.engine.group import TensorInfo, payload_bytes
from gradcomp_lightning.methods import CompressionMethod, PowerSGD
from gradcomp_lightning.ops import Shape

# Low rank pays for a matrix's columns again in each block of rows. Blocks may cost this share more than the whole.
_EXTRA_BYTES = 0.02
# They may cost this much more where one rank would otherwise get over its share of the whole model.
_EXTRA_BYTES_IF_HUGE = 0.15
# Blocks that save more than this have a lower rank than the whole would get.
_FEWER_BYTES = 0.05
# A smaller tensor is no burden to one rank, and is never cut.
_LARGE_ENTRIES = 2**22

Box = tuple[slice, ...]


class Piece(NamedTuple):
    """The rows `start:stop` of a tensor of the shape `whole`. A scalar has one row."""

    name: str
    whole: Shape
    start: int
    stop: int

    @property
    def shape(self) -> Shape:
        return (self.stop - self.start, *self.whole[1:]) if self.whole else ()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.start : self.stop] if self.whole else tensor


def _cut(name: str, shape: Shape, count: int = 1) -> list[Piece]:
    rows = math.prod(shape[:1])
    edges = [index * rows // count for index in range(count + 1)]
    return [Piece(name, shape, start, stop) for start, stop in itertools.pairwise(edges)]


def shard_shapes(info: TensorInfo, shards: int) -> list[Shape]:
    """Those of all ranks. FSDP2 cuts as `torch.chunk` does, so the last ones may be short or empty."""
    assert info.whole is not None
    length = info.whole[info.dim]
    step = -(-length // shards)
    lengths = [min(max(length - index * step, 0), step) for index in range(shards)]
    return [(*info.whole[: info.dim], each, *info.whole[info.dim + 1 :]) for each in lengths]


def overlap(piece: Piece, info: TensorInfo, rank: int, shards: int) -> tuple[Box, Box] | None:
    """Where the entries that a piece has in common with a rank's shard lie in that shard, and in the piece."""
    lengths = [shape[info.dim] for shape in shard_shapes(info, shards)]
    of_shard, of_piece = [range(length) for length in piece.whole], [range(length) for length in piece.whole]
    of_shard[info.dim], of_piece[0] = (
        range(sum(lengths[:rank]), sum(lengths[: rank + 1])),
        range(piece.start, piece.stop),
    )
    common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(of_shard, of_piece, strict=True)]

    def within(outer: list[range]) -> Box:
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(common, outer, strict=True))

    return (within(of_shard), within(of_piece)) if all(common) else None


@functools.cache
def _extra_bytes(method: CompressionMethod, whole: Shape, parts: tuple[Shape, ...], dtype: torch.dtype) -> float:
    """The share by which the parts' payloads exceed the whole's. It is infinite if a part would need another method."""
    if any(method.for_tensor(part, dtype) != method for part in set(parts)):
        return math.inf
    of_whole = payload_bytes(method, whole)
    return sum(payload_bytes(method, part) or 0 for part in parts) / of_whole - 1 if of_whole else 0.0


def _allowance(entries: int, fair_share: float) -> float:
    return _EXTRA_BYTES_IF_HUGE if entries >= max(fair_share, _LARGE_ENTRIES) else _EXTRA_BYTES


def gains_from_gathering(info: TensorInfo, method: CompressionMethod, shards: int, fair_share: float) -> bool:
    """Whether a sharded tensor is worth putting together. `fair_share` is a rank's share of the model's entries.

    Only low rank's bytes depend on a tensor's shape. A large matrix is tiled anyway, so it stays in shards.
    """
    if info.whole is None or not isinstance(method, PowerSGD):
        return False
    parts, routed = shard_shapes(info, shards), method.for_tensor(info.whole, info.dtype)
    if routed is None or not math.prod(parts[-1]):
        return False
    return _extra_bytes(routed, info.whole, tuple(parts), info.dtype) > _allowance(math.prod(info.whole), fair_share)


def pieces_of(
    infos: Sequence[TensorInfo], method: CompressionMethod, ranks: int, fair_share: float
) -> list[list[Piece]]:
    """Cut each large tensor that is over a rank's share of its group, as finely as leaves its bytes about the same."""
    share = sum(math.prod(info.shape) for info in infos) / ranks

    def finest(info: TensorInfo) -> list[Piece]:
        entries = math.prod(info.shape)
        if entries > share and entries >= _LARGE_ENTRIES and not method.whole_model:
            for count in range(min(ranks, info.shape[0]), 1, -1):
                pieces = _cut(info.name, info.shape, count)
                extra = _extra_bytes(method, info.shape, tuple(piece.shape for piece in pieces), info.dtype)
                if -_FEWER_BYTES <= extra <= _allowance(entries, fair_share):
                    return pieces
        return _cut(info.name, info.shape)

    return list(map(finest, infos))


class Owners:
    """Deals out the pieces of one group after another, so that the ranks have similar loads in each and in all.

    Args:
        ranks: Those of the machine.
        first: The rank that gets the heaviest load while all are equal. Engines that run in turn should differ in it.
    """

    def __init__(self, ranks: int, first: int) -> None:
        self._totals = {(first + offset) % ranks: 0 for offset in range(ranks)}

    def deal(self, tensors: Sequence[Sequence[Piece]], together: bool = False) -> list[list[Piece]]:
        """Each rank's pieces, of which no two are of one tensor. `together`: one rank gets them all."""
        hands: list[list[Piece]] = [[] for _ in self._totals]
        loads = [0] * len(hands)
        for pieces in sorted(tensors, key=lambda pieces: -math.prod(pieces[0].shape)):
            lightest = [0] if together else sorted(range(len(hands)), key=loads.__getitem__)
            for index, piece in zip(lightest, pieces, strict=False):
                hands[index].append(piece)
                loads[index] += math.prod(piece.shape)
        heaviest = sorted(range(len(hands)), key=loads.__getitem__, reverse=True)
        hand_of = dict(zip(sorted(self._totals, key=self._totals.__getitem__), heaviest, strict=True))
        for rank, index in hand_of.items():
            self._totals[rank] += loads[index]
        # Equal shapes side by side, for codecs that batch them.
        return [sorted(hands[hand_of[rank]], key=lambda piece: piece.shape) for rank in range(len(hands))]
