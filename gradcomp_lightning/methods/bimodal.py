"""Bins fitted to the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gradcomp_lightning.methods.balance import BalancedCodec, rows_share_blocks
from gradcomp_lightning.methods.blocks import COARSE_MOMENTUM_LIMIT, BlockMethod
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Packed
from gradcomp_lightning.ops import BinnedWire, Layout, Shape


@dataclass(frozen=True)
class BimodalQuant(BlockMethod, name="bimodal"):
    """Lloyd-Max quantization sends a bin number per entry, and bin centres that are fitted to the data in each step.

    Each block is divided by its RMS first. Fitted bins gain most over even ones where the values have several peaks.

    Args:
        num_bins: The number of bins, from 2 to 256. An entry takes ceil(log2(num_bins)) bits.
        block_size: The number of entries that share a scale: a power of two from 32 to 4096.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import BimodalQuant, GradientCompressor
        >>> compressor = GradientCompressor(BimodalQuant(num_bins=2))
        >>> packed = compressor.compress(torch.tensor([1.0, -3.0] * 64))
        >>> compressor.decompress(packed)[:2].round().tolist()
        [1.0, -3.0]
    """

    num_bins: int = 16

    def validate(self) -> None:
        super().validate()
        self.require(2 <= self.num_bins <= 256, "num_bins", "from 2 to 256")

    @property
    def momentum_limit(self) -> float:
        return COARSE_MOMENTUM_LIMIT if self.num_bins < 8 else 1.0

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        wire = BinnedWire(Layout(shapes, self.block_size, context.device), self.num_bins)
        return BinnedCodec(wire, balances_rows=rows_share_blocks(shapes, self.block_size))


class BinnedCodec(BalancedCodec):
    """A group shares its centres, unless its tensors are to be treated as if each were alone."""

    wire: BinnedWire

    @cached_property
    def _apart(self) -> BinnedWire:
        return BinnedWire(self.layout, self.wire.num_bins, apart=True)

    def message(self, step: CodecStep) -> Packed:
        message = super().message(step)
        return message._replace(wire=self._apart) if step.context.apart else message
