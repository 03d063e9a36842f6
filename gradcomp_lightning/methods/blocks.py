"""What the methods that code every entry, with a scale per block, have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from gradcomp_lightning.methods.balance import BalancedCodec, rows_share_blocks
from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import CodecContext, CodecStep, Gathered, Rounds, WireCodec
from gradcomp_lightning.ops import Grid, Layout, QuantizedWire, Shape, Source, accumulate, mix_seed, settle

# One or two bits delay an entry by a few steps, and add noise that some momentum smooths.
COARSE_MOMENTUM_LIMIT = 0.5


@dataclass(frozen=True)
class BlockMethod(CompressionMethod, abstract=True):
    """This is the base of the methods that quantize every entry, with a scale for each `block_size` entries."""

    block_size: int = field(default=128, kw_only=True)

    def validate(self) -> None:
        size = self.block_size
        self.require(32 <= size <= 4096 and size.bit_count() == 1, "block_size", "a power of two from 32 to 4096")

    def grid_codec(self, grid: Grid, shapes: Sequence[Shape], context: CodecContext) -> WireCodec:
        """Return the codec that rounds each block of tensors of these `shapes` to `grid`."""
        wire = QuantizedWire(Layout(shapes, self.block_size, context.device), grid)
        kind = RandomRoundingCodec if grid.random else BalancedCodec
        return kind(wire, grid.random, rows_share_blocks(shapes, self.block_size))


class RandomRoundingCodec(BalancedCodec):
    """An entry's noise follows from its place, so tensors that are to draw as if alone are rounded one by one."""

    wire: QuantizedWire

    @cached_property
    def _wires_alone(self) -> list[QuantizedWire]:
        layout = self.layout
        return [QuantizedWire(Layout([shape], layout.align, layout.device), self.wire.grid) for shape in layout.shapes]

    def run(self, step: CodecStep) -> Rounds:
        return self._run_apart(step) if len(step.context.tensor_seeds) > 1 else super().run(step)

    def _run_apart(self, step: CodecStep) -> Rounds:
        x, seeds = accumulate(step.source), mix_seed(step.shared_seeds, step.rank + 1)
        parts = x.split([wire.layout.size for wire in self._wires_alone])
        payloads = [
            wire.encode(Source.in_place(part), seed)
            for wire, part, seed in zip(self._wires_alone, parts, seeds, strict=True)
        ]
        settle(step.source, x)
        gathered = yield Gathered({name: torch.cat([each[name] for each in payloads]) for name in self.fields()})
        if step.wants_result:
            self.wire.decode(gathered, step.out)


def nearest_grid(bits: int) -> Grid:
    """Return the evenly spaced grid with the least error on gradients.

    Below 3 bits, a level for zero costs too much.
    """
    if bits == 1:
        return Grid("sign", bits)
    return Grid("gaussian" if bits == 2 else "nearest", bits)
