"""Elastic training under faults, with a slow machine, and against the same preset without a coordinator.

    python -m benchmarks.elastic faults slow overhead

Four machines train the small GPT over a link with a delay, in a network namespace of their own. Each sleeps for the
rest of a fixed step time, which leaves the cores free as a GPU would. torchft's DiLoCo gets the same faults.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import link
from benchmarks.suite import table
from examples import gpt
from gradcomp_lightning import register_compression
from gradcomp_lightning.comm.elastic.coordinator import DEFAULT_TIMEOUT, Coordinator

MACHINES, BATCH, WIDTH, RATE = 4, 8, 64, 3e-3
ADDRESS = "127.0.0.1:29510"
_FORK = multiprocessing.get_context("fork")
_text = functools.cache(gpt.stdlib_text)


@dataclass
class Slot:
    """One machine, over all of its lives."""

    step_seconds: float
    process: multiprocessing.process.BaseProcess | None = None
    counts: list[float] = field(default_factory=lambda: _FORK.RawArray("d", 6))
    """Indexed by the constants below."""


OWN_STEPS, RUN_STEP, BEGAN, ENDED, LOSS, CHECKSUM = range(6)


class Job:
    """A machine's model and loop. The weights start differently in each life, and so does the data."""

    def __init__(self, slot: Slot, steps: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.model, self.slot, self.steps = gpt.GPT(WIDTH), slot, steps
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)
        self._generator = torch.Generator().manual_seed(seed)

    def train(self, model: torch.nn.Module, steps: Iterator[int]) -> None:
        counts = self.slot.counts
        for index, step in enumerate(steps):
            began = time.monotonic()
            self.optimizer.param_groups[0]["lr"] = RATE * gpt.learning_rate_factor(step, self.steps)
            self.optimizer.zero_grad()
            loss = model(gpt.sample_windows(_text()[0], BATCH, self._generator))
            # About as long as the backward pass takes, so that all of the step's computing has a fixed time.
            time.sleep(max(self.slot.step_seconds - 3 * (time.monotonic() - began), 0))
            loss.backward()
            self.optimizer.step()
            if index:  # The first step joins.
                counts[OWN_STEPS], counts[RUN_STEP], counts[ENDED] = counts[OWN_STEPS] + 1, step, time.monotonic()
            counts[BEGAN] = counts[BEGAN] or time.monotonic()

    @torch.no_grad()
    def report(self) -> None:
        windows = gpt.sample_windows(_text()[1], 1024, torch.Generator().manual_seed(0))
        self.slot.counts[CHECKSUM] = sum(parameter.double().sum() for parameter in self.model.parameters())
        self.slot.counts[LOSS] = self.model.eval()(windows)


def alone(job: Job, _: int) -> None:
    job.train(job.model, iter(range(job.steps)))


def elastic(job: Job, _: int) -> None:
    sync = register_compression(job.model, f"slow-link:coordinator={ADDRESS}", job.optimizer)
    job.train(job.model, sync.steps_until(job.steps))
    sync.synchronize()


def fixed(store: str, job: Job, rank: int) -> None:
    """Without a coordinator, with the delay that hides the link."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=MACHINES)
    ddp = DistributedDataParallel(job.model)
    sync = register_compression(ddp, "slow-link:sync_delay=2", job.optimizer)
    job.train(ddp, iter(range(job.steps)))
    sync.synchronize()
    dist.barrier()


def torchft_diloco(job: Job, index: int, period: int = 20) -> None:
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    socket.gethostname = lambda: "127.0.0.1"  # It serves its state under this name.
    patience = timedelta(seconds=DEFAULT_TIMEOUT)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state: dict) -> None:
        job.model.load_state_dict(state["model"])
        job.optimizer.load_state_dict(state["optimizer"])

    manager = Manager(
        ProcessGroupGloo(patience),
        load,
        lambda: {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()},
        min_replica_size=1,
        use_async_quorum=False,
        timeout=patience,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{ADDRESS}",
        replica_id=f"machine{index}",
        hostname="127.0.0.1",
    )

    def steps() -> Iterator[int]:
        own = 0
        while manager.current_step() * period < job.steps:
            yield manager.current_step() * period + own % period
            own += 1

    outer = torch.optim.SGD(job.model.parameters(), 0.8, 0.4, nesterov=True)
    with DiLoCo(manager, [job.model], job.optimizer, outer, period, use_bucketization=True):
        job.train(job.model, steps())


def _serve(contender: Callable[[Job, int], None]) -> None:
    from torchft.coordination import LighthouseServer

    if contender is torchft_diloco:
        milliseconds = round(1e3 * DEFAULT_TIMEOUT)
        _server = LighthouseServer(ADDRESS, 1, join_timeout_ms=milliseconds, heartbeat_timeout_ms=milliseconds)
    else:
        _server = Coordinator(ADDRESS, 1, DEFAULT_TIMEOUT, log=logging.info)
    signal.pause()


def _live(contender: Callable[[Job, int], None], slot: Slot, index: int, steps: int, seed: int) -> None:
    job = Job(slot, steps, seed)
    contender(job, index)
    job.report()
    os._exit(0)


@dataclass
class Outcome:
    steps: int
    """Those of all machines together."""
    machine_seconds: float
    """For which they were alive."""
    paces: list[float]
    """Each machine's steps per second."""
    losses: list[float]
    models: int
    faults: int


def run(contender: Callable[[Job, int], None], step_seconds: list[float], steps: int, faults: int = 0) -> Outcome:
    """A fault is a kill or a freeze, at random. The machine returns 3 to 9 seconds later."""
    slots, seeds, dice = [Slot(seconds) for seconds in step_seconds], iter(range(1000)), random.Random(0)
    returns: dict[int, tuple[float, float]] = {}
    due = [round(steps * 0.9 * (index + 1) / (faults + 1)) for index in range(faults)]
    down = 0.0

    with contextlib.ExitStack() as stack:

        def start(target: Callable[..., None], *arguments: object) -> multiprocessing.process.BaseProcess:
            process = _FORK.Process(target=target, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return process

        def revive(index: int) -> None:
            slot = slots[index]
            if slot.process is not None and slot.process.is_alive():
                os.kill(slot.process.pid, signal.SIGCONT)
            else:
                slot.process = start(_live, contender, slot, index, steps, next(seeds))

        if contender in (elastic, torchft_diloco):
            start(_serve, contender)
            time.sleep(DEFAULT_TIMEOUT)
        for index in range(len(slots)):
            revive(index)
        deadline = time.monotonic() + 60 + 5 * steps * max(step_seconds)
        while any(slot.process.is_alive() for slot in slots) and (now := time.monotonic()) < deadline:
            time.sleep(0.02)
            for index, (left, back) in list(returns.items()):
                if now >= back:
                    down += now - left
                    del returns[index]
                    logging.warning("Machine %d returns", index)
                    revive(index)
            step = max(slot.counts[RUN_STEP] for slot in slots)
            for index, slot in enumerate(slots):
                if index not in returns and slot.process.exitcode and step < 0.95 * steps:  # It crashed by itself.
                    revive(index)
            if due and step >= due[0] and len(returns) < len(slots) - 2:
                due.pop(0)
                index = dice.choice([index for index in range(len(slots)) if index not in returns])
                os.kill(slots[index].process.pid, number := dice.choice([signal.SIGKILL, signal.SIGSTOP]))
                logging.warning("%s for machine %d at step %d", number.name, index, step)
                returns[index] = now, now + dice.uniform(3, 9)

    counts = [slot.counts for slot in slots]
    seconds = max(count[ENDED] for count in counts) - min(count[BEGAN] for count in counts)
    return Outcome(
        steps=round(sum(count[OWN_STEPS] for count in counts)),
        machine_seconds=len(slots) * seconds - down,
        paces=[count[OWN_STEPS] / (count[ENDED] - count[BEGAN]) for count in counts],
        losses=[count[LOSS] for count in counts if count[LOSS]],
        models=len({count[CHECKSUM] for count in counts if count[LOSS]}),
        faults=faults - len(due),
    )


def under_faults(seconds: float, options: argparse.Namespace) -> str:
    (pace,), rows = run(alone, [seconds], 50).paces, []
    for name in options.contenders:
        contender = {"ours": elastic, "torchft": torchft_diloco}[name]
        shaken = run(contender, [seconds] * MACHINES, options.steps, options.faults)
        calm = run(contender, [seconds] * MACHINES, round(shaken.steps / MACHINES / 20) * 20)
        loss = min(shaken.losses, default=float("nan"))
        rows.append(
            [
                *(name, str(shaken.faults), f"{len(shaken.losses)}, with {shaken.models} model(s)"),
                *(f"{each.steps / each.machine_seconds / pace:.1%}" for each in (shaken, calm)),
                *(f"{shaken.machine_seconds / MACHINES:.0f}", f"{shaken.steps} / {calm.steps}"),
                f"{loss:.4f} / {calm.losses[0]:.4f} = {loss / calm.losses[0] - 1:+.1%}",
            ]
        )
    header = ["", "Faults", "Machines that ended", "Steps of those possible", "Undisturbed", "Seconds alive"]
    return table([*header, "Steps, and undisturbed", "Loss, and undisturbed"], rows)


def with_slow_machine(seconds: float, _: argparse.Namespace) -> str:
    fast, slow = run(alone, [seconds, 3 * seconds], 40).paces
    outcome = run(elastic, [seconds] * (MACHINES - 1) + [3 * seconds], 300)
    return (
        f"With one machine three times slower: {sum(outcome.paces) / ((MACHINES - 1) * fast + slow):.1%} of their speed"
    )


def overhead(seconds: float, _: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        without = run(functools.partial(fixed, f"{folder}/store"), [seconds] * MACHINES, 300)
    ours = run(elastic, [seconds] * MACHINES, 300)
    steps = [1e3 * MACHINES / sum(each.paces) for each in (ours, without)]
    return (
        f"A step takes {steps[0]:.1f} ms with a coordinator and {steps[1]:.1f} ms without: {steps[0] / steps[1]:.3f}x. "
        f"The losses are {ours.losses[0]:.4f} and {without.losses[0]:.4f}."
    )


def main() -> None:
    scenarios = {"faults": under_faults, "slow": with_slow_machine, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", choices=scenarios)
    parser.add_argument("--contenders", nargs="+", choices=["ours", "torchft"], default=["ours", "torchft"])
    parser.add_argument("--steps", type=int, default=3000, help="of the run with faults")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--step-ms", type=float, default=100)
    parser.add_argument("--megabits", type=float, default=20, help="each machine's uplink")
    parser.add_argument("--round-trip-ms", type=float, default=20)
    options = parser.parse_args()
    if "GRADCOMP_BENCHMARK_ISOLATED" not in os.environ:
        environment = os.environ | link.ENVIRONMENT | {"GRADCOMP_BENCHMARK_ISOLATED": "1", "RUST_LOG": "error"}
        command = link.isolated([sys.executable, "-m", "benchmarks.elastic", *sys.argv[1:]])
        os.execvpe(command[0], command, environment)
    link.bring_up(options.megabits, MACHINES, options.round_trip_ms)
    torch.set_num_threads(1)
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    __import__("torchft")  # With these three done before the fork, a machine starts at once.
    torch.optim.SGD([torch.zeros(1)])
    _text()
    for name in options.scenarios:
        print(scenarios[name](options.step_ms / 1e3, options), flush=True)


if __name__ == "__main__":
    main()
