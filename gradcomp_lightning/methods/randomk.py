"""Entries at positions that every rank derives alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod, kept_count, sparse_momentum_limit
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Rounds, average_at
from gradcomp_lightning.ops import Field, Layout, Payload, Shape, accumulate, mix_seed, settle, tiles
from gradcomp_lightning.ops.hashing import random_words
from gradcomp_lightning.ops.matrices import equal_runs
from gradcomp_lightning.ops.primitives import floor_divide, put, remainder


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


class RandomKCodec(Codec):
    """This codec cuts each tensor into equal stretches, from a random start, and draws one entry from each.

    Every entry is equally likely to be drawn, none twice, and nothing has to be sorted.
    """

    splits = replays_seeds = True

    def __init__(self, layout: Layout, k: float) -> None:
        self.layout = layout
        self.drawn = Layout([(kept_count(k, size),) for size in layout.sizes], 1, layout.device)

    def fields(self) -> dict[str, Field]:
        return {"values": Field(torch.float32, self.drawn.size)}

    def split(self, payload: Payload) -> list[Payload]:
        return [{"values": values} for values in payload["values"].split(self.drawn.sizes)]

    def _positions(self, step: CodecStep) -> Tensor:
        device = self.layout.device
        positions = torch.empty(self.drawn.size, dtype=torch.int64, device=device)
        for run, seed, first in step.seeded_runs(self.layout.sizes):
            size, offset = self.layout.sizes[run.start], self.layout.offsets[run.start]
            count, part, run_seed = self.drawn.sizes[run.start], self.drawn.rows(positions, run), mix_seed(seed, first)
            shifts = random_words(run_seed, len(run), skipped=count)[:, None] % size
            offsets = torch.arange(offset, offset + len(run) * size, size, device=device)[:, None]
            for start, stop in tiles.spans(count, device):
                pattern = floor_divide(torch.arange(start * size, stop * size, size, device=device), count)
                pattern.add_(remainder(random_words(run_seed, stop - start, skipped=start), size // count))
                torch.add(remainder(pattern + shifts, size), offsets, out=part[:, start:stop])
        return positions

    def run(self, step: CodecStep) -> Rounds:
        positions = self._positions(step)
        x = accumulate(step.source)
        values = x.index_select(0, positions)
        if step.source.residual is None:
            for run in equal_runs(self.layout.sizes):
                self.drawn.rows(values, run).mul_(self.layout.sizes[run.start] / self.drawn.sizes[run.start])
            x.index_add_(0, positions, values, alpha=-1)
        else:
            put(x, positions, x.new_zeros(()))
        settle(step.source, x)
        del x
        yield from average_at(positions, values, step)

    def replay(self, step: CodecStep) -> Rounds:
        return average_at(self._positions(step), step.out.new_empty(self.drawn.size), step)
