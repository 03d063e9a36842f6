"""What the user writes stays written, what no rank has moved stays as it is, and the ranks end with one model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.models import batch_at, loss_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file

PRESETS = ["fast-link", "slow-link", "very-slow-link"]


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-3)


def exported(model):
    return copy.deepcopy(model.state_dict())


def stop_learning(optimizer):
    optimizer.param_groups[0]["lr"] = 0.0


WRITES = {
    "fill": lambda tensor: tensor.fill_(0.5),
    "one entry": lambda tensor: tensor.view(-1)[-2:-1].fill_(0.01),
    "reorder": lambda tensor: tensor.copy_(tensor.flip(0)),
    "negate": torch.Tensor.neg_,
    "prune": lambda tensor: tensor.mul_(tensor.abs() > tensor.abs().median()),
}


@pytest.mark.parametrize(
    "write", [name if name == "prune" else pytest.param(name, marks=pytest.mark.slow) for name in WRITES]
)
@pytest.mark.parametrize("spec", [*PRESETS, "signsgd:local_steps=4,outer_lr=1,outer_momentum=0.5"])
def test_a_write_to_any_one_parameter_at_any_step_becomes_the_global_weights(spec, write, caplog):
    def run(rank):
        for index, name in enumerate(dict(mlp().named_parameters())):
            ddp, optimizer, sync = wrap(mlp(), spec, adam)
            train(ddp, optimizer, rank, range(9 + index))
            value = exported(ddp.module)[name]
            WRITES[write](value)
            ddp.module.get_parameter(name).data.copy_(value)
            stop_learning(optimizer)
            for step in range(18):
                assert_identical(ddp.module.state_dict()[name], value)
                train(ddp, optimizer, rank, [step])
            sync.synchronize()
            assert_identical(ddp.module.get_parameter(name).data, value)
        assert "averaged exactly" not in caplog.text
        assert "drifted" not in caplog.text

    on_ranks(run)


def test_pruning_by_each_ranks_local_weights_ends_as_sparse_as_rank_0_made_it(caplog):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(15))
        written = WRITES["prune"](ddp.module[2].weight.data).clone()
        stop_learning(optimizer)
        train(ddp, optimizer, rank, range(16))
        assert caplog.text.count("averaged exactly") == (rank == 0)
        shown = exported(ddp.module)["2.weight"]
        sync.synchronize()
        return written, shown, ddp.module[2].weight.data

    (first, *results), (second, *others) = on_ranks(run)
    assert not torch.equal(first == 0, second == 0)
    assert_identical([*results, *others], [(first / 2 + second / 2) * (first != 0)] * 4)


def test_a_write_between_backward_and_the_update_is_seen():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(8))
        stop_learning(optimizer)
        loss_at(ddp, 8, rank).backward()
        nn.init.constant_(ddp.module[2].weight, 0.25)
        optimizer.step()
        train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        assert (ddp.module[2].weight == 0.25).all()

    on_ranks(run)


@pytest.mark.parametrize("steps", [8, 9, 10])
def test_a_large_write_through_data_between_backward_and_the_update_is_not_taken_for_learning(steps):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(steps))
        stop_learning(optimizer)
        loss_at(ddp, steps, rank).backward()
        written = 5 * mlp(seed=1)[2].weight.data.to(DEVICE)
        ddp.module[2].weight.data.copy_(written)
        optimizer.step()
        shown = [exported(ddp.module)["2.weight"]]
        train(ddp, optimizer, rank, range(8))
        shown.append(exported(ddp.module)["2.weight"])
        sync.synchronize()
        for weight in (*shown, ddp.module[2].weight.data):  # An outer step that was due lies on top.
            assert (weight - written).norm() < 0.05 * written.norm()

    on_ranks(run)


@pytest.mark.parametrize("spec", PRESETS)
@pytest.mark.parametrize("place", ["after the step", "in a step hook"])
def test_constraints_and_a_moving_average_in_the_module_hold_at_the_end(spec, place):
    def run(rank):
        model = nn.Sequential(mlp())
        model[0][0].teacher = copy.deepcopy(model[0][4]).requires_grad_(False)
        ddp, optimizer, sync = wrap(model, spec, adam)

        def constrain(*_):
            model[0][2].weight.data.clamp_(min=0)
            model[0][0].teacher.weight.data.lerp_(model[0][4].weight.data, 0.1)

        if place == "in a step hook":
            optimizer.register_step_post_hook(constrain)
        for step in range(48):
            if step == 24:
                sync.metrics()
            train(ddp, optimizer, rank, [step])
            if place == "after the step":
                constrain()
            assert model.state_dict()["0.2.weight"].min() == 0
        assert sync.metrics()["compression/ratio"] > 20  # The constraint is not paid for in every round.
        sync.synchronize()
        assert model[0][2].weight.min() == 0
        return weights_of(model)

    assert_identical(*on_ranks(run))


def test_a_rewind_is_seen_beside_a_constraint():
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "slow-link", adam)
        weight, other = ddp.module[2].weight.data, mlp(seed=1)[2].weight.data.clamp(min=0).to(DEVICE)
        for step in range(30):
            if step == 14:
                weight.copy_(other)
                stop_learning(optimizer)
            train(ddp, optimizer, rank, [step])
            weight.clamp_(min=0)
        assert_identical(weight, other)

    on_ranks(run)


@pytest.mark.parametrize("spec", PRESETS)
@pytest.mark.parametrize("how", ["gradient hook", "masked .grad", "masked weights"])
def test_pruned_weights_stay_zero(spec, how):
    def run(rank):
        model = mlp().to(DEVICE)
        weight = model[2].weight
        mask = weight.abs() > weight.abs().median()
        weight.data.mul_(mask)
        if how == "gradient hook":
            weight.register_hook(lambda gradient: gradient * mask)
        ddp, optimizer, sync = wrap(model, spec, torch.optim.AdamW)
        for step in range(24):
            optimizer.zero_grad()
            loss_at(ddp, step, rank).backward()
            if how == "masked .grad":
                weight.grad.mul_(mask)
            optimizer.step()
            if how == "masked weights":
                weight.data.mul_(mask)
            assert not model.state_dict()["2.weight"][~mask].any()
        sync.synchronize()
        assert torch.equal(weight != 0, mask)

    on_ranks(run)


@pytest.mark.parametrize("spec", PRESETS)
@pytest.mark.parametrize("decay", [0, 2])
def test_entries_with_no_gradient_only_decay_as_under_plain_ddp(spec, decay):
    def run(rank):
        results = []
        for each in (None, spec):
            model = mlp().to(DEVICE)
            frozen = torch.rand(256, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.5
            model[2].weight.register_hook(lambda gradient, frozen=frozen: gradient * ~frozen)
            ddp, optimizer, sync = wrap(model, each, lambda p: torch.optim.AdamW(p, 3e-3, weight_decay=decay))
            train(ddp, optimizer, rank, range(40))
            if sync:
                sync.synchronize()
            results.append(model[2].weight.data[frozen])
        torch.testing.assert_close(*results, atol=0, rtol=1e-3 if decay else 0)

    on_ranks(run)


@pytest.mark.parametrize("spec", ["slow-link", "signsgd:local_steps=4,outer_lr=1,outer_momentum=0.5"])
def test_loading_good_weights_cures_a_nan_at_every_point_of_a_round(spec):
    def run(rank):
        for start in range(8, 15):
            ddp, optimizer, sync = wrap(mlp(), spec)
            train(ddp, optimizer, rank, range(start))
            good = exported(ddp)
            (loss_at(ddp, 0, rank) * torch.nan).backward()
            optimizer.step()
            train(ddp, optimizer, rank, range(3))
            ddp.load_state_dict(good)
            assert_identical(exported(ddp), good)
            train(ddp, optimizer, rank, range(14))
            sync.synchronize()
            assert all(weight.isfinite().all() for weight in ddp.parameters())

    on_ranks(run)


@pytest.mark.parametrize("sync_first", [False, True])
def test_other_weights_that_are_loaded_after_a_resume_win(sync_first):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(10))
        saved = through_file([ddp.state_dict(), sync.state_dict()])
        ddp, optimizer, sync = wrap(mlp(seed=1), "slow-link", adam)
        for part, state in list(zip((ddp, sync), saved, strict=True))[:: -1 if sync_first else 1]:
            part.load_state_dict(state)
        ddp.module.load_state_dict(mlp(seed=2).state_dict())
        assert_identical(weights_of(ddp), weights_of(mlp(seed=2).to(DEVICE)))
        stop_learning(optimizer)
        train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        assert_identical(weights_of(ddp), weights_of(mlp(seed=2).to(DEVICE)))

    on_ranks(run)


@pytest.mark.parametrize("spec", ["default", "slow-link"])
def test_global_weights_are_read_and_written_in_their_block(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec, adam)
        train(ddp, optimizer, rank, range(10))
        local, shared = weights_of(ddp), exported(ddp.module)
        with sync.global_weights():
            assert_identical(weights_of(ddp), list(shared.values()))
            ddp.module[2].weight.data.mul_(0.99)
        assert_identical(weights_of(ddp), [*local[:2], 0.99 * shared["2.weight"], *local[3:]])
        stop_learning(optimizer)
        train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        assert_identical(ddp.module[2].weight.data, 0.99 * shared["2.weight"])
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def model_with_everything():
    model = nn.Sequential(nn.BatchNorm1d(32), mlp())
    model[0].teacher = copy.deepcopy(model[1][4]).requires_grad_(False)
    return model


def train_with_habits(ddp, optimizer, rank, steps):
    for step in steps:
        train(ddp.train(), optimizer, rank, [step])
        ddp.module[1][0].weight.data.clamp_(-0.1, 0.1)
        ddp.module[0].teacher.weight.data.lerp_(ddp.module[1][4].weight.data, 0.1)
        if step == 7:
            WRITES["prune"](ddp.module[1][2].weight.data)


@pytest.mark.parametrize("spec", ["slow-link", "default:local_steps=4,outer_momentum=0.5"])
def test_consolidating_shows_what_synchronizing_would_give_and_changes_nothing(spec):
    def run(rank):
        ends, inputs = {}, batch_at(0, 0)[0].to(DEVICE)
        for steps in (1, 5, 8, 9, 12, 16):
            ddp, optimizer, sync = wrap(model_with_everything(), spec, torch.optim.AdamW)
            train_with_habits(ddp, optimizer, rank, range(steps))
            sync.synchronize()
            ends[steps] = exported(ddp), ddp.module.eval()(inputs).detach()
        ddp, optimizer, sync = wrap(model_with_everything(), spec, torch.optim.AdamW)
        for step in range(16):
            train_with_habits(ddp, optimizer, rank, [step])
            assert not sync.is_consolidated
            sync.consolidate()
            assert sync.is_consolidated
            if step + 1 in ends:
                with torch.no_grad():
                    assert_identical((exported(ddp), ddp.module.eval()(inputs)), ends[step + 1])
        sync.synchronize()
        assert_identical(exported(ddp), ends[16][0])
        return ends

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("consolidates", [False, True])
def test_resume_is_exact_around_writes_and_constraints(consolidates):
    def run(rank):
        parts = ddp, optimizer, sync = wrap(model_with_everything(), "slow-link", torch.optim.AdamW)
        saved = []
        for step in range(18):
            if consolidates:
                sync.consolidate()
            saved.append(through_file([part.state_dict() for part in parts]))
            train_with_habits(ddp, optimizer, rank, [step])
        sync.synchronize()
        expected = weights_of(ddp.module[1])
        for start, states in enumerate(saved):
            parts = ddp, optimizer, sync = wrap(model_with_everything(), "slow-link", torch.optim.AdamW)
            for part, state in list(zip(parts, states, strict=True))[:: 1 if start % 2 else -1]:
                part.load_state_dict(state)
            train_with_habits(ddp, optimizer, rank, range(start, 18))
            sync.synchronize()
            torch.testing.assert_close(weights_of(ddp.module[1]), expected, rtol=0, atol=0, msg=f"from step {start}")

    on_ranks(run)


def test_an_export_has_the_statistics_that_evaluation_used():
    def run(rank):
        ddp, optimizer, _ = wrap(nn.Sequential(nn.BatchNorm1d(32, affine=False), mlp()), "slow-link", adam)
        reloaded, inputs = copy.deepcopy(ddp.module).eval(), batch_at(0, 0)[0].to(DEVICE)
        for step in range(10):
            train(ddp.train(), optimizer, rank, [step])
            reloaded.load_state_dict(ddp.module.state_dict())
            with torch.no_grad():
                assert_identical(ddp.module.eval()(inputs), reloaded(inputs))
        ddp.module[0].reset_running_stats()
        assert not ddp.module.state_dict()["0.running_mean"].any()

    on_ranks(run)


def swap_by_copying(model, other):
    backup = weights_of(model)
    torch._foreach_copy_([p.data for p in model.parameters()], weights_of(other))
    assert_identical(model.state_dict(), other.state_dict())
    torch._foreach_copy_([p.data for p in model.parameters()], backup)


def swap_by_loading(model, other):
    backup = exported(model)
    model.load_state_dict(other.state_dict())
    assert_identical(model.state_dict(), other.state_dict())
    model.load_state_dict(backup)
    assert_identical(model.state_dict(), backup)


def test_swapping_other_weights_in_and_out_does_not_change_training():
    def run(rank):
        results, other = [], mlp(seed=1).to(DEVICE)
        for swap in (lambda *_: None, swap_by_copying, swap_by_loading):
            ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
            for step in range(15):
                train(ddp, optimizer, rank, [step])
                swap(ddp.module, other)
            sync.synchronize()
            results.append(weights_of(ddp))
        assert_identical(results[1:], results[:1] * 2)

    on_ranks(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_through_the_state_dict_stays(dtype):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp().to(dtype), "slow-link", adam)
        train(ddp, optimizer, rank, range(10))
        other = mlp(seed=1).to(DEVICE, dtype)
        for name, tensor in ddp.module.state_dict().items():
            tensor.copy_(other.state_dict()[name])
        stop_learning(optimizer)
        train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        assert_identical(weights_of(ddp), weights_of(other))

    on_ranks(run)


def test_a_constraint_holds_though_another_backward_pass_follows_it():
    """As a WGAN's critic is clipped before the generator's pass."""

    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        for step in range(20):
            train(ddp, optimizer, rank, [step])
            for weight in ddp.parameters():
                weight.data.clamp_(-0.05, 0.05)
            loss_at(ddp, step, rank).backward()
        sync.synchronize()
        return max(weight.abs().max().item() for weight in ddp.parameters())

    assert on_ranks(run) == [pytest.approx(0.05, abs=1e-7)] * 2


def test_torchs_pruning_in_mid_run_ends_with_one_model():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(10))
        prune.l1_unstructured(ddp.module[2], "weight", 0.5)
        train(ddp, optimizer, rank, range(10))
        sync.synchronize()
        return ddp.state_dict()

    assert_identical(*on_ranks(run))


def test_resume_is_exact_after_a_layer_was_unfrozen():
    def build():
        (model := mlp())[2].requires_grad_(False)
        return wrap(model, "slow-link", adam)

    def run(rank):
        parts = ddp, optimizer, sync = build()
        train(ddp, optimizer, rank, range(4))
        ddp.requires_grad_(True)
        train(ddp, optimizer, rank, range(4, 13))
        saved = through_file([part.state_dict() for part in parts])
        train(ddp, optimizer, rank, range(13, 20))
        sync.synchronize()
        parts = resumed, optimizer, sync = build()
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        train(resumed.requires_grad_(True), optimizer, rank, range(13, 20))
        sync.synchronize()
        assert_identical(weights_of(resumed), weights_of(ddp))

    on_ranks(run)


@pytest.mark.parametrize("place", ["before the update", "after the update"])
def test_weight_decay_by_hand_shrinks_the_weights_as_adamws_own_does(place):
    def train_with_decay(ddp, optimizer, rank, steps):
        for step in steps:
            optimizer.zero_grad()
            loss_at(ddp, step, rank).backward()
            for now in ("before the update", "after the update"):
                if now == place:
                    torch._foreach_mul_([weight.data for weight in ddp.parameters()], 0.999)
                if now == "before the update":
                    optimizer.step()

    def run(rank):
        adamw, optimizer, sync = wrap(mlp(), "slow-link", lambda p: torch.optim.AdamW(p, 1e-3, weight_decay=1))
        train(adamw, optimizer, rank, range(48))
        sync.synchronize()
        parts = ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train_with_decay(ddp, optimizer, rank, range(38))
        saved = through_file([part.state_dict() for part in parts])
        train_with_decay(ddp, optimizer, rank, range(38, 48))
        sync.synchronize()
        assert ddp.module[2].weight.norm().item() == pytest.approx(adamw.module[2].weight.norm().item(), rel=0.01)

        parts = resumed, optimizer, sync = wrap(mlp(seed=1), "slow-link", adam)
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        train_with_decay(resumed, optimizer, rank, range(38, 48))
        sync.synchronize()
        assert_identical(weights_of(resumed), weights_of(ddp))

    on_ranks(run)


def test_light_pruning_through_data_before_each_update_ends_with_all_its_zeros():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link")
        weight = ddp.module[2].weight
        mask = weight.abs() > 0.0125  # A fifth of the entries, and under a tenth of the norm.
        for step in range(40):
            optimizer.zero_grad()
            loss_at(ddp, step, rank).backward()
            if step >= 20:
                weight.data.mul_(mask)
                weight.grad.mul_(mask)
            optimizer.step()
        sync.synchronize()
        assert torch.equal(weight != 0, mask)

    on_ranks(run)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.05, 0.05)])
def test_a_clamp_inside_the_optimizers_step_holds_in_the_consolidated_and_the_final_model(low, high):
    class Projected(torch.optim.Adam):
        def step(self):
            super().step()
            self.param_groups[0]["params"][2].data.clamp_(low, high)

    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", Projected)
        train(ddp, optimizer, rank, range(21))
        sync.consolidate()
        shown = exported(ddp.module)["2.weight"]
        sync.synchronize()
        assert_identical([shown.clamp(low, high), ddp.module[2].weight.data], [shown] * 2)
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("before_update", [False, True])
def test_an_l1_penalty_by_hand_shrinks_the_weights_as_under_plain_ddp(before_update):
    def run(rank):
        norms = []
        for spec in (None, "slow-link"):
            ddp, optimizer, sync = wrap(mlp(), spec, adam)
            weight = ddp.module[2].weight.data

            def shrink(*_, weight=weight):
                weight.copy_(nn.functional.softshrink(weight, 1e-4))

            (optimizer.register_step_pre_hook if before_update else optimizer.register_step_post_hook)(shrink)
            train(ddp, optimizer, rank, range(48))
            if sync:
                sync.synchronize()
            norms.append(weight.norm().item())
        assert norms[1] == pytest.approx(norms[0], rel=0.05)

    on_ranks(run)


def test_an_optimizer_that_calls_others_is_not_taken_to_write():
    class Both(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters := list(parameters), {})
            self.step_each = [torch.optim.SGD(part, 0.05).step for part in (parameters[:3], parameters[3:])]

        def step(self):
            for step in self.step_each:
                step()

    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", Both)
        train(ddp, optimizer, rank, range(20))
        assert not any(history.recent_for for history in sync.averager.model.histories.values())

    on_ranks(run)
