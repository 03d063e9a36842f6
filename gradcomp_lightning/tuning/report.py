"""What a sync tells its user: each parameter's figures, a line at the start, and a summary at the end."""

import math
from collections.abc import Mapping

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import LayerStats, Meter
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.spec import describe, format_spec


def layer_stats(averager: Averager, health: Mapping[str, float]) -> dict[str, LayerStats]:
    """Payloads whose sizes depend on the values share what the others leave of the measured bytes."""
    methods, dense, sent = {}, {}, {}
    for engine in averager.engines:
        for name, info in engine.infos.items():
            methods[name] = engine.group_of[name].method
            dense[name] = math.prod(info.shape) * averager.parameters[name].itemsize
            if (fixed := engine.payload_bytes(name)) is not None:
                sent[name] = fixed / averager.config.local_steps
    if varying := {name: nbytes for name, nbytes in dense.items() if name not in sent}:
        rest = sum(dense.values()) / averager.link.meter.ratio - sum(sent.values())
        share = max(rest, 0.0) / sum(varying.values())
        sent |= {name: share * nbytes for name, nbytes in varying.items()}
    return {
        name: LayerStats(
            method=format_spec(methods[name] or NoCompression(), None, {}),
            dense_bytes=dense[name],
            bytes=sent[name],
            ratio=dense[name] / sent[name] if sent[name] else 1.0,
            health=health.get(name),
        )
        for name in averager.parameters
    }


def announce_start(config: CompressionConfig) -> None:
    if config.auto:
        what = "It measures the first steps, and then chooses how to compress."
    elif config.local_steps > 1:
        what = f"Each rank takes {config.local_steps} local steps between two exchanges."
    elif config.method == NoCompression() and not config.overrides:
        what = "Gradients are averaged without compression."
    else:
        what = "Gradients are compressed in every step."
    start = f" It starts after {config.warmup_steps:,} uncompressed steps." if config.warmup_steps else ""
    announce(f"{describe(config)!r} is on. {what}{start}", world_rank())


def _size(nbytes: float) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:,.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{seconds / length:,.1f} {unit}"


class Summary:
    """Says what a run has saved. It holds no model, so it can outlive its sync."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._rank = world_rank()
        self._said_at = 0

    def announce(self) -> None:
        """It stays silent if no step was taken since the last call."""
        meter = self._meter
        if meter.steps == self._said_at or not meter.sent_bytes:
            return
        self._said_at = meter.steps
        note = (
            f"In {meter.steps:,} steps this rank sent {_size(meter.sent_bytes)} in place of {_size(meter.dense_bytes)} "
            f"({meter.ratio:,.1f}x fewer bytes)."
        )
        if meter.seconds_saved_per_step is not None:
            seconds = meter.seconds_saved_per_step * meter.steps
            note += f" That {'saved' if seconds > 0 else 'cost'} about {_duration(abs(seconds))} against plain DDP."
        announce(note, self._rank)
