"""How much of a slow link hides behind the computing, in a bare loop, under both Trainers and under FSDP2.

    python -m benchmarks.overlap slow-link default

The model sleeps in place of computing. Each row first runs on a free link, and then on one that its bytes would keep
busy for --busy of such a step, with a round trip of --round-trip such steps. "auto" gets the link of slow-link.
"""

import argparse
import contextlib
import ctypes
import functools
import io
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import link
from benchmarks.run import leave
from gradcomp_lightning import enable_compression, register_compression
from gradcomp_lightning.cli import check
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.tuning import auto

_LAYERS, _WIDTH, _BATCH = 6, 256, 8
# A bucket for each layer, so that the backward pass has as much to hide as a large model's.
_BUCKET_MB = 0.25
# The steps before the clock starts: past the first drift check, and past the measurement of the link.
_UNTIMED_FREE, _UNTIMED_LIMITED = 12, 58
# Steps of every-step compression are long here, and all alike. So fewer are measured, by the product and by us.
_SHORT_WINDOW, _SHORT_TIMED = (4, 12), 10
_CLONE_NEWNET = 0x40000000
_INSIDE = "lo:inside"
_ISOLATED = "GRADCOMP_OVERLAP_ISOLATED"


@dataclass(frozen=True)
class Run:
    loop: str
    ranks: int
    spec: str
    compute: float
    """The seconds that a step sleeps."""
    round_steps: int
    """The steps to time, in whole rounds."""
    megabits: float | None = None
    round_trip_ms: float = 0

    @property
    def is_short(self) -> bool:
        return bool(self.megabits) and not resolve_config(self.spec).may_take_local_steps

    @property
    def untimed(self) -> int:
        if self.is_short:
            return _SHORT_WINDOW[1] + 1
        return _UNTIMED_LIMITED if self.megabits else _UNTIMED_FREE

    @property
    def timed(self) -> int:
        return _SHORT_TIMED if self.is_short else self.round_steps

    @property
    def steps(self) -> int:
        return self.untimed + self.timed + 1


class Sleeper(nn.Module):
    """Like many Hugging Face models, it has a constant buffer and takes the Trainer's count of tokens."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))
        self.register_buffer("scale", torch.ones(_WIDTH), persistent=False)
        self.pause = seconds / (3 * _LAYERS)

    def forward(self, inputs: Tensor, labels: Tensor, **_: Any) -> dict[str, Tensor]:
        for layer in self.layers:
            time.sleep(self.pause)
            inputs = inputs + layer(inputs * self.scale).tanh()
            inputs.register_hook(lambda _: time.sleep(2 * self.pause))
        return {"loss": nn.functional.cross_entropy(inputs, labels)}


class Clock:
    """Ends the run once its steps are timed, since the last round would take long on a slow link."""

    def __init__(
        self, model: nn.Module, run: Run, sync: Callable[[], Any], sent: Callable[[], float] = link.bytes_sent
    ) -> None:
        self._run, self._sync, self._sent = run, sync, sent
        self._marks: list[tuple[float, float]] = []
        model.register_forward_pre_hook(self._before_step)

    def _before_step(self, *_: object) -> None:
        run = self._run
        self._marks.append((time.perf_counter(), self._sent()))
        if len(self._marks) < run.steps:
            return
        if dist.get_rank() == 0:
            (began, counted), (ended, total), sync = self._marks[run.untimed], self._marks[-1], self._sync()
            result = {"step": (ended - began) / run.timed, "bytes": (total - counted) / run.timed / run.ranks}
            result |= {"predicted": sync.predicted_step_seconds, "config": sync.config.to_spec()}
            pathlib.Path("result").write_text(json.dumps(result))
        leave()


def _samples(count: int) -> list[dict[str, Tensor]]:
    return [{"inputs": inputs, "labels": inputs.argmax()} for inputs in torch.randn(count, _WIDTH)]


def _loader(run: Run) -> Any:
    return torch.utils.data.DataLoader(_samples(run.steps * _BATCH), _BATCH)  # type: ignore[arg-type]


def bare_loop(model: Sleeper, run: Run) -> None:
    ddp, optimizer = DistributedDataParallel(model, bucket_cap_mb=_BUCKET_MB), torch.optim.AdamW(model.parameters())
    sync = register_compression(ddp, run.spec, optimizer)
    Clock(model, run, lambda: sync)
    for batch in _loader(run):
        optimizer.zero_grad()
        ddp(**batch)["loss"].backward()
        optimizer.step()


def _mesh_with_free_machines(ranks: int) -> DeviceMesh:
    """Two machines. The shards of each talk through an address of their own, which the link does not limit."""
    machines = torch.arange(ranks).view(2, -1)
    if dist.get_rank() == 0:
        subprocess.run(["ip", "address", "add", "10.77.0.1/32", "dev", "lo", "label", _INSIDE], check=True)
    dist.barrier()
    replicas, _ = dist.new_subgroups_by_enumeration(machines.T.tolist())
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=_INSIDE):
        shards, _ = dist.new_subgroups_by_enumeration(machines.tolist())
    return DeviceMesh.from_group([replicas, shards], "cpu", machines, mesh_dim_names=("replicate", "shard"))


def sharded_loop(model: Sleeper, run: Run) -> None:
    """The bare loop under FSDP2. It needs a round trip above 0, as the ranks otherwise share one limited queue."""
    mesh = _mesh_with_free_machines(run.ranks)
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    sync = register_compression(model, run.spec, optimizer)
    # A free link's counter would include the traffic inside the machines.
    Clock(model, run, lambda: sync, lambda: run.ranks * sync.meter.sent_bytes)
    for batch in _loader(run):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()


def lightning_trainer(model: Sleeper, run: Run) -> None:
    import lightning

    from gradcomp_lightning.integrations.lightning import CompressedDDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    strategy = CompressedDDPStrategy(run.spec, bucket_cap_mb=_BUCKET_MB)
    Clock(model, run, lambda: strategy.sync)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        accelerator="cpu", devices=run.ranks, strategy=strategy, max_epochs=1, use_distributed_sampler=False, **quiet
    ).fit(Module(), _loader(run))


def transformers_trainer(model: Sleeper, run: Run) -> None:
    from transformers import Trainer, TrainingArguments

    options: dict[str, Any] = {"per_device_train_batch_size": _BATCH, "ddp_bucket_cap_mb": _BUCKET_MB}
    arguments = TrainingArguments(".", use_cpu=True, max_steps=run.steps, save_strategy="no", **options)
    trainer = Trainer(model, arguments, train_dataset=_samples(run.steps * run.ranks * _BATCH))
    compression = enable_compression(trainer, run.spec)
    Clock(model, run, lambda: compression.sync)
    trainer.train()


def forecast(model: Sleeper, run: Run) -> None:
    """What `gradcomp check` predicts from the model's shapes and its step on one device."""
    save_file(model.state_dict(), path := f"rank{dist.get_rank()}.safetensors")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        check.main([f"--model={path}", "--buffers", f"--step-ms={1e3 * run.compute}"])
    if dist.get_rank() == 0:
        (step_ms,) = (line.split()[3] for line in output.getvalue().splitlines() if line.split()[0] == run.spec)
        pathlib.Path("result").write_text(json.dumps({"predicted": float(step_ms.replace(",", "")) / 1e3}))
    leave()


LOOPS: dict[str, Callable[[Sleeper, Run], None]] = {
    "bare": bare_loop,
    "fsdp2": sharded_loop,
    "lightning": lightning_trainer,
    "transformers": transformers_trainer,
}


def _rank_main(rank: int, run: Run) -> None:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": run.ranks, "LOCAL_WORLD_SIZE": run.ranks}
    variables |= {"GROUP_RANK": 0, "ACCELERATE_USE_CPU": 1, "FORK_LAUNCHED": 1}
    os.environ.update({name: str(value) for name, value in variables.items()}, TORCHELASTIC_RUN_ID="overlap")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=run.ranks)
    torch.manual_seed(0)
    model = Sleeper(run.compute)
    torch.manual_seed(rank)
    # The ranks have the same weights, and DDP's broadcast of them would take longer than the run.
    without_broadcast = functools.partialmethod(DistributedDataParallel.__init__, init_sync=False)
    window = mock.patch.object(auto, "_REPORT_WINDOW", _SHORT_WINDOW) if run.is_short else contextlib.nullcontext()
    with mock.patch.object(DistributedDataParallel, "__init__", without_broadcast), window:
        (LOOPS | {"check": forecast})[run.loop](model, run)


def _on_own_link(_: int, run: Run, folder: str) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Cannot make a network namespace")
    os.chdir(folder)
    with open("log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    link.bring_up(run.megabits, run.ranks, run.round_trip_ms)
    torch.multiprocessing.start_processes(_rank_main, (run,), run.ranks, start_method="fork")


@functools.cache
def execute(run: Run) -> dict[str, Any]:
    """Rank 0's seconds per step, as measured and as predicted, a rank's bytes per step, and the config at the end."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_on_own_link, (run, folder), start_method="fork")
        return json.loads(pathlib.Path(folder, "result").read_text())


def row(loop: str, ranks: int, spec: str, options: argparse.Namespace) -> str:
    on_link = functools.partial(Run, loop, ranks, compute=options.compute_ms / 1e3, round_steps=options.steps)
    free = execute(on_link("slow-link" if resolve_config(spec).auto else spec))
    megabits = 8e-6 * free["bytes"] / (options.busy * free["step"])
    round_trip_ms = 1e3 * options.round_trip * free["step"]
    limited = execute(on_link(spec, megabits=megabits, round_trip_ms=round_trip_ms))
    step, predicted = limited["step"], limited["predicted"]
    if options.check:
        alone = execute(Run(loop, 1, "none", options.compute_ms / 1e3, options.steps))["step"]
        on_same_link = Run("check", ranks, spec, alone, 0, megabits, round_trip_ms)
        predicted = execute(on_same_link)["predicted"]
    return (
        f"| {loop} | {ranks} | {spec} | {megabits:.2f} | {1e3 * free['step']:.0f} | {1e3 * step:.0f} "
        f"| {step / free['step']:.2f}x | {1e3 * predicted:.0f} | {predicted / step - 1:+.0%} | `{limited['config']}` |"
    )


def _import_once() -> None:
    """Pay for the slow imports before the forks."""
    import lightning  # noqa: F401
    import transformers.trainer  # noqa: F401

    torch.optim.AdamW([torch.zeros(1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=["slow-link", "default"])
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--compute-ms", type=float, default=100, help="what a step sleeps")
    parser.add_argument("--busy", type=float, default=0.7)
    parser.add_argument("--round-trip", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=24, help="the timed ones; use whole rounds")
    parser.add_argument("--check", action="store_true", help="take the prediction from `gradcomp check`")
    options = parser.parse_args()
    if _ISOLATED not in os.environ:
        environment = os.environ | link.ENVIRONMENT | {_ISOLATED: "1", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        sys.exit(subprocess.call(link.isolated([sys.executable, *sys.orig_argv[1:]]), env=environment))
    _import_once()
    print("| Loop | Ranks | Config | Mbit/s | Free, ms | Limited, ms | Ratio | Predicted, ms | Error | In force |")
    print("|---" * 10 + "|", flush=True)
    for spec, ranks, loop in itertools.product(options.configs, options.ranks, options.loops):
        print(row(loop, ranks, spec, options), flush=True)


if __name__ == "__main__":
    main()
