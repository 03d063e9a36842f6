"""The life cycle of a sync, which the drivers for DDP and FSDP2 share: set-up, each pass, checkpoints and removal."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine import CompressionStats, LayerStats
from gradcomp_lightning.engine.state import State, check_version
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.local_sgd.rank_state import RankState
from gradcomp_lightning.optimizer_hooks import UpdateWatch, unwrap
from gradcomp_lightning.spec import describe
from gradcomp_lightning.sync.consistency import DriftCheck
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.sync.momentum import cap_momentum
from gradcomp_lightning.sync.shared_state import note_shared_kinds
from gradcomp_lightning.torch_compat import local_shard, transient
from gradcomp_lightning.tuning.auto import opening_config
from gradcomp_lightning.tuning.health import KEY, Health, LocalStepsHealth
from gradcomp_lightning.tuning.report import Summary, announce_start, layer_stats


def check_optimizer(optimizer: Optimizer, config: CompressionConfig) -> None:
    """Refuse at once an optimizer that says that it is sharded. Others show it in their first steps."""
    if config.local_steps > 1 and hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"The optimizer {type(optimizer).__name__} shares the weights after every step, so it cannot be used with "
            "local steps. Use a plain optimizer, a config with local_steps=1 such as 'default', or 'auto'."
        )


def before_forward(module: nn.Module, hook: Callable[[], None]) -> RemovableHandle:
    """Call `hook()` before each forward pass of `module`, but not of its copies, and outside any compiled graph."""
    return transient(module.register_forward_pre_hook(torch.compiler.disable(lambda *_: hook())))


class Sync:
    """This rank's compression of one model.

    A driver subclasses it. It hooks into its kind of model, and in each backward pass calls `_begin_pass`, hands the
    gradients to `averager`, and calls `_end_pass`.

    Args:
        module: The model, without its wrappers.
        parameters: Those that the averager keeps together, by name.
        link: To the ranks that hold the same parameters, or the same shards of them.
        config: As the user gave it.
        scaler: The `GradScaler`, if the loss is scaled.
        uncompressed: Other parameters, whose gradients the driver averages itself.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: dict[str, Tensor],
        link: Link,
        config: CompressionConfig,
        scaler: GradScaler | None,
        uncompressed: Mapping[str, Tensor] = {},
    ) -> None:
        self.link = link
        self.meter = link.meter
        self.scaler = scaler
        self._module = module
        self._parameters = parameters
        self._requested = config
        self._optimizers: dict[Optimizer, list[RemovableHandle]] = {}
        """Those that the user has attached, with our hooks on each."""
        self._rank_state = RankState(module, self._optimizers)
        self._in_pass = False
        self._loaded = False
        """Whether a state has been loaded that the ranks have yet to compare."""
        self.removed = False
        """Whether `remove` has been called."""
        self._start_averager(opening_config(config, link.device))
        self._start_health()
        everything = parameters | dict(uncompressed) if uncompressed else parameters
        self.drift = DriftCheck(everything, link)
        self._updates = UpdateWatch(everything.values(), self._before_update, self._after_update)
        self._summary = Summary(self.meter)
        weakref.finalize(self, self._summary.announce)  # A plain loop has no other end than that of its process.
        announce_start(config)

    @property
    def config(self) -> CompressionConfig:
        """The config in force. After "auto" has chosen, it is that choice."""
        return self.averager.config

    @property
    def group(self) -> dist.ProcessGroup:
        """The ranks over which this one averages."""
        return self.link.group

    def attach(self, optimizer: Optimizer) -> None:
        """Name an optimizer that updates this model. Attaching one again does nothing.

        Args:
            optimizer: A torch optimizer, or a framework's wrapper of one.

        Raises:
            ValueError: The optimizer cannot train under this config.
        """
        optimizer = unwrap(optimizer)
        check_optimizer(optimizer, self._requested)
        if optimizer not in self._optimizers:
            self.averager.note_optimizer(optimizer)
            self._optimizers[optimizer] = cap_momentum(optimizer, lambda: self.averager)
            if self._requested.may_take_local_steps:
                self._optimizers[optimizer].append(
                    optimizer.register_load_state_dict_post_hook(self._rank_state.load_into)
                )

    def set_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """Attach these optimizers, and let go of all others.

        Args:
            optimizers: All that now update this model.
        """
        optimizers = list(map(unwrap, optimizers))
        for dropped in self._optimizers.keys() - set(optimizers):
            for handle in self._optimizers.pop(dropped):
                handle.remove()
        for optimizer in optimizers:
            self.attach(optimizer)

    def get_stats(self) -> CompressionStats:
        """Return the totals since this sync was made."""
        return self.meter.stats()

    def layer_stats(self) -> dict[str, LayerStats]:
        """Return each trained parameter's method, bytes and health, by name. It needs no other rank."""
        return layer_stats(self.averager, self._health.by_layer())

    def log_summary(self) -> None:
        """Log the bytes and the time saved so far. That also happens by itself when training or the process ends."""
        self._summary.announce()

    def metrics(self) -> dict[str, float]:
        """Return the `compression/*` keys for a logger, over the steps since the last call. A GPU is waited for."""
        values, health = self.meter.metrics(), self._health.value()
        return values | {KEY: health} if values and health is not None else values

    @property
    def is_consolidated(self) -> bool:
        """Whether evaluation and `state_dict()` show all ranks' training so far. It is the same on every rank."""
        return self.removed or self.averager.is_consolidated

    def synchronize(self) -> None:
        """With local steps, end the round now, so that all ranks hold one model. Every rank must call it."""
        if not self.removed:
            self._health.settle()
            self.averager.synchronize()

    def consolidate(self) -> None:
        """With local steps, have evaluation and `state_dict()` show all ranks' training, until the next step.

        They then see what `synchronize` would give, but training goes on as if this had not been called. It costs the
        bytes of a few rounds, and nothing if it is called again before the next step. Every rank must call it.
        """
        if not self.removed:
            self.averager.consolidate()

    def global_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model's parameters are the shared ones, to read or to write.

        With local steps, a parameter that the block changes becomes both the global and the local weights, so make
        the same change on every rank. The others get their local weights back. It needs no other rank. Call
        `consolidate` first to include the unfinished round.

        Example:
            >>> import torch
            >>> from gradcomp_lightning import register_compression
            >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
            >>> sync = register_compression(model, "slow-link")
            >>> sync.consolidate()
            >>> with sync.global_weights():
            ...     _ = torch.nn.init.zeros_(model.module.bias)
            >>> model.state_dict()["module.bias"].any().item()
            False
        """
        return nullcontext() if self.removed else self.averager.editing()

    def state_dict(self) -> State:
        """Return CPU copies of this rank's state. It needs no other rank.

        With local steps it includes this rank's buffers and the state of its scaler and attached optimizers.
        """
        state = self.averager.state_dict()
        if self._requested.auto and not self.config.auto:
            state["chosen"] = self.config.to_spec()
        if self.config.local_steps > 1:
            state["own"] = self._rank_state.state_dict(self.scaler)
        note_shared_kinds(state, self.averager)
        if self._in_pass:
            state["mid_pass"] = True
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what fits of a saved state, and log what does not.

        The model, the optimizers and the scaler may be loaded before or after.

        Args:
            state: What this rank's `state_dict` returned. An empty one starts afresh. With local steps, all ranks
                must load states of one step, or the next backward pass raises.

        Raises:
            ValueError: It was written by a newer release.
        """
        check_version(state)
        if self._requested.auto and "chosen" in state:
            chosen = resolve_config(state["chosen"])
            offload = chosen.offload or (self._requested.offload and chosen.local_steps > 1)
            self._switch(
                dataclasses.replace(chosen, ranks_per_machine=self._requested.ranks_per_machine, offload=offload)
            )
            announce(f"auto keeps its choice from the checkpoint: {describe(chosen)!r}.", self.link.rank)
        else:
            self._switch(opening_config(self._requested, self.link.device))
        if note := self.averager.load_state_dict(state):
            announce(note, self.link.rank)
        self._rank_state.load_state_dict(state.get("own", {}) if self.config.local_steps > 1 else {})
        self._loaded = self._requested.may_take_local_steps

    def remove(self) -> None:
        """Take our hooks off the model and the optimizers."""
        if self.removed:
            return
        self.removed = True
        self.log_summary()
        self._stop_averager()
        self._updates.remove()
        for handles in self._optimizers.values():
            for handle in handles:
                handle.remove()
        self._unhook_model()

    def _unhook_model(self) -> None:
        """Undo what the driver has done to the model."""
        raise NotImplementedError

    def _start_averager(self, config: CompressionConfig) -> None:
        self.averager: GradientAverager | LocalSGD
        if config.local_steps > 1:
            self.averager = LocalSGD(self._module, self._parameters, self.link, config)
            if self._requested.offload:  # "auto" may turn it on too, and must not change what a state dict holds.
                self.averager.export_to_host()
        else:
            self.averager = GradientAverager(self._parameters, self.link, config)
        for optimizer in self._optimizers:
            self.averager.note_optimizer(optimizer)
        self._dense_bytes = self.link.all_reduce_bytes(sum(local_shard(p).nbytes for p in self._parameters.values()))

    def _stop_averager(self) -> None:
        self.averager.remove()

    def _restart_averager(self, config: CompressionConfig) -> None:
        self._stop_averager()
        del self.averager  # Free its state first.
        self._start_averager(config)
        self._start_health()

    def _start_health(self) -> None:
        averager = self.averager
        self._health: Health = LocalStepsHealth(averager) if isinstance(averager, LocalSGD) else averager.health

    def _switch(self, config: CompressionConfig) -> None:
        if config is not self.config and config != self.config:
            self._restart_averager(config)

    def _before_training_forward(self, counts_as_step: bool) -> None:
        """A forward pass with gradients starts. One that only accumulates does not count as a step."""
        self._rank_state.apply(self.scaler)
        if counts_as_step:
            self.averager.before_forward()

    def _loss_scale(self) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        return self.scaler.scale(torch.ones((), device=self.link.device))

    def _begin_pass(self, joined: bool = False) -> None:
        """`joined`: this rank has run out of inputs under `join()`, and only stands in for a pass."""
        if self._loaded:
            self._require_one_step()
        self._in_pass = True
        self.drift.before_pass(self.averager, self._optimizers, joined)

    def _require_one_step(self) -> None:
        """Ranks at different steps of a round would start collectives that do not match. The host waits."""
        step = self.averager.local_step + self.config.warmup_steps if isinstance(self.averager, LocalSGD) else 0
        uncounted = Link(self.group, self.link.device)
        steps = uncounted.all_gather(torch.tensor(step, device=self.link.device)).tolist()
        if len(set(steps)) > 1:
            raise ValueError(
                f"The ranks have loaded compression states of different steps: {steps}, by rank. Load files of one "
                "save, or read them with restore_rank_state, which keeps what fits together."
            )
        self._loaded = False

    def _end_pass(self, joined: bool = False) -> None:
        self.meter.add(dense_bytes=self._dense_bytes)
        self.meter.steps += 1
        self._health.after_pass()
        self.drift.after_pass(self.averager, joined)
        self._in_pass = False

    def _before_update(self, optimizer: Optimizer) -> None:
        with self._health.preparing_update(optimizer):
            self.averager.before_update(optimizer)
        self.drift.before_update()

    def _after_update(self, optimizer: Optimizer) -> None:
        self.averager.after_update(optimizer)
        self.drift.after_update()
