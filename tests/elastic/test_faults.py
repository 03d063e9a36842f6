import contextlib
import math
import os
import signal
import socket
import statistics
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn

from gradcomp_lightning import register_compression
from gradcomp_lightning.comm.elastic import member, membership
from gradcomp_lightning.comm.elastic.member import GroupLostError
from gradcomp_lightning.config import split_address
from gradcomp_lightning.engine.fingerprints import checksum
from gradcomp_lightning.local_sgd.elastic import ElasticRounds
from tests.elastic.cluster import TIMEOUT, until
from tests.launch import free_port
from tests.models import Probe, loss_at, mlp, weights_of
from tests.ranks import assert_identical

HAS_MODEL = "has the model"


@pytest.fixture(autouse=True)
def global_weights_must_agree(monkeypatch):
    """The end of a run repairs any difference. On equal processors there must be none to repair."""
    equalize = ElasticRounds.equalize

    def checked(self):
        sums = self.link.all_gather(checksum(self.model.weights.values(), self.link.device))
        assert (sums == sums[0]).all(), "the global weights differ"
        equalize(self)

    monkeypatch.setattr(ElasticRounds, "equalize", checked)


def one_model(cluster, *machines):
    cluster.end()
    results = [machine.result() for machine in machines]
    for result in results:
        assert_identical([result["weights"], result["buffers"]], [results[0]["weights"], results[0]["buffers"]])
        assert len(result["machines"]) == len(machines)
    assert sum(result["is_main"] for result in results) == 1
    return results


def test_a_late_machine_gets_the_model_the_optimizer_the_schedule_and_the_step(cluster):
    def model(seed):
        network = nn.Sequential(nn.BatchNorm1d(32), mlp(seed))
        network[1][0].requires_grad_(False)
        return network

    cluster.coordinator()
    first = cluster.machine(0, model=model)
    first.reach(300)
    late = cluster.machine(1, seed=1, model=model)
    late.reach(300)
    late.reach(late.step + 20)
    old, new = one_model(cluster, first, late)

    assert statistics.fmean(new["losses"][1:11]) < new["losses"][0] / 2
    assert_identical(new["weights"][2], mlp(0)[0].weight.data)
    assert len(new["losses"]) < 200 < 300 < new["adam_steps"]
    epoch, last_rate, rate = new["schedule"]
    assert epoch == new["steps"] == pytest.approx(old["steps"], abs=20)
    assert rate == last_rate == pytest.approx(2e-3 * 0.9999**epoch, rel=1e-9)


def test_machines_that_begin_alike_fetch_nothing_and_a_slow_one_counts_for_what_it_does(cluster):
    """The gradients are constant, 1 on the fast machine and -1 on the slow one, so the end is known."""

    def machine(gradient, seconds):
        def train(process):
            model = Probe([(50,)] * 6)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            sync = register_compression(model, f"none:local_steps=6,coordinator={cluster.address}", optimizer)
            for _ in sync.steps_until(600):
                optimizer.zero_grad()
                model([torch.tensor(gradient)] * 6).backward()
                optimizer.step()
                time.sleep(seconds)
            sync.synchronize()
            return sync.progress.own_steps, weights_of(model)

        return cluster.start(train)

    cluster.coordinator(min_machines=2)
    machines = machine(1.0, 0.005), machine(-1.0, 0.03)
    (fast, weights), (slow, others) = (each.result() for each in machines)
    assert_identical(weights, others)
    assert fast == 600
    expected = -0.01 * (fast * fast - slow * slow) / (fast + slow)
    assert torch.cat(weights).mean().item() == pytest.approx(expected, rel=0.1)
    assert "is slow" in machines[0].log
    assert "Fetching" not in machines[0].log + machines[1].log


def test_the_others_go_on_after_a_kill_and_a_freeze_and_the_frozen_one_returns(cluster):
    cluster.coordinator()
    machines = [cluster.machine(index) for index in range(4)]
    until(lambda: all(machine.step > 50 for machine in machines))
    for victim, number in ((machines[0], signal.SIGKILL), (machines[1], signal.SIGSTOP)):
        victim.signal(number)
        machines[2].reach(machines[2].step + 200)
    fetched = machines[1].log.count(HAS_MODEL)
    machines[1].signal(signal.SIGCONT)
    until(lambda: machines[1].log.count(HAS_MODEL) > fetched)
    machines[1].reach(machines[2].step + 20)
    for result in one_model(cluster, *machines[1:]):
        assert statistics.fmean(result["losses"][-10:]) < 0.5


@pytest.mark.parametrize("settings", ["", ",outer_lr=0.7,outer_momentum=0.5"])
def test_a_tick_that_only_some_machines_complete_is_taken_back_and_nobody_fetches(cluster, settings):
    tick, last_round = ElasticRounds.tick, ElasticRounds.last_round
    failed = set()

    def fail_once(original, key):
        def call(self, *arguments):
            original(self, *arguments)
            if (name := key(*arguments)) in (20, 33, "last") and name not in failed:
                failed.add(name)
                raise GroupLostError

        return call

    coordinator = cluster.coordinator(min_machines=3)
    with (
        mock.patch.object(ElasticRounds, "tick", fail_once(tick, lambda number, _: number)),
        mock.patch.object(ElasticRounds, "last_round", fail_once(last_round, lambda _: "last")),
    ):
        machines = [cluster.machine(0, spec=cluster.spec + settings)]
    machines += [cluster.machine(index, spec=cluster.spec + settings) for index in (1, 2)]
    until(lambda: machines[0].step > 400)
    one_model(cluster, *machines)
    assert coordinator.log.count("training on") >= 4
    assert not any("Fetching" in machine.log for machine in machines)


def test_a_restart_of_the_coordinator_is_survived(cluster):
    coordinator = cluster.coordinator()
    first, second = cluster.machine(0), cluster.machine(1)
    until(lambda: min(first.step, second.step) > 50)
    coordinator.kill()
    first.reach(first.step + 150)
    second.kill()
    cluster.coordinator()
    fresh = cluster.machine(2, seed=1)
    fresh.reach(first.step + 200)
    _, new = one_model(cluster, first, fresh)
    assert statistics.fmean(new["losses"][1:11]) < new["losses"][0] / 2


def test_a_fresh_machine_never_takes_over_a_run_but_one_with_a_checkpoint_does(cluster, tmp_path, monkeypatch):
    def save(step, model, sync):
        if step == 100:
            torch.save({"model": model.state_dict(), "sync": sync.state_dict()}, tmp_path / "saved")

    monkeypatch.setattr(membership, "LEASE_TIMEOUTS", 2)
    cluster.coordinator()
    first = cluster.machine(0, each_step=save)
    first.reach(150)
    first.kill()
    assert "a fresh one cannot take their place" in cluster.machine(1).error()

    resumed = cluster.machine(2, seed=1, state=torch.load(tmp_path / "saved"))
    resumed.reach(120)
    (result,) = one_model(cluster, resumed)
    assert len(result["losses"]) == result["steps"] - 101
    assert "The run has ended without this machine" in cluster.machine(3).error()


def test_a_machine_that_loses_the_coordinator_stops_before_another_may_take_over(cluster, monkeypatch):
    monkeypatch.setattr(membership, "LEASE_TIMEOUTS", 1)
    ticks = []

    def count_ticks(step, model, sync):
        ticks.append((time.monotonic(), sync._session.versions[0].tick))
        torch.save(ticks[-1], cluster._folder / f"tick-{step}")

    coordinator = cluster.coordinator()
    machine = cluster.machine(0, each_step=count_ticks)
    machine.reach(20)
    coordinator.signal(signal.SIGSTOP)
    stopped = time.monotonic()
    until(lambda: "Waiting for the coordinator" in machine.log)
    records = [torch.load(path) for path in cluster._folder.glob("tick-*")]
    last_tick = max(tick for _, tick in records)
    assert max(moment for moment, tick in records if tick < last_tick) < stopped + 2 * TIMEOUT
    coordinator.signal(signal.SIGCONT)
    machine.reach(machine.step + 20)
    one_model(cluster, machine)


def test_a_machine_whose_loop_is_stuck_is_left_behind_and_comes_back(cluster, monkeypatch, tmp_path):
    def get_stuck(step, *_):
        while step > 30 and not (tmp_path / "free").exists():
            time.sleep(0.05)

    monkeypatch.setattr(membership, "LEASE_TIMEOUTS", 1)
    cluster.coordinator()
    steady, stuck = cluster.machine(0), cluster.machine(1, each_step=get_stuck)
    stuck.reach(30)
    steady.reach(stuck.step + 250)
    (tmp_path / "free").touch()
    stuck.reach(steady.step + 20)
    one_model(cluster, steady, stuck)


def test_a_machine_with_another_model_config_or_the_same_data_is_refused_and_the_run_goes_on(cluster):
    def wider(seed):
        return nn.Sequential(*mlp(seed)[:4], nn.Linear(256, 5))

    coordinator = cluster.coordinator()
    first = cluster.machine(0)
    first.reach(20)
    others = (
        cluster.machine(1, model=wider),
        cluster.machine(2, spec=f"{cluster.spec},local_steps=8"),
        cluster.machine(0),
    )
    model, config, data = (machine.error() for machine in others)
    assert "another model than the run: 4.weight is float32 (5, 256) here and float32 (4, 256) on" in model
    assert "other settings than the run: local_steps is 8 here and 6 on" in config
    assert "they would train on the same data" in data
    first.reach(first.step + 20)
    one_model(cluster, first)
    assert coordinator.log.count("training on") == 1


def test_a_write_on_one_machine_reaches_the_others_and_is_not_taken_for_learning(cluster, tmp_path):
    def clear(step, model, sync):
        if step > 60 and not hasattr(model, "cleared"):
            model.cleared = True
            torch.save(model[2].weight.data.mul_(1000), tmp_path / "written")

    cluster.coordinator(min_machines=2)
    writer, other = cluster.machine(0, each_step=clear), cluster.machine(1)
    writer.reach(120)
    result, _ = one_model(cluster, writer, other)
    assert result["weights"][2].norm().item() == pytest.approx(
        torch.load(tmp_path / "written").norm().item() / 2, rel=0.01
    )


def test_a_wrong_address_is_a_clear_error(cluster, monkeypatch):
    monkeypatch.setattr(member, "REACH_SECONDS", 0.5)
    assert f"ConnectionError: No coordinator answers at {cluster.address}" in cluster.machine(0).error()


def test_in_a_partition_only_the_side_with_the_coordinator_goes_on(cluster):
    port = free_port()

    def relay(_):
        def pump(source, target):
            while data := source.recv(2**16):
                target.sendall(data)

        server = socket.create_server(("127.0.0.1", port))
        while True:
            with contextlib.suppress(ConnectionError):
                pair = server.accept()[0], socket.create_connection(split_address(cluster.address))
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=ends).start()

    cluster.coordinator()
    cable = cluster.start(relay)
    near = cluster.machine(0)
    near.reach(1)
    far = cluster.machine(1, spec=f"slow-link:coordinator=127.0.0.1:{port}")
    far.reach(near.step + 20)
    cable.signal(signal.SIGSTOP)
    until(lambda: "Waiting for the coordinator" in far.log)
    stopped_at = far.step
    near.reach(stopped_at + 100)
    assert far.step == stopped_at
    cable.signal(signal.SIGCONT)
    far.reach(near.step + 20)
    one_model(cluster, near, far)
    assert far.log.count(HAS_MODEL) == 2
    assert HAS_MODEL not in near.log


def test_a_fresh_machine_does_not_inherit_the_run_if_its_source_dies_as_they_connect(cluster, monkeypatch):
    monkeypatch.setattr(membership, "LEASE_TIMEOUTS", 1)
    connect = member.gloo_group

    def die_in_company(store, rank, size, *others):
        return connect(store, rank, size, *others) if size == 1 else os._exit(0)

    cluster.coordinator()
    with mock.patch.object(member, "gloo_group", die_in_company):
        cluster.machine(0).reach(50)
    assert "a fresh one cannot take their place" in cluster.machine(1).error()


def test_the_later_checkpoint_wins_even_if_its_machine_comes_second(cluster):
    def saved(steps, seed):
        elastic = {"version": 1, "steps": steps, "run": "one run"}
        return {"model": mlp(seed).state_dict(), "sync": {"version": 2, "tensors": {}, "elastic": elastic}}

    cluster.coordinator()
    early = cluster.machine(0, state=saved(100, 0))
    early.reach(120)
    late = cluster.machine(1, state=saved(5000, 1))
    early.reach(5010)
    result, _ = one_model(cluster, early, late)
    distances = [(result["weights"][2] - mlp(seed)[2].weight).norm() for seed in (0, 1)]
    assert distances[1] < distances[0]


@pytest.mark.parametrize("kind", ["epochs", "plateau"])
def test_a_schedule_that_does_not_move_in_every_step_is_the_same_on_all_machines(cluster, kind):
    """The second machine's epochs are four times as short, so by itself it would lower the rate far sooner."""

    def machine(data, epoch):
        def train(process):
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            schedulers = torch.optim.lr_scheduler
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0) if kind == "plateau" else None
            scheduler = plateau or schedulers.ExponentialLR(optimizer, 0.9)
            sync, rates = register_compression(model, cluster.spec, optimizer), {}
            for own, step in enumerate(sync.steps_until(10**9), 1):
                optimizer.zero_grad()
                loss_at(model, step, data).backward()
                optimizer.step()
                rates[step], process.step = optimizer.param_groups[0]["lr"], step
                if own % epoch == 0:
                    scheduler.step(*[1.0] * (kind == "plateau"))
                time.sleep(0.01)
                if not cluster.goes_on:
                    break
            sync.synchronize()
            return rates

        return cluster.start(train)

    cluster.coordinator()
    first = machine(0, 40)
    first.reach(100)
    second = machine(1, 10)
    second.reach(100)
    first.reach(second.step + 200)
    cluster.end()
    ours, theirs = first.result(), second.result()
    shared = sorted(ours.keys() & theirs.keys())[20:]
    assert ours[shared[-1]] < 0.8 * ours[shared[0]]
    assert max(abs(math.log(theirs[step] / ours[step], 0.9)) for step in shared) < 1.5
