"""Decodes payloads by running their codec on the sender's messages."""

import dataclasses
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.engine.zero_rows import clear_rows, unpack_flags
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep
from gradcomp_lightning.ops import Source
from gradcomp_lightning.standalone.compressed import LIVE_ROWS, CompressedGradient
from gradcomp_lightning.standalone.tape import Player

# Entries per batch. Beyond that, copying the results apart costs more than the calls that it saves.
_BATCH = 2**19


class Total(NamedTuple):
    """A total is the sum of a tensor's changes up to a step."""

    step: int
    value: Tensor
    norm: float | None = None
    """This is the norm of the sender's gradient at that step. It tells a repeat from another sender's payload."""


class Receiver:
    """A receiver decodes payloads, several at a time where it can, and keeps the sums of methods that send changes."""

    def __init__(self) -> None:
        self.totals: dict[str, Total] = {}
        """Methods that send changes have a total here for each name."""
        self._codecs: dict[tuple[str, bool], tuple[object, Codec]] = {}
        """Each name keeps the latest codec for that tensor alone, and for a batch that starts with it."""

    def decode(self, payloads: Sequence[CompressedGradient]) -> list[Tensor]:
        """Return tensors that share no memory with each other, or with the payloads. An error changes no total."""
        results: dict[int, Tensor] = {}
        codecs: dict[int, Codec] = {}
        for place, packed in enumerate(payloads):
            if isinstance(packed.method, NoCompression):
                results[place] = packed.data["values"].view(packed.original_shape).clone()
            else:
                codecs[place] = self._codec([packed])
        for places in _batches(payloads, codecs):
            results.update(zip(places, self._replay([payloads[place] for place in places]), strict=True))
        totals = ChainMap({}, self.totals)
        for place, codec in codecs.items():
            packed, result = payloads[place], results[place]
            if LIVE_ROWS in packed.data:
                clear_rows(result, unpack_flags(packed.data[LIVE_ROWS], len(result)))
            if codec.sends_changes:
                result = _add_up(totals, packed, result)
            results[place] = result.to(packed.dtype)
        self.totals.update(totals.maps[0])
        return [results[place] for place in range(len(payloads))]

    def _codec(self, batch: list[CompressedGradient]) -> Codec:
        first = batch[0]
        shapes = [packed.original_shape for packed in batch]
        slot = (first.name, len(batch) > 1)
        key = (first.method, shapes, _context(first))
        if self._codecs.get(slot, (None,))[0] != key:
            self._codecs[slot] = key, first.method.codec(shapes, _context(first))
        return self._codecs[slot][1]

    def _replay(self, batch: list[CompressedGradient]) -> list[Tensor]:
        first = batch[0]
        codec = self._codec(batch)
        context = dataclasses.replace(_context(first), tensor_seeds=tuple(packed.seed for packed in batch))
        tape = first.data
        if len(batch) > 1:
            tape = {name: torch.cat([packed.data[name] for packed in batch]) for name in _fields(first)}
        flat = codec.layout.zeros()
        number = torch.tensor(first.step, device=context.device)
        with torch.no_grad(), torch.autocast(flat.device.type, enabled=False):
            for _ in Player(tape).carry(codec.replay(CodecStep(Source(flat), flat, number, context))):
                pass
        views = codec.layout.views(flat)
        return views if len(batch) == 1 else [view.clone() for view in views]


def _add_up(totals: MutableMapping[str, Total], packed: CompressedGradient, change: Tensor) -> Tensor:
    latest, total, norm = totals.get(packed.name, Total(-1, change))
    if packed.step == 0:
        total = change
    elif packed.step == latest + 1 and total.shape == change.shape:
        total = change.add_(total.to(change.device))
    elif packed.step != latest:
        raise ValueError(
            f"{packed.method.name} sends changes, so one compressor must decompress every payload of "
            f"{packed.name!r} in order. It expects number {latest + 1}, and this is number {packed.step}."
        )
    elif norm is not None and not math.isclose(norm, packed.metadata.original_norm, rel_tol=1e-5):
        raise ValueError(
            f"{packed.method.name} sends changes, and {packed.name!r} already had another payload number {latest}. "
            "Use one compressor for each sender."
        )
    totals[packed.name] = Total(packed.step, total, packed.metadata.original_norm)
    return total.clone()


def _fields(packed: CompressedGradient) -> frozenset[str]:
    return frozenset(packed.data) - {LIVE_ROWS}


def _context(packed: CompressedGradient) -> CodecContext:
    return CodecContext(next(iter(packed.data.values())).device, packed.seed)


def _batches(payloads: Sequence[CompressedGradient], codecs: Mapping[int, Codec]) -> Iterator[list[int]]:
    """Yield the places of payloads that can be decoded end to end, given each one's own codec.

    Equal shapes are adjacent.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for place in sorted(codecs, key=lambda place: payloads[place].original_shape):
        codec = codecs[place]
        step = payloads[place].step if codec.replays_seeds else None
        key = (payloads[place].method, _fields(payloads[place]), codec.layout.device, step) if codec.splits else place
        alike[key].append(place)
    for places in alike.values():
        batch: list[int] = []
        filled = 0
        for place in places:
            size = codecs[place].layout.size
            if batch and filled + size > _BATCH:
                yield batch
                batch, filled = [], 0
            batch.append(place)
            filled += size
        yield batch
