"""HSDP through Lightning, Accelerate and the transformers Trainer, against a plain loop."""

import contextlib
import os

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import TorchDynamoPlugin, compare_versions
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from gradcomp_lightning import CompressedModelParallelStrategy, enable_compression, hybrid_mesh, register_compression
from tests.integrations.lightning_model import Classifier, trainer_on_ranks
from tests.integrations.loops import adamw
from tests.integrations.test_sigterm import Terminate
from tests.models import loss_at, mlp, weights_of
from tests.ranks import DEVICE, assert_identical, on_ranks

SPEC, LOCAL = "topk:k=0.05,ranks_per_machine=2", "fast-link:ranks_per_machine=2"


def whole_weights(model):
    return [weight.full_tensor() for weight in weights_of(model)]


def by_hand(rank, steps, no_sync=True, spec=SPEC):
    """Each step accumulates two batches."""
    model, mesh = mlp().to(DEVICE), hybrid_mesh(DEVICE.type, 2)
    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = adamw(model.parameters())
    sync = register_compression(model, spec, optimizer)
    for step in range(steps):
        optimizer.zero_grad()
        with sync.no_sync() if no_sync else contextlib.nullcontext():
            (loss_at(model, 2 * step, rank) / 2).backward()
        (loss_at(model, 2 * step + 1, rank) / 2).backward()
        optimizer.step()
    sync.synchronize()
    return whole_weights(model)


class ShardedClassifier(Classifier):
    def configure_model(self):
        for module in (self.net[2], self.net):
            fully_shard(module, mesh=self.trainer.strategy.hybrid_mesh)


class ValidatedClassifier(ShardedClassifier):
    def validation_step(self, _):
        self.validated = loss_at(self.net, 99, 0)

    def val_dataloader(self):
        return DataLoader(range(4))


@pytest.mark.parametrize("distributed_file", [True, False])
def test_lightning_validates_saves_and_resumes_one_model_under_local_steps(tmp_path, distributed_file):
    def fit(steps, ckpt_path=None, **options):
        strategy = CompressedModelParallelStrategy(LOCAL, save_distributed_checkpoint=distributed_file)
        options |= {"accumulate_grad_batches": 2, "val_check_interval": 10, "inference_mode": False}
        trainer = trainer_on_ranks(strategy, max_steps=steps, **options)
        trainer.fit(module := ValidatedClassifier(), ckpt_path=ckpt_path)
        return module

    def run(rank):
        saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=5, enable_version_counter=False)
        first = fit(7, callbacks=saver, enable_checkpointing=True)
        expected = mlp().to(DEVICE)
        for parameter, value in zip(expected.parameters(), by_hand(rank, 5, spec=LOCAL), strict=True):
            parameter.data.copy_(value)
        assert_identical(first.validated, loss_at(expected, 99, 0).detach())
        assert_identical(whole_weights(first), by_hand(rank, 7, spec=LOCAL))
        assert_identical(whole_weights(fit(7, tmp_path / "saved.ckpt")), whole_weights(first))

    on_ranks(run, 4)


@pytest.mark.parametrize("distributed_file", [True, False])
def test_lightning_trains_logs_and_resumes(tmp_path, distributed_file):
    def fit(steps, ckpt_path=None):
        strategy = CompressedModelParallelStrategy(SPEC, save_distributed_checkpoint=distributed_file)
        trainer = trainer_on_ranks(strategy, max_steps=steps, accumulate_grad_batches=2, log_every_n_steps=1)
        trainer.fit(ShardedClassifier(), ckpt_path=ckpt_path)
        return trainer

    def run(rank):
        first = fit(2)
        assert first.callback_metrics["compression/ratio"] > 10
        first.save_checkpoint(tmp_path / "saved.ckpt")
        assert_identical(whole_weights(fit(4, tmp_path / "saved.ckpt").model), by_hand(rank, 4))

    on_ranks(run, 4)


def test_a_sigterm_on_one_shard_stops_all_ranks_at_one_step():
    def run(rank):
        trainer = trainer_on_ranks(CompressedModelParallelStrategy(LOCAL), max_steps=12, callbacks=Terminate({3: 2}))
        with pytest.raises(SIGTERMException):
            trainer.fit(ShardedClassifier())
        return trainer.global_step

    assert on_ranks(run, 4, timeout=20) == [5] * 4


def fsdp2_accelerator(rank, **sizes):
    """Accelerate turns FSDP on for GPUs only, so on the CPU its state is set by hand."""
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    options = {"fsdp_plugin": plugin, "parallelism_config": ParallelismConfig(**sizes)}
    if DEVICE.type == "cpu":
        state = AcceleratorState(cpu=True, dynamo_plugin=TorchDynamoPlugin(), _from_accelerator=True, **options)
        PartialState().distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    return Accelerator(cpu=DEVICE.type == "cpu", gradient_accumulation_steps=2, **options)


@pytest.mark.parametrize(("spec", "saving"), [(SPEC, 10), (LOCAL, 5)])
def test_accelerate_trains_and_resumes(spec, saving, tmp_path):
    no_sync = compare_versions("accelerate", ">=", "1.11")  # Before, it has FSDP2 reduce after every batch.

    def train(rank, batches, resume):
        accelerator = fsdp2_accelerator(rank, dp_replicate_size=2, dp_shard_size=2)
        run, model = enable_compression(accelerator, spec), mlp()
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss_at(model, batch, rank))
                optimizer.step()
                optimizer.zero_grad()
        if not resume:
            accelerator.save_state(tmp_path)
        assert run.sync.meter.steps == len(batches) // (2 if no_sync else 1)
        run.synchronize()
        assert run.get_stats().avg_compression_ratio > saving
        return whole_weights(model)

    def run(rank):
        with pytest.raises(ValueError, match="dp_replicate_size=<machines>"):
            enable_compression(fsdp2_accelerator(rank, dp_shard_size=4))
        torch.testing.assert_close(train(rank, range(4), resume=False), by_hand(rank, 2, no_sync, spec))
        if compare_versions("accelerate", ">=", "1.13"):  # Before, it loses the state of an optimizer under FSDP2.
            torch.testing.assert_close(train(rank, range(4, 8), resume=True), by_hand(rank, 4, spec=spec))

    on_ranks(run, 4)
