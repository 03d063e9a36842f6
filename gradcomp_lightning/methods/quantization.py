"""Uniform quantization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from gradcomp_lightning.methods.blocks import COARSE_MOMENTUM_LIMIT, BlockMethod, nearest_grid
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Rounds, Summed
from gradcomp_lightning.ops import Field, Grid, Layout, Payload, Shape, accumulate, settle
from gradcomp_lightning.ops.wire import split_evenly
from gradcomp_lightning.settings import one_of


@dataclass(frozen=True)
class Quantization(BlockMethod, name="quantization"):
    """Uniform quantization sends 1 to 8 bits per entry and a scale per block. With 16 bits it is an all-reduce in bf16.

    Args:
        bits: The bits per entry: 1 to 8, or 16.
        rounding: "nearest" has the least error. "stochastic" is unbiased, as in QSGD, and takes at most 8 bits.
        block_size: The number of entries that share a scale: a power of two from 32 to 4096.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor, Quantization
        >>> compressor = GradientCompressor(Quantization(bits=4))
        >>> packed = compressor.compress(torch.randn(1024))
        >>> round(packed.metadata.compression_ratio, 1)
        7.8

    References:
        Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and Encoding", 2017.
        https://arxiv.org/abs/1610.02132
    """

    bits: int = one_of({*range(1, 9), 16}, "a whole number from 1 to 8, or 16", default=4)
    rounding: Literal["nearest", "stochastic"] = "nearest"

    def validate(self) -> None:
        super().validate()
        self.require(self.bits != 16 or self.rounding == "nearest", "rounding", "nearest at 16 bits")

    @property
    def residual_decay(self) -> float:
        # Below 3 bits the error of unbiased rounding exceeds its input, so feeding it back would diverge.
        return 0.0 if self.bits == 16 or (self.rounding == "stochastic" and self.bits < 3) else 1.0

    @property
    def momentum_limit(self) -> float:
        return COARSE_MOMENTUM_LIMIT if self.bits < 3 else 1.0

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        if self.bits == 16:
            return HalfCodec(Layout(shapes, 1, context.device))
        grid = nearest_grid(self.bits) if self.rounding == "nearest" else Grid("stochastic", self.bits)
        return self.grid_codec(grid, shapes, context)


class HalfCodec(Codec):
    """This codec all-reduces in bf16. That has the range of fp32, so the sum cannot overflow where fp32 would not."""

    splits = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def split(self, payload: Payload) -> list[Payload]:
        return split_evenly(payload, self.layout)

    def fields(self) -> dict[str, Field]:
        return {"values": Field(torch.bfloat16, self.layout.size)}

    def run(self, step: CodecStep) -> Rounds:
        x = accumulate(step.source)
        values = x.bfloat16()
        settle(step.source, x.sub_(values))
        del x
        yield Summed("values", values)
        step.out.copy_(values)
