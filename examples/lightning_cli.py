"""A LightningCLI script with no mention of compression, which its config file switches on.

pip install 'jsonargparse[signatures]<5'
python examples/lightning_cli.py fit --config examples/configs/lightning_cli.yaml
"""

import lightning
import torch
from gpt import GPT, sample_windows, stdlib_text
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader


class LanguageModel(lightning.LightningModule):
    def __init__(self, width: int = 256, lr: float = 1e-3) -> None:
        super().__init__()
        self.gpt, self.lr = GPT(width), lr

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        loss = self.gpt(windows)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(sample_windows(stdlib_text()[0], 8192, torch.Generator().manual_seed(0)), batch_size=8)


if __name__ == "__main__":
    LightningCLI(LanguageModel)
