"""Compression respects what the optimizer will make of a gradient: Adam's small rows, and Muon's weak directions."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import register_compression
from tests.models import Probe, deliver, gradients_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file

SHAPES = [(192, 160), (3, 64, 160)]


@pytest.mark.parametrize("spec", ["default", "quantization", "topk", "layerwise", "ef21"])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.slow
def test_rows_with_a_small_loss_weight_get_their_gradient_too(spec, ranks):
    def errors(rank, spec):
        ddp, _, _ = wrap(Probe(SHAPES), spec)
        steady, totals = gradients_at(0, 0, SHAPES), [0, 0]
        for gradient in steady:
            gradient[..., ::2, :] *= 1e-4
        for step in range(60):
            noise = gradients_at(1 + step, rank, SHAPES)
            means = deliver(ddp, [g * (1 + n / 2) for g, n in zip(steady, noise, strict=True)])
            totals = [total + mean / 60 for total, mean in zip(totals, means, strict=True)]
        small = [(total[..., ::2, :], g[..., ::2, :]) for total, g in zip(totals, steady, strict=True)]
        return [((total - g).norm() / g.norm()).item() for total, g in small]

    def run(rank):
        textbook = f"{spec}:balance_rows=false" + (",textbook=true" if spec == "default" else "")
        assert max(errors(rank, spec)) < 0.5 < min(errors(rank, textbook))

    on_ranks(run, ranks)


@pytest.mark.parametrize(("spec", "dtype"), [("topk:bits=4", torch.float32), ("topk", torch.float16)])
def test_a_row_that_goes_quiet_with_a_residual_is_not_lifted_over_the_others(spec, dtype):
    def run(rank):
        ddp, _, _ = wrap(Probe(SHAPES, dtype), spec)
        for step in range(6):
            gradients = gradients_at(step, rank, SHAPES, dtype)
            gradients[0][:2] *= 1e-6 if step else 1
            assert deliver(ddp, gradients)[0].abs().max() < 10

    on_ranks(run)


def test_under_sgd_the_thin_tensors_of_a_sparse_method_keep_their_momentum():
    shapes = [(192, 160), (10, 160), (300,)]

    def run(rank):
        ddp, optimizer, sync = wrap(Probe(shapes), "topk", lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9))
        velocities, expected = [0, 0], [0, 0]
        for step in range(4):
            means = deliver(ddp, gradients_at(step, rank, shapes))
            before = weights_of(ddp)
            optimizer.step()
            velocities = [0.9 * velocity + mean for velocity, mean in zip(velocities, means[1:], strict=True)]
            expected = [weight - 0.1 * velocity for weight, velocity in zip(expected, velocities, strict=True)]
        torch.testing.assert_close(weights_of(ddp), [before[0] - means[0], *expected])
        assert [len(group["params"]) for group in optimizer.param_groups] == [3]
        methods = [entry["method"] for _, entry in sorted(sync.state_dict()["tensors"].items())]
        assert methods == ["topk", "quantization", "quantization"]

    on_ranks(run)


def muon_run(rank, spec, named=(0, 1)):
    ddp = DistributedDataParallel(model := mlp().to(DEVICE))
    rest = [weight for weight in model.parameters() if weight is not model[2].weight]
    optimizers = [torch.optim.Muon([model[2].weight], ns_steps=1), torch.optim.AdamW(rest)]
    return ddp, optimizers, register_compression(ddp, spec, [optimizers[index] for index in named])


def play(ddp, optimizers, rank, steps):
    for step in steps:
        optimizers[1].zero_grad()
        train(ddp, optimizers[0], rank, [step])
        optimizers[1].step()
    return weights_of(ddp)


@pytest.mark.parametrize(
    ("spec", "method", "rank_of_factors"),
    [
        ("default", "powersgd", 128),
        ("default:rank=8", "powersgd", 8),
        ("default;2.weight=default", "powersgd", 28),
        ("topk", "signsgd", None),
        ("topk:take_over_momentum=false", "topk", None),
        ("quantization", "quantization", None),
    ],
)
def test_muons_matrices_travel_more_finely_unless_the_user_chose(spec, method, rank_of_factors, caplog):
    def run(rank):
        ddp, optimizers, sync = muon_run(rank, spec, named=(0, 1) if rank else (1,))  # Rank 0 has to find it.
        weights = play(ddp, optimizers, rank, range(4))
        entry = sync.state_dict()["tensors"]["2.weight"]
        assert (entry["method"], len(entry["state"].get("q", ())) or None) == (method, rank_of_factors)
        assert caplog.text.count("Muon needs") == (rank == 0 and spec in ("default", "topk"))
        assert "which we cannot set" not in caplog.text
        return weights

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("spec", ["default", "topk", "signsgd"])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_run_with_muon_resumes_exactly(spec, steps):
    def run(rank):
        (ddp, optimizers, sync), (other, its_optimizers, its_sync) = muon_run(rank, spec), muon_run(rank, spec)
        play(ddp, optimizers, rank, range(steps))
        for source, target in zip((ddp, *optimizers, sync), (other, *its_optimizers, its_sync), strict=True):
            target.load_state_dict(through_file(source.state_dict()))
        assert_identical(play(other, its_optimizers, rank, range(5, 8)), play(ddp, optimizers, rank, range(5, 8)))

    on_ranks(run)
