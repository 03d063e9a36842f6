"""The cells of docs/support.md for elastic runs that no other test covers."""

import os
import sys
import time
from unittest import mock

import lightning
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import CompressedDDPStrategy, machine_seed, register_compression
from tests import jobs
from tests.elastic.test_faults import global_weights_must_agree  # noqa: F401
from tests.integrations.lightning_model import QUIET, Classifier
from tests.models import loss_at, weights_of
from tests.ranks import assert_identical, on_ranks

STEPS = 60


def machine(cluster, job, data, settings="", steps=STEPS, state=None, has_ranks=False):
    def train(process, rank=0):
        each = job()
        model = each.model()
        if data:  # So that one machine fetches the model and the optimizer's state from the other.
            next(model.parameters()).data.mul_(0.5)
        if state:
            model.load_state_dict(state["model"])
        wrapped, optimizers = DistributedDataParallel(model) if has_ranks else model, each.optimizers(model)
        sync = register_compression(wrapped, cluster.spec + settings, optimizers, each.scaler)
        if state:
            sync.load_state_dict(state["sync"])
        own_steps = 0
        for _ in sync.steps_until(steps):
            each.step(wrapped, optimizers, own_steps, data + 10 * rank)
            own_steps += 1
            time.sleep(0.01)
        sync.synchronize()
        return {
            "weights": each.weights(model, optimizers),
            "loss": each.held_out_loss(model),
            "machines": len(sync.machines),
            "own_steps": own_steps,
            "state": {"model": model.state_dict(), "sync": sync.state_dict()},
        }

    return cluster.start((lambda process: on_ranks(lambda rank: train(process, rank))[0]) if has_ranks else train)


def one_model(*machines):
    results = [each.result() for each in machines]
    for result in results:
        assert_identical(result["weights"], results[0]["weights"])
        assert result["machines"] == len(machines)
    return results[0]


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        (jobs.AutocastScaledMasked, ",offload=true"),
        (jobs.MasterWeights, ""),
        (jobs.UnusedProcessed, ""),
        *(
            pytest.param(job, "", marks=pytest.mark.slow)
            for job in (jobs.Muon, jobs.Adafactor, jobs.ScheduleFree, jobs.LBFGS, jobs.Compiled, jobs.Sparse)
        ),
    ],
)
def test_two_machines_end_with_one_model_that_learns_at_least_half_as_fast_as_plain_ddp(cluster, job, settings):
    """The clock decides how many steps each machine takes, so the bound is wide."""
    if job is jobs.ScheduleFree:
        pytest.importorskip("schedulefree")
    cluster.coordinator(min_machines=2)
    result = one_model(*[machine(cluster, job, data, settings) for data in range(2)])
    assert result["loss"] < jobs.reference_loss(job, STEPS // 2)


def test_a_run_of_one_rank_resumes_on_two_machines_of_which_one_has_two_ranks(cluster):
    coordinator = cluster.coordinator()
    before = machine(cluster, jobs.Job, 0).result()
    coordinator.kill()
    cluster.coordinator(min_machines=2)
    options = {"steps": STEPS + 30, "state": before["state"]}
    after = one_model(*[machine(cluster, jobs.Job, 1 + data, has_ranks=bool(data), **options) for data in range(2)])
    assert after["own_steps"] <= 30
    assert after["state"]["sync"]["elastic"]["run"] == before["state"]["sync"]["elastic"]["run"]
    assert after["loss"] < before["loss"]


def test_join_is_refused_on_every_rank(cluster):
    def train(rank):
        job = jobs.Job()
        ddp = DistributedDataParallel(model := job.model())
        register_compression(ddp, cluster.spec, optimizers := job.optimizers(model))
        with pytest.raises(ValueError, match=r"does not serve join\(\)"), ddp.join():
            job.train(ddp, optimizers, range(8 if rank else 2), rank)

    cluster.coordinator()
    cluster.start(lambda _: on_ranks(train, timeout=20)).result()


@pytest.mark.slow
def test_two_notebooks_get_one_model_back_from_their_forked_ranks(cluster):
    class Module(Classifier):
        def training_step(self, _):
            time.sleep(0.01)
            return loss_at(self.net, machine_seed() % 1000 + self.global_step, self.global_rank)

    @mock.patch("torch.cuda._is_in_bad_fork", return_value=False)  # The harness has forked this process.
    def notebook(*_):
        sys.ps1, os.environ["GLOO_SOCKET_IFNAME"] = ">>> ", "lo"
        strategy = CompressedDDPStrategy(cluster.spec)
        lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=STEPS, **QUIET).fit(m := Module())
        with torch.no_grad():
            return weights_of(m), loss_at(m.net, 10**4, 0, 1024).item()

    cluster.coordinator(min_machines=2)
    first, second = (each.result() for each in [cluster.start(notebook), cluster.start(notebook)])
    assert_identical(first[0], second[0])
    assert first[1] < jobs.reference_loss(jobs.Job, STEPS // 4)
