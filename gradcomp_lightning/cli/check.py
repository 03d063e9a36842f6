"""`gradcomp check`: a preflight of the kernels, the collectives and the link, and a forecast of time and memory."""

import argparse
import dataclasses
import math
import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from gradcomp_lightning.cli import model_outline, preflight
from gradcomp_lightning.cli.forecast import GB, Cluster, Forecast
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.objects import all_gather_through_store
from gradcomp_lightning.comm.topology import open_link, ranks_by_machine
from gradcomp_lightning.ops.backend import uses_triton
from gradcomp_lightning.tuning.measure import LinkSpeed

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9}


def _positive(text: str) -> float:
    factor = _SUFFIXES.get(text[-1:].lower())
    try:
        value = float(text[:-1]) * factor if factor else float(text)
    except ValueError:
        value = 0.0
    if not 0 < value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 250, 124M or 1.3B")
    return value


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gradcomp check",
        description="Verify the kernels and collectives, measure the link, and predict each preset's time and memory.",
        epilog="Launch it as you launch training: torchrun <your arguments> -m gradcomp_lightning check. For a cluster "
        "that you are not on, run it alone with --machines and --megabits.",
    )
    job = parser.add_argument_group("the job")
    size = job.add_mutually_exclusive_group()
    size.add_argument("--parameters", type=_positive, default="124M", help="of a usual transformer (default: 124M)")
    size.add_argument("--model", help="a transformers model's name, folder or config.json, or a .safetensors file")
    job.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of the parameters")
    job.add_argument("--buffers", action="store_true", help="the model has buffers (a transformers config tells)")
    job.add_argument("--step-ms", type=_positive, default="500", help="a step on one machine (default: 500)")
    job.add_argument("--training-gb", type=_positive, help="the peak of plain training on one card, with activations")
    job.add_argument("--shards", type=_count, default=1, help="of FSDP2, inside a machine (default: 1, which is DDP)")
    cluster = parser.add_argument_group("the cluster", "Each is found or measured, unless it is given.")
    cluster.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    cluster.add_argument("--backend", help="default: nccl on cuda, and gloo on cpu")
    cluster.add_argument("--machines", type=_count, help="describe a cluster, and skip the checks")
    cluster.add_argument("--ranks-per-machine", type=_count, help="with --machines, the default is --shards")
    cluster.add_argument("--megabits", type=_positive, help="with --machines: a machine's link to the others")
    cluster.add_argument("--latency-ms", type=_positive, help="with --machines: one way (default: 0)")
    cluster.add_argument("--card-gb", type=_positive, help="the memory of a GPU")
    cluster.add_argument("--host-gb", type=_positive, help="the memory of a machine")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """The options, with the model's `outline`."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.machines is None and (options.megabits or options.latency_ms):
        parser.error("--megabits and --latency-ms describe a cluster, so give --machines too")
    if options.machines is not None and (options.machines < 2 or options.megabits is None):
        parser.error("to describe a cluster, give at least 2 --machines, and their link as --megabits")
    if (options.ranks_per_machine or options.shards) % options.shards:
        parser.error("--shards must divide --ranks-per-machine, since a model is sharded inside a machine")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch finds no GPU")
    dtype = getattr(torch, options.dtype)
    try:
        read = partial(model_outline.read, options.model)
        outline = read(dtype) if options.model else model_outline.transformer(options.parameters, dtype)
    except ValueError as error:
        parser.error(f"cannot outline the model {options.model or options.parameters!r}: {error}")
    options.outline = outline._replace(has_buffers=outline.has_buffers or options.buffers)
    return options


def _say(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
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


def _described(options: argparse.Namespace) -> Cluster:
    link = LinkSpeed((options.latency_ms or 0) / 1e3, 8e-6 / options.megabits)
    ranks = options.ranks_per_machine or options.shards
    return Cluster(options.machines, ranks, options.shards, link, uses_nccl=options.device != "cpu")


def _measured(device: torch.device, options: argparse.Namespace) -> Cluster:
    """Without several machines of equal size, each replica counts as a machine."""
    link = open_link(Link.world(device).group, device, options.ranks_per_machine)
    speed, ranks = preflight.measure_link(link), link.inside.size if link.inside else options.shards
    if ranks % options.shards or link.size % ranks or link.size == ranks:
        raise ValueError(f"--shards {options.shards} must divide a machine's ranks, and leave at least two replicas.")
    cluster = Cluster(
        link.size // ranks,
        ranks,
        options.shards,
        speed._replace(per_byte=speed.per_byte / ranks),
        uses_nccl=device.type == "cuda" and dist.get_backend() != "gloo",
    )
    if device.type != "cuda":
        return cluster
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return dataclasses.replace(cluster, card_bytes=torch.cuda.mem_get_info(device)[1], host_bytes=host_bytes)


def _forecast(cluster: Cluster, device: torch.device | None, options: argparse.Namespace) -> None:
    given = {"card_bytes": options.card_gb, "host_bytes": options.host_gb}
    cluster = dataclasses.replace(cluster, **{name: GB * size for name, size in given.items() if size})
    model, link, training = options.outline, cluster.link, options.training_gb and GB * options.training_gb
    _say(f"Link: {link.megabits:,.0f} Mbit/s for each machine, and {1e3 * link.latency:,.1f} ms for a hop")
    _say(f"Estimate for {model.entries / 1e6:,.4g}M {options.dtype} parameters and {options.step_ms:,.0f} ms a step:")
    # Every rank times the codecs, since those of a machine slow each other down in training too.
    for line in Forecast(model, cluster, options.step_ms / 1e3, device, training).lines():
        _say(line)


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
        _say("Or describe a cluster, as in: gradcomp check --machines 4 --megabits 100")
    else:
        machines = ranks_by_machine(Link.world(device), per_machine)
        _say(f"Machines: {len(machines)}, with {' or '.join(map(str, sorted(set(map(len, machines)))))} ranks each")
        try:
            cluster = _measured(device, options)
        except ValueError as error:
            _say(str(error))
            return 2
        _forecast(cluster, device, options)
    _say(f"All checks passed in {time.perf_counter() - began:.0f} s.")
    return 0


def main(argv: list[str]) -> int:
    options = _parse(argv)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if options.machines is not None:
        _forecast(_described(options), device if options.device or device.type == "cuda" else None, options)
        return 0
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
