"""What the methods that code every entry, with a scale per block, have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradcomp_lightning.methods.balance import BalancedCodec, rows_share_blocks
from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import CodecContext, CodecStep, Packed, WireCodec
from gradcomp_lightning.ops import Grid, Layout, QuantizedWire, Shape, mix_seed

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
        return kind(wire, balances_rows=rows_share_blocks(shapes, self.block_size))


class RandomRoundingCodec(BalancedCodec):
    """Tensors that are to draw as if alone each bring their own seed."""

    def message(self, step: CodecStep) -> Packed:
        seed = mix_seed(step.shared_seeds, step.rank + 1) if step.context.apart else step.rank_seed
        return super().message(step)._replace(seed=seed)


def nearest_grid(bits: int) -> Grid:
    """Return the evenly spaced grid with the least error on gradients.

    Below 3 bits, a level for zero costs too much.
    """
    if bits == 1:
        return Grid("sign", bits)
    return Grid("gaussian" if bits == 2 else "nearest", bits)
