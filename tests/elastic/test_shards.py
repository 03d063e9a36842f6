"""Elastic machines that are sharded inside, with FSDP2."""

import importlib
import signal
import statistics
import time

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gradcomp_lightning import CompressedModelParallelStrategy, machine_seed, register_compression
from gradcomp_lightning.torch_compat import local_shard
from tests.elastic.cluster import until
from tests.elastic.test_faults import HAS_MODEL, global_weights_must_agree  # noqa: F401
from tests.integrations.lightning_model import trainer_on_ranks
from tests.integrations.test_hybrid import ShardedClassifier, whole_weights
from tests.models import loss_at, mlp, weights_of
from tests.ranks import DEVICE, assert_identical, on_ranks

importlib.import_module("torch.distributed.tensor._ops")  # Once, before the fork.


def network(seed):
    """The second shard of the last two layers is shorter, and of one it is empty."""
    model = nn.Sequential(mlp(seed), nn.Linear(4, 5))
    model.gain = nn.Parameter(torch.ones(1))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    model[0][0].requires_grad_(False)
    return model.to(DEVICE)


def sharded_machine(cluster, data, shards=2):
    def train(process, rank):
        model, mesh = network(seed=data), init_device_mesh(DEVICE.type, (shards,))
        for module in (model[0][2], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        sync, losses = register_compression(model, cluster.spec, optimizer), []
        for _ in sync.steps_until(10**9):
            optimizer.zero_grad()
            loss = loss_at(model, len(losses), 2 * data + rank, size=64)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if rank == 1 and len(losses) % 10 == 0:  # So the shards make different numbers of transfers.
                local_shard(model[1].bias).data.fill_(0.01 * data)
            process.step = sync.steps
            time.sleep(0.01)
            torch.distributed.broadcast(goes_on := torch.tensor(cluster.goes_on), 0)
            if not goes_on:
                break
        sync.synchronize()
        steps = int(optimizer.state[model[1].weight]["step"])
        return {"weights": [w.full_tensor() for w in weights_of(model)], "losses": losses, "adam_steps": steps}

    return cluster.start(lambda process: on_ranks(lambda rank: train(process, rank), shards)[0])


def test_a_sharded_machine_joins_late_and_the_others_outlive_one_that_freezes(cluster):
    cluster.coordinator()
    first = sharded_machine(cluster, 0)
    first.reach(50)
    late, victim = sharded_machine(cluster, 1), sharded_machine(cluster, 2)
    until(lambda: HAS_MODEL in late.log and HAS_MODEL in victim.log)
    victim.signal(signal.SIGSTOP)
    seen = first.log.count("trains with")
    until(lambda: first.log.count("trains with") > seen)
    late.reach(late.step + 15)
    cluster.end()
    old, new = first.result(), late.result()

    assert_identical(new["weights"], old["weights"])
    assert_identical(new["weights"][1], mlp(0)[0].weight.data)
    assert statistics.fmean(new["losses"][1:6]) < new["losses"][0] / 2
    assert new["adam_steps"] > len(new["losses"]) + 40


def test_lightning_machines_end_with_one_model_and_one_resumes_from_its_distributed_checkpoint(cluster, tmp_path):
    class Module(ShardedClassifier):
        def training_step(self, _):
            time.sleep(0.01)
            return loss_at(self.net, machine_seed() % 1000 + self.global_step, self.global_rank)

    def machine(name, spec, steps, ckpt_path=None):
        def fit(rank):
            trainer = trainer_on_ranks(strategy := CompressedModelParallelStrategy(spec), max_steps=steps)
            trainer.fit(module := Module(), ckpt_path=ckpt_path)
            trainer.save_checkpoint(tmp_path / name)
            return whole_weights(module), strategy.sync.steps, strategy.sync.state_dict()["elastic"]["run"]

        return cluster.start(lambda _: on_ranks(fit)[0])

    coordinator = cluster.coordinator(min_machines=2)
    first, second = (each.result() for each in [machine(name, cluster.spec, 40) for name in "ab"])
    assert_identical(first[0], second[0])
    assert loss_of(first[0]) < loss_of(weights_of(mlp())) / 1.5

    coordinator.kill()
    cluster.coordinator()
    _, steps, run = machine("c", cluster.spec, 44, tmp_path / "a").result()
    assert (steps, run) == (44, first[2])


def loss_of(weights):
    model = mlp().to(DEVICE)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).to(DEVICE), model.parameters())
    return loss_at(model, 10**4, 0, size=256).item()


def test_a_machine_with_another_number_of_shards_is_refused(cluster):
    cluster.coordinator()
    sharded_machine(cluster, 0).reach(5)
    assert "the number of shards is absent here and 2" in sharded_machine(cluster, 1, shards=1).error()
