"""Count-Sketch with a second round for the heavy entries' exact values (Ivkin et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import Codec, Rounds, Site, Step, Summed
from gradcomp_lightning.ops import (
    Field,
    Layout,
    Shape,
    Source,
    TopKWire,
    accumulate,
    settle,
    sketch_add,
    sketch_estimate,
)


@dataclass(frozen=True)
class Sketching(CompressionMethod, name="sketching"):
    """The ranks sum their sketches, find the heavy entries by the median estimate, and sum those entries' values."""

    sketch_size: int | None = None
    """Counters per tensor. None: one for every 8 entries."""
    rows: int = 3
    heavy_ratio: float = 0.5
    """Heavy entries per counter."""

    def validate(self) -> None:
        self.require(1 <= self.rows <= 15, "rows", "from 1 to 15")
        enough = self.sketch_size is None or self.sketch_size >= self.rows
        self.require(enough, "sketch_size", f"at least the number of rows ({self.rows}), or none")
        self.require(0 < self.heavy_ratio <= 1, "heavy_ratio", "above 0 and at most 1")

    @property
    def momentum_limit(self) -> float:
        return 0.0

    def codec(self, shapes: Sequence[Shape], site: Site) -> Codec:
        return SketchCodec(Layout(shapes, 1, site.device), self)


class SketchCodec(Codec):
    def __init__(self, layout: Layout, method: Sketching) -> None:
        self.layout, self.rows = layout, method.rows
        sizes = layout.sizes
        self.counters = [self.rows * max(1, (method.sketch_size or size // 8) // self.rows) for size in sizes]
        heavy = [min(max(1, int(method.heavy_ratio * c)), n) for c, n in zip(self.counters, sizes, strict=True)]
        self.selector = TopKWire(layout, heavy)

    def fields(self) -> dict[str, Field]:
        return {"sketch": Field(torch.float32, sum(self.counters)), "values": Field(torch.float32, self.selector.total)}

    def _tables(self, sketch: Tensor) -> list[Tensor]:
        return [part.view(self.rows, -1) for part in sketch.split(self.counters)]

    def run(self, step: Step) -> Rounds:
        x, sizes = accumulate(step.source), self.layout.sizes
        sketch = x.new_zeros(sum(self.counters))
        for part, table in zip(x.split(sizes), self._tables(sketch), strict=True):
            sketch_add(part, table, step.shared_seed)
        yield Summed("sketch", sketch)

        estimates = torch.empty_like(x)
        for part, table in zip(estimates.split(sizes), self._tables(sketch), strict=True):
            sketch_estimate(table, step.shared_seed, part)
        heavy = self.selector.encode(Source(estimates))
        positions = self.selector.chunks.positions(heavy["indices"], heavy["counts"])
        values = x[positions]
        settle(step.source, x.index_fill_(0, positions, 0))
        del x, estimates, part
        yield Summed("values", values)
        step.out.zero_().index_copy_(0, positions, values)
