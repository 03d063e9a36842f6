"""The callback that the strategy attaches to its Trainer."""

from typing import Any


class StatsCallbackMixin:
    """Logs `compression/*` every `log_every_n_steps`, and shows the ratio in the progress bar."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        sync = trainer.strategy.sync
        if sync.meter.sent_bytes:
            trainer.progress_bar_metrics["compression/ratio"] = sync.meter.dense_bytes / sync.meter.sent_bytes
        if trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate():
            pl_module.log_dict(sync.metrics(), on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.strategy.sync.synchronize()
