"""What a trial's runs say: each config's loss, steps and step time against plain DDP's, and which to use."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from gradcomp_lightning.cli.forecast import Cluster, Forecast
from gradcomp_lightning.cli.model_outline import Outline
from gradcomp_lightning.cli.trial.plan import Plan, Record
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.tuning.cost_model import AUTO_CHOICES, Cost, Job, speed_up, step_seconds
from gradcomp_lightning.tuning.measure import LinkSpeed

SHORTER = 0.7
"""The share of the steps for which the run trains that shows what a step is worth."""
_FEWEST_STEPS = 0.5
"""No config is credited with a smaller share of dense's steps, since that would be a long extrapolation."""
MARGIN = 1.1
"""A config must promise at least this speed-up, for the error of the predicted step times."""


class Network(NamedTuple):
    """The cluster for which times are predicted."""

    ranks: int
    megabits: float
    latency_ms: float
    step_ms: float | None = None
    """A step on one of its devices. None: as long as in the trial."""

    def forecast(self, dense: Record) -> Forecast:
        link = LinkSpeed(self.latency_ms / 1e3, 8e-6 / self.megabits)
        cluster = Cluster(self.ranks, ranks_per_machine=1, shards=1, link=link, uses_nccl=dense.ranks_per_gpu > 0)
        compute = dense.busy if self.step_ms is None else self.step_ms / 1e3
        return Forecast(Outline(dense.parameters, dense.broadcasts_buffers), cluster, compute, device=None)

    def job(self, dense: Record) -> Job:
        """The bytes are the measured ones. With gradient accumulation, only the last pass can hide a transfer."""
        job, passes = self.forecast(dense).job, dense.backward_passes / len(dense.losses)
        return dataclasses.replace(
            job, backward=job.backward / passes, all_reduce=dense.dense_bytes * 8e-6 / self.megabits
        )


@dataclass
class Runs:
    """All that a trial has run. In the place of a run that has failed stands the reason."""

    plan: Plan
    dense: Record
    rounded: Record | str
    """Uncompressed but for gradients that are rounded to 16 bits. Its loss differs only by chance."""
    shorter: Record | str
    candidates: dict[str, Record | str]


@dataclass
class Row:
    """One config's results."""

    spec: str
    record: Record | None = None
    trouble: str = ""
    """Why it has no results."""
    loss: float = math.nan
    gap: float = 0.0
    """Its loss less dense's."""
    noise: float = 0.0
    """Chance alone rarely makes a gap larger than this."""
    step_seconds: float = math.nan
    steps: float = math.nan
    """To dense's loss, over dense's steps. NaN if that is not known."""
    is_assumed: bool = False
    """Whether `steps` is the cost model's figure for a preset, and not the trial's."""
    speed_up: float = math.nan
    sure_speed_up: float = math.nan
    """With the noise counted against it, and half of any lead taken back, since early leads tend to shrink."""


@dataclass
class Verdict:
    plan: Plan
    network: Network
    dense: Row
    rows: list[Row]
    best: Row | None
    """None if no config is sure to pay."""
    notes: list[str] = field(default_factory=list)


def step_ratio(loss: float, dense: float, shorter: float) -> float:
    """Steps to dense's loss over dense's steps. `shorter` is dense's loss after `SHORTER` of them."""
    per_e_fold = (shorter - dense) / -math.log(SHORTER)
    if per_e_fold <= 0:  # More steps would not help.
        return 1.0 if loss <= dense else math.inf
    return max(math.exp(min((loss - dense) / per_e_fold, 10)), _FEWEST_STEPS)


def _trouble(run: Record | str, plan: Plan) -> str:
    if isinstance(run, str):
        return f"failed: {run}"
    if not all(map(math.isfinite, run.losses[-plan.scored :])):
        last_finite = max((step for step, loss in enumerate(run.losses, 1) if math.isfinite(loss)), default=0)
        return f"diverged at step {min(last_finite + 1, len(run.losses))}"
    return f"stopped after {len(run.losses)} steps" if len(run.losses) < plan.length else ""


def _compared(spec: str, run: Record | str, runs: Runs, chance: float = 0.0) -> Row:
    """The noise is two standard deviations, from the choice of the scored batches and from `chance` in training."""
    row = Row(spec, run if isinstance(run, Record) else None, _trouble(run, runs.plan))
    if row.record is not None and not row.trouble:
        ours, dense = (each.losses[-runs.plan.scored :] for each in (row.record, runs.dense))
        gaps = [a - b for a, b in zip(ours, dense, strict=True)]
        row.loss, row.gap = statistics.fmean(ours), statistics.fmean(gaps)
        row.noise = 2 * math.hypot(statistics.stdev(gaps) / math.sqrt(len(gaps)), chance)
        start = runs.dense.losses[0]
        if row.loss - start > abs(start) and row.gap > abs(start):
            row.trouble = f"diverged to a loss of {row.loss:.3g}"
    return row


def _cost(config: CompressionConfig, record: Record, dense: Record, forecast: Forecast) -> Cost:
    codec = max(record.busy / dense.busy - 1, 0.0) * forecast.compute
    saving = record.dense_bytes / max(record.sent_bytes, 1.0)
    return forecast.with_stages(config, Cost(saving, codec, record.hops, config.local_steps, config.sync_delay))


def _assumed_steps(config: CompressionConfig, job: Job, cost: Cost) -> float:
    """Those that the cost model charges a preset, from the recipe on which it does worst."""
    for name in AUTO_CHOICES:
        if resolve_config(name).to_dict() == config.to_dict() | {"sync_delay": None}:
            return step_seconds(job, Cost()) / step_seconds(job, cost) / speed_up(job, name, cost)
    return math.nan


def _is_warming_up(runs: Runs) -> bool:
    rates, start = runs.dense.rates, runs.plan.cooldown_start
    return len(rates) > start and max(rates[start:]) > 1.1 * max(rates[1 : start + 1])


def _shows_progress(shorter: Row) -> bool:
    """Every figure for steps is divided by this gap, so it must stand well clear of its noise."""
    return not shorter.trouble and shorter.gap > 2 * shorter.noise


def _doubt(runs: Runs, shorter: Row) -> str:
    """Why the trial cannot turn a gap in the loss into steps. Empty if it can."""
    if runs.dense.alternates:
        return "The script's optimizers take turns, as a GAN's do, so its loss does not tell how good the model is."
    if shorter.trouble:
        return f"The shorter run, which shows what a step is worth, {shorter.trouble.rstrip('.')}."
    if not _shows_progress(shorter):
        return f"Without its last {1 - SHORTER:.0%} of steps, plain DDP's loss is not clearly worse."
    if _is_warming_up(runs):
        return (
            "The learning rate was still rising when the trial ended, and compression hurts most at its peak. Give "
            "more --steps, or a shorter warm-up in the script's arguments."
        )
    return ""


def _notes(runs: Runs, network: Network, rounded: Row, doubt: str) -> list[str]:
    dense, notes = runs.dense, []
    if doubt:
        notes.append(f"{doubt} So steps marked * are not measured: they are a preset's on our worst test recipe.")
    if rounded.trouble:
        notes.append(f"The noise leaves out chance in training, since the run that measures it {rounded.trouble}.")
    others = (run for run in (runs.rounded, *runs.candidates.values()) if isinstance(run, Record))
    if any(a != b for run in others for a, b in zip(run.checksums, dense.checksums, strict=False)):
        notes.append(
            "The runs did not all get the same first weights and batches, which adds to the noise. Seed every random "
            "generator in the script."
        )
    if dense.ranks_per_gpu > 1 and network.step_ms is None:
        notes.append(
            f"{dense.ranks_per_gpu} ranks shared a GPU, so times were divided by that. If one rank alone does not "
            f"take about {1e3 * dense.busy:,.0f} ms for a step, give --step-ms."
        )
    return notes


def judge(runs: Runs, network: Network) -> Verdict:
    """Compare the runs, of which the dense one must be whole and finite."""
    job = network.job(runs.dense)
    dense = _compared("none", runs.dense, runs)
    dense.step_seconds, dense.steps, dense.speed_up = step_seconds(job, Cost()), 1.0, 1.0
    rounded = _compared("", runs.rounded, runs)
    chance = 0.0 if rounded.trouble else abs(rounded.gap)
    shorter = _compared("", runs.shorter, runs, chance)
    doubt = _doubt(runs, shorter)

    rows = [_compared(spec, run, runs, chance) for spec, run in runs.candidates.items()]
    for row in rows:
        if row.record is None or math.isnan(row.record.busy):
            continue
        config = resolve_config(row.spec)
        cost = _cost(config, row.record, runs.dense, network.forecast(runs.dense))
        row.step_seconds = step_seconds(job, cost)
        if row.trouble:
            continue
        if not doubt:
            row.steps = step_ratio(row.loss, dense.loss, shorter.loss)
            most = step_ratio(row.loss + row.noise, dense.loss, shorter.loss)
            most = max(most, math.sqrt(most))
        else:
            assumed = _assumed_steps(config, job, cost)
            # What the trial does show still counts against a config.
            allowed = shorter.gap * math.log(assumed) / -math.log(SHORTER) if _shows_progress(shorter) else 0.0
            is_worse = row.gap > row.noise + allowed and not runs.dense.alternates
            most = row.steps = math.nan if is_worse else assumed
            row.is_assumed = True
        row.speed_up, row.sure_speed_up = (dense.step_seconds / row.step_seconds / each for each in (row.steps, most))
    sure = [row for row in rows if row.sure_speed_up >= MARGIN]
    best = max(sure, key=lambda row: row.speed_up, default=None)
    return Verdict(runs.plan, network, dense, rows, best, _notes(runs, network, rounded, doubt))
