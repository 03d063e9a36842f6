"""Every-step compression with several ranks on a machine, under DDP and under FSDP2.

python -m benchmarks.machines shares    # each rank's work, state and bytes, counted on meta tensors
python -m benchmarks.machines train     # loss, bytes and overlap of a small GPT on 2 machines of 2 CPU ranks
"""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.arithmetic import MODELS
from benchmarks.recipes.language import gpt_adamw
from examples import gpt
from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.comm.exchange import LinkExchange
from gradcomp_lightning.comm.outbox import Outbox
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo, Transaction
from gradcomp_lightning.engine.owners import shard_shapes
from gradcomp_lightning.ops import Shape
from tests.ranks import on_ranks
from tests.sync.test_overlap import on_meta_tensors

META = torch.device("meta")
_LAYER: list[Shape] = [(1024, 640), (256, 640), (256, 640), (640, 1024), (2048, 640), (2048, 640), (640, 2048), (640,)]
SHAPES = MODELS | {"268M, 63% embedding": [(262144, 640), *_LAYER * 18]}


def engines_of_a_machine(
    shapes: list[Shape],
    ranks: int,
    sharded: bool,
    divided: bool = True,
    new_exchange: Callable[[], Exchange] = Exchange,
) -> Iterator[Engine]:
    """The default's engine on each rank. Their collectives inside the machine move nothing."""
    for rank in range(ranks):
        exchange = new_exchange()
        infos = [TensorInfo(str(index), shape, torch.float32) for index, shape in enumerate(shapes)]
        if sharded:
            infos = [info._replace(whole=info.shape) for info in infos]
            infos = [info._replace(shape=shard_shapes(info, ranks)[rank]) for info in infos]
        if divided:
            exchange.machine = mock.Mock(rank=rank, size=ranks, all_reduce=lambda _: torch.zeros(1))
            exchange.holds_shards = sharded
        else:
            infos = [info._replace(whole=None) for info in infos]
        with mock.patch.object(torch, "randn", lambda shape, **_: torch.empty(shape, device=META)):
            engine = Engine(infos, resolve_config("default"), META, exchange)
        yield engine


def hidden_on_meta(shapes: list[Shape], ranks: int, sharded: bool) -> float:
    """The share of rank 0's bytes to a second machine that have some of the backward pass to travel in."""
    with on_meta_tensors(2) as (link, ordered):
        engine = next(engines_of_a_machine(shapes, ranks, sharded, ranks > 1, lambda: LinkExchange(link)))
        transaction = Transaction(engine, stages=link.stages)
        for info in reversed(engine.infos.values()):
            ordered.clock += 1
            transaction.submit({info.name: torch.empty(info.shape, device=META)})
        transaction.finish()
    return ordered.share_older_than(0)


def _loads(engine: Engine) -> list[int]:
    return [sum(map(math.prod, group.codec_shapes.values())) for group in engine.compressed]


def _state(engine: Engine) -> int:
    return sum(tensor.nbytes for kinds in engine.state().values() for tensor in kinds.values())


def _payload(engine: Engine) -> float:
    return sum(engine.payload_bytes(name) or 0 for name in engine.infos)


def shares(ranks: int, models: list[str]) -> None:
    """Work is the busiest rank's entries in each group, summed. It and the state are shares of the whole model's."""
    columns = "Work | State | Hidden"
    print(f"| Model | One rank | Hidden | DDP | {columns} | Shard by shard | FSDP2 | {columns} |\n" + "|---" * 12 + "|")
    for name, shapes in ((name, SHAPES[name]) for name in models):
        [whole], dense = engines_of_a_machine(shapes, 1, False, divided=False), 4 * sum(map(math.prod, shapes))
        cells = [name, f"{dense / _payload(whole):.1f}x", f"{hidden_on_meta(shapes, 1, False):.0%}"]
        for sharded in (False, True):
            engines = list(engines_of_a_machine(shapes, ranks, sharded))
            if sharded:
                apart = engines_of_a_machine(shapes, ranks, sharded, divided=False)
                cells.append(f"{dense / sum(map(_payload, apart)):.1f}x")
            work = sum(map(max, zip(*map(_loads, engines), strict=True))) / sum(_loads(whole))
            cells.append(f"{dense / sum(map(_payload, engines if sharded else engines[:1])):.1f}x")
            cells += [f"{work:.0%}", f"{max(map(_state, engines)) / _state(whole):.0%}"]
            cells.append(f"{hidden_on_meta(shapes, ranks, sharded):.0%}")
        print(f"| {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def hidden_bytes(layers: Iterable[nn.Module]) -> Iterator[Callable[[], float]]:
    """Gives the share of the block's payload bytes that had some layer's backward pass between their start and wait."""
    clock, total, hidden, start = 0, 0, 0, Outbox.start

    def tick(_: torch.Tensor) -> None:
        nonlocal clock
        clock += 1

    def watch(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(tick)

    def timed_start(outbox: Outbox, received: torch.Tensor, rows: torch.Tensor) -> Any:
        nonlocal total
        work, born, total = start(outbox, received, rows), [clock], total + rows.nbytes

        def wait() -> None:
            nonlocal hidden
            hidden += rows.nbytes if born and born.pop() < clock else 0
            work.wait()

        return SimpleNamespace(wait=wait)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Outbox, "start", timed_start))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watch))
        yield lambda: hidden / total


def train(driver: str, spec: str, steps: int, seed: int) -> None:
    recipe = dataclasses.replace(gpt_adamw(3e-3), bf16=False)

    held_out = gpt.sample_windows(gpt.stdlib_text()[1], 256, torch.Generator().manual_seed(7)).chunk(4)

    def run(rank: int) -> tuple[float, str]:
        torch.manual_seed(seed)
        module: Any = recipe.model()
        if driver == "fsdp2":
            mesh = hybrid_mesh("cpu", 2)
            for part in [*module.layers, module]:
                fully_shard(part, mesh=mesh)
        model = module if driver == "fsdp2" else DistributedDataParallel(module, bucket_cap_mb=0.5)
        [optimizer] = recipe.optimizers(model, recipe.lr)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: recipe.schedule(step, steps))
        sync = None if spec == "plain" else register_compression(model, f"{spec}:ranks_per_machine=2", optimizer)
        with hidden_bytes(module.layers) as share:
            for _, batch in zip(range(steps), recipe.batches(4, seed, rank, 4), strict=False):
                recipe.step(model, batch, [optimizer])
                optimizer.zero_grad()
                schedule.step()
        with torch.no_grad():
            loss = module(held_out[rank]).item()
        if sync is None:
            return loss, ""
        sent = sync.meter.sent_bytes / steps
        ratio = sum(parameter.nbytes for parameter in module.parameters()) / (2 * sent)
        return loss, f", {sent:,.0f} bytes per rank and step ({ratio:.1f}x), {share():.0%} hidden"

    losses, figures = zip(*on_ranks(run, 4, timeout=600), strict=True)
    print(f"{driver}, {spec}: loss {sum(losses) / 4:.4f}{figures[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["shares", "train"])
    parser.add_argument("--ranks", type=int, default=8, help="in a machine, for shares")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--runs", nargs="+", default=["fsdp2/plain", "fsdp2/default", "ddp/default"])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "shares":
        shares(options.ranks, options.models)
        return
    for driver, spec in (run.split("/") for run in options.runs):
        train(driver, spec, options.steps, options.seed)


if __name__ == "__main__":
    main()
