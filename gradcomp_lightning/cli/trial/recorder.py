"""Inside a rank: takes a script's training through a `Plan`, and records its losses, bytes and time."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradcomp_lightning.cli.trial.plain import PlainDDP
from gradcomp_lightning.cli.trial.plan import Plan, Record
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine import LayerStats, TensorInfo
from gradcomp_lightning.engine.device import wait_for
from gradcomp_lightning.spec import PROCESSING, read_environment
from gradcomp_lightning.sync import CompressionSync
from gradcomp_lightning.sync.ddp.internals import synced_buffers, syncs_buffers
from gradcomp_lightning.torch_compat import plain_name, transient, tree_leaves, uncompiled

_SHORTEST_BLOCK = 4
_CHECKED_ENTRIES = 4096


def block_length(config: CompressionConfig) -> int:
    """The steps that are timed together: whole rounds, since the steps of a round differ."""
    return config.local_steps * math.ceil(_SHORTEST_BLOCK / config.local_steps)


class _Totals(NamedTuple):
    busy: float
    sent_bytes: float
    dense_bytes: float


def _checksum(values: Any, device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested and not leaf.is_complex():
            entries = leaf.detach().flatten()
            total += entries[:: 1 + len(entries) // _CHECKED_ENTRIES].double().nan_to_num(0, 0, 0).sum().to(device)
    return total


class Recorder:
    """It must hear of each DDP model and each sync, and each backward pass must run inside `backward`.

    Args:
        plan: The course of the run.
        config: What every model is compressed with, whatever the script asks for.
        on_step: Hears the number of steps so far.
        on_end: Takes the record, or None if nothing was trained, and ends the process.
    """

    def __init__(
        self,
        plan: Plan,
        config: CompressionConfig,
        on_step: Callable[[int], None],
        on_end: Callable[[Record | None], NoReturn],
    ) -> None:
        self.plan, self.config = plan, config
        self.own_spec: str | None = None
        self.unseen_updates = 0
        """Those before the first step. A script that trains out of our sight would otherwise run to its end."""
        self._on_step, self._on_end = on_step, on_end
        self._models: dict[nn.Module, CompressionSync | PlainDDP] = {}
        self._leader: CompressionSync | PlainDDP | None = None
        """The first that has averaged anything. Its passes are the steps."""
        self._losses: list[Tensor] = []
        self._pending: list[Tensor] = []
        """The losses since the last step, which gradient accumulation has divided already."""
        self._backward_passes = 0
        self._merged = self._broadcasts_buffers = False
        self._checksums: dict[int, Tensor] = {}
        self._totals: list[_Totals] = []
        self._layers: dict[str, LayerStats] = {}
        self._rates: dict[int, float] = {}
        self._caps: dict[tuple[int, int], float] = {}
        """By optimizer and group, the learning rate at which the cooldown began."""
        self._lowered: list[list[tuple[dict[str, Any], Any]]] = []
        self._updated_at: dict[int, int] = {}
        self._updaters: dict[int, set[int]] = {}
        """The optimizers that have followed each backward pass."""
        register_optimizer_step_pre_hook(torch.compiler.disable(self._lower_rates))
        register_optimizer_step_post_hook(torch.compiler.disable(self._restore_rates))

    @property
    def steps(self) -> int:
        return len(self._losses)

    @property
    def is_plain(self) -> bool:
        """Whether a script that does not mention us must be left to plain DDP."""
        return self.config == resolve_config("none") and PROCESSING not in read_environment()

    @property
    def _syncs(self) -> list[CompressionSync]:
        return [each for each in self._models.values() if isinstance(each, CompressionSync)]

    def add_model(self, ddp: DistributedDataParallel) -> None:
        self._models.pop(ddp.module, None)
        self._broadcasts_buffers |= syncs_buffers(ddp) and bool(synced_buffers(ddp))
        transient(ddp.register_forward_pre_hook(torch.compiler.disable(self._before_forward), with_kwargs=True))

    def add_sync(self, ddp: DistributedDataParallel, sync: CompressionSync) -> None:
        self._models[uncompiled(ddp).module] = sync

    def _before_forward(self, ddp: Any, args: Any, kwargs: Any) -> None:
        if ddp.module not in self._models:
            self._models[ddp.module] = PlainDDP(ddp)
        if not torch.is_grad_enabled() or self.steps + 1 in self._checksums:
            return
        device = self._models[ddp.module].link.device
        if not self.steps:
            self._checksums[0] = _checksum(list(ddp.parameters()), device)
        self._checksums[self.steps + 1] = _checksum((args, kwargs), device)
        if not self._merged and self.steps >= self.plan.steps:
            self._merged = True
            for index, sync in enumerate(self._syncs):
                prefix = f"model_{index}/" if index else ""
                self._layers |= {prefix + name: layer for name, layer in sync.layer_stats().items()}
                sync.synchronize()

    @contextmanager
    def backward(self, loss: Tensor, accumulated: int = 1) -> Iterator[None]:
        """A backward pass of `loss`, which the framework is yet to divide by `accumulated`."""
        self._pending.append(loss.detach().float().mean() / accumulated)
        before = {model: model.meter.steps for model in self._models.values()}
        yield
        self._backward_passes += 1
        advanced = [model for model, steps in before.items() if model.meter.steps > steps]
        self._leader = self._leader or next(iter(advanced), None)
        if self._leader not in advanced:
            return
        self._losses.append(torch.stack(self._pending).sum())
        self._pending.clear()
        if self.config.warmup_steps < self.steps <= self.plan.steps and self.steps % block_length(self.config) == 0:
            self._totals.append(self._read_totals(advanced[0].link.device))
        self._on_step(self.steps)
        if self.steps == self.plan.length:
            self.end()

    def _read_totals(self, device: torch.device) -> _Totals:
        """A CPU rank counts its own processor time. A GPU has no such clock, so there the waits are taken off."""
        meters = [model.meter for model in self._models.values()]
        if device.type == "cpu":
            busy = time.thread_time()
        else:
            wait_for(device)
            busy = (time.perf_counter() - sum(m.waiting.total_ms() for m in meters) / 1e3) / _ranks_per_gpu(device)
        return _Totals(busy, sum(m.sent_bytes for m in meters), sum(m.dense_bytes for m in meters))

    def _lower_rates(self, optimizer: Optimizer, *_: object) -> None:
        """Cap the learning rates for this update only, so that the script's scheduler sees its own."""
        groups = [(index, group) for index, group in enumerate(optimizer.param_groups) if group.get("lr") is not None]
        self._lowered.append([])
        # Lightning's backward pass runs inside the update, so there this step has yet to be counted.
        step, plan = max(self._updated_at.get(id(optimizer), 0), self.steps - 1), self.plan
        self._rates[step] = max([self._rates.get(step, 0.0), *(float(group["lr"]) for _, group in groups)])
        if step >= plan.cooldown_start:
            share = max(plan.steps - step, 0) / (plan.steps - plan.cooldown_start)
            for index, group in groups:
                cap = share * self._caps.setdefault((id(optimizer), index), float(group["lr"]))
                self._lowered[-1].append((group, group["lr"]))
                group["lr"] = group["lr"].clamp_max(cap) if isinstance(group["lr"], Tensor) else min(group["lr"], cap)

    def _restore_rates(self, optimizer: Optimizer, *_: object) -> None:
        for group, rate in self._lowered.pop():
            group["lr"] = rate
        self.unseen_updates += not self.steps
        if self.unseen_updates > self.plan.length:
            self.end()
        self._updated_at[id(optimizer)] = self.steps
        self._updaters.setdefault(self._backward_passes, set()).add(id(optimizer))

    def end(self) -> NoReturn:
        """End the process here, so that nothing runs of what the script does after training."""
        self._on_end(None if self._leader is None else self._record(self._leader.link.device))

    def _record(self, device: torch.device) -> Record:
        # The median leaves out the blocks that hold a compilation, a validation or a save.
        blocks = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(self._totals)] or [[math.nan] * 3]
        step = _Totals(*(statistics.median(each) / block_length(self.config) for each in zip(*blocks, strict=True)))
        parameters = [item for module in self._models for item in module.named_parameters() if item[1].requires_grad]
        updaters = list(self._updaters.values())
        return Record(
            losses=torch.stack(self._losses).tolist(),
            checksums=torch.stack(list(self._checksums.values())).tolist(),
            rates=[self._rates[step] for step in sorted(self._rates)],
            alternates=sum(first.isdisjoint(second) for first, second in pairwise(updaters)) > len(updaters) / 10,
            backward_passes=self._backward_passes,
            busy=step.busy,
            sent_bytes=step.sent_bytes,
            dense_bytes=step.dense_bytes,
            hops=max((engine.hops for sync in self._syncs for engine in sync.averager.engines), default=0),
            device="CPU" if device.type == "cpu" else torch.cuda.get_device_name(device),
            ranks_per_gpu=0 if device.type == "cpu" else _ranks_per_gpu(device),
            parameters=[TensorInfo(plain_name(name), tuple(p.shape), p.dtype) for name, p in parameters],
            layers=self._layers,
            own_spec=self.own_spec,
            broadcasts_buffers=self._broadcasts_buffers,
        )


def _ranks_per_gpu(device: torch.device) -> int:
    return len(range(device.index or 0, int(os.environ["WORLD_SIZE"]), torch.cuda.device_count())) or 1
