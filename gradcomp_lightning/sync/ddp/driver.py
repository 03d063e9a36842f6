"""Compression of a DDP model, through its communication hook."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.comm.topology import open_link, widen
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.state import check_version
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.sync.base import Sync, before_forward
from gradcomp_lightning.sync.consistency import check_agreement
from gradcomp_lightning.sync.ddp import internals
from gradcomp_lightning.sync.ddp.unfrozen import UnfrozenParameters
from gradcomp_lightning.sync.ddp.used_map import UsedMapGroup
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.sync.sharding import Sharding, split_key
from gradcomp_lightning.torch_compat import stored_values, uncompiled
from gradcomp_lightning.tuning.auto import AutoTuner

_LATEST: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[CompressionSync]]" = weakref.WeakKeyDictionary()


class CompressionSync(Sync):
    """This rank's compression of one `DistributedDataParallel` model.

    `register_compression` returns one, and the frameworks have one as `strategy.sync` or `compression.sync`.

    Args:
        ddp: The model, before its first backward pass. It must have no other communication hook.
        config: The same on every rank.
        scaler: The `GradScaler`, if the loss is scaled.

    Raises:
        TypeError: The model is not wrapped in DDP.
        ValueError: The ranks' settings differ, or DDP is set up so that gradients would bypass compression.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import CompressionConfig, CompressionSync
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> sync = CompressionSync(model, CompressionConfig("signsgd", local_steps=4))
        >>> sync.attach(optimizer)
        >>> for _ in range(24):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(4, 256)).square().mean().backward()
        ...     optimizer.step()
        >>> sync.synchronize()
        >>> sync.get_stats().avg_compression_ratio > 50
        True
    """

    def __init__(self, ddp: DistributedDataParallel, config: CompressionConfig, scaler: GradScaler | None = None):
        self._ddp = ddp = internals.check_ddp(ddp)
        dense, special = internals.reduced_parameters(ddp)
        device = _only_device(dense | special)
        check_agreement(config, scaler, ddp.process_group, device)
        config.check_overrides(dense | special)
        OuterOptimizer.from_config(config)  # A wrong name shows now, and not only once "auto" has chosen.
        if special and config.may_take_local_steps:
            raise ValueError(
                f"{min(special)!r} has a sparse or complex gradient, which local steps, and so 'auto', do not support."
            )
        link = open_link(ddp.process_group, device, config.ranks_per_machine)
        widen(link, 1)
        _replace_earlier_sync(uncompiled(ddp.module), self)

        self._syncs_buffers = internals.syncs_buffers(ddp)
        self._averager_hooks: list[RemovableHandle] = []
        self._used: set[Tensor] = set()
        """The parameters that got a gradient since the last pass ended."""
        self._waiting: list[tuple[Future[Tensor], Tensor]] = []
        """The buckets of this pass whose means are not yet there."""
        self._ran_forward = False
        self._joined = False
        super().__init__(ddp.module, dense, link, config, scaler, special)
        self._tuner = AutoTuner(dense, link, config)
        self._unfrozen = UnfrozenParameters(ddp, link)
        self._used_map = UsedMapGroup(ddp, dense)
        self._has_special = bool(special)
        # This hook also keeps us alive for as long as the model.
        self._forward_hook = before_forward(ddp, self._before_forward)
        internals.register_comm_hook(ddp, _weak_hook(weakref.ref(self), CompressionSync._reduce))

    @property
    def predicted_step_seconds(self) -> float | None:
        """What the cost model expects of a step. None until the job and the link have been measured."""
        return self._tuner.predicted_step_seconds

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            internals.check_forward(self._ddp)
            diverged = isinstance(self.averager, LocalSGD) and self.averager.model.replicas_diverged
            if diverged and (unfrozen := self._unfrozen.take()):
                self._add_to_local_steps(unfrozen)
            self._unfrozen.before_forward()
            if not self._has_special:  # The status tells nothing of those.
                self._used_map.install(self._ddp)
            self._before_training_forward(counts_as_step=internals.will_reduce(self._ddp))
            self._tuner.before_forward()
            self._ran_forward = True
        if isinstance(self.averager, LocalSGD):
            self._switch_buffer_broadcast(self.averager)

    def _reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The communication hook. Every collective starts in its body, never in a future's callback."""
        first, last = bucket.index() == 0, bucket.is_last()
        with self._tuner.timing(first, last, stored_values(bucket.buffer()).nbytes):
            if first:
                self._joined = internals.under_join(self._ddp) and not self._ran_forward
                self._ran_forward = False
                self._begin_pass(self._joined)
            if isinstance(self.averager, LocalSGD):
                future = self._clock_local_steps(self.averager, bucket)
            else:
                future = self._average_gradients(self.averager, bucket)
        if last:
            self._unfrozen.after_last_bucket()
            self._end_pass(self._joined)
            self._switch(self._tuner.after_pass(self.averager))
        return future

    def _average_gradients(self, averager: GradientAverager, bucket: dist.GradBucket) -> Future[Tensor]:
        """Every-step compression: each bucket is submitted as it comes, and all complete with the last."""
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if bucket.index() == 0:
            averager.begin(self._loss_scale(), uneven=internals.under_join(self._ddp))
            self._waiting.clear()
        if internals.is_special(bucket):
            averager.transaction.watch(stored_values(buffer))
            self.meter.add(dense_bytes=self.link.all_reduce_bytes(stored_values(buffer).nbytes))
            future = self.link.mean_future(buffer)
        else:
            if not all(parameter in self._names for parameter in parameters):
                raise RuntimeError("A parameter was frozen after DDP wrapped the model. Freeze it before.")
            names = [self._names[parameter] for parameter in parameters]
            # DDP hands us the old gradient of an unused parameter again.
            unused = {self._names[p]: p.grad is not None for p in parameters if p not in self._used}
            averager.submit(dict(zip(names, internals.gradient_views(bucket), strict=True)), unused)
            future = _new_future(buffer)
            self._waiting.append((future, buffer))
        if bucket.is_last():
            transaction = averager.transaction
            averager.finish(self._joined)
            if transaction.gathers_status and not internals.under_join(self._ddp):
                self._used_map.answer(transaction.unused_everywhere)
            self._used.clear()
            while self._waiting:
                waiting, mean = self._waiting.pop()
                waiting.set_result(mean)
        return future

    def _clock_local_steps(self, local_sgd: LocalSGD, bucket: dist.GradBucket) -> Future[Tensor]:
        """Local steps: after the warm-up, each rank keeps its own gradients, and the last bucket is a step."""
        buffer = bucket.buffer()
        if bucket.index() == 0 and local_sgd.about_to_diverge and internals.under_join(self._ddp):
            self._update_joined_ranks()
        if local_sgd.warming_up:
            future = self.link.mean_future(buffer)
        else:
            future = _new_future(buffer)
            future.set_result(buffer)
        if bucket.is_last():
            if local_sgd.warming_up or internals.under_join(self._ddp):
                local_sgd.buffer_sync.cancel()
            else:
                # A scaler refuses to step an optimizer that got no gradient on this rank.
                if self.scaler is None or not self.scaler.is_enabled() or len(self._optimizers) == 1:
                    self._used_map.answer({})
                if self._syncs_buffers:
                    local_sgd.buffer_sync.step(lambda: internals.synced_buffers(self._ddp))
            local_sgd.step()
        return future

    def _update_joined_ranks(self) -> None:
        """A rank that has joined takes no updates, but its weights too are about to become the global ones."""
        joined = self.link.all_gather_flag(self._joined)
        if any(joined):
            self.link.broadcast_all([p.data for p in self._parameters.values()], source=joined.index(False))

    def _switch_buffer_broadcast(self, local_sgd: LocalSGD) -> None:
        """DDP's own, which blocks, serves until local steps begin. A rank that has joined always makes it."""
        due = local_sgd.local_step <= 0 or internals.under_join(self._ddp)
        internals.set_syncs_buffers(self._ddp, self._syncs_buffers and due)

    def _add_to_local_steps(self, parameters: Mapping[str, Tensor]) -> None:
        """End the round, and go on with these parameters too."""
        self.synchronize()
        self.link.broadcast_all(parameter.data for parameter in parameters.values())
        state = self.averager.state_dict()
        self._parameters = self._parameters | dict(parameters)
        self._restart_averager(self.config)
        self.averager.load_state_dict(state)

    def _start_averager(self, config: CompressionConfig) -> None:
        super()._start_averager(config)
        averager, hooks = self.averager, self._averager_hooks
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        if isinstance(averager, GradientAverager):
            self._used.clear()
            for parameter in self._names:
                hooks.append(_hook(parameter, parameter.register_post_accumulate_grad_hook, self._used.add))
                if averager.engine.compressed:
                    hooks.append(_hook(parameter, parameter.register_hook, averager.before_backward))
            return
        averager.frozen = lambda: internals.frozen_parameters(self._ddp)
        if self._syncs_buffers:
            averager.buffers = lambda: list(internals.synced_buffers(self._ddp).values())
            if averager.model.has_statistics:
                hooks.append(before_forward(self._module, self._keep_broadcast_statistics))

    def _keep_broadcast_statistics(self) -> None:
        if isinstance(self.averager, LocalSGD) and torch.is_grad_enabled() and internals.will_sync_buffers(self._ddp):
            self.averager.model.keep_statistics()

    def _stop_averager(self) -> None:
        super()._stop_averager()
        if isinstance(self.averager, LocalSGD):
            internals.set_syncs_buffers(self._ddp, self._syncs_buffers)
        while self._averager_hooks:
            self._averager_hooks.pop().remove()

    def _unhook_model(self) -> None:
        self._forward_hook.remove()
        self._used_map.remove(self._ddp)

    def _before_update(self, optimizer: Optimizer) -> None:
        super()._before_update(optimizer)
        self._tuner.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        self._tuner.after_update(optimizer)
        super()._after_update(optimizer)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state)
        saved = dict.fromkeys(split_key(key)[0] for key in state.get("local", {}).get("weights", {}))
        if self._requested.may_take_local_steps and (unfrozen := self._unfrozen.take(saved)):
            self._parameters = self._parameters | unfrozen  # The saved run had unfrozen them.
            self._restart_averager(self.config)
        state, note = Sharding(self._parameters).take(state)
        if note:
            announce(note, self.link.rank)
        delay = self.config.sync_delay
        super().load_state_dict(state)
        if self._requested.auto or self.config.sync_delay != delay:
            self._tuner = AutoTuner(self._parameters, self.link, self._requested)


def _only_device(parameters: Mapping[str, Tensor]) -> torch.device:
    devices = {parameter.device for parameter in parameters.values()}
    if len(devices) > 1:
        raise ValueError(f"Compression needs a rank's parameters on one device, not on {sorted(map(str, devices))}.")
    return devices.pop()


def _replace_earlier_sync(module: nn.Module, sync: CompressionSync) -> None:
    """A module that is wrapped in DDP a second time loses the hooks of its first sync."""
    earlier = _LATEST[module]() if module in _LATEST else None
    if earlier is not None:
        if isinstance(earlier.averager, LocalSGD):  # The new DDP has given every rank the weights of rank 0.
            earlier.averager.model.replicas_diverged = False
        earlier.remove()
    _LATEST[module] = weakref.ref(sync)


def _weak_hook(
    sync: "weakref.ref[CompressionSync]", reduce: Callable[[CompressionSync, dist.GradBucket], Future[Tensor]]
) -> Callable[..., Future[Tensor]]:
    """DDP holds its hook from C++, where the garbage collector could never free a dropped model and its state."""

    def compress_bucket(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        live = sync()
        if live is None or live.removed:
            raise RuntimeError(
                "This DDP model's compression has ended: it was removed, or the module was wrapped and registered "
                "again. Train through the newest DDP model."
            )
        return reduce(live, bucket)

    return compress_bucket


def _hook(parameter: Tensor, register: Callable[[Any], RemovableHandle], hook: Callable[..., Any]) -> RemovableHandle:
    """`register(hook)`, even while `parameter` is frozen, as it is during another optimizer's turn."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(hook)
    parameter.requires_grad_(trainable)
    return handle


def _new_future(buffer: Tensor) -> Future[Tensor]:
    return Future(devices=None if buffer.is_cpu else [buffer.device])
