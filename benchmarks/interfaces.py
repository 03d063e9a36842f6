"""A whole training step through plain DDP, Lightning and Accelerate, on two ranks with an unlimited link.

python -m benchmarks.interfaces default topk --widths 64 256
"""

import argparse
import logging
import os
import socket
import statistics
import time
from collections.abc import Callable

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from benchmarks import contenders
from benchmarks.run import leave
from examples import gpt
from gradcomp_lightning import CompressedDDPStrategy, enable_compression

UNTIMED = 4
# Whole rounds of `fast-link` and `slow-link`.
ROUND = 12
Tick = Callable[[], object]


def _optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def _loop(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: Tensor, tick: Tick, after: Tick = tuple
) -> None:
    for batch in batches:
        tick()
        model(batch).backward()
        optimizer.step()
        after()
        optimizer.zero_grad()


def plain(name: str, model: torch.nn.Module, batches: Tensor, tick: Tick) -> None:
    optimizer = _optimizer(model)
    contender = contenders.set_up(name, model, optimizer)
    _loop(contender.model, optimizer, batches, tick, contender.after_step)
    contender.finish()


def trainer(name: str, model: torch.nn.Module, batches: Tensor, tick: Tick) -> None:
    class Module(lightning.LightningModule):
        def training_step(self, batch: Tensor) -> Tensor:
            tick()
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(self)

    module = Module()
    module.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = DDPStrategy() if name == "ddp" else CompressedDDPStrategy(name)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "plugins": [TorchElasticEnvironment()]}
    lightning.Trainer(strategy=strategy, **options, **quiet).fit(module, iter(batches))


def accelerate(name: str, model: torch.nn.Module, batches: Tensor, tick: Tick) -> None:
    accelerator = Accelerator(cpu=True)
    compression = None if name == "ddp" else enable_compression(accelerator, name)
    _loop(*accelerator.prepare(model, _optimizer(model)), batches, tick)
    if compression:
        compression.synchronize()


def _rank(rank: int, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo")
    batches = torch.randint(256, (UNTIMED + options.steps + 1, 8, gpt.CONTEXT + 1))
    for width in options.widths:
        for name in ["ddp", *options.contenders]:
            cells = []
            for interface in (plain,) if contenders.is_peer(name) and name != "ddp" else (plain, trainer, accelerate):
                ticks: list[float] = []
                interface(name, gpt.GPT(width), batches, lambda ticks=ticks: ticks.append(time.perf_counter()))
                rounds = torch.tensor(ticks[UNTIMED::ROUND], dtype=torch.float64).diff().div(ROUND).tolist()
                cells.append(f"{1e3 * statistics.median(rounds):.1f}")
            if rank == 0:
                print(f"| {width} | `{name}` | {' | '.join(cells)} |", flush=True)
    leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["torch-powersgd-32", "default", "topk", "fast-link"])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--steps", type=int, default=36, help=f"timed steps, in rounds of {ROUND}")
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    print(
        "Milliseconds per step\n\n| Width | Contender | Plain DDP | Lightning | Accelerate |\n" + "|---" * 5 + "|",
        flush=True,
    )
    torch.multiprocessing.start_processes(_rank, (options,), 2, start_method="fork")


if __name__ == "__main__":
    main()
