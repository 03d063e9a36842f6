"""Bytes per rank and step as ranks are added, for the small GPT's parameters. Needs Linux and iproute2.

python -m benchmarks.scaling                        from the counter of a private loopback interface
python -m benchmarks.scaling --project 64 1024      the engine's own count, with no network
python -m benchmarks.scaling --forecast 16 1024     the step and the memory of a large model, by the cost model
"""

import argparse
import dataclasses
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import arithmetic, link
from examples import gpt
from gradcomp_lightning.cli.forecast import GB, Cluster, Forecast
from gradcomp_lightning.cli.model_outline import Outline
from gradcomp_lightning.comm.echo import EchoLink
from gradcomp_lightning.comm.exchange import LinkExchange
from gradcomp_lightning.comm.topology import exchange_over, open_link
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo
from gradcomp_lightning.engine.transaction import Transaction
from gradcomp_lightning.tuning.cost_model import step_seconds
from gradcomp_lightning.tuning.measure import LinkSpeed

CPU = torch.device("cpu")
STEPS, SHARDS = 3, 8
# Each config, and the preset that has its step time.
FORECAST = {"none": "none", "default": "default", "slow-link": "slow-link", "slow-link:offload=true": "slow-link"}


def _steps(spec: str, exchange: Exchange, infos: list[TensorInfo], decode: bool = True) -> Iterator[float]:
    """Average random gradients, and yield each step's logged bytes."""
    engine = Engine(infos, resolve_config(spec), CPU, exchange)
    while True:
        step = Transaction(engine, wants_means=decode)
        step.submit({info.name: torch.randn(info.shape) for info in infos})
        step.finish()
        engine.meter.steps += 1
        yield engine.meter.metrics()["compression/bytes_sent"]


def _measure(rank: int, ranks: int, specs: list[str], infos: list[TensorInfo], folder: str, results: Any) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    for spec in specs:
        config = resolve_config(spec)
        ranks_link = open_link(dist.group.WORLD, CPU, config.ranks_per_machine)
        steps = _steps(
            spec, exchange_over(ranks_link, config, sum(4 * torch.Size(info.shape).numel() for info in infos)), infos
        )
        next(steps)  # The first step also reports which rows are in use.
        dist.barrier()
        before = link.bytes_sent()
        dist.barrier()
        logged = sum(next(steps) for _ in range(STEPS)) / STEPS
        dist.barrier()
        if rank == 0:
            results.put(((link.bytes_sent() - before) / ranks / STEPS, logged))
    dist.destroy_process_group()


def _project(spec: str, ranks: int, infos: list[TensorInfo]) -> float:
    exchange = LinkExchange(EchoLink(ranks, CPU), resolve_config(spec).exchange)
    steps = _steps(spec, exchange, infos, decode=False)  # The other owners' shards would differ from ours.
    next(steps)
    return next(steps)


def _print_forecast(options: argparse.Namespace) -> None:
    """On machines of eight shards."""
    model = Outline.of(arithmetic.MODELS[options.model], torch.float32)
    speed = LinkSpeed(options.latency_ms / 1e3, 8e-6 / options.megabits)
    print("| Config | Ranks | MB per machine | Hops | Step, s | Without latency, s | Card, GB | Host, GB |")
    print("|---" * 8 + "|")
    for spec, preset in FORECAST.items():
        for ranks in options.forecast:
            cluster = Cluster(ranks // SHARDS, SHARDS, SHARDS, speed, uses_nccl=True)
            forecast, without_latency = (
                Forecast(model, each, options.step_ms / 1e3, device=None)
                for each in (cluster, dataclasses.replace(cluster, link=speed._replace(latency=0)))
            )
            cost, job = forecast.cost(preset), forecast.job
            card, host = forecast.memory(forecast.in_force(spec, cost), SHARDS)
            steps = step_seconds(job, cost), step_seconds(without_latency.job, without_latency.cost(preset))
            cells = [f"`{spec}`", f"{ranks:,}", f"{job.all_reduce / speed.per_byte / cost.saving / 1e6:,.0f}"]
            cells += [f"{cost.hops or job.all_reduce_latency / speed.latency:.0f}", *(f"{s:.2f}" for s in steps)]
            print(f"| {' | '.join(cells)} | {card / GB:.1f} | {host / GB:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specs", nargs="*", default=["none", "default", "topk:k=0.01", "quantization", "signsgd"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 5, 8])
    parser.add_argument("--project", type=int, nargs="+", metavar="RANKS")
    parser.add_argument("--forecast", type=int, nargs="+", metavar="RANKS")
    parser.add_argument("--model", choices=arithmetic.MODELS, default="7B", help="with --forecast")
    for name, default in (("--megabits", 10_000), ("--latency-ms", 50), ("--step-ms", 2000)):
        parser.add_argument(name, type=float, default=default, help="with --forecast")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.forecast:
        _print_forecast(options)
        return
    if not options.project and not options.isolated:
        command = link.isolated([sys.executable, "-m", "benchmarks.scaling", "--isolated", *sys.argv[1:]])
        sys.exit(subprocess.call(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}))
    infos = [TensorInfo(name, tuple(p.shape), p.dtype) for name, p in gpt.GPT(options.width).named_parameters()]
    print(f"{sum(torch.Size(info.shape).numel() for info in infos):,} parameters; kB per rank and step")
    if options.project:
        for spec in options.specs:
            cells = (f"{ranks}: {_project(spec, ranks, infos) / 1e3:,.0f}" for ranks in options.project)
            print(f"{spec:<24}", *cells, sep="  ")
        return
    link.bring_up(None, max(options.ranks))
    results, first = multiprocessing.get_context("fork").SimpleQueue(), {}
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ranks, options.specs, infos, folder, results
            torch.multiprocessing.start_processes(_measure, arguments, ranks, start_method="fork")
        for spec in options.specs:
            counted, logged = results.get()
            growth = counted / first.setdefault(spec, counted)
            print(
                f"{ranks} ranks  {spec:<24} counted {counted / 1e3:8,.1f} ({growth:.2f}x)  logged {logged / 1e3:8,.1f}"
            )


if __name__ == "__main__":
    main()
