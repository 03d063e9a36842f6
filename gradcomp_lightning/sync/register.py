"""Compression on one DDP model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.config import CompressionConfig, ConfigLike, resolve_config
from gradcomp_lightning.engine import CompressionStats, Meter
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.log import announce
from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.sync.buckets import check_ddp, reduced_parameters
from gradcomp_lightning.sync.every_step import EveryStep
from gradcomp_lightning.sync.momentum import MomentumTakeover


class CompressionSync:
    """This rank's compression of one DDP model. The frameworks' adapters build it, then `attach` their optimizers."""

    def __init__(self, ddp: DistributedDataParallel, config: CompressionConfig, scaler: GradScaler | None = None):
        ddp = check_ddp(ddp)
        self.config, self.scaler = config, scaler
        self.group: dist.ProcessGroup = ddp.process_group
        named, special = reduced_parameters(ddp)
        config.check_overrides(named)
        self.parameters = {name: parameter for name, parameter in named.items() if name not in special}
        devices = {parameter.device for parameter in named.values()}
        if len(devices) > 1:
            raise ValueError(
                f"Compression needs a rank's parameters on one device, not on {sorted(map(str, devices))}."
            )
        self.device = devices.pop()
        self.meter = Meter()
        self._mode = EveryStep(self.parameters, config, self.group, self.meter, self.device)
        self._handles: list[RemovableHandle] = []
        self._optimizers: list[Optimizer] = []
        self._stepped = True
        ddp.register_comm_hook(None, self._compress_bucket)

    def _compress_bucket(self, state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if bucket.index() == 0:
            scale = self.scaler._scale if self.scaler is not None and self.scaler.is_enabled() else None
            self._mode.begin(scale, continued=not self._stepped)
            self._stepped = not self._optimizers
        return self._mode.reduce(bucket)

    def attach(self, optimizer: Optimizer) -> None:
        """Name an optimizer that updates this model. Attaching one again does nothing."""
        optimizer = unwrap(optimizer)
        if optimizer in self._optimizers:
            return
        self._optimizers.append(optimizer)
        self._handles.append(optimizer.register_step_post_hook(self._note_step))
        groups = [group for group in self._mode.engine.compressed if self.config.takes_momentum(group.method)]
        if not groups:
            return
        parameters: list[Tensor] = [self.parameters[name] for group in groups for name in group.names]
        takeover = MomentumTakeover(optimizer, parameters, lambda: self._mode.engine.compressing)
        self._handles += takeover.handles
        if takeover.groups():
            announce(
                f"With {groups[0].method.name}, error feedback takes the place of momentum, so "
                f"{type(optimizer).__name__} updates with beta1 = 0. Its settings stay as you wrote them. "
                "For the textbook behaviour, which trains worse, set take_over_momentum=false.",
                self.group.rank(),
            )

    def _note_step(self, *_: object) -> None:
        self._stepped = True

    def remove(self) -> None:
        """Take our hooks off the parameters and optimizers, once the DDP model is no longer used."""
        for handle in [*self._handles, *self._mode.handles]:
            handle.remove()

    def get_stats(self) -> CompressionStats:
        return self.meter.stats()

    def metrics(self) -> dict[str, float]:
        """The `compression/*` keys for a logger, over the steps since the last call. On a GPU this waits for it."""
        return self.meter.metrics()

    def synchronize(self) -> None:
        """With local steps, bring the replicas together now. Every rank must call it."""

    def state_dict(self) -> State:
        """CPU copies of this rank's state. Needs no other rank."""
        return self._mode.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what fits of a saved state, and log what does not. An empty state starts afresh."""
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
