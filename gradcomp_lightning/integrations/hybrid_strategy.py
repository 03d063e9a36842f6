"""The Trainer strategy for FSDP2, for both `lightning.pytorch` and `pytorch_lightning`."""

from contextlib import nullcontext
from typing import Any

from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.integrations.strategy import SyncMixin
from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.sync.fsdp import HybridSync
from gradcomp_lightning.sync.hybrid_model import hybrid_mesh


class HybridStrategyMixin(SyncMixin):
    """`ModelParallelStrategy` that shards inside each machine and compresses between machines.

    In `configure_model`, call `fully_shard(..., mesh=self.trainer.strategy.hybrid_mesh)`.

    Args:
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
        **kwargs: Any argument of `ModelParallelStrategy`. Every rank is data parallel.
    """

    # Provided by ModelParallelStrategy.
    root_device: Any
    _data_parallel_size: Any
    _tensor_parallel_size: Any

    def __init__(
        self, config: str | dict[str, Any] | CompressionMethod | CompressionConfig | None = None, **kwargs: Any
    ) -> None:
        if kwargs.get("tensor_parallel_size", 1) not in (1, "auto"):
            raise ValueError(f"{type(self).__name__} does not serve tensor parallelism. Remove tensor_parallel_size.")
        self.config = resolve_config(config)
        self.sync = self._hybrid_mesh = None
        super().__init__(**kwargs)

    def setup_environment(self) -> None:
        self._tensor_parallel_size = 1
        if self._data_parallel_size == "auto":
            self.set_world_ranks()  # type: ignore[attr-defined]
            self._data_parallel_size = self.world_size
        super().setup_environment()  # type: ignore[misc]

    @property
    def hybrid_mesh(self) -> Any:
        """Machines by their ranks: as launched, or as the config's `ranks_per_machine` says."""
        if self._hybrid_mesh is None:
            self._hybrid_mesh = hybrid_mesh(self.root_device.type, self.config.ranks_per_machine)
        return self._hybrid_mesh

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self.sync = HybridSync(self.model, self.config, getattr(self.precision_plugin, "scaler", None))

    def block_backward_sync(self) -> Any:
        return self.sync.no_sync() if self.sync else nullcontext()
