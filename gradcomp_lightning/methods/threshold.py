"""The entries that reach a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.methods.balance import with_balanced_rows
from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import (
    Codec,
    CodecContext,
    CodecStep,
    Gathered,
    Packed,
    Rounds,
    Summed,
    check_fields,
)
from gradcomp_lightning.methods.interleaved import SHARDED_BYTES, ListingCodec
from gradcomp_lightning.ops import Field, Layout, Payload, Shape, Source, ThresholdWire, accumulated
from gradcomp_lightning.ops.primitives import norms

_RMS_MULTIPLE = 2.0
# In a smaller tensor, the counts could cost more than is saved.
_SMALLEST = 32


@dataclass(frozen=True)
class Threshold(CompressionMethod, name="threshold"):
    """Threshold sparsification sends every entry whose magnitude reaches a threshold.

    The payload's size depends on the data, so the host waits for the GPU in each step.

    Args:
        threshold: The smallest magnitude that is sent, in unscaled units. None means twice each tensor's RMS, which
            suits any scale.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor, Threshold
        >>> compressor = GradientCompressor(Threshold(97.0))
        >>> compressor.compress(torch.arange(100.0)).data["values"].tolist()
        [97.0, 98.0, 99.0]
    """

    threshold: float | None = None

    def validate(self) -> None:
        self.require(self.threshold is None or self.threshold >= 0, "threshold", "at least 0, or none")

    @property
    def momentum_limit(self) -> float:
        return 1.0 if self.threshold == 0 else 0.0

    def for_tensor(self, shape: Shape, dtype: torch.dtype) -> CompressionMethod | None:
        return super().for_tensor(shape, dtype) if math.prod(shape) >= _SMALLEST else None

    def expected_bytes(self, shape: Shape) -> int:
        listed = math.erfc(_RMS_MULTIPLE / math.sqrt(2)) * math.prod(shape)  # So many of a normal distribution pass.
        return super().expected_bytes(shape) + _list_bytes(round(listed), 0)

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        return ThresholdCodec(Layout(shapes, 1, context.device), self.threshold)


def _list_bytes(entries: int, chunks: int) -> int:
    """An entry takes an int16 index and an fp32 value, and a chunk an int16 count."""
    return 6 * entries + 2 * chunks


class ThresholdCodec(ListingCodec, Codec):
    """Ranks first tell each other how many entries pass. If a list of them would be no smaller, they go dense."""

    splits = True

    def __init__(self, layout: Layout, threshold: float | None) -> None:
        self.layout = layout
        self.threshold = threshold
        self.wire = ThresholdWire(layout)
        self.balances_rows = threshold is None

    def fields(self) -> dict[str, Field]:
        return {"total": Field(torch.int64, 1), **self.wire.fields()}

    def _goes_dense(self, total: int, weight: float = 1.0) -> bool:
        """`weight` is what a byte of a list costs on the link, against one of an all-reduce."""
        return weight * _list_bytes(total, self.wire.chunks.count) >= 4 * self.layout.size

    @cached_property
    def _levels(self) -> Tensor:
        """Return each tensor's threshold, or what its norm is multiplied by to give that."""
        levels = [_RMS_MULTIPLE / size**0.5 if self.threshold is None else self.threshold for size in self.layout.sizes]
        return torch.tensor(levels, dtype=torch.float32, device=self.layout.device)

    def run(self, step: CodecStep) -> Rounds:
        return with_balanced_rows(self.layout, step, self._select)

    def _select(self, step: CodecStep) -> Rounds:
        # A threshold of zero loses nothing, and the way back from the shards would.
        shards = self.shards_for(step) if self.threshold != 0 else None
        with accumulated(step.source) as source:
            own = shards.take_own(source.values) if shards else None
            thresholds = self._levels
            if self.threshold is None:
                thresholds = norms(source.values.split(self.layout.sizes)).mul_(thresholds)
                thresholds = thresholds.div_(shards.listed_share**0.5) if shards else thresholds
            payload = self.wire.encode_above(source, thresholds)
        del source

        count = len(payload["values"])
        totals = yield Gathered({"total": step.number.new_full((1,), count)})
        longest = int(totals["total"].max())
        if self._goes_dense(longest, SHARDED_BYTES / shards.listed_share if shards else max(step.ranks / 2, 1)):
            values = self.layout.zeros()
            if shards and own is not None:
                shards.put_own(values, own)
            values.index_copy_(0, self._positions(payload), payload["values"])
            yield Summed("values", values)
            step.out.copy_(values)
        elif shards and own is not None:
            yield from shards.average(self._positions(payload), payload["values"], own, longest, step)
        else:
            for name in ("indices", "values"):
                payload[name] = pad(payload[name], (0, longest - count))
            gathered = yield Gathered(payload)
            if step.wants_result:
                self.wire.decode(gathered, step.out)

    def _positions(self, payload: Payload) -> Tensor:
        return self.wire.chunks.positions(payload["indices"], payload["counts"])

    def replay(self, step: CodecStep) -> Rounds:
        totals = yield Gathered({"total": step.number})
        if self._goes_dense(int(totals["total"].sum())):
            yield Summed("values", step.out)
        else:
            yield Packed(self.wire, step.source, step.out)

    def split(self, payload: Payload) -> list[Payload]:
        """Each tensor goes dense or not as it would alone. So only parts with the same fields may be concatenated."""
        lists = self.wire.split(payload if "indices" in payload else self.wire.encode(Source(payload["values"])))
        totals = payload["total"].new_tensor([len(part["values"]) for part in lists]).split(1)
        parts = []
        for part, total, size in zip(lists, totals, self.layout.sizes, strict=True):
            if _list_bytes(len(part["values"]), len(part["counts"])) >= 4 * size:
                values = part["values"].new_empty(size)
                alone = ThresholdWire(Layout([(size,)], 1, self.layout.device))
                alone.decode({name: field[None] for name, field in part.items()}, values)
                part = {"values": values}
            parts.append({"total": total, **part})
        return parts

    def check(self, payload: Payload) -> None:
        check_fields({name: payload[name] for name in payload.keys() & {"total"}}, {"total": self.fields()["total"]})
        total = int(payload["total"])
        if self._goes_dense(total):
            check_fields(payload, {"total": self.fields()["total"], "values": Field(torch.float32, self.layout.size)})
            return
        check_fields(payload, {**self.fields(), "values": Field(torch.float32, total)})
        self.wire.check(payload)
