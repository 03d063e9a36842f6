"""One training run on real gloo ranks, one process and one thread each, in a network namespace of its own."""

import dataclasses
import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import contenders, link
from benchmarks.workloads import WORKLOADS, Workload
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.presets import PRESETS
from gradcomp_lightning.sync.collectives import ring_bytes

Result = dict[str, Any]
RELEASE = importlib.metadata.version("gradcomp-lightning")


@dataclass(frozen=True)
class Run:
    contender: str
    workload: str = "gpt"
    steps: int | None = None
    seed: int = 0
    ranks: int = 2
    batch: int | None = None
    megabits: float | None = None
    untimed: int = 0
    """Steps before the clock and the byte counter start. If set, this is a timing run, and nothing is evaluated."""


def leave() -> None:
    """End a forked rank. Freeing gloo's process group right after a step can deadlock on the GIL, even in plain DDP."""
    dist.barrier()
    os._exit(0)


def _train(rank: int, run: Run, workload: Workload, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=run.ranks)
    steps = run.steps or workload.steps
    torch.manual_seed(run.seed)
    model = workload.model()
    torch.manual_seed(1000 * run.seed + rank)
    optimizer = workload.optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: workload.schedule(step, steps))
    contender = contenders.set_up(run.contender, model, optimizer)
    generator = torch.Generator().manual_seed(100 * run.seed + rank)
    for step in range(steps):
        if step == run.untimed:
            dist.barrier()
            began, counted = time.perf_counter(), link.bytes_sent()
        with torch.autocast("cpu", torch.bfloat16, enabled=workload.bf16):
            loss = contender.model(workload.sample(run.batch or workload.batch, generator))
        loss.backward()
        if workload.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip)
        optimizer.step()
        contender.after_step()
        optimizer.zero_grad()
        schedule.step()
    if not run.untimed:
        contender.finish()
    dist.barrier()
    if rank == 0:
        seconds, timed = time.perf_counter() - began, steps - run.untimed
        dense = ring_bytes(sum(parameter.nbytes for parameter in model.parameters()), run.ranks)
        sent = (link.bytes_sent() - counted) / run.ranks / timed
        result = {"steps": steps, "seconds": seconds, "step_ms": 1e3 * seconds / timed, "bytes": sent}
        result["fewer_bytes"] = dense / max(sent, 1)
        if contender.sync is not None:
            stats = contender.sync.get_stats()
            result |= {"logged_ratio": stats.avg_compression_ratio, "codec_ms": stats.compression_time_ms / steps}
            if resolve_config(run.contender).auto:
                result["chosen"] = next(
                    name for name in ("none", *PRESETS) if resolve_config(name) == contender.sync.config
                )
        if not run.untimed:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=workload.bf16):
                result |= workload.evaluate(model.eval())
        pathlib.Path(folder, "result").write_text(json.dumps(result))
    leave()


def recorded(journal: pathlib.Path | None) -> list[tuple[Run, Result]]:
    """The peers' runs, and those of this release."""
    lines = journal.read_text().splitlines() if journal is not None and journal.exists() else []
    return [
        (Run(**entry["run"]), entry["result"])
        for entry in map(json.loads, lines)
        if contenders.is_peer(entry["run"]["contender"]) or entry.get("release") == RELEASE
    ]


def execute(run: Run, journal: pathlib.Path | None = None) -> Result:
    """Train, unless the JSON-lines file `journal` already has this run; add the result to it."""
    for earlier, result in recorded(journal):
        if run in (earlier, dataclasses.replace(earlier, steps=result["steps"])):
            return result
    settings = dataclasses.asdict(run)
    if run.workload == "distilgpt2":
        WORKLOADS[run.workload]().model()  # Download while there is a network.
    # Keeping freed memory spares every contender the page faults of large temporaries.
    allocator = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
    environment = os.environ | allocator | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = link.isolated([sys.executable, "-m", "benchmarks.run", json.dumps(settings), folder])
        child = subprocess.run(command, env=environment, cwd=pathlib.Path(__file__).parents[1], capture_output=True)
        if child.returncode:
            raise RuntimeError(f"{run} failed:\n{child.stderr.decode(errors='replace')}")
        result = json.loads(pathlib.Path(folder, "result").read_text())
    if journal is not None:
        journal.parent.mkdir(parents=True, exist_ok=True)
        with journal.open("a") as file:
            print(json.dumps({"run": settings, "release": RELEASE, "result": result}), file=file)
    return result


def _main(run: Run, folder: str) -> None:
    link.bring_up(run.megabits, run.ranks)
    workload = WORKLOADS[run.workload]()
    workload.optimizer([torch.zeros(1)])  # Its imports are slow; pay for them once, before the fork.
    torch.multiprocessing.start_processes(_train, (run, workload, folder), run.ranks, start_method="fork")


if __name__ == "__main__":
    _main(Run(**json.loads(sys.argv[1])), sys.argv[2])
