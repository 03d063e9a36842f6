"""What a config costs in time on a given job. "auto" chooses by it, and `gradcomp check` prints it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.engine.transaction import fewest_stages
from gradcomp_lightning.local_sgd.rounds import fragment_count, shortest_delay
from gradcomp_lightning.methods import CompressionMethod, PowerSGD
from gradcomp_lightning.ops import Shape


@dataclass(frozen=True)
class Job:
    """The seconds of one step's parts, without compression."""

    compute: float
    backward: float
    """The part of `compute` behind which the transfer of gradients can hide."""
    all_reduce: float
    """What the link's bandwidth takes for all gradients, dense."""
    ranks: int
    latency: float = 0.0
    """An all-to-all of a few bytes: one hop."""
    all_reduce_latency: float = 0.0
    fp32_bytes: int = 0
    """The size of the trainable parameters."""
    broadcast: float = 0.0
    """DDP's broadcast of the buffers before each forward pass, which local steps switch off."""
    turns: float = 1.0
    """How many times longer a stage's bytes take, because the two directions between some ranks take turns."""


class Cost(NamedTuple):
    """What a config does to a step. The defaults are plain DDP's."""

    saving: float = 1.0
    """Plain DDP's bytes over the config's."""
    codec: float = 0.0
    """The seconds of compression's own arithmetic."""
    hops: int = 0
    """The transfers that must follow one another to average a tensor. 0: it is one all-reduce."""
    period: int = 1
    """The local steps of a round."""
    overlap: int | None = None
    """Its delay under local steps, and else the stages of its backward pass. None: whatever suits the job best."""


class _Choice(NamedTuple):
    steps: float
    """Steps to a given loss on two ranks, against dense, on the worst recipe: see `benchmarks.choices`."""
    growth: float
    """The power of the number of ranks with which those steps grow, from runs on 2 and 8 ranks."""
    codec: float
    """Its arithmetic in a step, over the default's."""


_CHOICES = {
    "none": _Choice(1.0, 0.0, 0.0),
    "default": _Choice(1.12, 0.0, 1.0),
    "fast-link": _Choice(1.25, 0.1, 0.7),
    "slow-link:local_steps=4": _Choice(1.1, 0.15, 0.55),
    "slow-link": _Choice(1.1, 0.25, 0.4),
    "fast-link:local_steps=12": _Choice(1.1, 0.33, 0.26),
    "slow-link:local_steps=12": _Choice(1.15, 0.35, 0.25),
    "very-slow-link": _Choice(1.25, 0.35, 0.45),
}
AUTO_CHOICES = tuple(_CHOICES)
# With each step of delay beyond the first, the steps to a given loss grow by this share for each rank, up to 8 ranks.
_STEPS_PER_DELAY = 0.008
# A shorter wait is within the noise of measuring it, and no reason to change the course of training.
_NEGLIGIBLE_WAIT = 0.005
# A delay must also serve a link that is this much slower than its best probe, as it is when ranks arrive unevenly.
_JITTER = 1.25
# The largest fragment has about this many times the mean's bytes, since tensors are not cut.
_LARGEST_FRAGMENT = 1.25
_MOST_STAGES = 64
CODEC_SHARE = 0.1
"""The default's arithmetic against a step's computing, where it has not been timed."""


def _wait_in_backward(job: Job, cost: Cost, stages: int) -> float:
    """Each stage waits for the batch of the stage before, and sends one hop of each of the latest stages."""
    busy, hop_seconds = job.backward + cost.codec, job.turns * job.all_reduce / cost.saving / stages / cost.hops
    now = arrival = 0.0
    for stage in range(1, stages + cost.hops):
        now = max(now + (stage <= stages) * busy / stages, arrival)
        arrival = now + job.latency + hop_seconds * (min(stage, stages) - max(stage - cost.hops, 0))
    return arrival - busy


def _wait_in_round(job: Job, cost: Cost, delay: int) -> float:
    """The wait per step. A step sends one batch at most, and each hop of a fragment has its share of the delay."""
    busy, transfer = job.compute + cost.codec, job.all_reduce / cost.saving
    starts = fragment_count(cost.period) / cost.period
    hidden_hops, steps_per_hop = min(cost.hops, delay), max(delay // cost.hops, 1)
    hop = job.latency + transfer / starts / cost.hops
    if not delay:
        return cost.hops * starts * hop
    batches = min(starts * hidden_hops, 1)
    batch = job.latency + transfer * hidden_hops / cost.hops / batches
    late = max(batch + cost.codec - steps_per_hop * busy, 0) * min(batches, 1 / steps_per_hop)
    return max(late + (cost.hops - hidden_hops) * starts * hop, transfer - busy)


def _extra_steps(job: Job, delay: int) -> float:
    return 1 + _STEPS_PER_DELAY * min(job.ranks, 8) * (delay - 1)


def best_overlap(job: Job, cost: Cost) -> int:
    """The delay or the stages that reach a given loss soonest. Of about equal ones, the shortest or the most."""
    if cost.period == 1:
        options = range(_MOST_STAGES, min(fewest_stages(job.fp32_bytes, cost.hops), _MOST_STAGES) - 1, -1)
        waits = {stages: _wait_in_backward(job, cost, stages) for stages in options}
        enough = min(waits.values()) + 0.01 * job.compute
        return next(stages for stages, wait in waits.items() if wait <= enough)
    shortest = shortest_delay(cost.period)
    job = dataclasses.replace(
        job, latency=_JITTER * job.latency, all_reduce=_JITTER * _LARGEST_FRAGMENT * job.all_reduce
    )

    def time_to_a_loss(delay: int) -> float:
        seconds = job.compute + cost.codec + _wait_in_round(job, cost, delay)
        return seconds * _extra_steps(job, delay) + _NEGLIGIBLE_WAIT * (delay > shortest)

    return min(range(1, cost.period + 1), key=time_to_a_loss)


def _overlap(job: Job, cost: Cost) -> int:
    return best_overlap(job, cost) if cost.overlap is None else cost.overlap


def step_seconds(job: Job, cost: Cost) -> float:
    """Computing, plus the codec, plus the latency and the transfer that do not hide."""
    if not cost.hops:
        wait = job.all_reduce_latency + max(job.all_reduce / cost.saving - job.backward, 0.0)
    else:
        wait_for = _wait_in_round if cost.period > 1 else _wait_in_backward
        wait = wait_for(job, cost, _overlap(job, cost))
    return job.compute + cost.codec + wait + job.broadcast * (cost.period == 1)


def speed_up(job: Job, preset: str, cost: Cost) -> float:
    """How many times sooner than plain DDP a preset should reach a given loss."""
    choice = _CHOICES[preset]
    steps = choice.steps * (job.ranks / 2) ** choice.growth
    if cost.period > 1:
        steps *= _extra_steps(job, _overlap(job, cost))
    return step_seconds(job, Cost()) / (steps * step_seconds(job, cost))


def best_preset(job: Job, costs: Mapping[str, Cost]) -> tuple[str, float]:
    """The preset that should reach a given loss soonest, and its speed-up. "none" is always among the choices."""
    speed_ups = {name: speed_up(job, name, cost) for name, cost in {**costs, "none": Cost()}.items()}
    best = max(speed_ups, key=speed_ups.__getitem__)
    return best, speed_ups[best]


def codec_seconds(preset: str, of_default: float) -> float:
    """A preset's arithmetic in a step, on a job where the default's has been timed."""
    return _CHOICES[preset].codec * of_default


def estimate_cost(config: CompressionConfig, infos: Iterable[TensorInfo], parties: int, codec: float = 0.0) -> Cost:
    """A config's cost on these parameters, from the sizes of its payloads. `parties` exchange them."""
    dense = sent = 0
    for info in infos:
        dense += math.prod(info.shape) * info.dtype.itemsize
        dtype = torch.promote_types(info.dtype, torch.float32) if config.local_steps > 1 else info.dtype
        sent += encoded_bytes(config.method_for(info.name), info.shape, dtype)
    # A gather sends a payload to each peer in one hop, and the sharded exchange about two in all, in two hops.
    gathers = config.exchange == "gather" or (config.exchange == "auto" and parties == 2)
    saving = dense * config.local_steps / max(sent * (parties / 2 if gathers else 1), 1)
    rounds = 2 if isinstance(config.method, PowerSGD) else 1
    return Cost(saving, codec, rounds * (1 if gathers else 2), config.local_steps, config.sync_delay)


@functools.cache
def encoded_bytes(method: CompressionMethod, shape: Shape, dtype: torch.dtype) -> int:
    """What a rank encodes one tensor into."""
    chosen = method.for_tensor(shape, dtype)
    return math.prod(shape) * dtype.itemsize if chosen is None else chosen.expected_bytes(shape)
