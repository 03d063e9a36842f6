"""The signals of harm: their formulas, what must not move them, and the warning."""

import re

import pytest
import torch
from torch import nn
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


def test_the_drift_of_local_steps_follows_its_formula():
    def run(rank):
        model = Probe(SHAPES)
        nn.init.ones_(model.weights[0])
        spec = "none:local_steps=200,outer_flatten=false"  # No round ends, so the global weights stay at 1.
        ddp, optimizer, sync = wrap(model, spec, lambda parameters: torch.optim.SGD(parameters, 0.02))
        for _ in range(WINDOW):
            optimizer.zero_grad()
            ddp([torch.ones(shape, device=DEVICE) for shape in SHAPES]).backward()
            optimizer.step()
        sync.synchronize()
        assert sync.metrics()["compression/drift"] == pytest.approx(sum(healths(sync).values()) / 2)
        return healths(sync)["weights.0"]

    distances = 0.02 * torch.tensor([0.0, 7, 14, 21, 28, 35, 42, 47])
    assert on_ranks(run) == pytest.approx([float(distances.square().mean().sqrt()) / 0.4] * 2, rel=1e-4)


def test_a_sharded_model_is_measured_too():
    def run(rank):
        values = []
        for spec in (HARMFUL, "slow-link"):
            model = fully_shard(mlp().to(DEVICE), mesh=hybrid_mesh(DEVICE.type, ranks_per_machine=2))
            sync = register_compression(model, spec, optimizer := adam(model.parameters()))
            train(model, optimizer, rank, range(WINDOW + 1))
            values.append(healths(sync)["2.weight"])
        return values

    assert all(0 < mild < 1 < harmful for harmful, mild in on_ranks(run, 4))


def test_offload_does_not_change_the_drift():
    def run(rank):
        layers = []
        for spec in ("slow-link", "slow-link:offload=true"):
            ddp, optimizer, sync = wrap(mlp(), spec, adam)
            train(ddp, optimizer, rank, range(WINDOW))
            layers.append(healths(sync))
        assert len(layers[0]) == 3
        # On a GPU, the host may see the global weights of the round before.
        assert layers[1] == pytest.approx(layers[0], rel=1e-6 if DEVICE.type == "cpu" else 0.3)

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
        signal = (health.LostDescent if spec == "signsgd" else health.LocalDrift)(sync.averager)
        with Reads() as reads:
            for _ in range(WINDOW + 1):
                if spec == "signsgd":
                    signal.begin()
                    signal.see_own(gradients)
                    signal.see_means(gradients, torch.ones((), device=DEVICE))
                else:
                    signal.after_step()
        assert reads.seen == []
        with reads:
            signal.value()
        assert reads.seen == ["tolist"]

    on_ranks(run)
