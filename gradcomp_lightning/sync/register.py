"""The one line for a plain training loop, and the choice of the driver."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradcomp_lightning.config import CompressionConfig, ConfigLike, resolve_config
from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.sync.base import check_optimizer
from gradcomp_lightning.sync.ddp.driver import CompressionSync
from gradcomp_lightning.sync.elastic.driver import ElasticSync
from gradcomp_lightning.sync.fsdp2.driver import HybridSync
from gradcomp_lightning.sync.fsdp2.internals import is_sharded

AnySync = CompressionSync | HybridSync | ElasticSync


def sync_for(model: Any, config: CompressionConfig, scaler: GradScaler | None) -> AnySync:
    if config.coordinator is not None:
        return ElasticSync(model, config, scaler)
    return HybridSync(model, config, scaler) if is_sharded(model) else CompressionSync(model, config, scaler)


def register_compression(
    ddp_model: nn.Module,
    config: ConfigLike = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    scaler: GradScaler | None = None,
) -> AnySync:
    """Compress a model's gradients from now on. Call it on every rank, before the first backward pass.

    Args:
        ddp_model: A DDP model, or one that `fully_shard` has sharded on a `hybrid_mesh()`. With the setting
            `coordinator`, a module that is not wrapped will do too.
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
        optimizer: The model's optimizer, or several. Methods that cap its momentum need it.
        scaler: The `GradScaler`, if the loss is scaled.

    Returns:
        The sync, which has the stats and this rank's state for checkpoints.

    Raises:
        TypeError: The model is neither wrapped in DDP nor sharded.
        ValueError: The config is invalid, differs between the ranks, or does not suit the model or the optimizer.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import register_compression
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> sync = register_compression(model, "default", optimizer)
        >>> model(torch.randn(4, 512)).square().mean().backward()
        >>> optimizer.step()
        >>> sync.get_stats().avg_compression_ratio > 20
        True
    """
    config = resolve_config(config)
    if optimizer is None:
        optimizer = []
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not optimizers and (method := config.method_capping_momentum()):
        raise ValueError(
            f"{method.name} trains badly unless it caps the optimizer's momentum, so register_compression needs "
            "optimizer=. For the textbook behaviour, set take_over_momentum=false."
        )
    for each in optimizers:  # Before the model gets its hook, so that the call can be corrected.
        check_optimizer(unwrap(each), config)
    sync = sync_for(ddp_model, config, scaler)
    sync.set_optimizers(optimizers)
    return sync
