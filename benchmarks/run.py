"""Training runs on real gloo ranks, one process and one thread each, in a network namespace of their own."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from benchmarks import contenders, fingerprints, link
from benchmarks.race import recipes as race_recipes
from benchmarks.race.peers import settings as race_peers
from benchmarks.recipes import RECIPES
from benchmarks.workloads import WORKLOADS, Workload
from gradcomp_lightning.comm.link import ring_bytes
from gradcomp_lightning.tuning.health import WINDOW

Result = dict[str, Any]
PRODUCT = fingerprints.of_package()
_RECIPES = {f"recipe:{name}": recipe for name, recipe in RECIPES.items()}
_RECIPES |= {f"race:{name}": recipe for name, recipe in race_recipes.RECIPES.items()}


@dataclass(frozen=True)
class Run:
    contender: str
    workload: str = "gpt"
    """A key of `WORKLOADS`, "recipe:" and a key of `RECIPES`, or "race:" and a recipe to train through Lightning."""
    steps: int | None = None
    seed: int = 0
    ranks: int = 2
    batch: int | None = None
    megabits: float | None = None
    untimed: int = 0
    """Steps before the clock and the byte counter start. If set, this is a timing run, and nothing is evaluated."""
    lr: float | None = None
    round_trip_ms: float = 0


def leave() -> None:
    """End a forked rank. Freeing gloo's process group right after a step can deadlock on the GIL, even in plain DDP."""
    dist.barrier()
    os._exit(0)


def train(rank: int, run: Run, workload: Workload) -> Result:
    """One rank's part of a run, in the default process group. Only the result of rank 0 has anything in it."""
    steps = run.steps or workload.steps
    torch.manual_seed(run.seed)
    model = workload.model()
    torch.manual_seed(1000 * run.seed + rank)
    optimizers = workload.optimizers(model, run.lr or workload.lr)
    schedules = [LambdaLR(optimizer, lambda step: workload.schedule(step, steps)) for optimizer in optimizers]
    contender = contenders.set_up(run.contender, model, optimizers, workload.find_unused_parameters)
    batches = workload.batches(run.batch or workload.batch, run.seed, rank, run.ranks)
    healths = []
    for step in range(steps):
        if step == run.untimed:
            dist.barrier()
            began, counted = time.perf_counter(), link.bytes_sent()
        workload.step(contender.model, next(batches), optimizers)
        contender.after_step()
        # As the warning sees it: from the second window on. Each has been read long before the next one ends.
        if contender.sync is not None and step > 2 * WINDOW and (step + 1 == steps or (step + 1) % WINDOW == 0):
            healths.append(contender.sync.metrics().get("compression/health", 0.0))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.zero_grad()
            schedule.step()
    if not run.untimed:
        contender.finish()
    dist.barrier()
    if rank:
        return {}
    seconds, timed = time.perf_counter() - began, steps - run.untimed
    dense = ring_bytes(sum(p.nbytes for p in model.parameters() if p.requires_grad), run.ranks)
    sent = (link.bytes_sent() - counted) / run.ranks / timed
    result = {"steps": steps, "seconds": seconds, "step_ms": 1e3 * seconds / timed, "bytes": sent}
    result["fewer_bytes"] = dense / max(sent, 1)
    if contender.sync is not None:
        stats = contender.sync.get_stats()
        result |= {"logged_ratio": stats.avg_compression_ratio, "codec_ms": stats.compression_time_ms / steps}
        result |= {"health": max(healths)} if healths else {}
    if not run.untimed:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=workload.bf16):
            result |= workload.evaluate(model.eval())
    return result


_FINGERPRINTS = {
    name: fingerprints.of_code(build)
    for name, build in (WORKLOADS | {name: recipe.build for name, recipe in _RECIPES.items()}).items()
}


def _sources(run: Run) -> dict[str, str | None]:
    """What a result depends on besides the run's settings."""
    product = None if contenders.is_peer(run.contender) or race_peers.is_peer(run.contender) else PRODUCT
    return {"workload": _FINGERPRINTS.get(run.workload), "product": product}


def recorded(journal: pathlib.Path | None) -> list[tuple[Run, Result]]:
    """The runs whose workload has not changed since and, unless they are a peer's, neither has our package."""
    lines = journal.read_text().splitlines() if journal is not None and journal.exists() else []
    entries = [(Run(**entry["run"]), entry) for entry in map(json.loads, lines)]
    return [(run, entry["result"]) for run, entry in entries if entry.get("sources") == _sources(run)]


class Launcher(contextlib.ExitStack):
    """Executes runs one after another. Their ranks are forked from one server, which imports and loads data once."""

    def __init__(self, journal: pathlib.Path | None = None) -> None:
        super().__init__()
        self.journal = journal
        self._server: subprocess.Popen[str] | None = None
        self._log = self.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115

    def execute(self, run: Run) -> Result:
        """Train, unless the JSON-lines file `journal` already has this run; add the result to it."""
        if recipe := _RECIPES.get(run.workload):
            run = dataclasses.replace(run, lr=run.lr or recipe.lr)
        for earlier, result in recorded(self.journal):
            if run in (earlier, dataclasses.replace(earlier, steps=result["steps"])):
                return result
        # Download while there is a network.
        if recipe:
            recipe.download()
        elif run.workload == "distilgpt2":
            WORKLOADS[run.workload]().model()
        result = self._train(run)
        if self.journal is not None:
            self.journal.parent.mkdir(parents=True, exist_ok=True)
            entry = {"run": dataclasses.asdict(run), "sources": _sources(run), "result": result}
            with self.journal.open("a") as file:
                print(json.dumps(entry), file=file)
        return result

    def _train(self, run: Run) -> Result:
        self._log.truncate(0)
        if self._server is None or self._server.poll() is not None:
            self._server = self.enter_context(self._start_server())
        server = self._server
        print(json.dumps(dataclasses.asdict(run)), file=server.stdin, flush=True)
        if result := json.loads(server.stdout.readline() or "null"):
            return result
        self._log.seek(0)
        raise RuntimeError(f"{run} failed:\n{self._log.read()}")

    def _start_server(self) -> "subprocess.Popen[str]":
        # Keeping freed memory spares every contender the page faults of large temporaries.
        allocator = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
        threads = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        return subprocess.Popen(
            link.isolated([sys.executable, "-m", "benchmarks.run"]),
            env=os.environ | allocator | threads | link.ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "RUST_LOG": "error"},
            cwd=pathlib.Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )


def execute(run: Run, journal: pathlib.Path | None = None) -> Result:
    """A single run: see `Launcher.execute`."""
    with Launcher(journal) as launcher:
        return launcher.execute(run)


@functools.cache
def _workload(name: str) -> Workload:
    return _RECIPES[name].workload() if name in _RECIPES else WORKLOADS[name]()


def _rank_main(rank: int, run: Run, workload: Workload, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=run.ranks)
    if result := train(rank, run, workload):
        pathlib.Path(folder, "result").write_text(json.dumps(result))
    leave()


def _fork_ranks(run: Run) -> Result:
    link.replace(run.megabits, run.ranks, run.round_trip_ms)
    if run.workload.startswith("race:"):
        from benchmarks.race.fit import fit  # Lightning is slow to import.

        return fit(run, _workload(run.workload))
    with tempfile.TemporaryDirectory() as folder:
        arguments = run, _workload(run.workload), folder
        torch.multiprocessing.start_processes(_rank_main, arguments, run.ranks, start_method="fork")
        return json.loads(pathlib.Path(folder, "result").read_text())


def _serve() -> None:
    """Answer each run on the standard input with a line of JSON: its result, or null if it failed."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a run prints belongs in the log.
    torch.optim.SGD([torch.zeros(1)])  # Its imports are slow; pay for them once, before the fork.
    for line in sys.stdin:
        try:
            result = _fork_ranks(Run(**json.loads(line)))
        except Exception:
            traceback.print_exc()
            result = None
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
