"""Times a window of steps, then makes the choice of "auto", or else fits the overlap to the link and reports."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.local_sgd.inner import InnerOptimizers, normalizes_updates
from gradcomp_lightning.local_sgd.probe import UpdateProbe
from gradcomp_lightning.local_sgd.rounds import Rounds, shortest_delay
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.spec import describe
from gradcomp_lightning.torch_compat import collectives_so_far, local_shard
from gradcomp_lightning.tuning.cost_model import (
    AUTO_CHOICES,
    CODEC_SHARE,
    Cost,
    Job,
    best_overlap,
    best_preset,
    codec_seconds,
    estimate_cost,
    step_seconds,
)
from gradcomp_lightning.tuning.measure import StepTimer, Timing
from gradcomp_lightning.tuning.memory import lacks_room

# The backward passes, counted from the tuner's creation, over which "auto" and the report on the gain measure.
_CHOICE_WINDOW, _REPORT_WINDOW = (3, 8), (18, 50)
# The log names a rank with less than this share of the fastest one's speed, beyond so many seconds of noise.
_SLOW, _NOISE = 0.75, 0.01


def _has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def opening_config(requested: CompressionConfig, device: torch.device) -> CompressionConfig:
    """The config for the first steps. On a GPU, "auto" compresses nothing until they have shown what memory is left."""
    if requested.auto and _has_own_memory(device):
        return dataclasses.replace(requested, method=NoCompression())
    return requested


def _dense_wait(job: Job) -> float:
    return step_seconds(job, Cost()) - job.compute


def _describe(timing: Timing) -> str:
    return (
        f"A step computes for {1e3 * timing.job.compute:,.0f} ms, and at the measured {timing.megabits:,.0f} Mbit/s "
        f"and {1e3 * timing.job.latency:,.1f} ms of latency plain DDP would wait another "
        f"{1e3 * _dense_wait(timing.job):,.0f} ms."
    )


def _report(timing: Timing) -> str:
    plain, ours = step_seconds(timing.job, Cost()), timing.job.compute + timing.sync
    return (
        f"Compression {'saves' if ours < plain else 'costs'} about {1e3 * abs(plain - ours):,.0f} ms per step "
        f"({plain / ours:.2f}x the speed of plain DDP). {_describe(timing)} Compressing and waiting take "
        f"{1e3 * timing.sync:,.0f} ms."
    )


def _name_slow_rank(timing: Timing) -> str:
    return (
        f"Rank {timing.slowest_rank} is slow: its step takes {1e3 * timing.job.compute:,.0f} ms, and the fastest "
        f"rank's {1e3 * timing.fastest:,.0f} ms. All ranks wait for it. Check its device and its data loading, or let "
        "each machine keep its own pace with the setting coordinator."
    )


class AutoTuner:
    """Its driver calls `before_forward`, does its work for a backward pass in `timing`, and then calls `after_pass`.

    The `shards` of a replica measure together, and all do what the first one decides, whose shards are the largest.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], link: Link, requested: CompressionConfig, shards: Link | None = None
    ) -> None:
        self.predicted_step_seconds: float | None = None
        self._requested = requested
        self._lacks_room = False
        """Whether a GPU has no room for the state of the method that "auto" would time."""
        self._infos = [TensorInfo(name, tuple(local_shard(p).shape), p.dtype) for name, p in parameters.items()]
        self._nbytes = sum(local_shard(parameter).nbytes for parameter in parameters.values())
        self._link, self._shards = link, shards
        self._rank = link.rank + (shards.rank if shards else 0)
        """It is 0 on the one rank that writes to the log."""
        self._passes = 0
        self._timer: StepTimer | None = None
        # The same seed on all ranks keeps the replicas equal.
        self._probe = UpdateProbe(InnerOptimizers(parameters), seed=0)
        self._choosing = False
        self._seen_update = False
        self._unbounded: str | None = None
        """The name of an optimizer whose updates grow with the gradient."""
        self._collectives: dict[int, int] = {}
        """For each optimizer that is stepping, by id, the count of collectives before its update."""

    def before_forward(self) -> None:
        self._probe.finish(self._probe.marked)
        self._probe.before_forward()
        if self._timer is not None:
            self._timer.note_model_stream()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._choosing:
            if not normalizes_updates(optimizer):
                self._unbounded = type(optimizer).__name__
            # An optimizer that communicates would spread the probe's changes, so the first update only listens.
            if self._seen_update and self._probe.fault is None:
                self._probe.before_update(optimizer)
            self._collectives.setdefault(id(optimizer), self._count_collectives())

    def after_update(self, optimizer: Optimizer) -> None:
        self._probe.after_update(optimizer)
        before = self._collectives.pop(id(optimizer), None)
        if before is not None and before != self._count_collectives():
            self._probe.fault = "the optimizer communicates in its step"
        self._seen_update |= not self._collectives

    def _count_collectives(self) -> int:
        """Those inside a replica do local steps no harm."""
        return collectives_so_far(but=self._shards.group if self._shards else None)

    def _as_on_first_shard(self, *values: int) -> list[int]:
        if self._shards is None:
            return list(values)
        return self._shards.broadcast(torch.tensor(values, device=self._link.device)).tolist()

    def timing(self, first: bool, last: bool, nbytes: int) -> AbstractContextManager[None]:
        """The arguments are those of `StepTimer.timing`."""
        return nullcontext() if self._timer is None else self._timer.timing(first, last, nbytes)

    def after_pass(self, averager: Averager) -> CompressionConfig:
        """Return the config to go on with."""
        config = averager.config
        self._passes += 1
        if self._link.size == 1:
            return self._adopt("none", "A single rank has no link to wait for.", config) if config.auto else config
        first, last = _CHOICE_WINDOW if config.auto else _REPORT_WINDOW
        if config.auto and config.method != self._requested.method and not self._lacks_room:
            self._choosing = True
            return self._after_opening_pass(config)
        if self._passes == first:
            self._timer = self._timer or StepTimer(self._link, self._shards)
        self._choosing = config.auto and self._passes < last
        if self._timer is None or self._passes < last:
            return config
        fp32_bytes = 4 * sum(math.prod(info.shape) for info in self._infos)
        nbytes, fp32_bytes = self._as_on_first_shard(self._nbytes, fp32_bytes)
        timing = self._timer.measure(nbytes, fp32_bytes, thorough=config.auto)
        self._timer = None
        if timing.fastest < _SLOW * timing.job.compute - _NOISE:
            announce(_name_slow_rank(timing), self._rank)
        if config.auto:
            return self._choose(timing, averager)
        if any(engine.compressed for engine in averager.engines) or config.local_steps > 1:  # Else it is plain DDP.
            self._link.meter.seconds_saved_per_step = _dense_wait(timing.job) - timing.sync
            announce(_report(timing), self._rank)
        self._fit_overlap(timing, averager)
        return averager.config

    def _after_opening_pass(self, opening: CompressionConfig) -> CompressionConfig:
        """A pass that follows an update holds the optimizer's state too, so it shows what plain training needs."""
        first, last = _CHOICE_WINDOW
        if not self._on_any_rank(self._seen_update) and self._passes < last:
            return opening
        self._passes = first - 1
        self._lacks_room = self._on_any_rank(lacks_room(self._requested, opening, self._infos, self._link))
        return opening if self._lacks_room else self._requested

    def _fault(self) -> str | None:
        """Why this rank should take no local steps."""
        if not self._seen_update:
            return self._probe.fault or "no torch optimizer has updated the model yet"
        if self._unbounded:
            return self._probe.fault or f"{self._unbounded} may diverge under them at a learning rate that suits DDP"
        return self._probe.fault

    def _fit_overlap(self, timing: Timing, averager: Averager) -> None:
        """The stages change no result. The delay does, so it only grows, and only if the user has left it open."""
        job, period = timing.job, averager.config.local_steps
        hops, compresses = self._as_on_first_shard(
            max(engine.hops for engine in averager.engines), any(engine.compressed for engine in averager.engines)
        )
        if not compresses and period == 1:
            self.predicted_step_seconds = step_seconds(job, Cost(codec=timing.codec))
        elif hops:  # There are none during a warm-up before local steps.
            cost = Cost(timing.saving, timing.codec, hops, period)
            overlap = best_overlap(job, cost)
            if not isinstance(averager, Rounds):
                self._link.stages = overlap
            elif self._requested.sync_delay is None and overlap > averager.delay:
                averager.set_delay(overlap)
                announce(
                    f"To hide this link, each transfer now gets {overlap} steps. To pin that: "
                    f"{describe(averager.config)!r}.",
                    self._rank,
                )
            else:
                overlap = averager.delay
            self.predicted_step_seconds = step_seconds(job, cost._replace(overlap=overlap))

    def _choose(self, timing: Timing, averager: Averager) -> CompressionConfig:
        config = averager.config
        fault = self._fault()
        unfit = self._on_any_rank(fault is not None)
        job, costs = timing.job, self._costs(timing, averager)
        if self._lacks_room:
            del costs["default"]
        name, speed_up = best_preset(job, {n: cost for n, cost in costs.items() if not (unfit and cost.period > 1)})
        index, overlap = self._as_on_first_shard(
            list(AUTO_CHOICES).index(name), best_overlap(job, costs[name]) if costs[name].hops else 0
        )
        name = list(AUTO_CHOICES)[index]
        reason = f"This preset should reach a given loss soonest, about {speed_up:.1f}x sooner."
        if name == "none":
            reason = "That is too little to win back."
        if self._lacks_room:
            reason += " The default is ruled out, since a GPU lacks the room for its residual."
        if unfit:
            reason += f" Local steps are ruled out, since {fault or 'the optimizer of another rank cannot take them'}."
        cost, delay = costs[name], None
        self.predicted_step_seconds = step_seconds(job, cost)
        if cost.period > 1:
            delay = overlap
            if self._on_any_rank(lacks_room(self._with(name, config), config, self._infos, self._link)):
                config = dataclasses.replace(config, offload=True)
                reason += " Its state goes to host memory, since a GPU lacks the room."
        elif overlap:
            self._link.stages = overlap
        needs_delay = delay != shortest_delay(cost.period)
        return self._adopt(name, f"{_describe(timing)} {reason}", config, delay if needs_delay else None)

    def _on_any_rank(self, flag: bool) -> bool:
        flag = any(self._link.all_gather_flag(flag))
        return any(self._shards.all_gather_flag(flag)) if self._shards else flag

    def _costs(self, timing: Timing, averager: Averager) -> dict[str, Cost]:
        """The default's is measured if it has just run. What the link does not explain of its time is its codec."""
        job, config, (engine,) = timing.job, averager.config, averager.engines
        costs, codec = {"none": Cost()}, CODEC_SHARE * job.compute
        if engine.compressed and not config.warmup_steps and config.method == resolve_config("default").method:
            timed = Cost(timing.saving, timing.codec, engine.hops, overlap=len(engine.compressed))
            codec = timing.codec + max(job.compute + timing.sync - step_seconds(job, timed), 0)
            costs["default"] = timed._replace(codec=codec, overlap=None)
        parties = self._link.slow_part.size
        for name in (choice for choice in AUTO_CHOICES if choice not in costs):
            costs[name] = estimate_cost(self._with(name, config), self._infos, parties, codec_seconds(name, codec))
        return costs

    def _with(self, name: str, config: CompressionConfig) -> CompressionConfig:
        """The user's settings, with the method and the period of a preset."""
        preset = resolve_config(name)
        keys = ["method", "local_steps", "auto"]
        if preset.local_steps == 1:
            keys += config.outer_settings()
        warmup = max(config.warmup_steps - self._passes, 0)
        return dataclasses.replace(config, warmup_steps=warmup, **{key: getattr(preset, key) for key in keys})

    def _adopt(self, name: str, reason: str, config: CompressionConfig, delay: int | None = None) -> CompressionConfig:
        config = dataclasses.replace(self._with(name, config), sync_delay=delay)
        announce(f"auto chose {name!r}. {reason} To pin it: {describe(config)!r}.", self._rank)
        return config
