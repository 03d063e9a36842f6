"""Unchanged scripts under a trial, on real ranks."""

import functools
import math
import pathlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from gradcomp_lightning import register_compression
from gradcomp_lightning.cli.trial.plan import Plan, Script
from gradcomp_lightning.cli.trial.runs import RunError, run
from tests.ranks import DEVICE, on_ranks
from tests.trial.scripts import job

SCRIPTS = pathlib.Path(job.__file__).parent
PLAN = Plan.training_for(20)
LOCAL = "slow-link:local_steps=4,sync_delay=2"


@functools.cache
def by_hand(spec, steps, interleaved):
    """The losses of the plan in a plain DDP loop: 14 steps, a cooldown of 6, and 4 batches on the merged weights."""

    def train(rank):
        model = DistributedDataParallel(job.Model().to(DEVICE))
        optimizer, losses = job.optimizer(model), []
        sync = register_compression(model, spec, optimizer) if spec != "none" else None
        samples = job.samples(2 * job.BATCH * steps)
        for step in range(24):
            both = samples[2 * job.BATCH * step :][: 2 * job.BATCH]
            batch = default_collate(both[rank::2] if interleaved else both[rank * job.BATCH :][: job.BATCH])
            if step == 20 and sync:
                sync.synchronize()
            with torch.set_grad_enabled(step < 20):
                losses.append(model(**{key: each.to(DEVICE) for key, each in batch.items()})["loss"])
            if step < 20:
                losses[-1].backward()
                optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (20 - step) / 6)
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses).detach()

    return torch.stack(on_ranks(train)).mean(0).tolist()


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


@pytest.fixture
def output(tmp_path):
    """The folder of the user's real run. It must stay as it is, and so must the folder around it."""
    for name in ("last.ckpt", "final.pt", "model.safetensors", "checkpoint-1/x", "checkpoints/checkpoint_1/x"):
        (path := tmp_path / "real" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("weeks of training")
    before = contents(tmp_path)
    yield tmp_path / "real"
    assert contents(tmp_path) == before


@pytest.fixture
def trial(output, hub, tmp_path_factory):
    def run_script(name, spec, *habits, steps=30, plan=PLAN):
        script = Script([str(SCRIPTS / f"with_{name}.py"), str(output), str(steps), *habits], ranks=2)
        return run(script, spec, plan, str(tmp_path_factory.mktemp("scratch")), lambda step: None)

    yield run_script
    assert hub == []


@pytest.mark.parametrize(
    ("name", "spec", "habits"),
    [
        ("accelerate", "none", ["saves", "pushes", "hooks"]),
        ("accelerate", LOCAL, ["saves", "mentions"]),
        ("lightning", "none", ["mentions"]),
        ("lightning", LOCAL, ["tunes"]),
        ("fabric", "default", []),
        ("transformers", LOCAL, []),
    ],
)
def test_a_script_trains_as_a_plain_loop_would_and_leaves_no_trace(trial, name, spec, habits):
    record = trial(name, spec, *habits)
    assert record.losses == pytest.approx(by_hand(spec, 30, name in ("lightning", "fabric")), rel=2e-4)
    assert record.own_spec == ("topk:k=0.25" if "mentions" in habits else None)
    assert record.dense_bytes == 4 * sum(parameter.numel() for parameter in job.Model().parameters())
    assert record.dense_bytes / record.sent_bytes == pytest.approx({"none": 1, "default": 12, LOCAL: 80}[spec], rel=0.4)
    assert bool(record.layers) == (spec != "none" or "mentions" in habits)
    assert record.busy > 0 and not record.alternates


def test_a_step_is_all_the_passes_that_are_accumulated(trial):
    record = trial("accelerate", "none", "accumulates")
    assert record.backward_passes == 48
    assert record.losses == pytest.approx(by_hand("none", 30, False), rel=2e-4)


def test_a_script_that_ends_early_saves_nothing_either(trial):
    assert len(trial("accelerate", "none", "saves", steps=8).losses) == 8
    assert len(trial("lightning", "none", steps=8).losses) == 8
    assert len(trial("transformers", "none", steps=8).losses) == 8


def test_batches_that_differ_between_runs_show(trial):
    short = Plan(2, 2, 0)
    dense, same, other = (
        trial("accelerate", *each, plan=short).checksums for each in (["none"], [LOCAL], ["none", "unseeded"])
    )
    assert dense == same != other and all(map(math.isfinite, dense))


@pytest.mark.parametrize(
    ("name", "habit", "message", "shown"),
    [
        ("accelerate", "raises", "KeyError: 'no such column'", 'with_accelerate.py", line'),
        ("accelerate", "dies", "Rank 1 was killed by SIGKILL", "rank 1's output"),
        ("accelerate", "bypasses", "took no training step", ""),
        ("lightning", "finished", "took no training step", ""),
        ("lightning", "shards", "cannot stand in for the strategy 'fsdp'", "lightning.Trainer("),
    ],
)
def test_a_failure_names_its_cause(trial, name, habit, message, shown):
    with pytest.raises(RunError, match=message) as failure:
        trial(name, "none", habit)
    assert shown in failure.value.output and "runpy" not in failure.value.output
