"""Train on handwritten digits with a few corrupted batches, without and with adaptive clipping, and plot both runs.

pip install scikit-learn matplotlib
python examples/adaptive_clipping.py [--plot adaptive_clipping.png]
"""

import argparse
import logging
from collections import defaultdict

import lightning.pytorch as pl
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradcomp_lightning import AdaptiveClipping, GradientProcessingCallback

STEPS = 600
CORRUPTED_STEPS = (200, 330, 460)
HELD_OUT = 400

Batch = tuple[Tensor, Tensor]


def load_data(seed: int) -> tuple[list[Batch], Batch]:
    """Training batches and a held-out set. A corrupted batch has pixels from 0 to 255, not 0 to 1, and wrong labels."""
    pixels, digits = load_digits(return_X_y=True)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(digits), generator=generator)
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(digits)[order]
    picks = torch.randint(HELD_OUT, len(labels), (STEPS, 32), generator=generator)
    batches = [(images[pick], labels[pick]) for pick in picks]
    for step in CORRUPTED_STEPS:
        batches[step] = (batches[step][0] * 255, batches[step][1].roll(1))
    return batches, (images[:HELD_OUT], labels[:HELD_OUT])


class Classifier(pl.LightningModule):
    def __init__(self, held_out: Batch) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.held_out = held_out
        self.history: dict[str, list[float]] = defaultdict(list)

    def training_step(self, batch: Batch) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    @torch.no_grad()
    def on_train_batch_end(self, *_: object) -> None:
        images, labels = self.held_out
        self.history["accuracy"].append(100 * (self.layers(images).argmax(1) == labels).float().mean().item())
        for key, value in self.trainer.callback_metrics.items():
            self.history[key].append(value.item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(clipping: AdaptiveClipping | None, seed: int) -> dict[str, list[float]]:
    batches, held_out = load_data(seed)
    torch.manual_seed(seed)
    model = Classifier(held_out)
    trainer = pl.Trainer(
        callbacks=[GradientProcessingCallback(clipping=clipping)],
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model.history


def plot(runs: dict[str, dict[str, list[float]]], path: str) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    accuracy, norm = figure.subplots(1, 2)
    for (name, history), color in zip(runs.items(), ("tab:orange", "tab:blue"), strict=True):
        accuracy.plot(history["accuracy"], color=color, label=name)
        norm.semilogy(history["gradients/norm"], color=color, linewidth=0.6)
    norm.semilogy(runs["adaptive clipping"]["gradients/clip_norm"], color="black", label="threshold")
    for step in CORRUPTED_STEPS:
        accuracy.axvline(step, color="gray", linestyle=":", label="corrupted batch" * (step == CORRUPTED_STEPS[0]))
    accuracy.set(xlabel="step", ylabel="held-out accuracy (%)")
    norm.set(xlabel="step", ylabel="gradient norm before clipping")
    accuracy.legend(loc="lower left", fontsize="small")
    norm.legend(loc="upper left", fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", default="adaptive_clipping.png")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    runs = {"no clipping": train(None, args.seed), "adaptive clipping": train(AdaptiveClipping(), args.seed)}
    for name, history in runs.items():
        print(f"{name}: {history['accuracy'][-1]:.1f}% held-out accuracy")
    plot(runs, args.plot)


if __name__ == "__main__":
    main()
