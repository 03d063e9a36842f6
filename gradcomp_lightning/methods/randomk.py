"""Entries at positions that every rank derives alike."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod, kept_count, sparse_momentum_limit
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Rounds, average_at
from gradcomp_lightning.ops import Field, Layout, Payload, Shape, accumulate, mix_seed, settle, tiles
from gradcomp_lightning.ops.hashing import words_at
from gradcomp_lightning.ops.matrices import equal_runs
from gradcomp_lightning.ops.primitives import floor_divide, put, remainder, repeat

# Dividing by one size is faster than by a size for each entry, which pays for a run that draws this many entries.
_MANY = 2**13
# Other runs draw together, about this many entries at a time.
_MIXED_BATCH = 2**15


@dataclass(frozen=True)
class RandomK(CompressionMethod, name="randomk"):
    """Random-k sparsification sends ceil(k n) entries of each tensor, at positions that all ranks derive alike.

    The values are all-reduced with no indices. Without error feedback they are scaled by 1 / k, which is unbiased.

    Args:
        k: The fraction of entries that are sent: above 0 and at most 1.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor, RandomK
        >>> compressor = GradientCompressor(RandomK(k=0.1))
        >>> packed = compressor.compress(torch.randn(1000))
        >>> round(packed.metadata.compression_ratio, 1)
        10.0

    References:
        Stich et al., "Sparsified SGD with Memory", 2018.
        https://arxiv.org/abs/1809.07599
    """

    k: float = 0.1

    def validate(self) -> None:
        self.require(0 < self.k <= 1, "k", "a fraction above 0 and at most 1")

    @property
    def momentum_limit(self) -> float:
        return sparse_momentum_limit(self.k)

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        return RandomKCodec(Layout(shapes, 1, context.device), self.k)


def _draw(
    places: Tensor, size: Tensor | int, count: Tensor | int, seed: Tensor, shift: Tensor, offset: Tensor, out: Tensor
) -> None:
    """Draw an entry from the stretches at `places`, of the `count` that make up a tensor. All arguments broadcast."""
    pattern = remainder(words_at(seed, places), size // count).add_(floor_divide(places * size, count))
    torch.add(remainder(pattern + shift, size), offset, out=out)


class RandomKCodec(Codec):
    """This codec cuts each tensor into equal stretches, from a random start, and draws one entry from each.

    Every entry is equally likely to be drawn, none twice, and nothing has to be sorted.
    """

    splits = replays_seeds = True

    def __init__(self, layout: Layout, k: float) -> None:
        self.layout = layout
        self.drawn = Layout([(kept_count(k, size),) for size in layout.sizes], 1, layout.device)
        self._runs = equal_runs(layout.sizes)

    def fields(self) -> dict[str, Field]:
        return {"values": Field(torch.float32, self.drawn.size)}

    def split(self, payload: Payload) -> list[Payload]:
        return [{"values": values} for values in payload["values"].split(self.drawn.sizes)]

    @cached_property
    def _table(self) -> Tensor:
        """This has a column for each tensor, with the rows that `_positions` unpacks."""
        runs = [(run.start, place) for run in self._runs for place in range(len(run))]
        rows = self.layout.sizes, self.drawn.sizes, self.layout.offsets, self.drawn.offsets, *zip(*runs, strict=True)
        return torch.tensor(rows, device=self.layout.device)

    @cached_property
    def _batches(self) -> list[range]:
        """These tensors draw together: a run of one size that draws many entries, or neighbours that draw few."""

        def key(run: range) -> object:
            many = len(run) * self.drawn.sizes[run.start] >= _MANY
            return run if many else self.drawn.offsets[run.start] // _MIXED_BATCH

        batches = (list(runs) for _, runs in itertools.groupby(self._runs, key))
        return [range(runs[0].start, runs[-1].stop) for runs in batches]

    def _positions(self, step: CodecStep) -> Tensor:
        device, apart = self.layout.device, step.context.apart
        sizes, counts, offsets, starts, firsts, places_in_run = self._table
        # Tensors of one size share a seed and differ in their shifts, unless each is to draw as if alone.
        seeds = mix_seed(step.shared_seeds, 0 if apart else firsts)
        shifts = words_at(seeds, counts if apart else counts + places_in_run) % sizes
        positions = torch.empty(self.drawn.size, dtype=torch.int64, device=device)
        for batch in self._batches:
            chosen = slice(batch.start, batch.stop)
            if len(set(self.layout.sizes[chosen])) == 1:
                size, count = self.layout.sizes[batch.start], self.drawn.sizes[batch.start]
                seed, out = seeds[chosen, None] if apart else seeds[batch.start], self.drawn.rows(positions, batch)
                for start, stop in tiles.spans(count, device):
                    places = torch.arange(start, stop, device=device)
                    _draw(places, size, count, seed, shifts[chosen, None], offsets[chosen, None], out[:, start:stop])
            else:
                start, total = self.drawn.offsets[batch.start], sum(self.drawn.sizes[chosen])
                columns = torch.stack([starts, sizes, counts, seeds, shifts, offsets])[:, chosen]
                first, its_size, its_count, seed, shift, offset = repeat(columns, counts[chosen], total)
                places = torch.arange(start, start + total, device=device).sub_(first)
                _draw(places, its_size, its_count, seed, shift, offset, positions[start : start + total])
        return positions

    def run(self, step: CodecStep) -> Rounds:
        positions = self._positions(step)
        x = accumulate(step.source)
        values = x.index_select(0, positions)
        if step.source.residual is None:
            for run in self._runs:
                self.drawn.rows(values, run).mul_(self.layout.sizes[run.start] / self.drawn.sizes[run.start])
            x.index_add_(0, positions, values, alpha=-1)
        else:
            put(x, positions, x.new_zeros(()))
        settle(step.source, x)
        del x
        yield from average_at(positions, values, step)

    def replay(self, step: CodecStep) -> Rounds:
        return average_at(self._positions(step), step.out.new_empty(self.drawn.size), step)
