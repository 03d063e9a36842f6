"""Each framework's own job as a machine. One has two ranks, or starts late."""

import os
import re
import subprocess
import sys
import time
from unittest import mock

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

from gradcomp_lightning import CompressedDDPStrategy, CompressedFabricStrategy, enable_compression
from tests.elastic.cluster import until
from tests.launch import ROOT, free_port
from tests.models import batch_at, mlp, weights_of
from tests.ranks import assert_identical, on_ranks

STEPS = 240
DATA = [{"inputs": inputs, "labels": label} for inputs, label in zip(*batch_at(0, 0, 1280), strict=True)]


class Network(nn.Module):
    """Its steps are long until the late machine has joined."""

    def __init__(self, process, folder, seed):
        super().__init__()
        self.layers, self.note = mlp(seed), lambda: (process, folder)
        torch.manual_seed(0)  # As a script does that has the same seed on every machine.
        self.own_steps, self.seen_steps = 0, []

    def forward(self, inputs, labels):
        if self.training:
            process, folder = self.note()
            self.own_steps = process.step = self.own_steps + 1
            if process.is_late and self.own_steps > 1:
                (folder / "joined").touch()
            time.sleep(0.005 if (folder / "joined").exists() or self.own_steps < 50 else 0.2)
        return {"loss": nn.functional.cross_entropy(self.layers(inputs), labels)}


class Module(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return self.network(**batch)["loss"]

    def on_train_batch_end(self, *_):
        self.network.seen_steps.append(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = OneCycleLR(optimizer, 3e-3, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def under_lightning(network, spec, folder, ranks):
    by_steps = ModelCheckpoint(folder / "steps", "{step}", every_n_train_steps=40, save_top_k=-1)
    trainer = lightning.Trainer(
        strategy=CompressedDDPStrategy(spec),
        accelerator="cpu",
        devices=ranks,
        max_epochs=STEPS // 80,
        callbacks=[
            WeightAveraging(avg_fn=lambda old, new, _: 0.9 * old + 0.1 * new),
            ModelCheckpoint(folder),
            by_steps,
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(network), DataLoader(DATA, 16 // ranks, shuffle=True))
    saved = sorted(int(path.stem.removeprefix("step=")) // 40 for path in (folder / "steps").glob("*.ckpt"))
    assert saved == sorted({step // 40 for step in network.seen_steps} - {0})  # Whichever steps the machine skips.
    return trainer.global_step, trainer.lr_scheduler_configs[0].scheduler.last_epoch


def under_fabric(network, spec, folder, ranks):
    strategy = CompressedFabricStrategy(spec)
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks, strategy=strategy)
    fabric.launch()
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters()))
    schedule = OneCycleLR(optimizer, 3e-3, STEPS)
    loader = fabric.setup_dataloaders(DataLoader(DATA * 3, 16 // ranks, shuffle=True))
    for _, batch in zip(strategy.compression.sync.steps_until(STEPS), loader, strict=False):
        optimizer.zero_grad()
        fabric.backward(model(**batch)["loss"])
        optimizer.step()
        schedule.step()
    strategy.compression.synchronize()
    fabric.save(folder / "last.ckpt", {"model": model, "optimizer": optimizer})
    return strategy.compression.sync.steps, schedule.last_epoch


def under_accelerate(network, spec, folder, ranks):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    compression = enable_compression(accelerator, spec)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = OneCycleLR(optimizer, 3e-3, STEPS * ranks)
    loader = DataLoader(DATA, 8 // ranks, shuffle=True)
    model, optimizer, loader, prepared = accelerator.prepare(network, optimizer, loader, schedule)
    steps = 0
    for _ in range(3):  # A loop that knows nothing of the run.
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                prepared.step()
                optimizer.zero_grad()
            steps += accelerator.sync_gradients
    accelerator.wait_for_everyone()
    accelerator.save_state(folder)
    with mock.patch("torch.distributed.destroy_process_group"):  # The harness still needs it.
        accelerator.end_training()
    network.own_steps = steps
    return compression.sync.steps, pytest.approx(schedule.last_epoch / ranks, abs=3)


def under_transformers(network, spec, folder, ranks):
    options = {"per_device_train_batch_size": 16 // ranks, "max_steps": STEPS, "learning_rate": 3e-3, "data_seed": 1}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options)
    trainer = transformers.Trainer(network, arguments, train_dataset=DATA)
    enable_compression(trainer, spec)
    trainer.train()
    return trainer.state.global_step, trainer.lr_scheduler.last_epoch


@pytest.mark.parametrize("framework", [under_lightning, under_fabric, under_accelerate, under_transformers])
def test_a_job_with_two_ranks_joins_one_with_one_and_all_end_with_one_model(framework, cluster, tmp_path):
    def machine(ranks):
        port = free_port()

        def rank_main(process, rank):
            process.is_late = ranks > 1
            if ranks > 1:
                world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                os.environ.update({key: str(value) for key, value in world.items()}, MASTER_ADDR="127.0.0.1")
                os.environ["MASTER_PORT"] = str(port)
            network = Network(process, tmp_path, seed=ranks)
            counts = framework(network, cluster.spec, tmp_path / f"machine-{ranks}", ranks)
            with torch.no_grad():
                loss = network.eval()(*batch_at(1, 0, 512))["loss"].item()
            return weights_of(network), counts, network.own_steps, loss

        if ranks == 1:
            return cluster.start(lambda process: [rank_main(process, 0)])
        return cluster.start(lambda process: on_ranks(lambda rank: rank_main(process, rank), ranks))

    transformers.Trainer  # noqa: B018  Import it once, before the fork.
    cluster.coordinator()
    first = machine(1)
    first.reach(50)
    second = machine(2)
    results = first.result() + second.result()
    for weights, (steps, schedule), own_steps, loss in results:
        assert_identical(weights, results[0][0])
        assert steps == schedule
        assert steps == pytest.approx(STEPS, abs=10)
        assert own_steps > 10
        assert loss < 0.35
    assert results[1][2] < STEPS - 20
    assert any(tmp_path.glob("machine-2/*"))


def test_the_tuners_trials_stay_out_of_the_run_and_the_last_checkpoint_is_the_final_model(cluster, tmp_path):
    class Tuned(Module):
        lr = 1e-3

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr)

    def fit(process, folder):
        process.is_late, loader = True, DataLoader(DATA, 16, shuffle=True)
        module = Tuned(Network(process, tmp_path, seed=0))
        trainer = lightning.Trainer(
            strategy=CompressedDDPStrategy(cluster.spec),
            accelerator="cpu",
            default_root_dir=tmp_path / folder,
            max_epochs=2,
            logger=False,
            enable_progress_bar=False,
        )
        Tuner(trainer).lr_find(module, loader, num_training=5, max_lr=1e-2, update_attr=False)
        trainer.fit(module, loader)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)["state_dict"]
        assert_identical(dict(saved), dict(module.state_dict()))
        return weights_of(module), trainer.global_step

    cluster.coordinator(min_machines=2)
    first = cluster.start(lambda process: fit(process, "first"))
    second = cluster.start(lambda process: fit(process, "second"))
    (weights, steps), (others, other_steps) = first.result(), second.result()
    assert_identical(weights, others)
    assert max(steps, other_steps) == 160


def test_the_example_in_three_terminals(tmp_path):
    pytest.importorskip("torchft")
    address, started = f"127.0.0.1:{free_port()}", []

    def terminal(*arguments):
        log = tmp_path / f"{len(started)}.log"
        with log.open("w") as file:
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            started.append(
                subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file)
            )
        return started[-1], log

    try:
        coordinator, events = terminal(
            "-m", "gradcomp_lightning", "coordinator", f"--bind={address}", "--timeout=3", "--min-machines=2"
        )
        machine = "examples/elastic.py", f"--coordinator={address}", "--steps=150"
        (first, output), (second, other_output) = terminal(*machine), terminal(*machine)
        until(lambda: "has the model" in output.read_text() + other_output.read_text(), 120)
        second.kill()
        third, other_output = terminal(*machine)
        assert [first.wait(120), third.wait(120)] == [0, 0], output.read_text() + other_output.read_text()
        losses = [float(re.search(r"Validation loss: (.*)", log.read_text())[1]) for log in (output, other_output)]
        assert losses[0] == losses[1] < 3
        coordinator.terminate()
        assert coordinator.wait(30) == 0
        assert "The run has ended at step" in events.read_text()
    finally:
        for process in started:
            process.kill()
