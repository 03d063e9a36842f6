"""`gradcomp check`: a preflight of the kernels, the collectives and the link, on the user's own cluster."""

import argparse
import dataclasses
import math
import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from gradcomp_lightning.cli import preflight
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.objects import all_gather_through_store
from gradcomp_lightning.comm.topology import open_link, ranks_by_machine
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine.group import group_capacity
from gradcomp_lightning.ops.backend import uses_triton
from gradcomp_lightning.tuning.cost_model import AUTO_CHOICES, Cost, best_overlap, best_preset, speed_up, step_seconds

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}
# The share of a step that is the backward pass.
_BACKWARD = 2 / 3


def _positive(text: str) -> float:
    factor = _SUFFIXES.get(text[-1:].lower())
    try:
        value = float(text[:-1]) * factor if factor else float(text)
    except ValueError:
        value = 0.0
    if not 0 < value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 250, 124M or 1.3B")
    return value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gradcomp check",
        description="Verify the kernels and collectives, measure the link, and estimate each preset's speed-up.",
        epilog="Launch it as you launch training: torchrun <your arguments> -m gradcomp_lightning check",
    )
    parser.add_argument("--parameters", type=_positive, default="124M", help="trainable parameters (default: 124M)")
    parser.add_argument("--step-ms", type=_positive, default="500", help="a step on one device (default: 500)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--backend", help="default: nccl on cuda, and gloo on cpu")
    parser.add_argument("--ranks-per-machine", type=int, help="default: as launched")
    return parser


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _passes(title: str, check: Callable[[], object]) -> bool:
    """Run a check on every rank. Verdicts travel through the store, since the backend itself is under test."""
    try:
        check()
        verdict = ""
    except Exception as error:
        verdict = f"rank {dist.get_rank()}: {type(error).__name__}: {' '.join(str(error).split())}"
    verdicts = all_gather_through_store(title, verdict)
    failure = next(filter(None, verdicts), None)
    _say(f"  FAILED  {title}: {failure}" if failure else f"  ok      {title}")
    return not failure


def _forecast(device: torch.device, options: argparse.Namespace) -> None:
    link = open_link(Link.world(device).group, device, options.ranks_per_machine)
    speed, compute, nbytes = preflight.measure_link(link), options.step_ms / 1e3, int(4 * options.parameters)
    job = speed.job(link, compute, _BACKWARD * compute, nbytes, nbytes)
    costs = {"none": Cost()}
    for name in (choice for choice in AUTO_CHOICES if choice not in costs):
        config = dataclasses.replace(resolve_config(name), ranks_per_machine=options.ranks_per_machine)
        costs[name] = preflight.measure_cost(config, device, options.parameters)
    # A stage of the backward pass sends whole groups, and a small model has few.
    groups = math.ceil(options.parameters / group_capacity(int(options.parameters), device, link.slow_part.size)[0])
    costs["default"] = costs["default"]._replace(overlap=min(best_overlap(job, costs["default"]), groups))
    _say(f"Link: {speed.megabits:,.0f} Mbit/s for each rank, and {1e3 * speed.latency:,.1f} ms for a hop")
    _say(f"Estimate for {options.parameters / 1e6:,.4g}M fp32 parameters and {options.step_ms:,.0f} ms of computing:")
    _say(f"  {'preset':<26}{'fewer bytes':>12}{'codec ms':>10}{'step ms':>10}{'per step':>10}{'to a loss':>11}")
    for name, cost in costs.items():
        label, step = "plain DDP" if name == "none" else name, step_seconds(job, cost)
        times = f"{1e3 * cost.codec:>10,.0f}{1e3 * step:>10,.0f}"
        speed_ups = f"{step_seconds(job, Cost()) / step:>9.2f}x{speed_up(job, name, cost):>10.2f}x"
        _say(f"  {label:<26}{cost.saving:>11,.0f}x{times}{speed_ups}")
    _say(f"The last column counts the steps that compression adds. 'auto' would choose {best_preset(job, costs)[0]!r}.")


def _check(device: torch.device, options: argparse.Namespace) -> int:
    began, ranks, per_machine = time.perf_counter(), dist.get_world_size(), options.ranks_per_machine
    kernels = "Triton" if uses_triton(device) else "torch"
    _say(f"torch {torch.__version__}, {device.type}, {dist.get_backend()}, {kernels} kernels, {ranks} ranks")
    checks = preflight.kernel_checks(device)
    if ranks > 1:
        checks |= preflight.collective_checks(device) | preflight.exchange_checks(device, per_machine)
    # After a failed collective the ranks may be out of step.
    if not all(_passes(title, check) for title, check in checks.items()):
        return 1
    if ranks == 1:
        _say("One process has no link to measure. Launch: torchrun <your arguments> -m gradcomp_lightning check")
    else:
        machines = ranks_by_machine(Link.world(device), per_machine)
        _say(f"Machines: {len(machines)}, with {' or '.join(map(str, sorted(set(map(len, machines)))))} ranks each")
        _forecast(device, options)
    _say(f"All checks passed in {time.perf_counter() - began:.0f} s.")
    return 0


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.ranks_per_machine is not None and options.ranks_per_machine < 1:
        parser.error("--ranks-per-machine must be at least 1")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda, but torch finds no GPU")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return _check(device, options)
    backend = options.backend or ("nccl" if device.type == "cuda" else "gloo")
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=timedelta(minutes=2))
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        return _check(device, options)
    finally:
        dist.destroy_process_group()
