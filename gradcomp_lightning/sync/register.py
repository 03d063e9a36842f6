"""Compression on one DDP model."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.config import CompressionConfig, ConfigLike, resolve_config
from gradcomp_lightning.engine import CompressionStats, Meter
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.log import announce
from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.sync.auto import choose_preset
from gradcomp_lightning.sync.buckets import check_ddp, reduced_parameters
from gradcomp_lightning.sync.every_step import EveryStep
from gradcomp_lightning.sync.local_steps import LocalSteps
from gradcomp_lightning.sync.mode import Mode, Replica
from gradcomp_lightning.sync.momentum import MomentumTakeover
from gradcomp_lightning.sync.payoff import StepTimer

# The backward passes, counted from the start of a process, over which "auto" and the report on the payoff measure.
_CHOICE_WINDOW, _REPORT_WINDOW = (3, 8), (18, 50)


class CompressionSync:
    """This rank's compression of one DDP model. The frameworks' adapters build it, then `attach` their optimizers."""

    def __init__(self, ddp: DistributedDataParallel, config: CompressionConfig, scaler: GradScaler | None = None):
        ddp = check_ddp(ddp)
        self.scaler = scaler
        self.group: dist.ProcessGroup = ddp.process_group
        named, special = reduced_parameters(ddp)
        config.check_overrides(named)
        devices = {parameter.device for parameter in named.values()}
        if len(devices) > 1:
            raise ValueError(
                f"Compression needs a rank's parameters on one device, not on {sorted(map(str, devices))}."
            )
        if special and (config.local_steps > 1 or config.auto):
            raise ValueError(
                f"{min(special)!r} has a sparse or complex gradient, which local steps, and so 'auto', do not support."
            )
        self.meter = Meter()
        self._replica = Replica(ddp, {n: p for n, p in named.items() if n not in special}, devices.pop(), self.meter)
        self._requested = config
        self._mode = self._build_mode(config)
        self._handles: list[RemovableHandle] = []
        self._optimizers: list[Optimizer] = []
        self._stepped = True
        self._timer: StepTimer | None = None
        ddp.register_comm_hook(None, self._compress_bucket)

    @property
    def config(self) -> CompressionConfig:
        """The config in force: after "auto" has chosen, its choice."""
        return self._mode.config

    def _build_mode(self, config: CompressionConfig) -> Mode:
        return (LocalSteps if config.local_steps > 1 else EveryStep)(self._replica, config)

    def _switch(self, config: CompressionConfig) -> None:
        if config != self.config:
            self._mode.remove()
            del self._mode  # Free its state first.
            self._mode = self._build_mode(config)

    def _compress_bucket(self, state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        timer = self._timer
        if bucket.index() == 0:
            if timer:
                timer.begin()
            scale = self.scaler._scale if self.scaler is not None and self.scaler.is_enabled() else None
            self._mode.begin(scale, continued=not self._stepped)
            self._stepped = not self._optimizers
        with timer.hook.running(self._replica.device) if timer else contextlib.nullcontext():
            future = self._mode.reduce(bucket)
        if bucket.is_last():
            self.meter.steps += 1
            if timer:
                timer.end()
            self._measure()
        return future

    def _measure(self) -> None:
        first, last = _CHOICE_WINDOW if self.config.auto else _REPORT_WINDOW
        if self._timer is None:
            if self.meter.steps == first and self.group.size() > 1:
                self._timer = StepTimer(self._replica)
            return
        if self.meter.steps < last:
            return
        timing, self._timer = self._timer.measure(thorough=self.config.auto), None
        if not self.config.auto:
            announce(timing.verdict(), self.group.rank())
            return
        name, reason = choose_preset(timing, fan_out=self.group.size() / 2)
        preset = resolve_config(name)
        warmup = max(self.config.warmup_steps - self.meter.steps, 0)
        settings = {"method": preset.method, "local_steps": preset.local_steps, "warmup_steps": warmup, "auto": False}
        self._switch(dataclasses.replace(self.config, **settings))  # type: ignore[arg-type]
        announce(f"auto chose {name!r}. {timing} {reason} To pin it: {self.config.to_spec()!r}.", self.group.rank())

    def attach(self, optimizer: Optimizer) -> None:
        """Name an optimizer that updates this model. Attaching one again does nothing."""
        optimizer = unwrap(optimizer)
        if optimizer in self._optimizers:
            return
        self._optimizers.append(optimizer)
        self._handles.append(optimizer.register_step_post_hook(self._note_step))
        engines, takes = self._mode.engines, self.config.takes_momentum
        groups = [group for engine in engines for group in engine.compressed if takes(group.method)]
        if not groups:
            return
        parameters = [self._replica.parameters[name] for group in groups for name in group.names]
        takeover = MomentumTakeover(optimizer, parameters, self._takes_momentum_now)
        self._handles += takeover.handles
        if takeover.groups():
            announce(
                f"With {groups[0].method.name}, error feedback takes the place of momentum, so "
                f"{type(optimizer).__name__} updates with beta1 = 0. Its settings stay as you wrote them. "
                "For the textbook behaviour, which trains worse, set take_over_momentum=false.",
                self.group.rank(),
            )

    def _takes_momentum_now(self) -> bool:
        return self._mode.engines[0].compressing and self.config.momentum_taker() is not None

    def _note_step(self, *_: object) -> None:
        self._stepped = True

    def remove(self) -> None:
        """Take our hooks off the model and the optimizers, once the DDP model is no longer used."""
        self._mode.remove()
        for handle in self._handles:
            handle.remove()

    def get_stats(self) -> CompressionStats:
        return self.meter.stats()

    def metrics(self) -> dict[str, float]:
        """The `compression/*` keys for a logger, over the steps since the last call. On a GPU this waits for it."""
        return self.meter.metrics()

    def synchronize(self) -> None:
        """With local steps, bring the replicas together now. Every rank must call it."""
        self._mode.synchronize()

    def state_dict(self) -> State:
        """CPU copies of this rank's state. Needs no other rank."""
        chosen = {"chosen": self.config.to_spec()} if self._requested.auto and not self.config.auto else {}
        return {**self._mode.state_dict(), **chosen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what fits of a saved state, and log what does not. An empty state starts afresh."""
        if self._requested.auto and "chosen" in state:
            self._switch(resolve_config(state["chosen"]))
            announce(f"auto keeps its choice from the checkpoint: {state['chosen']!r}.", self.group.rank())
        if note := self._mode.load_state_dict(state):
            announce(note, self.group.rank())


def register_compression(
    ddp_model: DistributedDataParallel,
    config: ConfigLike = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    scaler: GradScaler | None = None,
) -> CompressionSync:
    """Compress a DDP model's gradients from now on. Call it on every rank, before the first backward pass.

    Args:
        ddp_model: The wrapped model.
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
        optimizer: The model's optimizer, or several. Methods that take over the momentum need it.
        scaler: The `GradScaler`, if the loss is scaled.
    """
    config = resolve_config(config)
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not optimizers and (method := config.momentum_taker()):
        raise ValueError(
            f"{method.name} trains badly unless it takes over the optimizer's momentum, so register_compression needs "
            "optimizer=. For the textbook behaviour, set take_over_momentum=false."
        )
    optimizers = [unwrap(each) for each in optimizers]
    sync = CompressionSync(ddp_model, config, scaler)
    for each in optimizers:
        sync.attach(each)
    return sync
