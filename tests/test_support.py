"""The cells of docs/support.md that no other test covers. Those for elastic runs are in tests/elastic/."""

import functools
import importlib
import os
import sys
import tempfile
from unittest import mock

import lightning
import pytest
import schedulefree  # noqa: F401  Once, before the fork.
import torch
from accelerate import DistributedType, ParallelismConfig
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from gradcomp_lightning import CompressedDDPStrategy, HybridSync, enable_compression, hybrid_mesh, register_compression
from tests import jobs
from tests.integrations.lightning_model import QUIET, Classifier
from tests.integrations.loops import on_launched_ranks, plain_ddp
from tests.models import weights_of
from tests.ranks import DEVICE, assert_identical, on_ranks
from tests.sharded import whole


def trained(job, spec, steps, rank, shards=None):
    """The weights and the held-out loss. Both shards of a replica have its batch, as under plain DDP on two ranks."""
    job = job()
    model = job.model()
    wrapped = fully_shard(model, mesh=hybrid_mesh(DEVICE.type, shards)) if shards else DistributedDataParallel(model)
    optimizers = job.optimizers(model)
    sync = register_compression(wrapped, spec, optimizers)
    job.train(wrapped, optimizers, range(steps), rank // (shards or 1))
    sync.synchronize()
    assert sync.drift.repairs == 0
    assert sync.get_stats().avg_compression_ratio > 5
    weights = [weight.full_tensor() if shards else weight for weight in job.weights(model, optimizers)]
    return weights, job.held_out_loss(model)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("job", "spec", "shards", "steps", "plain_steps"),
    [
        (jobs.ScheduleFree, "default", None, 16, 12),
        (jobs.ScheduleFree, "fast-link", 2, 16, 8),
        pytest.param(jobs.ScheduleFree, "default", 2, 16, 12, marks=SLOW),
        pytest.param(jobs.MasterWeights, "default", 2, 16, 12, marks=SLOW),
        pytest.param(jobs.MasterWeights, "fast-link", 2, 16, 8, marks=SLOW),
        pytest.param(jobs.LBFGS, "default", 2, 4, 2, marks=SLOW),
    ],
)
def test_the_ranks_end_with_one_model_that_learns_nearly_as_under_plain_ddp(job, spec, shards, steps, plain_steps):
    """It must beat plain DDP's loss after `plain_steps`. Local steps begin more slowly than the default."""
    results = on_ranks(lambda rank: trained(job, spec, steps, rank, shards), 2 * (shards or 1))
    assert_identical(results[0][0], results[-1][0])
    assert results[0][1] < jobs.reference_loss(job, plain_steps)


def test_complex_parameters_train_as_under_plain_fsdp2_and_take_no_local_steps():
    def run(rank):
        results = []
        for spec in (None, "default"):
            torch.manual_seed(0)
            model = fully_shard(torch.nn.Linear(64, 64, dtype=torch.cfloat), mesh=hybrid_mesh(DEVICE.type, 2))
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            if spec:
                for refused in ("fast-link", "auto"):
                    with pytest.raises(ValueError, match="has a complex gradient"):
                        register_compression(model, refused, optimizer)
                register_compression(model, spec, optimizer)
            torch.manual_seed(1 + rank)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(8, 64, dtype=torch.cfloat, device=DEVICE)).abs().mean().backward()
                optimizer.step()
            results.append(whole(model.state_dict()))
        torch.testing.assert_close(*results)

    on_ranks(run, 4)


def test_a_notebook_gets_back_the_model_that_local_steps_end_on(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"accelerator": "cpu", "devices": 2, "max_steps": 8}
    with mock.patch.dict(os.environ):  # Lightning leaves its variables behind.
        lightning.Trainer(strategy=CompressedDDPStrategy("fast-link"), **options, **QUIET).fit(module := Classifier())
    assert_identical(weights_of(module), plain_ddp("fast-link", 8))


def sharded_trainer(kind, folder):
    """A one-layer GPT that learns to count, on two replicas of two shards."""
    tokenizer = ByT5Tokenizer(extra_ids=0)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=16, n_layer=1, n_embd=128, n_head=2, n_inner=128)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    rows = [list(range(3 + start, 19 + start)) for start in range(32)]
    options = {"max_steps": 12, "learning_rate": 3e-3, "per_device_train_batch_size": 2, "logging_steps": 3}
    options |= {"fsdp": True, "fsdp_config": {"version": 2}, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    options["parallelism_config"] = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    if kind == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        arguments, data = SFTConfig(str(folder), **options), Dataset.from_dict({"input_ids": rows})
        build = functools.partial(SFTTrainer, processing_class=tokenizer)
    else:
        arguments, build = TrainingArguments(str(folder), **options), Trainer
        data = [{"input_ids": row, "labels": row} for row in rows]
    if DEVICE.type == "cpu":  # Accelerate turns FSDP on only for GPUs.
        arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return build(GPT2LMHeadModel(config), arguments, train_dataset=data)


@functools.cache
def losses_of_a_sharded_trainer(kind, spec):
    """Those that it logs. A `spec` of None gives plain FSDP2."""

    def run(rank):
        os.environ["CI"] = "1"  # TRL then sends no telemetry.
        trainer = sharded_trainer(kind, folder)
        compression = spec and enable_compression(trainer, spec)
        trainer.train()
        if spec:
            assert isinstance(compression.sync, HybridSync)
            assert compression.sync.drift.repairs == 0
            assert compression.get_stats().avg_compression_ratio > 5
        weights = whole(dict(trainer.model.named_parameters()))
        return weights, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with tempfile.TemporaryDirectory() as folder:
        results = on_launched_ranks(run, 4)
    assert_identical(results[0][0], results[-1][0])
    return results[0][1]


@SLOW
@pytest.mark.parametrize(("kind", "spec"), [("transformers", "default"), ("trl", "default"), ("trl", "fast-link")])
def test_a_trainer_under_fsdp2_learns_nearly_as_without_compression(kind, spec):
    if kind == "trl":
        importlib.import_module("trl.trainer.sft_trainer")  # Once, before the fork.
    losses, plain = losses_of_a_sharded_trainer(kind, spec), losses_of_a_sharded_trainer(kind, None)
    assert losses[-1] < plain[-2] < plain[0] - 1
