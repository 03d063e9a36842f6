"""Elastic training: machines join and leave while a small GPT trains. Use three terminals:

    gradcomp coordinator
    python examples/elastic.py
    python examples/elastic.py

Kill one of the two jobs. The other goes on. Start it again, and it fetches the model and catches up. Both end with the
same loss. On real machines, give the coordinator `--bind HOST:29510`, and each job `--coordinator HOST:29510`.
"""

import argparse

import gpt
import lightning
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from gradcomp_lightning import CompressedDDPStrategy


class ByteModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = gpt.GPT(width=64)

    def training_step(self, windows: Tensor) -> Tensor:
        loss = self.network(windows.long())
        self.log_dict({"loss": loss, "run_step": float(self.global_step)}, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        schedule = LambdaLR(optimizer, lambda step: gpt.learning_rate_factor(step, self.trainer.max_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coordinator", default="127.0.0.1:29510", metavar="HOST:PORT")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    torch.set_num_threads(1)  # The jobs may share one machine.
    train, validation = (text.unfold(0, gpt.CONTEXT + 1, gpt.CONTEXT) for text in gpt.stdlib_text())

    model = ByteModel()
    trainer = lightning.Trainer(
        strategy=CompressedDDPStrategy(f"slow-link:coordinator={options.coordinator}"),
        devices=1,
        max_steps=options.steps,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=8, shuffle=True))
    with torch.no_grad():
        print(f"Validation loss: {model.network.eval()(validation[::20].long()):.6f}")


if __name__ == "__main__":
    main()
