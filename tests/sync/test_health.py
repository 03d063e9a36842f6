"""The signal of harm: its formulas, what must not move it, and the warning."""

import re

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.tuning import health
from gradcomp_lightning.tuning.health import WINDOW
from tests.models import Probe, gradients_at, loss_at, mlp, train, wrap
from tests.ranks import DEVICE, on_ranks

# Each matrix has just the entries that are sampled, so the formulas hold exactly.
SHAPES = [(16, 24), (2, 8, 4, 6), (400,)]
HARMFUL = "randomk:k=0.01"
MILD_ROUNDS = "quantization:bits=4,local_steps=4,sync_delay=1,outer_flatten=false"


class Reads(TorchFunctionMode):
    """Notes the calls for which the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-3)


def healths(sync):
    return {name: layer.health for name, layer in sync.layer_stats().items() if layer.health is not None}


@pytest.mark.parametrize("hardship", [None, "loss scale and overflow", "channels last"])
def test_lost_descent_follows_its_formula(hardship):
    def given(step, rank):
        steady = gradients_at(0, 7, SHAPES)
        return [noise + 0.05 * mean for noise, mean in zip(gradients_at(step, rank, SHAPES), steady, strict=True)]

    def run(rank):
        scaler = torch.amp.GradScaler(DEVICE.type, enabled=hardship == "loss scale and overflow")
        model = Probe(SHAPES)
        if hardship == "channels last":
            model.weights[1].data = model.weights[1].data.contiguous(memory_format=torch.channels_last)
        ddp, optimizer, sync = wrap(model, "topk:k=0.02", adam, scaler)
        exact = delivered = squares = 0
        for step in range(WINDOW):
            overflows = scaler.is_enabled() and step == 20
            optimizer.zero_grad()
            scaler.scale(ddp(given(step, rank)) * (torch.inf if overflows and rank else 1)).backward()
            scaler.unscale_(optimizer)
            if not overflows:
                exact += (given(step, 0)[1] + given(step, 1)[1]) / 2
                delivered += model.weights[1].grad.clone()
                squares += given(step, rank)[1].square().sum()
            scaler.step(optimizer)
            scaler.update()
        assert healths(sync) == {}
        descent = -model.weights[1].detach().flatten()
        ours, plain = (torch.cosine_similarity(sums.flatten(), descent, 0) for sums in (exact, delivered))
        expected = float((1 - ours / plain) * 2 * exact.square().sum() / squares / 0.25)
        scaler.scale(ddp(given(WINDOW, rank))).backward()
        layers = healths(sync)
        assert list(layers) == ["weights.0", "weights.1"]
        assert layers["weights.1"] == pytest.approx(expected, rel=0.02)
        assert sync.metrics()["compression/health"] == pytest.approx(sum(layers.values()) / 2)

    on_ranks(run)


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ("default", None),
        (HARMFUL, "Raise randomk's k"),
        ("topk:k=0.002,error_feedback=false;4.*=none", "Remove error_feedback=false"),
        (MILD_ROUNDS, None),
        ("randomk:k=0.005,local_steps=6,sync_delay=1", "Lower local_steps"),
        ("none:local_steps=4,sync_delay=1,outer_momentum=0.9", "Remove outer_lr and outer_momentum"),
    ],
)
def test_a_harmful_config_is_warned_of_once(spec, remedy, caplog):
    def run(rank):
        losses = []
        for config in (None, spec):
            ddp, optimizer, sync = wrap(mlp(), config, adam)
            train(ddp, optimizer, rank, range(3 * WINDOW + 2))
            losses.append(loss_at(ddp.module, 10**4, 0, 2048).item())
        assert (losses[1] > 1.5 * losses[0]) == (sync.metrics()["compression/health"] > 1) == bool(remedy)
        return re.findall(r"'(\S+)' is probably harming.*worst layers are (\S+) .*\)\. (.*)", caplog.text)

    first, second = on_ranks(run)
    assert (len(first), second) == (bool(remedy), [])
    for words, worst, advice in first:
        assert words == spec
        assert worst in ("0.weight", "2.weight", "4.weight")
        assert advice.startswith(remedy)


def test_weights_that_no_optimizer_moves_are_not_measured():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), HARMFUL, lambda parameters: adam(list(parameters)[:2]))
        train(ddp, optimizer, rank, range(WINDOW + 1))
        return list(healths(sync))

    assert on_ranks(run) == [["0.weight"]] * 2


def test_the_matrices_of_a_large_model_take_turns(monkeypatch):
    def run(rank):
        monkeypatch.setattr(health, "_MOST_WATCHED", 2)
        ddp, optimizer, sync = wrap(mlp(), "signsgd;4.*=none", adam)
        train(ddp, optimizer, rank, range(WINDOW + 1))
        assert list(healths(sync)) == ["0.weight", "4.weight"]
        train(ddp, optimizer, rank, range(WINDOW + 1, 2 * WINDOW + 1))
        layers = healths(sync)
        assert layers["4.weight"] < 0.01 < min(layers["0.weight"], layers["2.weight"])  # It travels exactly.

    on_ranks(run)


def test_gradients_that_turn_back_count_only_where_the_momentum_is_lowered():
    def given(step, rank):
        swing = gradients_at(0, 7, SHAPES)
        return [
            noise + (-1) ** step * part for noise, part in zip(gradients_at(step, rank, SHAPES), swing, strict=True)
        ]

    def run(rank):
        values = []
        for spec in ("topk:k=0.05", "quantization"):
            ddp, optimizer, sync = wrap(Probe(SHAPES), spec, adam)
            for step in range(WINDOW + 1):
                optimizer.zero_grad()
                ddp(given(step, rank)).backward()
                optimizer.step()
            values.append(healths(sync)["weights.0"])
        own = torch.stack([given(step, rank)[0] for step in range(WINDOW)])
        assert values[0] == pytest.approx(float(-(own[1:] * own[:-1]).sum() / own.square().sum() / 0.1), rel=1e-3)
        assert values[1] < 0.1

    on_ranks(run)


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_health_of_local_steps_follows_its_formula(ranks):
    def run(rank):
        model = Probe(SHAPES)
        ddp, optimizer, sync = wrap(model, "topk:k=0.05,local_steps=8,sync_delay=1,take_over_momentum=false", adam)
        # The gradients do not depend on the weights, so each rank's updates are those of an optimizer on its own.
        alone = torch.zeros(ranks, *SHAPES[0], device=DEVICE)
        reference, total, energy = adam([alone]), 0, 0
        for step in range(WINDOW + 5):
            assert healths(sync) == {}
            if step == WINDOW:
                descent = -model.weights[0].detach().flatten()
            optimizer.zero_grad()
            ddp(gradients_at(step, rank, SHAPES)).backward()
            optimizer.step()
            if step < WINDOW:
                alone.grad = torch.stack([gradients_at(step, other, SHAPES)[0] for other in range(ranks)])
                total += alone.grad.sum(0).flatten()
                energy += alone.grad[rank].square().sum()
                reference.step()
        ours, best = (torch.cosine_similarity(total, each, 0) for each in (descent, -alone.mean(0).flatten()))
        expected, layers = (1 - ours / best) * total.square().sum() / ranks / energy / 0.35, healths(sync)
        assert layers["weights.0"] == pytest.approx(float(expected), rel=0.02)
        assert sync.metrics()["compression/health"] == pytest.approx(sum(layers.values()) / 2)

    on_ranks(run, ranks)


def test_a_write_or_an_early_end_of_a_round_is_not_taken_for_harm(caplog):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), MILD_ROUNDS, adam)
        for first in range(0, 3 * WINDOW, WINDOW + 1):
            train(ddp, optimizer, rank, range(first, first + WINDOW + 1))
            sync.synchronize()  # The first of these meets a measurement that is on the link.
            assert len(healths(sync)) == 3
            ddp.module[2].reset_parameters()
        assert sync.metrics()["compression/health"] < 1
        assert "harming" not in caplog.text

    on_ranks(run)


def test_a_sharded_model_is_measured_too():
    def run(rank):
        values = []
        for spec in (HARMFUL, f"{HARMFUL},local_steps=6,sync_delay=1", MILD_ROUNDS):
            model = fully_shard(mlp().to(DEVICE), mesh=hybrid_mesh(DEVICE.type, ranks_per_machine=2))
            sync = register_compression(model, spec, optimizer := adam(model.parameters()))
            train(model, optimizer, rank, range(WINDOW + 5))
            values.append(healths(sync)["2.weight"])
        return values

    assert all(mild < 0.1 and min(harmful) > 1 for *harmful, mild in on_ranks(run, 4))


def test_offload_does_not_change_the_health():
    def run(rank):
        layers = []
        for spec in ("slow-link", "slow-link:offload=true"):
            ddp, optimizer, sync = wrap(mlp(), spec, adam)
            train(ddp, optimizer, rank, range(WINDOW + 5))
            layers.append(healths(sync))
        assert len(layers[0]) == 3
        assert layers[1] == pytest.approx(layers[0], rel=1e-6)

    on_ranks(run)


def test_machines_of_several_ranks_tell_a_harmful_layer_from_an_exact_one():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), f"{HARMFUL},ranks_per_machine=2;4.*=none", adam)
        train(ddp, optimizer, rank, range(WINDOW + 1))
        return healths(sync)

    assert all(layers["4.weight"] < 0.01 and layers["2.weight"] > 1 for layers in on_ranks(run, 4))


@pytest.mark.parametrize("spec", ["signsgd", "slow-link"])
def test_measuring_a_window_reads_no_value_on_the_host(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec, adam)
        train(ddp, optimizer, rank, range(1))
        gradients = {name: parameter.grad for name, parameter in ddp.module.named_parameters()}
        signal = (health.EveryStepHealth if spec == "signsgd" else health.LocalStepsHealth)(sync.averager)
        with Reads() as reads:
            for _ in range(WINDOW + 1):
                if spec == "signsgd":
                    signal.begin()
                    signal.see_own(gradients)
                    signal.see_means(gradients, torch.ones((), device=DEVICE))
                else:
                    signal.after_pass()
                    with signal.preparing_update(optimizer):
                        pass
            signal.settle()
        assert reads.seen == []
        with reads:
            signal.value()
        assert reads.seen == ["tolist"]

    on_ranks(run)
