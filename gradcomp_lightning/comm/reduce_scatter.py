"""A compressed all-reduce whose traffic does not grow with the ranks, as in 1-bit Adam (arxiv.org/abs/2102.02888).

A payload is cut into one shard per rank, all of the same size. These shards have nothing to do with FSDP's.
"""

import itertools
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.methods.blocks import nearest_grid
from gradcomp_lightning.ops import (
    BinnedWire,
    Layout,
    Payload,
    QuantizedWire,
    Source,
    TopKWire,
    Wire,
    mix_seed,
    round_up,
)
from gradcomp_lightning.ops.grid import value_grid
from gradcomp_lightning.ops.sparse import VALUE_BLOCK

# The ranks pick different entries, so the mean of their picks needs a longer list than each of them sent. It gets this
# many times the bytes, and values of at most this many bits.
_GATHERED_BYTES, _GATHERED_BITS = 1.1, 8


class ShardedFormat(ABC):
    """A payload format that is cut into a row of each field per shard."""

    whole: Wire
    shard: Wire
    """The format of this rank's shard. Its payload is the start of a row."""
    widths: dict[str, int]
    """The length of each field's rows."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    @property
    def row_bytes(self) -> int:
        return sum(round_up(self.widths[name] * f.dtype.itemsize, 16) for name, f in self.whole.fields().items())

    @abstractmethod
    def split(self, payload: Payload) -> Payload:
        """A payload of `whole` as rows."""

    @abstractmethod
    def join(self, rows: Payload) -> Payload:
        """The inverse of `split`."""


def _pieces(layout: Layout, start: int, stop: int) -> list[tuple[int, int]]:
    """The index of each tensor with entries from `start` to `stop`, and how many it has there."""
    sizes = (min(at + size, stop) - max(at, start) for at, size in zip(layout.offsets, layout.sizes, strict=True))
    return [(index, size) for index, size in enumerate(sizes) if size > 0]


class ShardedBlocks(ShardedFormat):
    """For formats that code each unit on its own. The last rows are filled up with zero bytes."""

    def __init__(self, wire: Wire, unit: int, rank: int, ranks: int) -> None:
        super().__init__(ranks)
        layout, units = wire.layout, wire.layout.size // unit
        share = -(-units // ranks)
        self.span = slice(min(rank * share, units) * unit, min((rank + 1) * share, units) * unit)
        self.whole, self.shard = wire, self._resized(wire, max(self.span.stop - self.span.start, unit))
        if pieces := _pieces(layout, self.span.start, self.span.stop):  # Padding must not count toward a scale.
            self.shard.layout = Layout([(size,) for _, size in pieces], layout.align, layout.device)
        self.widths = {name: (field.length or 0) // units * share for name, field in wire.fields().items()}

    def _resized(self, wire: Wire, size: int) -> Wire:
        return wire.resized(size)

    def split(self, payload: Payload) -> Payload:
        return {n: pad(t, (0, self.ranks * self.widths[n] - len(t))).view(self.ranks, -1) for n, t in payload.items()}

    def join(self, rows: Payload) -> Payload:
        return {name: rows[name].reshape(-1)[: field.length] for name, field in self.whole.fields().items()}


class ShardedBins(ShardedBlocks):
    """Every row has the sender's bin centres. It serves only the way to the owners."""

    def __init__(self, wire: BinnedWire, rank: int, ranks: int) -> None:
        self._num_bins = wire.num_bins
        super().__init__(wire, wire.layout.align, rank, ranks)
        self.widths["centres"] = wire.num_bins

    def _resized(self, wire: Wire, size: int) -> Wire:
        return BinnedWire(Layout([(size,)], wire.layout.align, wire.layout.device), self._num_bins)

    def split(self, payload: Payload) -> Payload:
        return super().split({**payload, "centres": payload["centres"].repeat(self.ranks)})


class ShardedTopK(ShardedFormat):
    """Top-k of each tensor's part of each shard, with the same total in every shard."""

    def __init__(
        self, sizes: list[list[int]], counts: list[list[int]], bits: int | None, rank: int, device: torch.device
    ) -> None:
        super().__init__(len(sizes))

        def top_k(shards: slice) -> TopKWire:
            layout = Layout([(size,) for size in itertools.chain(*sizes[shards])], 1, device)
            return TopKWire(layout, list(itertools.chain(*counts[shards])), bits)

        self.whole = whole = top_k(slice(None))
        self.shard = top_k(slice(rank, rank + 1))
        per_piece = iter(whole.chunks.per_tensor)
        chunks = torch.tensor([sum(itertools.islice(per_piece, len(shard))) for shard in sizes], device="cpu")
        self.widths = {name: field.length or 0 for name, field in self.shard.fields().items()}
        self.widths["counts"] = int(chunks.max())
        used = torch.arange(self.widths["counts"], device="cpu") < chunks[:, None]
        self._places = used.view(-1).nonzero()[:, 0].to(device)

    def split(self, payload: Payload) -> Payload:
        counts = payload["counts"].new_zeros(self.ranks * self.widths["counts"])
        payload = {**payload, "counts": counts.index_copy_(0, self._places, payload["counts"])}
        return {name: tensor.view(self.ranks, -1) for name, tensor in payload.items()}

    def join(self, rows: Payload) -> Payload:
        payload = {name: tensor.reshape(-1) for name, tensor in rows.items()}
        return {**payload, "counts": payload["counts"][self._places]}


def _shard_top_k(wire: TopKWire, bounds: list[int], rank: int, bits: int | None, growth: float) -> ShardedTopK | None:
    """With values of `bits`, in `growth` times the bytes of `wire`. None if a shard is too short for so many."""
    layout, budget = wire.layout, growth * (16 + (wire.bits or 32)) / (16 + (bits or 32))
    shards = [_pieces(layout, start, stop) for start, stop in itertools.pairwise(bounds)]
    sizes = [[size for _, size in shard] for shard in shards]
    counts = [[min(math.ceil(budget * wire.counts[i] * n / layout.sizes[i]), n) for i, n in shard] for shard in shards]
    total = round_up(max(map(sum, counts)), VALUE_BLOCK if value_grid(bits) else 1)
    if total > min(map(sum, sizes)):
        return None
    for room, kept in zip(sizes, counts, strict=True):
        spare = total - sum(kept)
        for index in sorted(range(len(room)), key=room.__getitem__, reverse=True):
            extra = min(spare, room[index] - kept[index])
            kept[index] += extra
            spare -= extra
    return ShardedTopK(sizes, counts, bits, rank, layout.device)


class CompressedReduceScatter:
    """A compressed all-to-all, the mean of this rank's shard, its recompression, and an all-gather.

    Args:
        scattered: The format in which each shard goes to its owner.
        gathered: The format in which the means come back.
        span: The entries of this rank's shard.
    """

    def __init__(self, scattered: ShardedFormat, gathered: ShardedFormat, span: slice) -> None:
        self.scattered, self.gathered, self.span = scattered, gathered, span

    def scatter(self, source: Source, seed: Tensor | None) -> Payload:
        """Encode `source`, as a row for each owner."""
        return self.scattered.split(self.scattered.whole.encode(source, seed))

    def reduce(self, rows: Payload, residual: Tensor | None, seed: Tensor | None) -> Payload:
        """Encode the mean of the rows that all ranks sent for our shard.

        What our own payload left out of this shard needs no transfer, so it joins the mean. The new rounding error
        belongs to all ranks together; the owner holds it for them, times their number, so that the mean residual
        stays right.
        """
        shard, ranks = self.scattered.shard, self.scattered.ranks
        mean = torch.empty(shard.layout.size, dtype=torch.float32, device=shard.layout.device)
        shard.decode({name: rows[name][:, : field.length] for name, field in shard.fields().items()}, mean)
        shard_residual = residual[self.span] if residual is not None and self.span.stop > self.span.start else None
        payload = self.gathered.shard.encode(
            Source(mean, shard_residual, 1 / ranks), None if seed is None else mix_seed(seed, 1)
        )
        if shard_residual is not None:
            shard_residual.mul_(ranks)
        return {name: pad(tensor, (0, self.gathered.widths[name] - len(tensor))) for name, tensor in payload.items()}

    def decode(self, rows: Payload, out: Tensor) -> None:
        """Fill `out` from every owner's row."""
        self.gathered.whole.decode({name: tensor[None] for name, tensor in self.gathered.join(rows).items()}, out)


def plan_reduce_scatter(wire: Wire, rank: int, ranks: int) -> CompressedReduceScatter | None:
    """None if the format cannot be cut into that many shards."""
    if wire.unit is not None:
        sharded = ShardedBlocks(wire, wire.unit, rank, ranks)
        if isinstance(wire, QuantizedWire) and wire.mean_grid != wire.grid:
            finer = QuantizedWire(wire.layout, wire.mean_grid)
            return CompressedReduceScatter(sharded, ShardedBlocks(finer, wire.unit, rank, ranks), sharded.span)
        return CompressedReduceScatter(sharded, sharded, sharded.span)
    if isinstance(wire, BinnedWire):
        # The means come back on an even grid, which all shards share, so that one op decodes them.
        even = QuantizedWire(wire.layout, nearest_grid(wire.bits))
        binned = ShardedBins(wire, rank, ranks)
        return CompressedReduceScatter(binned, ShardedBlocks(even, wire.layout.align, rank, ranks), binned.span)
    if not isinstance(wire, TopKWire):
        return None
    bounds = [*(index * wire.layout.size // ranks // 16 * 16 for index in range(ranks)), wire.layout.size]
    scattered = _shard_top_k(wire, bounds, rank, wire.bits, 1)
    if scattered is None:
        return None
    gathered = _shard_top_k(wire, bounds, rank, min(wire.bits or 32, _GATHERED_BITS), _GATHERED_BYTES)
    return CompressedReduceScatter(scattered, gathered or scattered, slice(bounds[rank], bounds[rank + 1]))
