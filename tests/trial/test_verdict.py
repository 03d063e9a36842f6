"""The judgement of runs whose losses follow a known law: the loss falls by 0.3 for each e-fold of steps."""

import dataclasses
import math
import random

import pytest
import torch

from gradcomp_lightning.cli.trial import report, text
from gradcomp_lightning.cli.trial.plan import Plan, Record
from gradcomp_lightning.cli.trial.schedule import with_delay
from gradcomp_lightning.cli.trial.verdict import Network, Runs, judge
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import TensorInfo

PLAN = Plan.training_for(200)
PARAMETERS = [TensorInfo(f"layer{index}", (500, 500), torch.float32) for index in range(10)]
SLOW, FAST = Network(2, 100, 0), Network(2, 100_000, 0)


def record(steps=1.0, saving=1, busy=0.1, jitter=0.0, **changes):
    """Of a run that needs `steps` times dense's. Batches differ far more in their difficulty than configs do."""
    batches, own = random.Random(0), random.Random(steps)
    law = [3 - 0.3 * math.log(min(step, PLAN.steps) / steps) for step in range(1, PLAN.length + 1)]
    losses = [loss + batches.gauss(0, 0.3) + own.gauss(0, jitter) for loss in law]
    usual = {"checksums": [1.0], "rates": [1.0] * 240, "alternates": False, "backward_passes": 240, "device": "CPU"}
    usual |= {"ranks_per_gpu": 0, "parameters": PARAMETERS, "layers": {}, "own_spec": None, "hops": int(saving > 1)}
    return Record(**usual | {"losses": losses, "busy": busy, "sent_bytes": 1e7 / saving, "dense_bytes": 1e7} | changes)


def runs_with(candidates, **changes):
    return dataclasses.replace(Runs(PLAN, record(), record(), record(1 / 0.7), candidates), **changes)


def test_the_gap_becomes_steps_and_the_bytes_time():
    dense_all_reduce = record(1.2, saving=10, busy=0.11, hops=0)
    verdict = judge(runs_with({"default": dense_all_reduce}), SLOW)
    [row] = verdict.rows
    assert (row.steps, row.gap, row.noise) == pytest.approx((1.2, 0.3 * math.log(1.2), 0), abs=1e-9)
    # 10 MB take 0.8 s, of which the backward pass hides two thirds of a step.
    assert verdict.dense.step_seconds == pytest.approx(0.1 + 0.8 - 0.2 / 3)
    assert row.step_seconds == pytest.approx(0.11 + 0.08 - 0.2 / 3)
    assert row.speed_up == pytest.approx(verdict.dense.step_seconds / row.step_seconds / 1.2)
    assert verdict.notes == [] and "if you train for 20% more steps" in text.advice(verdict)


def test_accumulation_and_buffers_cost_plain_ddp_time():
    dense = record(backward_passes=4 * 240, broadcasts_buffers=True)
    verdict = judge(runs_with({}, dense=dense), Network(2, 100, 50))
    # A quarter of the backward passes hide the transfer. The all-reduce has two hops, and the broadcast one.
    assert verdict.dense.step_seconds == pytest.approx(0.1 + 0.8 - 0.2 / 3 / 4 + 3 * 0.05)


def test_the_users_step_time_scales_the_computing_and_the_codec():
    verdict = judge(runs_with({"default": record(saving=30, busy=0.15)}), FAST._replace(step_ms=1000))
    assert [row.step_seconds for row in (verdict.dense, *verdict.rows)] == pytest.approx([1, 1.5], rel=0.001)


def test_the_choice_follows_the_link():
    runs = runs_with({"default": record(1.05, 30, 0.11), "slow-link": record(1.5, 200, 0.105)})
    choices = [judge(runs, Network(2, megabits, 0)).best for megabits in (100_000, 100, 5)]
    assert [choice and choice.spec for choice in choices] == [None, "default", "slow-link"]
    assert "will not pay" in text.advice(judge(runs, FAST))


def test_the_noise_has_the_batches_share_and_that_of_chance_in_training():
    [batches] = judge(runs_with({"default": record(1.01, jitter=0.05)}), SLOW).rows
    assert batches.noise == pytest.approx(2 * 0.05 / math.sqrt(40), rel=0.3)
    [chance] = judge(runs_with({"default": record()}, rounded=record(1.1)), SLOW).rows
    assert chance.noise == pytest.approx(2 * 0.3 * math.log(1.1))


def test_a_gain_that_may_be_chance_or_an_early_lead_is_not_recommended():
    link, candidates = Network(2, 750, 0), {"default": record(1.0, 30, 0.11)}
    assert judge(runs_with(candidates), link).best
    for verdict in (
        judge(runs_with(candidates, rounded=record(1.08)), link),
        judge(runs_with({"default": record(0.7, 30, 0.12)}), FAST),
    ):
        assert verdict.rows[0].speed_up > 1.15 and verdict.best is None
        assert "uncertainty" in text.advice(verdict)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dense": record(rates=list(range(240)))}, "still rising"),
        ({"shorter": record(1.001, jitter=0.05)}, "not clearly worse"),
        ({"shorter": "CUDA out of memory"}, "out of memory"),
        ({"dense": record(alternates=True)}, "take turns"),
    ],
)
def test_a_trial_that_cannot_tell_says_so_and_credits_no_lead(changes, reason):
    candidates = {"default": record(0.5, 30), "topk": record(0.5, 300), "slow-link": record(3, 200)}
    verdict = judge(runs_with(candidates, **changes), SLOW)
    preset, other, worse = verdict.rows
    assert reason in verdict.notes[0] and 1 < preset.steps < 1.3 and preset.is_assumed
    assert math.isnan(other.steps) and math.isnan(worse.steps) == (reason != "take turns")


def test_runs_with_trouble_are_rows_and_never_the_choice():
    candidates = {
        "topk": record(saving=99, losses=[2.0] * 50 + [math.nan] * 190),
        "signsgd": record(saving=30, losses=[1e30] * 240),
        "randomk": record(saving=99, losses=[0.0] * 3, busy=math.nan),
        "natural": "ValueError: no",
    }
    verdict = judge(runs_with(candidates), SLOW)
    troubles = ["diverged at step 51", "diverged to a loss of 1e+30", "stopped after 3 steps", "failed: ValueError: no"]
    assert [row.trouble for row in verdict.rows] == troubles and verdict.best is None
    for output in (text.for_terminal(verdict), report.render(verdict, "train.py")):
        assert all(trouble in output for trouble in troubles)


def test_a_spike_in_one_run_does_not_flatten_the_plots(monkeypatch):
    limits, spiked = [], record(2, 30)
    spiked.losses[50:60] = [400.0] * 10
    monkeypatch.setattr(report.Figure, "savefig", lambda figure, *_, **__: limits.append(figure.axes[0].get_ylim()))
    report.render(judge(runs_with({"default": spiked}), SLOW), "train.py")
    assert len(limits) == 3 and all(0 < high - low < 2 for low, high in limits)


def test_other_batches_and_a_shared_gpu_are_pointed_out():
    runs = runs_with({"default": record(checksums=[2.0])}, dense=record(ranks_per_gpu=2))
    batches, gpu = judge(runs, SLOW).notes
    assert "same first weights and batches" in batches and "--step-ms" in gpu


def test_local_steps_are_tried_with_the_delay_that_the_link_needs():
    specs = [with_delay("slow-link;layer0=none", record(), Network(2, 1000, latency)) for latency in (0, 300)]
    short, long = map(resolve_config, specs)
    assert short.sync_delay == 1 and long.sync_delay >= 3 and long.overrides
    assert with_delay("slow-link:sync_delay=0", record(), SLOW) == "slow-link:sync_delay=0"
