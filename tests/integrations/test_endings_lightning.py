"""Under local steps, what Lightning validates, what it saves and what it ends on are one model."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from gradcomp_lightning import CompressedDDPStrategy, CompressedFabricStrategy
from tests.integrations.endings import SPEC, copy_of, held_by, layers, stopped_after
from tests.integrations.lightning_model import Launched, trainer_on_ranks
from tests.integrations.loops import adamw
from tests.models import loss_at
from tests.ranks import DEVICE, assert_identical, collectives_of, on_ranks


class Model(lightning.LightningModule):
    """It keeps what each validation has run on."""

    def __init__(self, seed=0, batches=10):
        super().__init__()
        for index, layer in enumerate(layers(seed)):
            self.add_module(str(index), layer)
        self.batches, self.validated, self.lr = batches, {}, 1e-3

    def forward(self, inputs):
        return nn.Sequential(*self.children())(inputs)

    def training_step(self, _):
        return loss_at(self, self.trainer.fit_loop.epoch_loop.total_batch_idx, self.global_rank)

    def validation_step(self, _):
        self.validated[self.global_step] = held_by(self)
        self.log("step_count", float(self.global_step), batch_size=1)

    def configure_optimizers(self):
        return adamw(self.parameters())

    def train_dataloader(self):
        return DataLoader(range(self.batches))

    def val_dataloader(self):
        return DataLoader(range(1))


def trainer_with(*added, **options):
    options = {"num_sanity_val_steps": 0, "use_distributed_sampler": False, "enable_checkpointing": True} | options
    options["enable_checkpointing"] = any(isinstance(each, callbacks.ModelCheckpoint) for each in added)
    return trainer_on_ranks(CompressedDDPStrategy(SPEC), callbacks=list(added), **options)


def fit(*added, seed=0, resume=None, **options):
    trainer_with(*added, **options).fit(model := Model(seed), ckpt_path=resume)
    return held_by(model), model.validated


def keep_all(folder, **options):
    return callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


def saved(path):
    return copy_of(torch.load(path)["state_dict"])


def test_each_validation_and_checkpoint_holds_all_training_and_changes_none(tmp_path):
    results = on_ranks(lambda rank: fit(keep_all(tmp_path), max_steps=23, val_check_interval=5))
    expected = {step: stopped_after(step) for step in (5, 10, 15, 20)}
    assert_identical(results, [(stopped_after(23), expected)] * 2)
    assert_identical({step: saved(tmp_path / f"step={step}.ckpt") for step in expected}, expected)

    resumed = on_ranks(lambda rank: fit(seed=1, resume=tmp_path / "step=10.ckpt", max_steps=23, val_check_interval=5))
    assert_identical([final for final, _ in resumed], [stopped_after(23)] * 2)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_last_checkpoint_of_a_run_that_stops_in_mid_epoch_with_no_validation(weights_only, tmp_path):
    last = callbacks.ModelCheckpoint(tmp_path, save_last=True, save_weights_only=weights_only)
    on_ranks(lambda rank: fit(last, max_steps=15, limit_val_batches=0))
    assert_identical(saved(tmp_path / "last.ckpt"), stopped_after(15))


def test_the_model_at_an_early_stop_can_be_the_best(tmp_path):
    best = callbacks.ModelCheckpoint(tmp_path, "best", monitor="step_count", mode="max")
    stop = callbacks.EarlyStopping("step_count", mode="max", stopping_threshold=12)
    results = on_ranks(lambda rank: fit(best, stop, max_epochs=9, val_check_interval=5))
    assert_identical([saved(tmp_path / "best.ckpt")] + [final for final, _ in results], [stopped_after(15)] * 3)


def test_validating_inside_an_accumulation_and_saving_inside_a_step_change_nothing(tmp_path):
    class SaveBeforeUpdate(lightning.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step >= 2:  # In the first two, any save undoes the optimizer's check, which rounds.
                trainer.save_checkpoint(tmp_path / "inside.ckpt")
            assert not trainer.strategy.sync.is_consolidated

    def run(rank, watched):
        added, options = (
            ([SaveBeforeUpdate()], {"val_check_interval": 1}) if watched else ([], {"limit_val_batches": 0})
        )
        return fit(*added, max_epochs=2, accumulate_grad_batches=3, **options)

    (final, validated), _ = on_ranks(lambda rank: run(rank, True))
    assert_identical([final, validated[8]], [on_ranks(lambda rank: run(rank, False))[0][0]] * 2)


def test_what_one_rank_may_do_alone_makes_no_collective(tmp_path):
    class Alone(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 9 and trainer.is_global_zero:
                assert not collectives_of(trainer.strategy.lightning_module_state_dict)
                assert not collectives_of(trainer.save_checkpoint, tmp_path / "hpc_ckpt_1.ckpt")

    results = on_ranks(lambda rank: fit(Alone(), max_steps=15))
    assert_identical([final for final, _ in results], [stopped_after(15)] * 2)


def test_weight_averaging_validates_saves_and_ends_on_one_average(tmp_path, caplog):
    def run(rank, *added, **options):
        return *fit(callbacks.EMAWeightAveraging(decay=0.8), *added, **options), caplog.text

    unwatched = {n: on_ranks(lambda rank, n=n: run(rank, max_steps=n, limit_val_batches=0))[0][0] for n in (10, 20)}
    results = on_ranks(lambda rank: run(rank, keep_all(tmp_path), max_steps=20))
    assert_identical([result[:2] for result in results], [(unwatched[20], unwatched)] * 2)
    assert_identical({step: saved(tmp_path / f"step={step}.ckpt") for step in unwatched}, unwatched)
    assert results[0][2].count("WeightAveraging keeps another average on each rank") == 1

    resumed = on_ranks(lambda rank: run(rank, seed=1, resume=tmp_path / "step=10.ckpt", max_steps=20))
    assert_identical([result[0] for result in resumed], [unwatched[20]] * 2)


def test_swa_measures_its_statistics_on_the_model_that_it_saves_and_ends_on(tmp_path):
    swa, last = callbacks.StochasticWeightAveraging(1e-3, 2), callbacks.ModelCheckpoint(tmp_path, "last")

    class Save(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "epoch.ckpt")

    results = on_ranks(lambda rank: fit(swa, Save(), last, max_epochs=3))
    final = saved(tmp_path / "epoch.ckpt")
    assert_identical([(ended, validated[max(validated)]) for ended, validated in results], [(final, final)] * 2)


def test_the_tuner_leaves_no_trace(tmp_path):
    def run(rank):
        trainer, model = trainer_with(max_steps=10, default_root_dir=tmp_path), Model()
        before = held_by(model)
        Tuner(trainer).lr_find(model, num_training=14, update_attr=False, early_stop_threshold=None)
        assert_identical(held_by(model), before)
        trainer.fit(model)
        return held_by(model), model.validated[10]

    first, second = on_ranks(run)
    assert_identical([first[1], *second], [first[0]] * 3)


def fabric_after(steps, each_step=lambda fabric, state, step: None, resume=None):
    strategy = CompressedFabricStrategy(SPEC, cluster_environment=Launched())
    (fabric := lightning.Fabric(accelerator=DEVICE.type, devices=2, strategy=strategy)).launch()
    model = nn.Sequential(*layers(seed=bool(resume)))
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    state = {"model": model, "optimizer": optimizer}
    if resume:
        fabric.load(resume, state)
    for step in steps:
        optimizer.zero_grad()
        fabric.backward(loss_at(model, step, fabric.global_rank))
        optimizer.step()
        each_step(fabric, state, step + 1)
    return fabric, model


def test_fabric_saves_all_training_and_resumes_exactly(tmp_path):
    def save(fabric, state, step):
        if step in (5, 10):
            fabric.save(tmp_path / str(step), state if step == 10 else {"model": state["model"]})

    def run(*args, **options):
        fabric, model = fabric_after(*args, **options)
        fabric.barrier()
        return copy_of(model.state_dict())

    assert_identical(on_ranks(lambda rank: run(range(15), save)), [stopped_after(15)] * 2)
    for step in (5, 10):
        assert_identical(copy_of(torch.load(tmp_path / str(step))["model"]), stopped_after(step))
    assert_identical(on_ranks(lambda rank: run(range(10, 15), resume=tmp_path / "10")), [stopped_after(15)] * 2)


def test_fabric_saves_on_one_rank_while_the_other_waits_in_a_barrier(tmp_path):
    def run(rank):
        fabric, model = fabric_after(range(10))
        fabric.barrier() if rank else fabric.save(tmp_path / "model", {"model": model})

    on_ranks(run)
    assert_identical(copy_of(torch.load(tmp_path / "model")["model"]), stopped_after(10))


def test_a_run_shows_its_global_weights_and_gives_the_local_ones_back():
    def run(rank):
        fabric, model = fabric_after(range(10))
        compression, own = fabric.strategy.compression, held_by(model.module)
        compression.consolidate()
        with compression.global_weights():
            shown = held_by(model.module)
        assert_identical(held_by(model.module), own)
        return shown

    assert_identical(on_ranks(run), [stopped_after(10)] * 2)
