"""Pins what the `internals.py` files assume against the real libraries, so that a rename upstream fails here."""

import importlib
import inspect
import os
import pickle
import signal

import accelerate
import pytest
import torch
import transformers
import yaml
from accelerate.utils import compare_versions
from torch import nn
from torch.utils.data import DataLoader

from gradcomp_lightning.integrations._lightning import internals as lightning_internals
from gradcomp_lightning.integrations.huggingface import internals as huggingface_internals
from tests.integrations.lightning_model import QUIET
from tests.integrations.loops import on_launched_ranks
from tests.ranks import on_ranks


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


def fitted_trainer(package, batches=1, **options):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = package.Trainer(accelerator="cpu", max_epochs=1, **QUIET | options)
    trainer.fit(Model(), DataLoader(torch.ones(batches, 2)))
    return trainer


def test_the_name_of_lightnings_requeue_checkpoint(package, tmp_path):
    path = package.Trainer(**QUIET)._checkpoint_connector.hpc_save_path(tmp_path)
    assert lightning_internals.is_requeue_checkpoint(path)
    assert not lightning_internals.is_requeue_checkpoint(f"{path}/last.ckpt")


def test_the_name_of_the_barrier_after_saving(package, tmp_path):
    def run(rank):
        trainer, barriers = fitted_trainer(package), []
        trainer.strategy.barrier = lambda *args, **kwargs: barriers.append(args)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return barriers

    assert on_ranks(run, 1) == [[(lightning_internals.SAVE_BARRIER,)]]


def test_the_plugin_that_writes_in_the_background(package):
    assert lightning_internals.writes_in_background(package.plugins.AsyncCheckpointIO())
    assert not lightning_internals.writes_in_background(package.plugins.TorchCheckpointIO())


def test_the_strategies_that_hide_gradients(package):
    classes = filter(inspect.isclass, vars(package.strategies).values())
    kinds = [kind for kind in classes if issubclass(kind, package.strategies.Strategy) and not inspect.isabstract(kind)]
    hiding = {kind for kind in kinds if lightning_internals.hides_gradients(object.__new__(kind))}
    assert hiding == {package.strategies.FSDPStrategy, package.strategies.DeepSpeedStrategy}


def test_the_batches_after_which_lightning_logs(package, tmp_path):
    class Watch(package.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            self.index = index
            if lightning_internals.logs_this_batch(trainer):
                predicted.append(index)

    def run(rank):
        logger, watch = package.loggers.CSVLogger(tmp_path), Watch()
        logger.log_metrics = lambda *args, **kwargs: logged.append(watch.index)
        fitted_trainer(package, 12, logger=logger, callbacks=watch, log_every_n_steps=3, accumulate_grad_batches=2)
        return predicted, logged

    predicted, logged = [], []
    assert on_ranks(run, 1) == [([5, 11], [5, 11])]


def test_saving_for_steps_that_were_skipped(package, tmp_path):
    class Skip(package.Callback):
        def on_train_batch_end(self, trainer, *_):
            since = trainer.global_step - 1
            lightning_internals.step_counters(trainer)[1][1](2)
            lightning_internals.save_skipped_checkpoints(trainer, since)

    def run(rank):
        options = {"filename": "{step}", "every_n_train_steps": 4, "save_top_k": -1, "save_last": True}
        saver = package.callbacks.ModelCheckpoint(tmp_path / "all", **options)
        waiting = package.callbacks.ModelCheckpoint(tmp_path / "best", monitor="val_loss", every_n_train_steps=5)
        fitted_trainer(package, 4, callbacks=[Skip(), saver, waiting], enable_checkpointing=True)
        assert vars(waiting)["_defer_save_until_validation"] and not waiting.best_model_path
        assert "_defer_save_until_validation" in vars(package.callbacks.ModelCheckpoint())

    on_ranks(run, 1)
    assert {path.stem for path in tmp_path.glob("all/*")} == {"step=6", "step=9", "step=12", "last"}


def test_the_model_that_weight_averaging_keeps(package):
    def run(rank):
        callbacks = [package.callbacks.EMAWeightAveraging(), package.callbacks.Timer()]
        assert lightning_internals.averaged_models(package.Trainer(callbacks=callbacks, **QUIET)) == []
        trainer = fitted_trainer(package, 3, callbacks=callbacks)
        [model] = lightning_internals.averaged_models(trainer)
        return int(model.n_averaged), torch.equal(model.module.layer.weight, trainer.lightning_module.layer.weight)

    assert on_ranks(run, 1) == [(3, True)]


def test_the_epoch_in_which_swa_only_measures_statistics(package):
    class Watch(package.Callback):
        def setup(self, trainer, module, stage):
            module.norm = nn.BatchNorm1d(2)

        def on_train_batch_start(self, trainer, *_):
            seen.append(lightning_internals.only_measures_statistics(trainer))

    def run(rank):
        fitted_trainer(package, callbacks=[Watch(), package.callbacks.StochasticWeightAveraging(0.1, 1)])
        return seen

    seen = []
    assert on_ranks(run, 1) == [[False, True]]


def test_lightnings_handler_of_sigterm_and_its_broadcast(package):
    class Watch(package.Callback):
        def setup(self, trainer, module, stage):
            lightning_internals.take_over_sigterm(
                trainer, lambda *_: events.append("signal"), lambda: events.append("batch")
            )

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            signal.raise_signal(signal.SIGTERM)
            assert not trainer.received_sigterm
            if index == 1:
                lightning_internals.give_back_sigterm(trainer)
                lightning_internals.stop_for_sigterm(trainer)

    def run(rank):
        with pytest.raises(package.utilities.exceptions.SIGTERMException):
            options = {"devices": 2, "strategy": "ddp", "callbacks": Watch()}
            fitted_trainer(package, 8, **options)
        return events

    events = []
    assert on_launched_ranks(run) == [["batch", "signal"] * 2] * 2


def test_all_ranks_of_a_model_parallel_strategy_become_data_parallel(package):
    def run(rank):
        strategy = package.strategies.ModelParallelStrategy(tensor_parallel_size=1)
        package.Trainer(strategy=strategy, accelerator="cpu", devices=2, **QUIET)
        strategy.connect(package.LightningModule())
        lightning_internals.make_all_ranks_data_parallel(strategy)
        strategy.setup_environment()
        return strategy.distributed_sampler_kwargs

    assert on_launched_ranks(run) == [{"num_replicas": 2, "rank": rank} for rank in range(2)]


def test_the_modules_that_define_the_accelerator_and_the_trainer():
    assert accelerate.Accelerator.__module__ == huggingface_internals.ACCELERATOR_MODULE
    assert transformers.Trainer.__module__ == huggingface_internals.TRAINER_MODULE


def test_whether_an_accelerator_has_prepared_anything():
    def run(rank):
        model = nn.Linear(2, 1)
        for item in (model, torch.optim.SGD(model.parameters())):
            accelerator = accelerate.Accelerator()
            assert not huggingface_internals.has_prepared_anything(accelerator)
            accelerator.prepare(item)
            assert huggingface_internals.has_prepared_anything(accelerator)

    on_ranks(run, 1)


def test_when_a_prepared_dataloader_begins_and_ends():
    class Watcher(list):
        def note(self):
            self.append("edge")

    def run(rank):
        loader, events = accelerate.Accelerator().prepare(DataLoader(range(2))), Watcher()
        huggingface_internals.watch_dataloaders(events.note)
        for each in (pickle.loads(pickle.dumps(loader)), accelerate.skip_first_batches(loader, 1)):
            for batch in each:
                events.append(int(batch))
        return list(events)

    assert on_ranks(run, 1) == [["edge", 0, 1, "edge", "edge", 1, "edge"]]


def test_a_prepared_dataloader_can_end_its_epoch_early():
    class Shortener:
        def first_only(self, loader, batches):
            yield next(batches)
            huggingface_internals.end_epoch(loader)

    def run(rank):
        accelerator, shortener = accelerate.Accelerator(cpu=True), Shortener()
        loader = accelerator.prepare(DataLoader(range(4)))
        huggingface_internals.filter_dataloaders(shortener.first_only)
        assert (len(list(loader)), loader.iteration, accelerator.gradient_state.in_dataloader) == (1, 1, False)
        del shortener
        assert len(list(loader)) == 4

    on_ranks(run, 1)


def test_the_file_that_shows_that_several_ranks_saved(tmp_path):
    def run(rank):
        accelerator = accelerate.Accelerator()
        accelerator.save_state(tmp_path / "all")
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "main")

    on_launched_ranks(run)
    assert huggingface_internals.saved_by_several_ranks(tmp_path / "all")
    assert not huggingface_internals.saved_by_several_ranks(tmp_path / "main")


def test_accelerates_config_file(tmp_path):
    from accelerate.commands.config.config_args import load_config_from_file

    types = huggingface_internals.config_file_types()
    assert (types["num_processes"], types["use_cpu"]) == (int, bool)
    assert {"distributed_type", "mixed_precision", "gpu_ids", "fsdp_config", "mpirun_config"} <= types.keys()
    assert huggingface_internals.default_config_file().endswith("default_config.yaml")

    old_keys = dict.fromkeys(huggingface_internals.CONVERTED_CONFIG_KEYS, "NO")
    assert not old_keys.keys() & types.keys()
    (tmp_path / "old.yaml").write_text(yaml.safe_dump({"distributed_type": "NO", **old_keys}))
    load_config_from_file(str(tmp_path / "old.yaml"))  # It refuses a key that it neither knows nor converts.


def test_accelerates_launcher(tmp_path):
    flags = ["--cpu", "--num_processes=1", "--no_python", "touch", str(tmp_path / "ran")]
    args = huggingface_internals.launch_parser().parse_args(flags)
    chosen_type = {"use_deepspeed", "use_fsdp", "fsdp_version", "use_megatron_lm", "tpu", "multi_gpu", "cpu"}
    others = {"config_file", "gpu_ids", "mpirun_hostfile", "quiet", "module", "training_script", "training_script_args"}
    assert chosen_type | others <= vars(args).keys()
    on_ranks(lambda rank: huggingface_internals.launch(args), 1)
    assert (tmp_path / "ran").exists()


class Regression(nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


def transformers_trainer(folder, model, **options):
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **options)
    data = [{"inputs": torch.ones(2), "labels": torch.ones(1)}] * 16
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def test_the_trainer_calls_the_methods_that_we_wrap_on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")  # transformers 5.0 cannot resume on "cpu:0".
    names = huggingface_internals
    options = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}

    def run(rank):
        transformers_trainer(tmp_path, Regression(2, 1), max_steps=1, **options).train()
        trainer, calls = transformers_trainer(tmp_path, Regression(2, 1), max_steps=2, **options), []
        for name in (names.LOAD_TRAINING_STATE, names.SAVE_TRAINING_STATE, names.LOAD_BEST_MODEL):
            method = getattr(trainer, name)
            setattr(trainer, name, lambda *args, n=name, m=method: calls.append((n, *args)) or m(*args))
        trainer.train(os.path.join(tmp_path, "checkpoint-1"))
        return calls

    expected = [
        (names.LOAD_TRAINING_STATE, os.path.join(tmp_path, "checkpoint-1")),
        (names.SAVE_TRAINING_STATE, os.path.join(tmp_path, "checkpoint-2")),
        (names.LOAD_BEST_MODEL,),
    ]
    assert on_launched_ranks(run) == [expected] * 2


def test_the_trainers_method_that_writes_a_whole_checkpoint(tmp_path):
    def run(rank):
        trainer, calls = transformers_trainer(tmp_path, Regression(2, 1), max_steps=2, save_steps=1), []
        setattr(trainer, huggingface_internals.SAVE_CHECKPOINT, lambda *_: calls.append(trainer.state.global_step))
        trainer.train()
        return calls

    assert on_launched_ranks(run) == [[1, 2]] * 2
    assert not list(tmp_path.glob("checkpoint-*"))


def test_the_trainer_counts_tokens_with_gradients_enabled_only_for_training(tmp_path):
    def run(rank):
        trainer, calls = transformers_trainer(tmp_path, Regression(2, 1), max_steps=1, save_strategy="no"), []
        setattr(trainer, huggingface_internals.COUNT_TOKENS, lambda *_: calls.append(torch.is_grad_enabled()))
        trainer.train()
        trainer.evaluate()
        return calls

    assert on_ranks(run, 1) == [[True, False, False]]


def test_the_trainers_log_entries_and_its_new_accelerator(tmp_path):
    def run(rank):
        options = {"max_steps": 1, "logging_steps": 1, "eval_strategy": "steps", "save_strategy": "no"}
        (trainer := transformers_trainer(tmp_path, Regression(2, 1), **options)).train()
        first = trainer.accelerator
        getattr(trainer, huggingface_internals.CREATE_ACCELERATOR)()
        assert trainer.accelerator is not first
        return [huggingface_internals.is_training_log(entry) for entry in trainer.state.log_history]

    assert on_ranks(run, 1) == [[True, False, True]]  # A step, an evaluation, and the summary.


@pytest.mark.skipif(compare_versions("transformers", "<", "5.20"), reason="Early transformers 5 has no such mark.")
def test_the_mark_of_a_model_that_was_sharded_while_loading(tmp_path):
    def run(rank):
        trainer = transformers_trainer(tmp_path, Regression(2, 1))
        assert not huggingface_internals.was_sharded_while_loading(trainer)
        [mark] = [name for name in vars(trainer) if "distributed_loading" in name]
        setattr(trainer, mark, True)
        assert huggingface_internals.was_sharded_while_loading(trainer)

    on_ranks(run, 1)
