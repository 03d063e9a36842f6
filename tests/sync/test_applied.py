"""What the user skips, clears or clips stays away. The reference is a run that never saw the gradient."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import GradientProcessor, hybrid_mesh, register_compression
from gradcomp_lightning.sync import applied
from tests.models import (
    ONE_PER_FAMILY,
    Probe,
    deliver,
    gradients_at,
    loss_at,
    mlp,
    residuals_of,
    tensors_of,
    weights_of,
)
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file
from tests.sync.test_fsdp import sharded

SHAPES = [(160, 144), (300,)]
TOPK = "topk:k=0.05"


@pytest.fixture(params=["with a copy", "without a copy"])
def any_size(request, monkeypatch):
    if request.param == "without a copy":
        monkeypatch.setattr(applied, "CHEAP_COPY_BYTES", 0)


def probe(spec, named=True, **options):
    ddp = DistributedDataParallel(Probe(SHAPES).to(DEVICE), **options)
    optimizer = torch.optim.SGD(ddp.parameters(), 1.0)
    return ddp, optimizer, register_compression(ddp, spec, optimizer if named else None)


def backward(ddp, step, rank, factor=1.0):
    ddp([factor * gradient for gradient in gradients_at(step, rank, SHAPES)]).backward()
    return nn.utils.get_total_norm([weight.grad for weight in ddp.parameters()])


@pytest.mark.parametrize("spec", ONE_PER_FAMILY)
@pytest.mark.parametrize(("ranks", "bad_step", "set_to_none"), [(2, 0, True), (3, 4, False)])
def test_skipping_a_spike_loses_one_update(spec, ranks, bad_step, set_to_none, any_size):
    def run(rank):
        ddp, optimizer, _ = probe(spec)
        skipped = []
        for step in range(12):
            optimizer.zero_grad(set_to_none)
            if backward(ddp, step, rank, 1e4 if (step, rank) == (bad_step, 1) else 1) > 1000:
                skipped.append(step)
            else:
                optimizer.step()
        return skipped, weights_of(ddp)

    outcomes = on_ranks(run, ranks)
    assert outcomes[0][0] == [bad_step]
    assert_identical(outcomes[0], outcomes[-1])


@pytest.mark.parametrize("spec", ["default", TOPK, "signsgd", "ef21"])
@pytest.mark.parametrize("clipper", ["norm", "value", "processor", "closure"])
def test_a_clipped_spike_affects_one_step(spec, clipper, any_size):
    def run(rank):
        ddp, optimizer, _ = probe(spec)
        if clipper == "processor":
            GradientProcessor({"clipping": 400.0}).attach(optimizer)
        norms = []

        def closure():
            optimizer.zero_grad()
            norms.append(backward(ddp, len(norms), rank, 1e4 if (len(norms), rank) == (4, 1) else 1))
            if clipper == "value":
                nn.utils.clip_grad_value_(ddp.parameters(), 10)
            elif clipper != "processor":
                nn.utils.clip_grad_norm_(ddp.parameters(), 400)

        for _ in range(12):
            optimizer.step(closure if clipper == "closure" else closure())
        return [step for step, norm in enumerate(norms) if norm > 400]

    assert on_ranks(run) == [[4], [4]]


class ClippingSGD(torch.optim.Optimizer):
    """It clips inside its step: `.grad` itself, as LAMB and BertAdam do, or a copy of it."""

    def __init__(self, parameters, in_place):
        super().__init__(parameters, {})
        self.in_place = in_place

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        factor = (400 / nn.utils.get_total_norm([weight.grad for weight in weights])).clamp_max(1)
        for weight in weights:
            weight -= weight.grad.mul_(factor) if self.in_place else weight.grad * factor


@pytest.mark.parametrize(
    ("spec", "in_place", "bad_steps"),
    [
        ("default", True, [0, 2, 4, 6, 8, 10]),
        ("default", False, [0, 5, 6, 9]),
        ("ef21:take_over_momentum=false", False, [4]),
    ],
)
def test_a_spike_that_is_clipped_inside_the_step_affects_one_step(spec, in_place, bad_steps, any_size):
    def run(rank):
        ddp, _, _ = probe(spec, named=False)
        optimizer, norms = ClippingSGD(ddp.parameters(), in_place), []
        for step in range(12):
            optimizer.zero_grad()
            norms.append(backward(ddp, step, rank, 1e4 if rank and step in bad_steps else 1))
            optimizer.step()
        return [step for step, norm in enumerate(norms) if norm > 400], weights_of(ddp)

    outcomes = on_ranks(run)
    assert outcomes[0][0] == bad_steps
    assert_identical(*outcomes)


def test_a_rare_large_gradient_that_torchs_optimizer_applies_loses_nothing():
    def run(rank):
        ddp, optimizer, sync = probe(TOPK)
        owed = 0
        for step in range(8):
            gradients = [gradient * (100 if step == 5 else 1) for gradient in gradients_at(step, rank, SHAPES)]
            optimizer.zero_grad()
            ddp(gradients).backward()
            owed += gradients[0] - ddp.module.weights[0].grad
            optimizer.step()
        dist.all_reduce(owed.sub_(residuals_of(sync)[0].to(DEVICE)))
        assert owed.abs().max() < 1e-3

    on_ranks(run)


def test_a_lasting_rise_becomes_usual_and_a_tensor_that_jumps_alone_loses_nothing():
    def run(rank):
        ddp, _, sync = probe(TOPK)
        optimizer = ClippingSGD(ddp.parameters(), in_place=False)
        for step in range(18):
            if step == 12:
                owed = [residual.to(DEVICE) for residual in residuals_of(sync)]
            matrix, vector = gradients_at(step, rank, SHAPES)
            gradients = [matrix * (30 if step > 2 else 1), vector * (1 if step > 14 else 1e-4)]
            optimizer.zero_grad()
            ddp(gradients).backward()
            if step >= 12:
                owed = [sum_ + g - w.grad for sum_, g, w in zip(owed, gradients, ddp.parameters(), strict=True)]
            optimizer.step()
        for lost, residual in zip(owed, residuals_of(sync), strict=True):
            dist.all_reduce(lost.sub_(residual.to(DEVICE)))
            assert lost.abs().max() < 1e-3

    on_ranks(run)


def test_a_resume_knows_the_usual_norm_and_a_state_without_it_opens():
    def run(rank):
        ddp, _, sync = probe(TOPK)
        for step in range(3):
            deliver(ddp, gradients_at(step, rank, SHAPES))
        state, norms = through_file(sync.state_dict()), []
        for factor in (1e4, 1):
            resumed = probe(TOPK)
            resumed[2].load_state_dict(state)
            backward(resumed[0], 3, rank, factor)
            ClippingSGD(resumed[0].parameters(), in_place=False).step()
            norms.append(residuals_of(resumed[2])[0].norm())
            for entry in state["tensors"].values():
                entry.pop("usual_norm", None)
        deliver(ddp, gradients_at(3, rank, SHAPES))
        assert norms[0] < 1000
        assert_identical(residuals_of(resumed[2]), residuals_of(sync))

    on_ranks(run)


def test_clipping_at_every_step_leaves_error_feedback_whole(any_size):
    def run(rank):
        ddp, optimizer, sync = probe(TOPK)
        for step in range(30):
            if step == 15:
                given = residuals_of(sync)[0].to(DEVICE)
            optimizer.zero_grad()
            backward(ddp, step, rank)
            if step >= 15:
                given += gradients_at(step, rank, SHAPES)[0] - ddp.module.weights[0].grad
            nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
            optimizer.step()
        lost = given - residuals_of(sync)[0].to(DEVICE)
        dist.all_reduce(lost)
        assert lost.abs().max() < 1e-4

    on_ranks(run)


class Wrapper(torch.optim.Optimizer):
    """Like the usual SAM, it has another optimizer make the update, and its own `step` is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 1.0)


@pytest.mark.parametrize("optimizer_is", ["named", "not named", "wrapped"])
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_a_cleared_pass_between_all_updates_leaves_no_trace(optimizer_is, find_unused_parameters):
    def trained(rank, stray):
        ddp = DistributedDataParallel(Probe(SHAPES).to(DEVICE), find_unused_parameters=find_unused_parameters)
        wrapper = Wrapper(ddp.parameters())
        register_compression(ddp, "default", {"named": wrapper.base, "wrapped": wrapper}.get(optimizer_is))
        for step in range(14):
            ddp.zero_grad()
            backward(ddp, step, rank)
            wrapper.base.step()
            if stray:
                ddp.zero_grad()
                backward(ddp, 100 + step, rank, 10)
        return weights_of(ddp)

    on_ranks(lambda rank: assert_identical(trained(rank, True), trained(rank, False)))


def test_a_large_state_gets_a_copy_only_where_passes_are_often_cleared(monkeypatch):
    monkeypatch.setattr(applied, "CHEAP_COPY_BYTES", 0)

    def run(rank):
        ddp, optimizer, sync = probe(TOPK)
        taken_back = []
        for step in range(4):
            optimizer.zero_grad()
            backward(ddp, step, rank)
            optimizer.step()
            before = residuals_of(sync)[0]
            optimizer.zero_grad()
            backward(ddp, 100 + step, rank)
            ddp.module.weights[0].grad = None
            optimizer.step()
            after = residuals_of(sync)[0]
            taken_back.append("exactly" if torch.equal(after, before) else None if after.any() else "with the rest")
        assert taken_back == ["with the rest", "with the rest", "exactly", "exactly"]
        assert [bool(account.saved) for account in sync.averager._applied._accounts.values()] == [True, False]

    on_ranks(run)


@pytest.mark.parametrize("named", [False, True])
def test_updates_made_by_hand_keep_their_error_feedback(named):
    def run(rank):
        ddp, _, sync = probe(f"{TOPK},take_over_momentum=false", named)
        given = 0
        for step in range(5):
            backward(ddp, step, rank)
            given += gradients_at(step, rank, SHAPES)[0] - ddp.module.weights[0].grad
            ddp.zero_grad()
        lost = given - residuals_of(sync)[0].to(DEVICE)
        dist.all_reduce(lost)
        assert lost.abs().max() < 1e-4

    on_ranks(run)


def test_a_large_pass_that_is_discarded_between_all_updates_by_hand_stays_away():
    def run(rank):
        ddp, _, _ = probe("default", named=False)
        for step in range(24):
            ddp.zero_grad()
            assert backward(ddp, step, rank, 100 if step % 2 else 1) < 400 or step % 2

    on_ranks(run)


@pytest.mark.parametrize("loop", ["not named", "master weights", "skips inside a wrapper"])
def test_a_spike_stays_away_where_we_are_not_told_of_the_optimizer(loop):
    class Skipping(Wrapper):
        def step(self):
            if nn.utils.get_total_norm([weight.grad for weight in self.param_groups[0]["params"]]) < 1000:
                self.base.step()

    def run(rank):
        ddp = DistributedDataParallel(Probe(SHAPES).to(DEVICE))
        weights = [weight.detach().clone() for weight in ddp.parameters()]
        optimizer = Skipping(weights if loop == "master weights" else ddp.parameters())
        register_compression(ddp, "default", None if loop == "not named" else optimizer)
        bad_step, norms = 0 if loop == "not named" else 3, []
        for step in range(8):
            ddp.zero_grad()
            norms.append(backward(ddp, step, rank, 1e7 if (step, rank) == (bad_step, 1) else 1))
            for copy, weight in zip(weights, ddp.parameters(), strict=True):
                copy.grad = weight.grad
            if loop != "not named" or norms[-1] < 1000:
                optimizer.step()
        assert [step for step, norm in enumerate(norms) if norm > 1000] == [bad_step]

    on_ranks(run)


def test_a_checkpoint_right_after_a_skipped_update_does_not_hold_the_spike(any_size):
    def run(rank):
        ddp, optimizer, sync = probe(TOPK)
        backward(ddp, 0, rank)
        optimizer.step()
        optimizer.zero_grad()
        backward(ddp, 1, rank, 1e4)
        resumed = probe(TOPK)
        resumed[2].load_state_dict(through_file(sync.state_dict()))
        optimizer.zero_grad()
        assert backward(resumed[0], 2, rank) == backward(ddp, 2, rank) < 1000

    on_ranks(run)


@pytest.mark.parametrize("spec", ["ef21", "default"])
@pytest.mark.parametrize("bad_step", [3, 5])
def test_a_rank_that_has_joined_follows_the_others_clipping(spec, bad_step, any_size):
    def run(rank):
        ddp, optimizer, _ = probe(spec)
        for steps in (range(6 if rank else 2), range(6, 9)):
            with ddp.join():
                for step in steps:
                    optimizer.zero_grad()
                    backward(ddp, step, rank, 1e4 if step == bad_step else 1)
                    nn.utils.clip_grad_norm_(ddp.parameters(), 400)
                    optimizer.step()
        return [weight.grad for weight in ddp.parameters()]

    assert_identical(*on_ranks(run))


def test_a_resume_under_clipping_is_exact(any_size):
    def play(parts, rank, steps):
        for step in steps:
            parts[1].zero_grad()
            backward(parts[0], step, rank, 1 + 5 * (step % 3 == 0))
            nn.utils.clip_grad_norm_(parts[0].parameters(), 1.0)
            parts[1].step()
        return weights_of(parts[0]), tensors_of(parts[2].state_dict())

    def run(rank):
        play(parts := probe("default"), rank, range(12))
        resumed = probe("default")
        for part, state in zip(resumed, through_file([part.state_dict() for part in parts]), strict=True):
            part.load_state_dict(state)
        assert_identical(play(resumed, rank, range(12, 17)), play(parts, rank, range(12, 17)))

    on_ranks(run)


@pytest.mark.parametrize("spec", ["default", TOPK])
def test_a_gradient_waits_unharmed_through_a_pass_that_does_not_use_its_parameter(spec):
    def run(rank):
        for view in (False, True):
            ddp, _, sync = probe(spec, find_unused_parameters=True, gradient_as_bucket_view=view)
            first, second = gradients_at(0, rank, SHAPES)
            ddp([first, None]).backward()
            before = ddp.module.weights[0].grad.clone(), residuals_of(sync)[0]
            ddp([None, second]).backward()
            assert_identical((ddp.module.weights[0].grad, residuals_of(sync)[0]), before)

    on_ranks(run)


def test_a_sharded_model_skips_one_update_too():
    def run(rank):
        model, optimizer, _ = sharded(mlp(), hybrid_mesh(DEVICE.type, 2), TOPK)
        skipped = []
        for step in range(8):
            optimizer.zero_grad()
            (loss_at(model, step, rank) * (1e4 if (step, rank) == (3, 1) else 1)).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor() > 10:
                skipped.append(step)
            else:
                optimizer.step()
        return skipped

    assert on_ranks(run, 4) == [[3]] * 4
