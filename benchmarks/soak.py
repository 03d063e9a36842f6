"""Kills and resumes a run again and again, and compares its end with that of a run left alone.

python -m benchmarks.soak [--rounds 20] [spec ...]

Three gloo ranks, a bucket per parameter, random delays, and a GradScaler with injected overflows. In each round one
rank gets SIGKILL at a random point of a step or of saving. The others must end by themselves.
"""

import argparse
import logging
import os
import pathlib
import random
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
from tests.models import ONE_PER_FAMILY, loss_at, weights_of, wrap
from tests.ranks import DEVICE, on_ranks, outcomes_on_ranks

RANKS, SAVE_EVERY, STEPS_PER_ROUND, TIMEOUT = 3, 2, 3, 30
FAMILIES = [*ONE_PER_FAMILY, "powersgd:rank=2", "quantization:bits=3,rounding=stochastic", "slow-link"]
PLACES = ["forward", "backward", "update", "saving"]
Kill = tuple[int, int, str]
"""Step, rank and place."""


def overflows(step: int, rank: int) -> bool:
    return random.Random(step * RANKS + rank).random() < 0.04


def run(rank: int, spec: str, steps: int, folder: pathlib.Path | None, kill: Kill | None) -> tuple[list[Tensor], int]:
    """Train from the latest checkpoint in `folder`. Returns the weights, and the steps that this rank skipped."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 160), nn.Tanh(), nn.Linear(160, 144), nn.Tanh(), nn.Linear(144, 4))
    scaler = torch.amp.GradScaler(DEVICE.type, 1024.0, growth_interval=5)
    ddp, optimizer, sync = wrap(model, spec, torch.optim.Adam, scaler, bucket_cap_mb=1e-5)
    common = {"model": model, "optimizer": optimizer, "scaler": scaler}  # Saved by rank 0 alone, as frameworks do.
    step = skipped = 0
    if folder and (folder / "latest").exists():
        saved = torch.load(folder / "latest", weights_only=True)
        step = saved["step"]
        for name, part in common.items():
            part.load_state_dict(saved[name])
        sync.load_state_dict(load_rank_state(folder / str(step), rank, RANKS))

    def reach(place: str) -> None:
        if kill == (step, rank, place):
            os.kill(os.getpid(), signal.SIGKILL)
        if folder:
            time.sleep(random.Random().random() * 0.002)

    model[0].weight.register_hook(lambda _: reach("backward"))
    model[2].weight.register_hook(lambda gradient: gradient * torch.inf if overflows(step, rank) else gradient)
    while step < steps:
        optimizer.zero_grad()
        reach("forward")
        scaler.scale(loss_at(ddp, step, rank)).backward()
        reach("update")
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
        saves = folder and (step + 1) % SAVE_EVERY == 0
        if folder and saves:
            save_rank_state(sync.state_dict(), folder / str(step + 1), rank, RANKS)
        reach("saving")
        step += 1
        if folder and saves:
            dist.barrier()
            if rank == 0:
                torch.save({"step": step} | {name: part.state_dict() for name, part in common.items()}, folder / "next")
                (folder / "next").replace(folder / "latest")
    sync.synchronize()
    assert sync.get_stats().avg_compression_ratio > 1 or spec == "none"
    return weights_of(model), skipped


def soak(spec: str, rounds: int, seed: int) -> str | None:
    """What went wrong, if anything."""
    steps, chance = (rounds + 2) * STEPS_PER_ROUND, random.Random(f"{seed}{spec}")
    expected = on_ranks(lambda rank: run(rank, spec, steps, None, None), RANKS)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        for step in sorted(chance.sample(range(steps - 2 * STEPS_PER_ROUND), rounds)):
            kill, began = (step, chance.randrange(RANKS), chance.choice(PLACES)), time.monotonic()
            errors = outcomes_on_ranks(lambda rank, kill=kill: run(rank, spec, steps, folder, kill), RANKS, TIMEOUT)
            killed = errors.pop(kill[1]) == f"exit code {-signal.SIGKILL}"
            ended = all("RuntimeError" in (error or "") for error in errors) and time.monotonic() - began < 2 * TIMEOUT
            if not killed or not ended:
                return f"After the kill {kill}, the other ranks ended with {errors}."
        ends = on_ranks(lambda rank: run(rank, spec, steps, folder, None), RANKS)
    if not all(torch.equal(a, b) for weights, _ in ends for a, b in zip(weights, expected[0][0], strict=True)):
        return "The weights differ from those of the undisturbed run."
    print(f"{spec}: identical after {steps} steps, {rounds} kills, {expected[0][1]} skips on rank 0", flush=True)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("specs", nargs="*", default=FAMILIES)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradcomp_lightning").addFilter(lambda record: "drifted" in record.getMessage())
    faults = [f"{spec}: {fault}" for spec in arguments.specs if (fault := soak(spec, arguments.rounds, arguments.seed))]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
