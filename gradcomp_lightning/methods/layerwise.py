"""Top-k under one budget for the whole model."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.methods.balance import with_balanced_rows
from gradcomp_lightning.methods.base import CompressionMethod, kept_count, share_out, sparse_momentum_limit
from gradcomp_lightning.methods.codec import (
    Codec,
    CodecContext,
    CodecStep,
    Gathered,
    Message,
    Rounds,
    Summed,
    WireCodec,
)
from gradcomp_lightning.methods.interleaved import InterleavedShards, ListingCodec
from gradcomp_lightning.methods.topk import TopK
from gradcomp_lightning.ops import Field, Layout, Shape, TopKWire, accumulated
from gradcomp_lightning.ops.primitives import norms
from gradcomp_lightning.ops.selection import select_largest


@dataclass(frozen=True)
class LayerwiseAdaptive(CompressionMethod, name="layerwise"):
    """This is top-k under one budget for the whole model, of which layers with larger gradients get more.

    Args:
        base_ratio: The fraction of all entries that are sent: above 0 and at most 1.
        sensitivity: A layer's density is proportional to its RMS to this power, from 0 to 4. With 0, all layers have
            the same density.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor, LayerwiseAdaptive
        >>> compressor = GradientCompressor(LayerwiseAdaptive(base_ratio=0.1, sensitivity=0.5))
        >>> payloads = compressor.compress_all({"small": torch.ones(500), "large": 16 * torch.ones(500)})
        >>> {name: len(packed.data["values"]) for name, packed in payloads.items()}
        {'small': 21, 'large': 79}
    """

    base_ratio: float = 0.05
    sensitivity: float = 0.5

    alias_of_k = "base_ratio"
    whole_model = True

    def validate(self) -> None:
        self.require(0 < self.base_ratio <= 1, "base_ratio", "a fraction above 0 and at most 1")
        self.require(0 <= self.sensitivity <= 4, "sensitivity", "from 0 to 4")

    @property
    def momentum_limit(self) -> float:
        return sparse_momentum_limit(self.base_ratio)

    def for_tensor(self, shape: Shape, dtype: torch.dtype) -> CompressionMethod | None:
        return self if TopK(self.base_ratio).for_tensor(shape, dtype) else None

    def expected_bytes(self, shape: Shape) -> int:
        return TopK(self.base_ratio).expected_bytes(shape)

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        return LayerwiseCodec(Layout(shapes, 1, context.device), self)


class LayerwiseCodec(ListingCodec, WireCodec):
    """One small round averages the layers' mean squares, from which all ranks derive the same shares of the budget."""

    wire: TopKWire
    balances_rows = True

    def __init__(self, layout: Layout, method: LayerwiseAdaptive) -> None:
        self.budget = max(kept_count(method.base_ratio, layout.size), len(layout.sizes))
        self.sensitivity = method.sensitivity
        sizes = torch.tensor(layout.sizes, device="cpu")
        uniform = share_out(self.budget, sizes, torch.ones_like(sizes))
        super().__init__(TopKWire(layout, uniform.tolist()))

    @cached_property
    def _sizes(self) -> Tensor:
        return torch.tensor(self.layout.sizes, device=self.layout.device)

    def fields(self) -> dict[str, Field]:
        fields = self.wire.fields()
        return {name: field if name == "counts" else field._replace(length=None) for name, field in fields.items()}

    def run(self, step: CodecStep) -> Rounds:
        return with_balanced_rows(self.layout, step, self._select)

    def _shares(self, x: Tensor, budget: int) -> Generator[Message, Any, Tensor]:
        if len(self.layout.sizes) == 1:
            return torch.full_like(self._sizes, budget)
        mean_squares = norms(x.split(self.layout.sizes)).square_().div_(self._sizes)
        yield Summed("energies", mean_squares)
        return share_out(budget, self._sizes, mean_squares.pow(self.sensitivity / 2))

    def _select(self, step: CodecStep) -> Rounds:
        if shards := self.shards_for(step):
            yield from self._select_for_shards(step, shards)
            return
        with accumulated(step.source) as source:
            payload = self.wire.encode(source, counts=(yield from self._shares(source.values, self.budget)))
        del source
        gathered = yield Gathered(payload)
        if step.wants_result:
            self.wire.decode(gathered, step.out)

    def _select_for_shards(self, step: CodecStep, shards: InterleavedShards) -> Rounds:
        budget = max(math.ceil(self.budget * shards.listed_share), len(self.layout.sizes))
        with accumulated(step.source) as source:
            own = shards.take_own(source.values)
            counts = yield from self._shares(source.values, budget)
            chosen = select_largest(source, self.wire.chunks, counts, budget)
        rounds = shards.average(chosen.positions, chosen.values, own, budget, step)
        del source, chosen, own  # The rounds free them as early as they can.
        yield from rounds
