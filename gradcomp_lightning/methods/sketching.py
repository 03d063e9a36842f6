"""Count-Sketch with a second round for the heavy entries' exact values (Ivkin et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Rounds, Summed, average_at
from gradcomp_lightning.ops import Field, Layout, Payload, Shape, Sketch, Source, TopKWire, accumulate, settle
from gradcomp_lightning.ops.matrices import equal_runs
from gradcomp_lightning.ops.primitives import put


@dataclass(frozen=True)
class Sketching(CompressionMethod, name="sketching"):
    """The ranks all-reduce a Count-Sketch, find its heavy hitters, and all-reduce those entries' exact values.

    Args:
        sketch_size: The counters per tensor, over all rows. None gives one for every 8 entries.
        rows: The rows of the sketch, from 1 to 15. An entry's estimate is the median over them.
        heavy_ratio: The heavy hitters per counter: above 0 and at most 1.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor, Sketching
        >>> compressor = GradientCompressor(Sketching(sketch_size=300))
        >>> gradient = torch.randn(10_000)
        >>> gradient[42] = 1000.0
        >>> compressor.decompress(compressor.compress(gradient))[42].item()
        1000.0

    References:
        Ivkin et al., "Communication-efficient Distributed SGD with Sketching", 2019.
        https://arxiv.org/abs/1903.04488
    """

    sketch_size: int | None = None
    rows: int = 3
    heavy_ratio: float = 0.5

    def validate(self) -> None:
        self.require(1 <= self.rows <= 15, "rows", "from 1 to 15")
        enough = self.sketch_size is None or self.sketch_size >= self.rows
        self.require(enough, "sketch_size", f"at least the number of rows ({self.rows}), or none")
        self.require(0 < self.heavy_ratio <= 1, "heavy_ratio", "above 0 and at most 1")

    @property
    def momentum_limit(self) -> float:
        return 0.0

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        return SketchCodec(Layout(shapes, 1, context.device), self)


class SketchCodec(Codec):
    """This codec all-reduces a sketch of each tensor, and then the values at the positions that the sketches show."""

    splits = replays_seeds = True

    def __init__(self, layout: Layout, method: Sketching) -> None:
        self.layout = layout
        self.rows = method.rows
        sizes = layout.sizes
        counters = [self.rows * max(1, (method.sketch_size or size // 8) // self.rows) for size in sizes]
        heavy = [min(max(1, int(method.heavy_ratio * c)), n) for c, n in zip(counters, sizes, strict=True)]
        self.counters = Layout([(count,) for count in counters], 1, layout.device)
        self.selector = TopKWire(layout, heavy)

    def fields(self) -> dict[str, Field]:
        return {"sketch": Field(torch.float32, self.counters.size), "values": Field(torch.float32, self.selector.total)}

    def split(self, payload: Payload) -> list[Payload]:
        parts = payload["sketch"].split(self.counters.sizes), payload["values"].split(self.selector.counts)
        return [{"sketch": sketch, "values": values} for sketch, values in zip(*parts, strict=True)]

    def _parts(self, step: CodecStep, counters: Tensor) -> list[tuple[range, Sketch, Tensor]]:
        """Return each run of tensors of one size, their hashes, and their tables in `counters`."""
        parts, seeds = [], step.shared_seeds
        for run in equal_runs(self.layout.sizes):
            tables = self.counters.rows(counters, run).unflatten(1, (self.rows, -1))
            own = seeds[run.start : run.stop] if step.context.apart else seeds
            parts.append((run, Sketch(own, self.layout.sizes[run.start], *tables.shape[1:]), tables))
        return parts

    def _find_heavy(self, parts: list[tuple[range, Sketch, Tensor]]) -> Tensor:
        estimates = torch.empty(self.layout.size, dtype=torch.float32, device=self.layout.device)
        for run, sketch, tables in parts:
            sketch.estimate(tables, self.layout.rows(estimates, run))
        return self.selector.select(Source.already_loaded(estimates)).positions

    def run(self, step: CodecStep) -> Rounds:
        x = accumulate(step.source)
        counters = self.counters.zeros()
        parts = self._parts(step, counters)
        for run, sketch, tables in parts:
            sketch.add(self.layout.rows(x, run), tables)
        yield Summed("sketch", counters)

        positions = self._find_heavy(parts)
        values = x.index_select(0, positions)
        put(x, positions, x.new_zeros(()))
        settle(step.source, x)
        del x
        yield from average_at(positions, values, step)

    def replay(self, step: CodecStep) -> Rounds:
        counters = self.counters.zeros()
        yield Summed("sketch", counters)
        positions = self._find_heavy(self._parts(step, counters))
        yield from average_at(positions, counters.new_empty(positions.shape), step)
