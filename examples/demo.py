"""Trains a small GPT with compressed gradients: on the GPUs present, or else on two CPU ranks."""

import argparse

import lightning
import torch
from gpt import GPT, learning_rate_factor, sample_windows, stdlib_text
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

from gradcomp_lightning import CompressedDDPStrategy


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT()

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        loss = self.gpt(windows)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, windows: torch.Tensor) -> None:
        self.log("val_loss", self.gpt(windows), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3, (0.9, 0.95))
        steps = self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_factor(step, steps))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compression", help="a spec string, such as topk:k=0.01 or slow-link")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--logs", default="runs")
    options = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    gpus = torch.cuda.device_count()
    trainer = lightning.Trainer(
        strategy=CompressedDDPStrategy(options.compression),
        accelerator="cuda" if gpus else "cpu",
        devices=gpus or 2,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        logger=[CSVLogger(options.logs, "demo"), TensorBoardLogger(options.logs, "demo-tensorboard")],
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    train, validation = stdlib_text()
    generator = torch.Generator().manual_seed(0)
    trainer.fit(
        LanguageModel(),
        DataLoader(sample_windows(train, 8 * options.steps * trainer.world_size, generator), batch_size=8),
        DataLoader(sample_windows(validation, 256, generator), batch_size=32),
    )

    if trainer.is_global_zero:
        stats = trainer.strategy.sync.get_stats()
        print(f"Validation loss: {trainer.callback_metrics['val_loss']:.3f} (guessing gives 5.545)")
        saved = stats.total_communication_reduction / 1e6
        print(f"Bytes saved:     {saved:,.0f} MB per rank, {stats.avg_compression_ratio:.1f}x fewer than plain DDP")
        print(f"Logs:            {' and '.join(logger.log_dir for logger in trainer.loggers)}")


if __name__ == "__main__":
    main()
