import re
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine.group import TensorInfo
from gradcomp_lightning.tuning import auto, measure
from gradcomp_lightning.tuning.cost_model import AUTO_CHOICES, Job, best_preset, codec_seconds, estimate_cost
from tests.models import mlp, train, weights_of, wrap
from tests.ranks import assert_identical, link_of, on_ranks, through_file


@pytest.mark.parametrize(
    ("all_reduce", "ranks", "preset"),
    [
        (0.06, 2, "none"),
        (0.5, 2, "fast-link:local_steps=12"),
        (25, 2, "slow-link:local_steps=12"),
        (100, 2, "very-slow-link"),
        (0.5, 8, "default"),
        (25, 64, "slow-link:local_steps=4"),
    ],
)
def test_the_choice_follows_the_link(all_reduce, ranks, preset):
    job = Job(compute=0.1, backward=0.05, all_reduce=all_reduce, ranks=ranks)
    infos = [TensorInfo("weight", (1024, 1024), torch.float32)]
    costs = {
        name: estimate_cost(resolve_config(name), infos, ranks, codec_seconds(name, 0.015)) for name in AUTO_CHOICES
    }
    assert best_preset(job, costs)[0] == preset


@pytest.mark.parametrize("spec", ["default", "fast-link", "slow-link", "very-slow-link"])
def test_the_estimated_saving_is_what_training_gets(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec)
        train(ddp, optimizer, rank, range(24))
        sync.metrics()
        train(ddp, optimizer, rank, range(24, 48))
        return sync.metrics()["compression/ratio"]

    infos = [TensorInfo(name, tuple(p.shape), p.dtype) for name, p in mlp().named_parameters()]
    estimate = estimate_cost(resolve_config(spec), infos, parties=2).saving
    assert on_ranks(run)[0] == pytest.approx(estimate, rel=0.15)


@pytest.mark.parametrize(("megabits", "preset"), [(1e9, "none"), (1e-4, "very-slow-link")])
def test_auto_logs_its_choice_and_keeps_it_on_resume(megabits, preset, caplog):
    def run(rank):
        parts = ddp, optimizer, sync = wrap(mlp(), "auto", torch.optim.Adam)
        with link_of(megabits):
            train(ddp, optimizer, rank, range(15))
        assert sync.config == resolve_config(preset)
        if rank == 0:
            pinned = re.search(f"auto chose '{preset}'.*Mbit/s.*To pin it: '(.*)'", caplog.text)
            assert resolve_config(pinned[1]) == sync.config
        saved = through_file([part.state_dict() for part in parts])
        train(ddp, optimizer, rank, range(15, 30))
        sync.synchronize()

        parts = resumed, optimizer, sync = wrap(mlp(seed=1), "auto", torch.optim.Adam)
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)
        with link_of(1 / megabits):
            train(resumed, optimizer, rank, range(15, 30))
        sync.synchronize()
        assert_identical(weights_of(resumed), weights_of(ddp))
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("full_ranks", [[], [1]])
def test_auto_offloads_on_all_ranks_if_one_lacks_room(full_ranks):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "auto", torch.optim.Adam)
        with link_of(0.01), mock.patch.object(auto, "lacks_room", lambda *_: rank in full_ranks):
            train(ddp, optimizer, rank, range(20))
        return sync.config.local_steps > 1, sync.config.offload

    assert on_ranks(run) == [(True, bool(full_ranks))] * 2


@pytest.mark.parametrize(
    ("full_ranks", "build", "timed", "choice"),
    [
        ([], torch.optim.Adam, 6, "very-slow-link"),
        ([1], torch.optim.Adam, 0, "very-slow-link:offload=true"),
        ([1], torch.optim.SGD, 0, "none"),
    ],
)
def test_on_a_gpu_auto_holds_no_residual_until_it_has_seen_room_for_one(full_ranks, build, timed, choice):
    def run(rank):
        card = {"_has_own_memory": lambda _: True, "lacks_room": lambda *_: rank in full_ranks}
        with link_of(1e-4), mock.patch.multiple(auto, **card):
            ddp, optimizer, sync = wrap(mlp(), "auto", build)
            sync.load_state_dict(sync.state_dict())
            has_residual = []
            for step in range(8):
                has_residual.append(bool(sync.averager.engine.residuals))
                train(ddp, optimizer, rank, [step])
        assert has_residual == [False] * (8 - timed) + [True] * timed
        assert sync.config == resolve_config(choice)
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_auto_starts_local_steps_after_a_rank_has_run_out_of_inputs():
    def run(rank):
        ddp, optimizer, sync = wrap(torch.nn.Sequential(torch.nn.BatchNorm1d(32), mlp()), "auto", torch.optim.Adam)
        with link_of(1e-4), ddp.join():
            train(ddp, optimizer, rank, range(24 if rank else 6))
        sync.synchronize()
        assert (sync.config.local_steps, sync.drift.repairs) == (6, 0)
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_a_single_rank_chooses_no_compression_whatever_the_outer_step():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "auto:outer_lr=1.5")
        train(ddp, optimizer, rank, range(2))
        return sync.config

    assert on_ranks(run, 1) == [resolve_config("none")]


def test_ranks_agree_on_a_real_measurement():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "auto")
        train(ddp, optimizer, rank, range(10))
        return sync.config

    first, second = on_ranks(run)
    assert first == second
    assert not first.auto


@pytest.mark.parametrize(("megabits", "verb"), [(1e9, "costs"), (1e-2, "saves")])
def test_one_line_says_what_compression_gains(megabits, verb, caplog):
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "quantization")
        with link_of(megabits):
            train(ddp, optimizer, rank, range(60))
        return caplog.text.count(f"Compression {verb} about")

    assert on_ranks(run) == [1, 0]


@pytest.mark.parametrize("spec", ["none", "auto"])
def test_the_log_names_a_slow_rank(spec, caplog):
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), spec)
        for step in range(8 if spec == "auto" else 50):
            time.sleep(0.1 * (rank == 1))
            train(ddp, optimizer, rank, [step])
        return re.findall(r"Rank (\d) is slow", caplog.text)

    assert on_ranks(run, 3) == [["1"], [], []]


class Event:
    """Of a stream whose `ms` is when its queued work ends."""

    def __init__(self, *_, **__):
        self.query, self.synchronize = lambda: False, lambda: None

    def record(self, stream):
        self.ms = stream.ms

    def elapsed_time(self, later):
        return later.ms - self.ms


@pytest.mark.parametrize(("side_stream", "hook_ms"), [(False, 24), (True, 8)])
def test_steps_are_timed_on_the_gpu_and_hidden_work_is_not_charged(side_stream, hook_ms, monkeypatch):
    """The host takes no time. A step is 40 ms, then three buckets that each take 10 ms to compute and 8 to send."""
    model = SimpleNamespace(ms=0)
    hook = SimpleNamespace(ms=0) if side_stream else model
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: current)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(measure, "_least", lambda values, *_: values)
    monkeypatch.setattr(measure, "time_all_to_all", lambda *_: 1.0)
    current = model
    monkeypatch.setattr(Link, "all_reduce_hops", 2)
    timer = measure.StepTimer(Link(SimpleNamespace(rank=lambda: 0, size=lambda: 2), torch.device("cuda", 0)))
    for _ in range(5):
        current = model
        timer.note_model_stream()
        model.ms += 40
        current = hook
        for index in range(3):
            model.ms += 10
            hook.ms = max(hook.ms, model.ms)
            with timer.timing(first=index == 0, last=index == 2, nbytes=12):
                hook.ms += 8
        model.ms = hook.ms
    timing = timer.measure(36, 36, thorough=True)
    assert (timing.job.compute, timing.job.backward, timing.sync) == pytest.approx((0.07, 0.02, hook_ms / 1e3))
