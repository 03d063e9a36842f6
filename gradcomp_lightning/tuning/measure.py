"""Measures the step and the link. Every result is the same on all ranks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.engine.device import Moment, wait_for
from gradcomp_lightning.engine.exchange import complete
from gradcomp_lightning.tuning.cost_model import Job

_LARGEST_PROBE = 2**26
# A probe is the best of several, because one stall would pass for a slow link. Quick ones are repeated more often.
_FEWEST_PROBES, _MOST_PROBES, _PROBING_SECONDS = 2, 8, 0.05


class Timing(NamedTuple):
    """What a window of steps has shown."""

    job: Job
    sync: float
    """The seconds per step of our encoding, decoding and waiting."""
    codec: float
    """Those without the waiting."""
    saving: float
    megabits: float
    fastest: float
    """The seconds for which the fastest rank computes. The job's are those of the slowest."""
    slowest_rank: int


class LinkSpeed(NamedTuple):
    """The time of an all-to-all is `latency` plus `per_byte` for each byte that a rank sends, in seconds."""

    latency: float
    per_byte: float

    @property
    def megabits(self) -> float:
        return 8e-6 / self.per_byte

    def job(self, link: Link, compute: float, backward: float, nbytes: int, fp32_bytes: int) -> Job:
        """The job whose gradients have `nbytes`."""
        all_reduce = self.per_byte * link.all_reduce_bytes(nbytes)
        latency = self.latency * link.slow_part.all_reduce_hops
        return Job(compute, backward, all_reduce, link.size, self.latency, latency, fp32_bytes)


def _least(values: list[float], link: Link, shards: Link | None) -> list[float]:
    """Over the ranks of `link`, and over those of each link that the other `shards` of this replica have."""
    row = torch.tensor([values], dtype=torch.float32, device=link.device).view(torch.uint8)
    least = complete(link.all_gather_async(row)).view(torch.float32).amin(0)
    return (shards.all_reduce(least, "MIN") if shards else least).tolist()


def time_all_to_all(nbytes: int, link: Link, shards: Link | None = None) -> float:
    """The seconds in which each rank sends `nbytes` over the slow part of the link, until the last has them all."""
    slow = link.slow_part
    probe = torch.zeros(slow.size, max(nbytes // (slow.size - 1), 1), dtype=torch.uint8, device=link.device)
    wait_for(link.device)
    began = time.perf_counter()
    complete(slow.all_to_all_async(probe))[0, 0].item()
    return -_least([began - time.perf_counter()], link, shards)[0]


def probe_link(link: Link, size: int, largest: int, margin: float, shards: Link | None = None) -> LinkSpeed:
    """Time transfers from `size` up to `largest` bytes, until one takes `margin` seconds more than the latency.

    The `shards` of a replica all send at once, so the speed is a rank's share of what their machine has.
    """

    def best(nbytes: int) -> float:
        times: list[float] = []
        while len(times) < _FEWEST_PROBES or (len(times) < _MOST_PROBES and len(times) * min(times) < _PROBING_SECONDS):
            times.append(time_all_to_all(nbytes, link, shards))
        return min(times)

    _least([0.0], link, shards)  # The ranks meet, and earlier transfers end.
    latency, seconds = best(4), best(size)
    while seconds <= latency + margin and size < largest:
        size = min(4 * size, largest)
        seconds = best(size)
    return LinkSpeed(latency, max(seconds - latency, min(seconds, margin) / 10) / size)


class _Block(NamedTuple):
    began: Moment
    ended: Moment
    nbytes: int


class StepTimer:
    """Times the steps between its creation, at the end of a backward pass, and `measure`, at the end of another.

    All times are the device's, since the host runs ahead of a GPU. Under Lightning our work has a stream of its own,
    beside the model's. So it is charged for as long as it holds up the model's stream.
    """

    def __init__(self, link: Link, shards: Link | None = None) -> None:
        self._link, self._shards = link, shards
        self._model_stream: torch.Stream | None = None
        self._first = Moment(link.device)
        self._before = self._totals()
        self._blocks: list[_Block] = []
        self._steps: list[list[_Block]] = []

    def _totals(self) -> tuple[float, float, float]:
        meter = self._link.meter
        return meter.waiting.total_ms() / 1e3, meter.dense_bytes, meter.sent_bytes

    def note_model_stream(self) -> None:
        """Call it before a forward pass."""
        if self._link.device.type != "cpu":
            self._model_stream = torch.accelerator.current_stream(self._link.device)

    @contextmanager
    def timing(self, first: bool, last: bool, nbytes: int) -> Iterator[None]:
        """A block of our work on `nbytes` of gradients, and whether it is the first and the last of its pass."""
        if first:
            self._blocks = []
        began = Moment(self._link.device, self._model_stream)
        yield
        # The end of the backward pass makes the model's stream wait for ours.
        self._blocks.append(_Block(began, Moment(self._link.device, None if last else self._model_stream), nbytes))
        if last:
            self._steps.append(self._blocks)

    def measure(self, nbytes: int, fp32_bytes: int, thorough: bool) -> Timing:
        """Probe the link with 2% of the gradients' `nbytes`; if `thorough`, with more until the time is clear."""
        steps = self._steps
        waited, dense, sent = (now - before for now, before in zip(self._totals(), self._before, strict=True))
        ours = [sum(block.ended.seconds_since(block.began) for block in blocks) for blocks in steps]
        ends = [self._first, *(blocks[-1].ended for blocks in steps)]
        others = [
            later.seconds_since(earlier) - own for (earlier, later), own in zip(pairwise(ends), ours, strict=True)
        ]
        # The longest step may hold a validation run or a checkpoint.
        sync, compute = fmean(ours), fmean(sorted(others)[:-1])
        # The slowest rank sets the pace, and is the one that waits least.
        figures = [sync, -compute, fmean(map(_overlap, steps)), waited / len(steps) - sync, dense / max(sent, 1)]
        sync, negative_compute, backward, negative_codec, saving = _least(figures, self._link, self._shards)
        is_slowest = compute >= -negative_compute * (1 - 1e-6)
        rank = world_rank() if self._shards else self._link.rank
        fastest, slowest_rank = _least([compute, rank if is_slowest else math.inf], self._link, self._shards)

        size = min(nbytes // 50 + 4, _LARGEST_PROBE)
        largest = min(nbytes, _LARGEST_PROBE) if thorough else size
        speed = probe_link(self._link, size, largest, margin=0.02, shards=self._shards)
        job = speed.job(self._link, max(-negative_compute, 1e-6), backward, nbytes, fp32_bytes)
        return Timing(job, sync, max(-negative_codec, 0.0), saving, speed.megabits, fastest, round(slowest_rank))


def _overlap(blocks: list[_Block]) -> float:
    """The length of a backward pass that gives its bytes as much time to travel, but yields them evenly."""
    ready = byte_seconds = 0.0
    for block, following in pairwise(blocks):
        ready += block.nbytes
        byte_seconds += ready * following.began.seconds_since(block.ended)
    return 2 * byte_seconds / max(ready + blocks[-1].nbytes, 1)
