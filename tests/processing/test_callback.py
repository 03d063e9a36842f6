"""The callback in a real Trainer."""

import csv
import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch.testing import assert_close

from gradcomp_lightning import (
    AdaptiveClipping,
    CompressedDDPStrategy,
    GradientProcessingCallback,
    GradientProcessingConfig,
    GradientProcessor,
    Noise,
)
from tests.processing.helpers import STAGES, gradients_at, processed
from tests.ranks import assert_identical, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
NORM_10 = torch.tensor([6.0, 8.0])


class Probe(pl.LightningModule):
    """Each batch is its own gradient."""

    def __init__(self, size=2, optimizer=torch.optim.SGD, **options):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size))
        self.build_optimizer = lambda: optimizer([self.weight], lr=1, **options)
        self.trajectory = []

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def on_train_batch_end(self, *_):
        self.trajectory.append(self.weight.detach().clone())

    def configure_optimizers(self):
        return self.build_optimizer()


def build_trainer(callback, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return pl.Trainer(
        **{"accelerator": "cpu", "max_epochs": 1, "logger": False} | quiet | options, callbacks=[callback]
    )


def fit(model, batches, callback, ckpt_path=None, **options):
    trainer = build_trainer(callback, **options)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return trainer


def precision(name):
    if name != "scaler":
        return {"precision": name}
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]}


def logged_rows(trainer):
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def test_one_unscaled_clip_per_accumulated_step(tmp_path):
    model, callback = Probe(), GradientProcessingCallback(clipping=1.0)
    options = {"accumulate_grad_batches": 2, "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    trainer = fit(model, [NORM_10 * 0.5, NORM_10 * 1.5], callback, **options, **precision("scaler"))
    assert logged_rows(trainer) == [{"epoch": 0, "step": 0, "gradients/norm": 10, "gradients/clip_norm": 1}]
    assert_close(model.weight.detach(), -NORM_10 / 10)
    assert callback.state_dict()["optimizers"][0]["steps"] == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", ["scaler", "bf16-mixed"])
def test_fused_optimizers_are_clipped_in_true_units(fused, mode):
    model, callback = Probe(optimizer=torch.optim.AdamW, fused=fused), GradientProcessingCallback(clipping=1.0)
    trainer = fit(model, [NORM_10] * 2, callback, accumulate_grad_batches=2, **precision(mode))
    assert trainer.callback_metrics["gradients/norm"] == 10
    assert_close(trainer.optimizers[0].state[model.weight]["exp_avg"], 0.1 * NORM_10 / 10)


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_step_leaves_no_trace(fused):
    batches = [gradients_at(step, [(4,)])[0] for step in range(3)]
    model, callback, reference = Probe(4, fused=fused), GradientProcessingCallback(STAGES), GradientProcessor(STAGES)
    fit(model, [batches[0], batches[0] * float("inf"), *batches[1:]], callback, **precision("scaler"))
    assert_close(model.weight.detach(), -sum(processed(reference, [batch])[0] for batch in batches))
    assert_identical(callback.state_dict(), reference.state_dict())


def test_trainer_clipping_comes_first():
    model, callback = Probe(10_000), GradientProcessingCallback(noise=True)
    trainer = fit(model, [torch.ones(10_000)], callback, gradient_clip_val=2)
    assert trainer.callback_metrics["gradients/norm"].item() == pytest.approx(2, rel=1e-4)
    assert model.weight.std().item() == pytest.approx(0.1, rel=0.03)


def test_metrics_reach_the_logger_at_its_interval(tmp_path):
    callback = GradientProcessingCallback({"clipping": 7, "smoothing": True}, smoothing=False, noise=Noise(1, 0.5))
    batches = [NORM_10 * step for step in range(1, 6)]
    trainer = fit(Probe(), batches, callback, logger=CSVLogger(tmp_path), log_every_n_steps=2)
    keys = ["step", "gradients/norm", "gradients/clip_norm", "gradients/noise_scale"]
    assert_close(
        [[row[key] for key in keys] for row in logged_rows(trainer)], [[1.0, 20.0, 7.0, 0.5], [3.0, 40.0, 7.0, 0.125]]
    )


def test_several_optimizers_under_manual_optimization():
    class Pair(Probe):
        def __init__(self):
            super().__init__()
            self.other = torch.nn.Parameter(torch.zeros(2))
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer, weight, factor in zip(self.optimizers(), (self.weight, self.other), (1, 0.01), strict=True):
                optimizer.zero_grad()
                self.manual_backward((weight * batch * factor).sum())
                optimizer.step()

        def configure_optimizers(self):
            return [self.build_optimizer(), torch.optim.SGD([self.other], lr=1, fused=True)]

    model = Pair()
    trainer = fit(model, [NORM_10] * 2, GradientProcessingCallback(clipping=1), **precision("scaler"))
    assert_close([model.weight.detach(), model.other.detach()], [-NORM_10 / 5, -NORM_10 / 50])
    assert trainer.callback_metrics["gradients/optimizer_1/norm"].item() == pytest.approx(0.1)


def test_resume_is_exact_and_a_reused_callback_starts_anew(tmp_path):
    batches = [gradients_at(step, [(4,)])[0] for step in range(11)]
    straight, resumed, callback = Probe(4), Probe(4), GradientProcessingCallback(STAGES)
    fit(straight, batches, callback, max_epochs=2)
    fit(Probe(4), batches, callback).save_checkpoint(tmp_path / "half.ckpt")
    torch.load(tmp_path / "half.ckpt", weights_only=True)
    fit(resumed, batches, GradientProcessingCallback(STAGES), tmp_path / "half.ckpt", max_epochs=2)
    assert_identical(resumed.trajectory, straight.trajectory[11:])


def test_optimizer_replaced_during_fit_is_processed():
    class Replacing(Probe):
        def on_train_epoch_end(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    model = Replacing()
    fit(model, [NORM_10], GradientProcessingCallback(clipping=1), max_epochs=3)
    assert_close(model.weight.detach(), -0.3 * NORM_10)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{clipping: 1, noise: true}", {"clipping": 1.0, "noise": Noise()}),
        ("{clipping: true, noise: {scale: 1e-3}}", {"clipping": AdaptiveClipping(), "noise": Noise(1e-3)}),
        ("{config: {clipping: 0.5, noise: true}}", {"clipping": 0.5, "noise": Noise()}),
    ],
)
def test_command_line_parser_builds_the_callback(settings, expected):
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=pl.Callback)
    path = "gradcomp_lightning.GradientProcessingCallback"
    parsed = parser.parse_string(f"callback: {{class_path: {path}, init_args: {settings}}}")
    callback = parser.instantiate_classes(parsed).callback
    assert callback.processor.get_config() == GradientProcessingConfig(**expected)


def test_flat_sharding_is_refused():
    trainer = type("Trainer", (), {"strategy": FSDPStrategy()})
    with pytest.raises(ValueError, match="FSDPStrategy hides the whole gradient"):
        GradientProcessingCallback().setup(trainer, Probe(), "fit")


def train_replica(strategy, rank):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.manual_seed(rank)
    model, callback = Probe(100_000), GradientProcessingCallback(clipping=True, noise=Noise(0.1, decay=1))
    states = []
    model.on_train_batch_start = lambda *_: states.append(torch.get_rng_state())
    opposite = [torch.zeros(100_000).index_fill(0, torch.tensor(0), 3 - 6 * rank)] * 3
    options = {"devices": 2, "plugins": [LightningEnvironment()], "use_distributed_sampler": False}
    fit(model, opposite, callback, strategy=strategy(), **options)
    return model.trajectory, states, callback.processor.get_gradient_norm_stats()


@pytest.mark.parametrize(
    "strategy", [DDPStrategy, partial(CompressedDDPStrategy, "topk:k=0.01,warmup_steps=0")], ids=["plain", "compressed"]
)
def test_replicas_add_the_same_noise_whatever_their_seeds(strategy):
    (trajectory, states, norms), (other_trajectory, other_states, _) = on_ranks(partial(train_replica, strategy))
    assert_identical(trajectory, other_trajectory)
    assert norms == (0, 0, 0)  # Only the mean of the two ranks' gradients is zero.
    updates = torch.stack(trajectory).diff(dim=0, prepend=torch.zeros(1, 100_000))
    assert_close(updates.std(1), torch.full((3,), 0.1), rtol=0.02, atol=0)
    assert_close(updates.corrcoef(), torch.eye(3), atol=0.02, rtol=0)
    assert torch.equal(states[0], states[-1])
    assert not torch.equal(states[0], other_states[0])
