"""How transfers are batched, and how much computing they hide behind."""

import contextlib
import dataclasses
import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from torch import nn

from benchmarks.arithmetic import MODELS, meta_as_gpu
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import exchange_over
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo, Transaction, device
from gradcomp_lightning.engine.masks import GradientMasks
from gradcomp_lightning.local_sgd.rounds import Rounds
from tests.models import Probe, deliver, gradients_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, link_of, on_ranks, through_file

META = torch.device("meta")


class OrderedLink:
    """Stands in for a communicator that runs its collectives in order. `clock` counts the model's computing."""

    def __init__(self):
        self.clock, self.queue, self.bytes_by_age = 0, [], Counter()

    def start(self, tensor, *_, **__):
        entry = SimpleNamespace(born=self.clock, nbytes=tensor.nbytes, done=False)
        self.queue.append(entry)

        def wait():
            while not entry.done:
                oldest = self.queue.pop(0)
                oldest.done = True
                self.bytes_by_age[self.clock - oldest.born] += oldest.nbytes

        return SimpleNamespace(wait=wait)

    def share_older_than(self, age):
        return sum(nbytes for each, nbytes in self.bytes_by_age.items() if each > age) / self.bytes_by_age.total()


@contextlib.contextmanager
def on_meta_tensors(ranks):
    ordered = OrderedLink()

    def read_as_zeros(self, tensor):
        self._copy, self._arrived = torch.zeros_like(tensor, device="cpu"), None

    with (
        meta_as_gpu(),
        mock.patch.object(triton.JITFunction, "run", lambda *_, **__: None),
        mock.patch.object(device.HostCopy, "__init__", read_as_zeros),
        mock.patch.object(GradientMasks, "observe"),  # It reads the first round's values.
        mock.patch.multiple(dist, all_to_all_single=ordered.start, all_reduce=ordered.start),
    ):
        yield Link(SimpleNamespace(rank=lambda: 0, size=lambda: ranks), META), ordered


def hidden_under_local_steps(spec, ranks):
    config = dataclasses.replace(resolve_config(spec), outer_flatten=False)  # Whitening would only slow the test.
    with on_meta_tensors(ranks) as (link, ordered):
        model = nn.ParameterList(torch.empty(shape, device=META) for shape in MODELS["1.3B"])
        rounds = Rounds(model, dict(model.named_parameters()), link, config)
        for _ in range(1 + rounds.config.local_steps + rounds.delay):
            ordered.clock += 1
            rounds.step()
    return ordered.share_older_than(0)


@pytest.mark.parametrize(("spec", "ranks"), [("slow-link", 2), ("slow-link:sync_delay=2", 4)])
def test_local_steps_on_a_billion_parameters_hide_every_byte(spec, ranks):
    assert hidden_under_local_steps(spec, ranks) == 1


def hidden_behind_backward(ranks):
    with on_meta_tensors(ranks) as (link, ordered):
        infos = [TensorInfo(str(index), shape, torch.float32) for index, shape in enumerate(MODELS["1.3B"])]
        config = resolve_config("default")
        transaction = Transaction(Engine(infos, config, META, exchange_over(link, config, 2**40)), stages=link.stages)
        for info in reversed(infos):
            ordered.clock += 1
            transaction.submit({info.name: torch.empty(info.shape, device=META)})
        transaction.finish()
    return ordered.share_older_than(0)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_default_on_a_billion_parameters_hides_all_its_rounds_behind_backward(ranks):
    assert hidden_behind_backward(ranks) >= 0.9


@contextlib.contextmanager
def counting_collectives():
    calls = mock.Mock()
    names = ("all_to_all_single", "all_reduce", "broadcast")
    for name in names:
        getattr(calls, name).side_effect = getattr(dist, name)
    with mock.patch.multiple(dist, **{name: getattr(calls, name) for name in names}):
        yield calls


@pytest.mark.parametrize(("ranks", "delay"), [(2, 1), (2, 3), (3, 2), (3, 4)])
def test_a_local_step_makes_one_collective_and_none_on_the_users_group(ranks, delay):
    shapes = [(256, 256), (7,)] * 6

    def run(rank):
        ddp, _, sync = wrap(Probe(shapes), f"signsgd:local_steps=6,sync_delay={delay}")
        for step in range(18):
            deliver(ddp, gradients_at(step, rank, shapes))
        with counting_collectives() as calls:
            for step in range(6):
                deliver(ddp, gradients_at(step, rank, shapes))
        groups = [options["group"] for _, _, options in calls.mock_calls]
        assert sync.group not in groups
        return len(groups), len(set(groups))

    assert on_ranks(run, ranks) == [(6, delay // (ranks - 1))] * ranks


@pytest.mark.parametrize(("ranks", "hops"), [(2, 2), (3, 4)])
def test_stages_change_no_result_and_one_stage_costs_only_the_hops(ranks, hops):
    shapes = [(768, 768), (100,)] * 3

    def run(rank):
        results = {}
        for stages in (1, 3):
            ddp, _, sync = wrap(Probe(shapes), "default", bucket_cap_mb=1)
            sync.link.stages = stages
            deliver(ddp, gradients_at(0, rank, shapes))
            with counting_collectives() as calls:
                results[stages] = deliver(ddp, gradients_at(1, rank, shapes))
            assert len(calls.mock_calls) == hops + stages - 1
        assert_identical(results[1], results[3])

    on_ranks(run, ranks)


def test_neither_new_tokens_nor_a_small_shrinking_mask_make_a_round_wait():
    def run(rank):
        ddp, optimizer, _ = wrap(Probe([(512, 64), (512,)]), "slow-link")
        generator = torch.Generator().manual_seed(rank)
        ddp.module.weights[0].data[1:] = 1  # The first row is for padding.
        with mock.patch.object(Exchange, "any_rank", autospec=True, side_effect=Exchange.any_rank) as waits:
            for step in range(60):
                gradient = torch.randn(512, 64, generator=generator)
                gradient[0], gradient[100 + 5 * step :] = 0, 0
                bias = torch.randn(512, generator=generator) * (torch.arange(512) < 100 + 5 * step + 20 * rank)
                if step < 6:
                    gradient[1:8, :2] = 0
                if step == 20:
                    assert waits.called
                    waits.reset_mock()
                optimizer.zero_grad()
                ddp([gradient.to(DEVICE), bias.to(DEVICE)]).backward()
                optimizer.step()
            assert not waits.called
        assert (ddp.state_dict()["module.weights.0"][400:] == 1).all()
        assert ddp.state_dict()["module.weights.1"][:350].all()
        assert not ddp.state_dict()["module.weights.1"][415:].any()

    on_ranks(run)


@pytest.mark.parametrize("delay", [0, 2, 5, 6])
def test_no_delay_loses_progress(delay):
    def run(rank):
        model = Probe([(50,)] * 6)
        ddp, optimizer, sync = wrap(model, f"none:local_steps=6,outer_flatten=false,sync_delay={delay}")
        for _ in range(23):
            optimizer.zero_grad()
            ddp([rank + 1] * 6).backward()
            optimizer.step()
        sync.synchronize()
        torch.testing.assert_close(weights_of(ddp), [torch.full_like(w, -0.05 * 2 * 23) for w in model.parameters()])

    on_ranks(run, 3)


def test_the_delay_follows_the_link_and_a_resumed_run_keeps_it(caplog):
    def run(rank):
        parts = ddp, optimizer, sync = wrap(mlp(), "slow-link")
        with link_of(1e9, latency=100):
            train(ddp, optimizer, rank, range(57))
        assert sync.config == resolve_config("slow-link:sync_delay=6")
        if rank == 0:
            assert resolve_config(re.search("To pin that: '(.*)'", caplog.text)[1]) == sync.config
        saved = through_file([part.state_dict() for part in parts])
        train(ddp, optimizer, rank, range(57, 120))
        sync.synchronize()

        parts = resumed, optimizer, sync = wrap(mlp(seed=1), "slow-link")
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        with link_of(1e9):
            train(resumed, optimizer, rank, range(57, 120))
        sync.synchronize()
        assert_identical(weights_of(resumed), weights_of(ddp))
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize(("spec", "latency"), [("slow-link", 0), ("slow-link:sync_delay=2", 100)])
def test_a_fast_link_or_a_given_delay_leaves_the_config_alone(spec, latency):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec)
        with link_of(1e9, latency):
            train(ddp, optimizer, rank, range(52))
        assert sync.predicted_step_seconds > latency / 3
        return sync.config

    assert on_ranks(run) == [resolve_config(spec)] * 2


@pytest.mark.parametrize(
    "spec", ["default:sync_delay=1", "auto:sync_delay=1", "slow-link:sync_delay=-1", "slow-link:sync_delay=7"]
)
def test_a_delay_outside_a_round_is_refused(spec):
    with pytest.raises(ValueError, match="sync_delay"):
        resolve_config(spec)


def test_the_link_is_measured_again_after_a_rollback_to_before_the_measurement():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link")
        with link_of(1e9, latency=100):
            train(ddp, optimizer, rank, range(51))
            sync.load_state_dict({})
            assert sync.config.sync_delay is None
            train(ddp, optimizer, rank, range(51))
        return sync.config.sync_delay

    assert on_ranks(run) == [6, 6]


def test_a_scaler_steps_the_optimizer_of_a_head_that_only_another_rank_used():
    def run(rank):
        scaler, model = torch.amp.GradScaler(DEVICE.type), Probe([(64, 64)] * 2)
        options = {"scaler": scaler, "find_unused_parameters": True}
        ddp, optimizers, sync = wrap(model, "slow-link", lambda ps: [torch.optim.SGD([p], 0.1) for p in ps], **options)
        for _ in range(8):
            ddp.zero_grad()
            scaler.scale(ddp([1.0 if head == rank else None for head in range(2)])).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        sync.synchronize()
        return [weight.mean().item() for weight in weights_of(ddp)]

    assert on_ranks(run) == [pytest.approx([-0.4, -0.4], rel=0.1)] * 2
