"""What a sync offers, whether its model is under DDP or FSDP2."""

from collections.abc import Iterable

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import CompressionStats, Meter
from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.sync.optimizers import Optimizers, check_optimizer


class Sync:
    _optimizers: Optimizers

    def __init__(self, config: CompressionConfig, scaler: GradScaler | None) -> None:
        self._requested, self.scaler, self.meter = config, scaler, Meter()

    def _loss_scale(self) -> Tensor | None:
        return self.scaler._scale if self.scaler is not None and self.scaler.is_enabled() else None

    def attach(self, optimizer: Optimizer) -> None:
        """Name an optimizer that updates this model. Attaching one again does nothing."""
        optimizer = unwrap(optimizer)
        check_optimizer(optimizer, self._requested)
        self._optimizers.attach(optimizer)

    def set_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """Attach these, and let go of all others."""
        optimizers = list(map(unwrap, optimizers))
        self._optimizers.keep_only(optimizers)
        for optimizer in optimizers:
            self.attach(optimizer)

    def get_stats(self) -> CompressionStats:
        return self.meter.stats()

    def metrics(self) -> dict[str, float]:
        """The `compression/*` keys for a logger, over the steps since the last call. On a GPU this waits for it."""
        return self.meter.metrics()
