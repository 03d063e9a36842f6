"""Optimizers that keep a copy of the weights train properly, and those that would undo the outer step are refused."""

import contextlib

import pytest
import schedulefree
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradcomp_lightning import register_compression
from tests.models import loss_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, link_of, on_ranks, through_file


class MasterWeights(torch.optim.Optimizer):
    """AdamW on copies of the weights, which it keeps in its state, in an inner optimizer or in one flat buffer."""

    def __init__(self, parameters, place):
        super().__init__(parameters, {"lr": 1e-3})
        weights = self.param_groups[0]["params"]
        flat = torch.cat([weight.detach().flatten().float() for weight in weights])
        parts = flat.split([weight.numel() for weight in weights])
        masters = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        inner = torch.optim.AdamW(masters, weight_decay=0)
        self.get_inner = lambda: inner
        if place == "inner optimizer":
            self.inner = inner
        if place == "state":
            self.state.update({weight: {"w": master} for weight, master in zip(weights, masters, strict=True)})

    @torch.no_grad()
    def step(self):
        weights, masters = self.param_groups[0]["params"], self.get_inner().param_groups[0]["params"]
        for weight, master in zip(weights, masters, strict=True):
            master.grad = weight.grad.float()
        self.get_inner().step()
        for weight, master in zip(weights, masters, strict=True):
            weight.copy_(master)


class Sharded(torch.optim.SGD):
    """Each parameter ends the step as one rank has updated it."""

    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.data.sub_(parameter.grad, alpha=0.05)
            dist.broadcast(parameter.data, index % 2)


class Boxed(torch.optim.SGD):
    """Most of its weights sit on the bound that it clips them to."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=0.05).clamp_(-0.01, 0.01)


@pytest.mark.parametrize("place", ["state", "inner optimizer"])
def test_master_weights_follow_the_same_course_as_plain_ones(place):
    def run(rank):
        results = []
        for build in (lambda p: torch.optim.AdamW(p, weight_decay=0), lambda p: MasterWeights(p, place)):
            ddp, optimizer, sync = wrap(mlp(), "none:local_steps=4,outer_lr=1.5", build)
            train(ddp, optimizer, rank, range(20))
            sync.consolidate()
            train(ddp, optimizer, rank, range(20, 22))
            sync.synchronize()
            results.append(weights_of(ddp))
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)

    on_ranks(run)


@pytest.mark.parametrize("evaluates_first", [False, True])
def test_a_schedule_free_optimizer_trains_as_under_plain_ddp_and_ends_with_one_model(evaluates_first, caplog):
    def run(rank):
        losses = []
        for spec in (None, "signsgd:local_steps=6,outer_flatten=false"):
            ddp, optimizer, sync = wrap(mlp(), spec, lambda p: schedulefree.AdamWScheduleFree(p, 3e-3))
            for start in range(0, 120, 20):
                optimizer.eval()
                optimizer.train()
                train(ddp, optimizer, rank, range(start, start + 20))
            assert "averaged exactly" not in caplog.text
            if evaluates_first:
                optimizer.eval()
            if sync:
                sync.synchronize()
            optimizer.eval()
            losses.append(loss_at(ddp.module, 999, 0, 2000).item())
        assert losses[1] < 1.15 * losses[0]
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


UNFIT = {"flat buffer": lambda p: MasterWeights(p, "flat buffer"), "sharded": Sharded}


@pytest.mark.parametrize("kind", UNFIT)
def test_an_optimizer_that_overwrites_the_weights_is_refused_in_the_first_round(kind):
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "none:local_steps=4", UNFIT[kind])
        with pytest.raises(ValueError, match=r"optimizer or the loop overwrites '\d\.\w+' from another rank or from a"):
            train(ddp, optimizer, rank, range(4))

    on_ranks(run)


@pytest.mark.parametrize("kind", [*UNFIT, "zero"])
def test_auto_picks_every_step_compression_for_such_an_optimizer(kind, caplog):
    def run(rank):
        build = UNFIT.get(kind) or (lambda p: ZeroRedundancyOptimizer(p, torch.optim.AdamW))
        ddp, optimizer, sync = wrap(mlp(), "auto", build)
        with link_of(1e-3):
            train(ddp, optimizer, rank, range(14))
        assert (sync.config.method.name, sync.config.local_steps, sync.drift.repairs) == ("powersgd", 1, 0)
        assert ("Local steps are ruled out, since the optimizer" in caplog.text) == (rank == 0)
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


FIT = {
    "muon": lambda p: torch.optim.Muon([each for each in p if each.ndim == 2], 0.02),
    "adamw with a huge rate": lambda p: torch.optim.AdamW(p, 1.0),
    "adafactor": torch.optim.Adafactor,
    "masters": lambda p: MasterWeights(p, "inner optimizer"),
}


@pytest.mark.parametrize("kind", FIT)
def test_auto_takes_local_steps_with_other_optimizers(kind):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "auto", FIT[kind])
        with link_of(1e-3):
            train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        assert sync.config.local_steps > 1
        assert sync.drift.repairs == 0
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("build", [Boxed, lambda p: torch.optim.SGD(p, 1.0, 0.9, weight_decay=0.01)])
def test_a_preset_refuses_neither_clipping_nor_a_huge_rate(build):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "very-slow-link", build)
        train(ddp, optimizer, rank, range(6))
        sync.synchronize()
        assert sync.drift.repairs == 0
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_auto_converges_with_sgd_near_the_largest_rate_that_ddp_bears(caplog):
    """On each rank's own, noisier batches this rate diverges, even under uncompressed model averaging."""

    def run(rank):
        losses = []
        for spec in (None, "auto"):
            torch.manual_seed(0)
            teacher, model = torch.randn(32, 16).to(DEVICE) / 6, nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 16))
            ddp, optimizer, _ = wrap(model, spec, lambda p: torch.optim.SGD(p, 0.45, 0.9))
            torch.manual_seed(1 + rank)
            with link_of(1e-3):
                for inputs in torch.randn(120, 64, 32).to(DEVICE):
                    optimizer.zero_grad()
                    (loss := (ddp(inputs) - inputs @ teacher).square().sum(1).mean() / 4).backward()
                    optimizer.step()
            losses.append(loss.item())
        assert losses[1] < 2 * losses[0] < 0.1
        assert ("Local steps are ruled out, since SGD may diverge" in caplog.text) == (rank == 0)

    on_ranks(run)


def test_an_optimizer_that_comes_late_is_tested_too():
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "slow-link")
        train(ddp, optimizer, rank, range(8))
        with pytest.raises(ValueError, match="overwrites"):
            train(ddp, MasterWeights(ddp.parameters(), "flat buffer"), rank, range(4))

    on_ranks(run)


def test_a_loop_that_copies_its_own_master_weights_into_the_model_is_refused():
    def run(rank):
        ddp, _, _ = wrap(mlp(), None)
        register_compression(ddp, "slow-link")
        masters = weights_of(ddp)
        with pytest.raises(ValueError, match="overwrites"):
            for step in range(4):
                ddp.zero_grad()
                loss_at(ddp, step, rank).backward()
                for master, weight in zip(masters, ddp.parameters(), strict=True):
                    weight.data.copy_(master.sub_(weight.grad, alpha=0.05))

    on_ranks(run)


@pytest.mark.parametrize("spec", ["slow-link", "auto"])
def test_lbfgs_takes_no_local_steps(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec, lambda p: torch.optim.LBFGS(p, 0.1, max_iter=6))

        def closure():
            optimizer.zero_grad()
            loss = loss_at(ddp, 0, 0)
            loss.backward()
            return loss

        refusal = pytest.raises(ValueError, match="LBFGS makes several backward passes in one step")
        with link_of(1e-3), contextlib.nullcontext() if spec == "auto" else refusal:
            for _ in range(3):
                optimizer.step(closure)
        assert spec != "auto" or (sync.config.local_steps, sync.config.auto) == (1, False)

    on_ranks(run)


def test_a_loop_that_restores_the_weights_after_a_pass_keeps_the_outer_steps():
    """As SAM does."""

    def run(rank):
        results = []
        for restores in (False, True):
            ddp, optimizer, sync = wrap(mlp(), "slow-link", torch.optim.Adam)
            for step in range(20):
                backup = weights_of(ddp)
                optimizer.zero_grad()
                loss_at(ddp, step, rank).backward()
                if restores:
                    torch._foreach_copy_([weight.data for weight in ddp.parameters()], backup)
                optimizer.step()
            sync.synchronize()
            results.append(weights_of(ddp))
        assert_identical(*results)

    on_ranks(run)


@pytest.mark.parametrize("sync_first", [False, True])
def test_a_schedule_free_run_that_saves_in_eval_mode_resumes_exactly(sync_first):
    def build():
        return wrap(mlp(), "slow-link", lambda p: schedulefree.AdamWScheduleFree(p, 3e-3))

    def run(rank):
        parts = ddp, optimizer, sync = build()
        optimizer.train()
        train(ddp, optimizer, rank, range(10))
        optimizer.eval()
        saved = through_file([part.state_dict() for part in parts])
        dist.broadcast_object_list(shared := saved[:2])
        results = []
        for resumes in (False, True):
            if resumes:
                parts = ddp, optimizer, sync = build()
                for part, state in list(zip(parts, [*shared, saved[2]], strict=True))[:: -1 if sync_first else 1]:
                    part.load_state_dict(state)
            optimizer.train()
            train(ddp, optimizer, rank, range(10, 20))
            sync.synchronize()
            results.append(weights_of(ddp))
        assert_identical(*results)

    on_ranks(run)
