"""Entries at positions that every rank derives alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod, kept_count, sparse_momentum_limit
from gradcomp_lightning.methods.batches import equal_runs
from gradcomp_lightning.methods.codec import Codec, Rounds, Site, Step, Summed
from gradcomp_lightning.ops import Field, Layout, Shape, accumulate, mix_seed, settle
from gradcomp_lightning.ops.hashing import random_words


@dataclass(frozen=True)
class RandomK(CompressionMethod, name="randomk"):
    """ceil(k n) entries of each tensor, summed with no indices. Without error feedback they are scaled by 1 / k."""

    k: float = 0.1

    def validate(self) -> None:
        self.require(0 < self.k <= 1, "k", "a fraction above 0 and at most 1")

    @property
    def momentum_limit(self) -> float:
        return sparse_momentum_limit(self.k)

    def codec(self, shapes: Sequence[Shape], site: Site) -> Codec:
        return RandomKCodec(Layout(shapes, 1, site.device), self.k)


class RandomKCodec(Codec):
    """Cuts each tensor into as many stretches as it sends entries, from a random start, and draws one from each.

    Every entry is equally likely to be drawn, none twice, and nothing has to be sorted.
    """

    def __init__(self, layout: Layout, k: float) -> None:
        self.layout = layout
        self.runs = [(run, kept_count(k, layout.sizes[run.start])) for run in equal_runs(layout.sizes)]

    def fields(self) -> dict[str, Field]:
        return {"values": Field(torch.float32, sum(len(run) * count for run, count in self.runs))}

    def _positions(self, run: range, count: int, seed: Tensor) -> Tensor:
        size, device = self.layout.sizes[run.start], self.layout.device
        draws = random_words(mix_seed(seed, run.start), count + len(run))
        pattern = torch.arange(count, device=device).mul_(size).div_(count, rounding_mode="floor")
        positions = pattern.add_(draws[:count] % (size // count)) + (draws[count:, None] % size)
        return positions.remainder_(size)

    def _rows(self, flat: Tensor, run: range) -> Tensor:
        start, size = self.layout.offsets[run.start], self.layout.sizes[run.start]
        return flat[start : start + len(run) * size].view(len(run), size)

    def run(self, step: Step) -> Rounds:
        x = accumulate(step.source)
        positions, parts = [], []
        for run, count in self.runs:
            rows, chosen = self._rows(x, run), self._positions(run, count, step.shared_seed)
            part = rows.gather(1, chosen)
            if step.source.residual is None:
                part.mul_(rows.shape[1] / count)
            rows.scatter_add_(1, chosen, -part)
            positions.append(chosen)
            parts.append(part.view(-1))
        settle(step.source, x)
        values = torch.cat(parts)
        del x, rows, parts
        yield Summed("values", values)
        step.out.zero_()
        for (run, _), chosen, part in zip(
            self.runs, positions, values.split([p.numel() for p in positions]), strict=True
        ):
            self._rows(step.out, run).scatter_(1, chosen, part.view(chosen.shape))
