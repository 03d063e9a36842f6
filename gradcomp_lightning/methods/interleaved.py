"""The compressed reduce-scatter for lists of entries whose density differs from layer to layer, and from step to step.

Consecutive shards would get lists of very unequal length. So every W consecutive entries are dealt out to the W ranks,
starting at a rank that a hash picks, since a matrix's large entries often share a column. Each shard then has 1 / W of
every tensor, and about 1 / W of any list.
"""

import functools
import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.methods.base import share_out
from gradcomp_lightning.methods.codec import CodecStep, Gathered, Rounds, Scattered
from gradcomp_lightning.ops import Layout, Payload, Source, TopKWire, round_up
from gradcomp_lightning.ops.chunks import Chunks, starts_of
from gradcomp_lightning.ops.sparse import VALUE_BLOCK, scatter_mean

# The ranks pick different entries, so the way back lists this many times more. At 8 bits that takes a tenth more bytes.
_RETURNED, _RETURNED_BITS = 2.15, 8
SHARDED_BYTES = 1.05
"""The bytes of a list's two hops, over those of an all-reduce of its size."""
# A row has room for this many standard deviations above its expected length. What does not fit stays in the residual.
_SIGMAS = 3
_GOLDEN = 0x9E3779B1


class InterleavedShards:
    """A step is `take_own`, the codec's selection among the other entries, and `average`.

    An entry's place is its position in its shard.
    """

    def __init__(self, whole: Layout, rank: int, ranks: int) -> None:
        self.size, self.rank, self.ranks = whole.size, rank, ranks
        # Tensors differ in scale, so a place that two of them share is a piece of its own.
        edges = {edge for at in (*whole.offsets, whole.size) for edge in (at // ranks, -(-at // ranks))}
        self.layout = Layout([(stop - start,) for start, stop in itertools.pairwise(sorted(edges))], 1, whole.device)
        """A shard, in a piece for each tensor."""
        self._chunks = Chunks(self.layout)
        last = self._positions(torch.tensor(self.layout.size - 1, device="cpu"), rank)
        self._owned = self.layout.size - int(last >= self.size)
        self._returned: TopKWire | None = None

    @property
    def listed_share(self) -> float:
        """The share of a rank's entries that are in other ranks' shards."""
        return 1 - 1 / self.ranks

    @functools.cached_property
    def _sizes(self) -> Tensor:
        return self._chunks.table.edges.diff()

    @staticmethod
    def _turns(places: Tensor) -> Tensor:
        return (places * _GOLDEN).bitwise_right_shift_(16)

    def _positions(self, places: Tensor, owners: Tensor | int) -> Tensor:
        return self._turns(places).add_(owners).remainder_(self.ranks).add_(places, alpha=self.ranks)

    def _own_positions(self) -> Tensor:
        return self._positions(torch.arange(self._owned, device=self.layout.device), self.rank)

    def _chunk_starts(self, counts: Tensor, total: int) -> Tensor:
        """For the entries of all rows end to end, where each one's chunk starts."""
        starts = self._chunks.table.starts[:-1].repeat(self.ranks)
        return starts.repeat_interleave(counts.reshape(-1).long(), output_size=total)

    def take_own(self, x: Tensor) -> Tensor:
        """Take this rank's shard out of `x`. It needs no transfer, and holds the error of the way back."""
        positions = self._own_positions()
        own = pad(x.index_select(0, positions), (0, self.layout.size - self._owned))
        x.index_fill_(0, positions, 0)
        return own

    def put_own(self, flat: Tensor, own: Tensor) -> None:
        flat.index_copy_(0, self._own_positions(), own[: self._owned].to(flat.dtype))

    def average(self, positions: Tensor, values: Tensor, own: Tensor, longest: int, step: CodecStep) -> Rounds:
        """Leave the mean of the ranks' lists and own shards in `step.out`. No list has more than `longest` entries.

        The owner holds the error of the way back for all ranks, times their number, as in `CompressedReduceScatter`.
        """
        expected, residual = longest / (self.ranks - 1), step.source.residual
        rows = self._rows(positions, values, math.ceil(expected + _SIGMAS * expected**0.5), residual)
        del positions, values
        rows = yield Scattered(rows)

        mean = torch.empty_like(own)
        scatter_mean(mean, self._chunks, rows["indices"], rows["counts"], rows["values"])
        mean.add_(own, alpha=1 / self.ranks)
        wire = self._wire_back(math.ceil(_RETURNED * expected))
        received = starts_of(rows["counts"].sum(0))[self._chunks.table.firsts].diff()
        payload = wire.encode(Source.in_place(mean), counts=share_out(wire.total, self._sizes, received / self._sizes))
        if residual is not None:
            self.put_own(residual, mean.mul_(self.ranks))
        del rows, own, mean
        rows = yield Gathered(payload)
        if step.wants_result:
            self._decode(wire, rows, step.out)

    def _rows(self, positions: Tensor, values: Tensor, room: int, residual: Tensor | None) -> Payload:
        """A sparse payload for each owner, padded to `room` entries."""
        length, device, total = self.layout.size, self.layout.device, len(values)
        places = positions // self.ranks
        owners = (positions - self._turns(places)).remainder_(self.ranks)
        keys, order = places.add_(owners, alpha=length).sort()
        owners, values = owners[order], values[order]
        bounds = torch.arange(self.ranks, device=device)[:, None] * length + self._chunks.table.starts
        bounds = torch.searchsorted(keys, bounds)
        firsts = bounds[:, :1]
        if residual is not None:
            left_over = torch.arange(total, device=device).sub_(firsts[owners, 0]) >= room
            residual.index_add_(0, positions[order], (values * left_over).to(residual.dtype))
        indices = keys.sub_(owners, alpha=length).sub_(self._chunk_starts(bounds.diff(), total)).short()
        slots = firsts + torch.arange(room, device=device)
        return {
            "indices": pad(indices, (0, room))[slots],
            "counts": (bounds - firsts).clamp_max_(room).diff().short(),
            "values": pad(values, (0, room))[slots],
        }

    def _wire_back(self, wanted: int) -> TopKWire:
        sizes = self.layout.sizes
        total = min(round_up(wanted + len(sizes), VALUE_BLOCK), self.layout.size)
        if self._returned is None or self._returned.total != total:
            counts = [min(max(total - at, 0), size) for at, size in zip(self.layout.offsets, sizes, strict=True)]
            self._returned = TopKWire(self.layout, counts, _RETURNED_BITS)  # Each step shares out the total anew.
            self._returned.chunks = self._chunks
        return self._returned

    def _decode(self, wire: TopKWire, rows: Payload, out: Tensor) -> None:
        assert wire.quantizer is not None
        values = out.new_empty((self.ranks, wire.quantizer.layout.size), dtype=torch.float32)
        end_to_end = {name: rows[name].reshape(1, -1) for name in wire.quantizer.fields()}
        wire.quantizer.resized(values.numel()).decode(end_to_end, values.view(-1))
        places = self._chunk_starts(rows["counts"], self.ranks * wire.total).view(self.ranks, -1).add_(rows["indices"])
        positions = self._positions(places, torch.arange(self.ranks, device=out.device)[:, None])
        # A shard's last place may lie past the end. Its value is zero.
        positions = positions.view(-1).clamp_max_(self.size - 1)
        out.zero_().index_add_(0, positions, values[:, : wire.total].reshape(-1).to(out.dtype))


class ListingCodec:
    """The part of a codec that travels in `InterleavedShards` where the exchange asks for that."""

    layout: Layout
    _shards: InterleavedShards | None = None

    def shards_for(self, step: CodecStep) -> InterleavedShards | None:
        if not step.sharded:
            return None
        if self._shards is None or (self._shards.rank, self._shards.ranks) != (step.rank, step.ranks):
            self._shards = InterleavedShards(self.layout, step.rank, step.ranks)
        return self._shards
