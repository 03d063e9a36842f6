"""Decodes a payload by running its codec on the sender's messages."""

import torch
from torch import Tensor

from gradcomp_lightning.engine.live_rows import clear_rows, unpack_flags
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.methods.codec import Codec, Site, Step
from gradcomp_lightning.ops import Source
from gradcomp_lightning.standalone.compressed import LIVE_ROWS, CompressedGradient
from gradcomp_lightning.standalone.tape import Player


class Receiver:
    def __init__(self) -> None:
        self.totals: dict[str, tuple[int, Tensor]] = {}
        """For methods that send changes: by name, the latest step and the sum up to it."""
        self._codecs: dict[str, tuple[object, Codec]] = {}

    def decode(self, packed: CompressedGradient) -> Tensor:
        if isinstance(packed.method, NoCompression):
            return packed.data["values"].view(packed.original_shape).clone()
        site = Site(next(iter(packed.data.values())).device, packed.seed)
        key = (packed.method, packed.original_shape, site)
        if self._codecs.get(packed.name, (None,))[0] != key:
            self._codecs[packed.name] = key, packed.method.codec([packed.original_shape], site)
        codec = self._codecs[packed.name][1]

        flat, number = codec.layout.zeros(), torch.tensor(packed.step, device=site.device)
        with torch.no_grad(), torch.autocast(flat.device.type, enabled=False):
            for _ in Player(packed.data).carry(codec.replay(Step(Source(flat), flat, number, site))):
                pass
        result = codec.layout.views(flat)[0]
        if LIVE_ROWS in packed.data:
            clear_rows(result, unpack_flags(packed.data[LIVE_ROWS], len(result)))
        return (self._add_up(packed, result) if codec.sends_changes else result).to(packed.dtype)

    def _add_up(self, packed: CompressedGradient, change: Tensor) -> Tensor:
        latest, total = self.totals.get(packed.name, (-1, change))
        if packed.step == 0:
            total = change
        elif packed.step == latest + 1 and total.shape == change.shape:
            total = change.add_(total.to(change.device))
        elif packed.step != latest:
            raise ValueError(
                f"{packed.method.name} sends changes, so one compressor must decompress every payload of "
                f"{packed.name!r} in order. It expects number {latest + 1}, and this is number {packed.step}."
            )
        self.totals[packed.name] = packed.step, total
        return total.clone()
