import copy
import gc

import pytest
import torch
from torch import nn

from gradcomp_lightning import OuterOptimizer
from gradcomp_lightning.ops.whitening import whiten_spectra
from gradcomp_lightning.sync.checkpoint import mean_state
from tests.models import ONE_PER_FAMILY, Probe, batch_at, loss_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file


def local(spec, settings="local_steps=4"):
    return f"{spec}{',' if ':' in spec else ':'}{settings}"


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-3)


def test_a_round_is_the_outer_step_on_the_mean_change():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "none:local_steps=100,outer_lr=0.7,outer_momentum=0.5,outer_flatten=false")
        alone = [mlp().to(DEVICE) for _ in range(2)]
        agreed, velocity = weights_of(ddp), [0] * 6
        for steps in (range(3), range(3, 6)):
            train(ddp, optimizer, rank, steps)
            sync.synchronize()
            for other, model in enumerate(alone):
                train(model, torch.optim.SGD(model.parameters(), 0.05), other, steps)
            for index, (a, b) in enumerate(zip(*(model.parameters() for model in alone), strict=True)):
                change = agreed[index] - (a.data + b.data) / 2
                velocity[index] = 0.5 * velocity[index] + change
                agreed[index] = agreed[index] - 0.7 * (change + 0.5 * velocity[index])
                a.data, b.data = agreed[index].clone(), agreed[index].clone()
            torch.testing.assert_close(weights_of(ddp), agreed)

    on_ranks(run)


@pytest.mark.parametrize("shape", [(40, 90), (90, 40), (24, 5, 3, 3)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_whitening_keeps_norm_directions_and_zeros_and_evens_out_the_singular_values(shape, memory_format):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(shape, generator=generator).flatten(1)
    matrix += 2 * torch.randn(len(matrix), 1, generator=generator) * matrix[0]
    matrix[3], matrix[:, 5] = 0, 0
    change = matrix.view(shape).clone(memory_format=memory_format if len(shape) == 4 else torch.contiguous_format)
    given, change = change, torch.empty(shape)
    whiten_spectra([(given, change)])

    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    expected = left * (values / (values.square() / values.square().mean() + 0.25) + 0.08 * values) @ right
    expected *= matrix.norm() / expected.norm()
    torch.testing.assert_close(change.flatten(1), expected, atol=1e-3, rtol=0)
    assert torch.linalg.svdvals(change.flatten(1))[0] < values[0] / 2
    assert change.norm().item() == pytest.approx(matrix.norm().item(), rel=1e-4)
    assert not change.flatten(1)[3].any()
    assert not change.flatten(1)[:, 5].any()


@pytest.mark.parametrize("shape", [(600, 700), (300, 2)])
@pytest.mark.parametrize("kind", ["zero", "one entry", "rank one", "tiny"])
def test_whitening_degenerate_matrices(kind, shape):
    change = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    spike = torch.zeros(shape).index_put((torch.tensor(1), torch.tensor(1)), torch.tensor(3.0))
    change = {"zero": 0 * change, "one entry": spike, "rank one": change[:, :1] * change[:1], "tiny": 1e-12 * change}[
        kind
    ]
    whiten_spectra([(change, flat := torch.empty(shape))])
    assert flat.norm().item() == pytest.approx(change.norm().item(), rel=1e-3, abs=0)
    assert kind == "tiny" or (flat - change).norm() <= 1e-3 * change.norm()


@pytest.mark.parametrize(("ranks", "settings"), [(2, ""), (3, ""), (4, ",ranks_per_machine=2")])
def test_a_flattened_round_steps_along_the_mean_of_flat_changes_by_a_fixed_length(ranks, settings):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), f"none:local_steps=100,outer_lr=2.5{settings}")
        start = weights_of(ddp)
        train(ddp, optimizer, rank, range(3))
        change = [before - after for before, after in zip(start, weights_of(ddp), strict=True)]
        sync.synchronize()
        assert sync.group.size() == ranks
        assert sync.get_stats().avg_compression_ratio > 2
        return change, [before - after for before, after in zip(start, weights_of(ddp), strict=True)]

    changes, steps = zip(*on_ranks(run, ranks), strict=True)
    for step, *own in zip(steps[0], *changes, strict=True):
        expected = sum(own) / ranks
        if step.ndim == 2:
            flat = [torch.empty_like(change) for change in own]
            whiten_spectra(zip(own, flat, strict=True))
            length = min(torch.stack(own).norm() / ranks**0.5, sum(flat).norm() / ranks**0.5)
            expected = 2.5 * length * sum(flat) / sum(flat).norm()
        torch.testing.assert_close(step, expected)


def test_staggered_exchanges_lose_no_progress():
    """With constant gradients and an outer step of 1, the end is known whatever the schedule."""

    def run(rank):
        model = Probe([(50,)] * 6)
        ddp, optimizer, sync = wrap(model, "none:local_steps=8,outer_flatten=false")
        for _ in range(21):
            optimizer.zero_grad()
            ddp([rank + 1] * 6).backward()
            optimizer.step()
        assert len({weight[0].item() for weight in model.state_dict().values()}) == 6
        sync.synchronize()
        torch.testing.assert_close(weights_of(model), [torch.full((50,), -21 * 0.05 * 1.5, device=DEVICE)] * 6)

    on_ranks(run)


@pytest.mark.parametrize("spec", [*map(local, ONE_PER_FAMILY), "slow-link", "slow-link:warmup_steps=3"])
def test_evaluation_and_export_see_one_model_and_change_nothing(spec):
    def run(rank):
        outcomes, seen = [], []
        for looking in (True, False):
            ddp, optimizer, sync = wrap(mlp(), spec, adam)
            for step in range(14):
                train(ddp.train(), optimizer, rank, [step])
                if looking:
                    with torch.inference_mode():
                        output = ddp.module.eval()(batch_at(0, 0)[0].to(DEVICE))
                    exported = mlp().to(DEVICE)
                    exported.load_state_dict(ddp.module.state_dict())
                    assert_identical(output, exported(batch_at(0, 0)[0].to(DEVICE)).detach())
                    seen.append([output, sync.state_dict()["version"], copy.deepcopy(ddp.module[2].state_dict())])
            own = weights_of(copy.deepcopy(ddp.module))
            sync.synchronize()
            outcomes.append(weights_of(ddp))
        assert_identical(*outcomes)
        assert sync.get_stats().avg_compression_ratio > 3
        return seen, outcomes, own

    first, second = on_ranks(run)
    assert_identical(first[:2], second[:2])
    assert not torch.equal(first[2][0], second[2][0])
    assert not torch.equal(first[0][0][0], first[0][-1][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spec", ["slow-link", "default:local_steps=8,outer_momentum=0.5,warmup_steps=2"])
def test_resume_is_exact_at_every_point_of_a_round(spec, dtype):
    def run(rank):
        parts = ddp, optimizer, sync = wrap(mlp().to(dtype), spec, adam)
        saved = []
        for step in range(14):
            saved.append(through_file([part.state_dict() for part in parts]))
            train(ddp, optimizer, rank, [step])
        sync.synchronize()
        expected = weights_of(ddp)
        for start, states in enumerate(saved):
            parts = ddp, optimizer, sync = wrap(mlp(seed=1).to(dtype), spec, adam)
            for part, state in list(zip(parts, states, strict=True))[:: 1 if start % 2 else -1]:
                part.load_state_dict(state)
            train(ddp, optimizer, rank, range(start, 14))
            sync.synchronize()
            assert_identical(weights_of(ddp), expected)

    on_ranks(run)


def test_another_world_size_keeps_the_mean_progress():
    spec = "none:local_steps=8,outer_flatten=false"

    def first(rank):
        ddp, optimizer, sync = wrap(mlp(), spec)
        train(ddp, optimizer, rank, range(8))
        saved = through_file([ddp.state_dict(), sync.state_dict()])
        sync.synchronize()
        return saved, weights_of(ddp)

    def second(rank):
        ddp, _, sync = wrap(mlp(seed=1), spec)
        ddp.load_state_dict(before[0][0][0])
        sync.load_state_dict(mean_state([saved[1] for saved, _ in before]))
        sync.synchronize()
        return weights_of(ddp)

    before = on_ranks(first)
    torch.testing.assert_close(on_ranks(second, 3)[2], before[0][1])


def test_an_overflow_on_one_rank_skips_only_its_own_step():
    def run(rank):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
        ddp, optimizer, sync = wrap(mlp(), "fast-link", scaler=scaler)
        for step in range(10):
            optimizer.zero_grad()
            scaler.scale(loss_at(ddp, step, rank) * (torch.inf if (step, rank) == (3, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        sync.synchronize()
        assert scaler.get_scale() == 1024 / (1 + rank)
        return weights_of(ddp)

    first, second = on_ranks(run)
    assert_identical(first, second)
    assert all(weight.isfinite().all() for weight in first)


def test_weights_that_the_user_writes_are_evaluated_exported_and_kept():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(11))
        average, inputs = mlp(seed=1 + rank).to(DEVICE), batch_at(0, 0)[0].to(DEVICE)
        for parameter, averaged in zip(ddp.parameters(), average.parameters(), strict=True):
            parameter.data.copy_(averaged)
        with torch.no_grad():
            assert_identical(ddp.module.eval()(inputs), average(inputs))
        assert_identical(ddp.module.state_dict(), average.state_dict())
        sync.synchronize()
        return weights_of(ddp)

    assert_identical(
        on_ranks(run), [[a / 2 + b / 2 for a, b in zip(weights_of(mlp(1)), weights_of(mlp(2)), strict=True)]] * 2
    )


def test_loading_a_part_of_the_model_replaces_that_part_alone():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "fast-link", adam)
        train(ddp, optimizer, rank, range(9))
        other = mlp(seed=1).to(DEVICE)
        ddp.module[2].load_state_dict(other[2].state_dict())
        ddp.module.load_state_dict({"0.bias": other[0].bias}, strict=False)
        assert_identical(ddp.module.state_dict()["2.weight"], other[2].weight.data)
        train(ddp, optimizer, rank, range(9, 12))
        sync.synchronize()
        assert (ddp.module[2].weight - other[2].weight).norm() < 0.3 * other[2].weight.norm()
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_half_precision_weights_rest_when_training_does():
    def run(rank):
        ddp, optimizer, _ = wrap(mlp().bfloat16(), "none:local_steps=4")
        train(ddp, optimizer, rank, range(8))
        optimizer.param_groups[0]["lr"] = 0
        train(ddp, optimizer, rank, range(40))
        before = weights_of(ddp)[2].float()
        train(ddp, optimizer, rank, range(20))
        return ((weights_of(ddp)[2] - before).norm() / before.norm()).item()

    assert max(on_ranks(run)) < 1e-4


def test_a_layer_that_thaws_joins_the_rounds():
    def run(rank):
        (model := mlp())[2].requires_grad_(False)
        ddp, optimizer, sync = wrap(model, "fast-link", adam)
        train(ddp, optimizer, rank, range(6))
        model.requires_grad_(True)
        train(ddp, optimizer, rank, range(6, 16))
        sync.synchronize()
        assert sync.state_dict()["tensors"]["2.weight"]["method"] == "quantization"
        return weights_of(ddp)

    first, second = on_ranks(run)
    assert_identical(first, second)
    assert not torch.equal(first[2], mlp()[2].weight)


def test_rank_0_may_evaluate_alone_and_the_model_may_be_compiled_whole():
    def run(rank):
        model = torch.compile(nn.Sequential(nn.BatchNorm1d(32), mlp()), backend="eager", fullgraph=True)
        ddp, optimizer, sync = wrap(model, "fast-link")
        for step in range(6):
            train(ddp.train(), optimizer, rank, [step])
            if rank == 0 and step < 5:
                with torch.no_grad():
                    loss_at(ddp.eval(), 0, 0)
        sync.synchronize()
        return ddp.state_dict()

    assert_identical(*on_ranks(run, timeout=20))


def test_buffers_agree_for_evaluation_and_at_the_end():
    def run(rank):
        ddp, optimizer, sync = wrap(nn.Sequential(nn.BatchNorm1d(32), mlp()), "slow-link")
        train(ddp, optimizer, rank, range(11))
        apart = ddp.module[0].running_mean.clone()
        with torch.no_grad():
            output = ddp.eval()(batch_at(0, 0)[0].to(DEVICE))
        train(ddp.train(), optimizer, rank, range(11, 13))
        sync.synchronize()
        return apart, output, ddp.state_dict()

    first, second = on_ranks(run)
    assert not torch.equal(first[0], second[0])
    assert_identical(first[1:], second[1:])


class OuterAdagrad(OuterOptimizer, name="outer-adagrad"):
    def init_state(self, weights):
        return {"sum": [torch.ones_like(weight) for weight in weights]}

    def step(self, means, extras, state):
        for mean, total in zip(means, state["sum"], strict=True):
            mean.mul_(self.config.outer_lr * total.addcmul_(mean, mean, value=1e4).rsqrt())


def test_a_users_outer_optimizer_steps_and_is_checkpointed():
    spec = "none:local_steps=100,outer_optimizer=Outer_Adagrad,outer_lr=0.5"

    def run(rank):
        saved, expected, total = None, torch.zeros(3, device=DEVICE), 1
        for _ in range(2):
            ddp, optimizer, sync = wrap(Probe([(3,)]), spec)
            if saved:
                ddp.load_state_dict(saved[0])
                sync.load_state_dict(saved[1])
            for _ in range(2):
                optimizer.zero_grad()
                ddp([rank + 1]).backward()
                optimizer.step()
            sync.synchronize()
            saved = through_file([ddp.state_dict(), sync.state_dict()])
            total += 1e4 * 0.15**2
            expected -= 0.5 * 0.15 / total**0.5
            torch.testing.assert_close(weights_of(ddp), [expected])
        with pytest.raises(ValueError, match=r"Unknown outer optimizer 'sdg'.*sgd"):
            wrap(mlp(), "auto:outer_optimizer=sdg")

    on_ranks(run)


@pytest.mark.parametrize("order", [1, -1])
def test_resume_is_exact_after_synchronizing(order):
    def run(rank):
        parts = ddp, optimizer, sync = wrap(mlp(), "slow-link", adam)
        train(ddp, optimizer, rank, range(14))
        sync.synchronize()
        saved, results = through_file([part.state_dict() for part in parts]), []
        for resumes in (False, True):
            if resumes:
                parts = ddp, optimizer, sync = wrap(mlp(seed=1), "slow-link", adam)
                for part, state in list(zip(parts, saved, strict=True))[::order]:
                    part.load_state_dict(state)
            train(ddp, optimizer, rank, range(14, 28))
            sync.synchronize()
            results.append(weights_of(ddp))
        assert_identical(*results)

    on_ranks(run)


@pytest.mark.parametrize("then", ["nothing", "synchronize", "train"])
def test_a_loop_that_ends_on_an_export_in_mid_round_is_told(then, caplog):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link")
        train(ddp, optimizer, rank, range(3))
        ddp.module.state_dict()
        if then == "synchronize":
            sync.synchronize()
        train(ddp, optimizer, rank, range(then == "train"))
        del ddp, optimizer, sync
        gc.collect()
        return caplog.text.count("lacks the last round")

    assert on_ranks(run) == [then == "nothing", 0]
