"""Under NCCL's ordering, our transfers stay in flight while the ranks compute, in every framework."""

import functools
import importlib
import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gradcomp_lightning import enable_compression, hybrid_mesh, register_compression
from gradcomp_lightning.integrations.lightning import CompressedFabricStrategy
from tests.ordered_group import on_ordered_ranks
from tests.ranks import link_of

STEPS = 49
STEADY = range(24, 48)
"""After the choice of "auto" and two rounds, in which masks are found. Before the link is measured."""
BATCHES = torch.randn(STEPS, 4, 64, generator=torch.Generator().manual_seed(0))


def network(norm=nn.BatchNorm1d):
    return nn.Sequential(norm(64), *(nn.Linear(64, 64) for _ in range(6)))


def own_loop(model, optimizer, backward):
    for batch in BATCHES:
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()


def bare_loop(spec, watch, norm=nn.BatchNorm1d, **options):
    model = DistributedDataParallel(watch(network(norm)), **options)
    register_compression(model, spec, optimizer := torch.optim.AdamW(model.parameters()))
    own_loop(model, optimizer, torch.Tensor.backward)


def accelerate_loop(spec, watch):
    enable_compression(accelerator := Accelerator(), spec)
    model = watch(network())
    own_loop(*accelerator.prepare(model, torch.optim.AdamW(model.parameters())), accelerator.backward)


def fabric_loop(spec, watch):
    strategy = CompressedFabricStrategy(spec)
    (fabric := Fabric(accelerator="cpu", strategy=strategy, devices=dist.get_world_size())).launch()
    model = watch(network())
    own_loop(*fabric.setup(model, torch.optim.AdamW(model.parameters())), fabric.backward)


def lightning_trainer(spec, watch, name="lightning", norm=nn.BatchNorm1d):
    ours, package = map(importlib.import_module, (f"gradcomp_lightning.integrations.{name}", name))

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = watch(network(norm))

        def training_step(self, batch):
            self.log("loss", loss := self.network(batch).square().mean(), prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with tempfile.TemporaryDirectory() as folder:
        package.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=ours.CompressedDDPStrategy(spec),
            default_root_dir=folder,
            log_every_n_steps=5,
            max_epochs=1,
            use_distributed_sampler=False,
        ).fit(Model(), DataLoader(BATCHES, batch_size=None))


def transformers_trainer(spec, watch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = watch(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8 * STEPS * dist.get_world_size(), 4))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=STEPS, save_strategy="no")
        enable_compression(trainer := transformers.Trainer(model, arguments, train_dataset=data), spec)
        trainer.train()


LOOPS = {
    "bare": bare_loop,
    "find_unused": functools.partial(bare_loop, find_unused_parameters=True),
    "accelerate": accelerate_loop,
    "fabric": fabric_loop,
    "lightning": lightning_trainer,
    "pytorch_lightning": functools.partial(lightning_trainer, name="pytorch_lightning"),
    "transformers": transformers_trainer,
}


def steady_state(loop, spec, ranks=2, users_collective=False):
    """The names of the collectives on the default group, and of ours that block; and our share of bytes that hide."""

    def run(trace):
        def watch(module):
            if users_collective:
                module.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.zeros(1)))
            return trace.clock(module)

        torch.manual_seed(0)
        with link_of(1e-4):
            loop(spec, watch)
        steady = [each for each in trace.collectives if each.started in STEADY]
        theirs = [each.name for each in steady if each.group is dist.group.WORLD]
        ours = [each for each in steady if each.group is not dist.group.WORLD]
        hidden = sum(each.nbytes for each in ours if not each.blocks) / sum(each.nbytes for each in ours)
        return theirs, [each.name for each in ours if each.blocks], hidden

    return on_ordered_ranks(run, ranks)


@pytest.mark.parametrize(
    ("loop", "spec", "ranks"),
    [
        *((loop, "slow-link", 2) for loop in LOOPS),
        *((loop, "slow-link:sync_delay=2", 4) for loop in ("bare", "lightning", "transformers")),
        ("lightning", "auto", 2),
        ("transformers", "auto", 2),
        ("bare", "signsgd:local_steps=4,sync_delay=2", 8),
    ],
)
def test_with_its_defaults_a_framework_waits_for_no_collective(loop, spec, ranks):
    assert steady_state(LOOPS[loop], spec, ranks) == ([], [], 1)


@pytest.mark.parametrize("loop", ["bare", "lightning", "transformers"])
def test_a_users_collective_in_every_step_leaves_our_bytes_in_flight(loop):
    theirs, _, hidden = steady_state(LOOPS[loop], "slow-link", users_collective=True)
    assert theirs == ["all-reduce"] * len(STEADY)
    assert hidden >= 0.9


@pytest.mark.parametrize("loop", ["find_unused", "lightning"])
def test_every_step_compression_waits_for_nothing_but_its_own_rounds(loop):
    plain, framework = (functools.partial(LOOPS[name], norm=nn.LayerNorm) for name in ("bare", loop))
    assert steady_state(framework, "topk:k=0.05")[:2] == ([], steady_state(plain, "topk:k=0.05")[1])


def sharded_loop(spec, watch):
    """It also sums a number over the replicas in every step, as a user who logs the loss does."""
    model = fully_shard(watch(network(nn.LayerNorm)), mesh=(mesh := hybrid_mesh("cpu", 2)))
    model.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.zeros(1), group=mesh.get_group("replicate")))
    register_compression(model, spec, optimizer := torch.optim.AdamW(model.parameters()))
    own_loop(model, optimizer, torch.Tensor.backward)


@pytest.mark.parametrize(
    ("spec", "ranks"), [("slow-link:sync_delay=3", 4), ("slow-link:sync_delay=2,exchange=sharded", 8)]
)
def test_under_fsdp2_no_step_waits_for_another_machine(spec, ranks):
    def run(trace):
        sharded_loop(spec, trace.clock)
        steady = [each for each in trace.collectives if each.started in STEADY]
        between = [each for each in steady if max(dist.get_process_group_ranks(each.group)) > 1]
        ours = [each for each in between if (each.name, each.nbytes) != ("all-reduce", 4)]
        assert len(between) - len(ours) == len(STEADY)
        return [each.awaited - each.started for each in ours if each.awaited is not None]

    waits = on_ordered_ranks(run, ranks)
    assert len(waits) > len(STEADY) / 2
    assert min(waits) == (3 if ranks == 4 else 1)
