"""FSDP2 on two replicas of two shards, against its own all-reduce and against DDP."""

import copy
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from gradcomp_lightning import GradientProcessor, hybrid_mesh, register_compression
from gradcomp_lightning.comm import link
from gradcomp_lightning.sync.checkpoint import mean_state
from tests.models import loss_at, mlp, tensors_of, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file
from tests.sync.test_exchanges import Lines, adam, assert_agreed

importlib.import_module("torch.distributed.tensor._ops")  # Once, before the fork.


def sharded(model, mesh, spec, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05), scaler=None):
    """(model, optimizer, sync). A `spec` of None leaves the all-reduce to FSDP."""
    fully_shard(model.to(DEVICE)[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = make_optimizer(model.parameters())
    return model, optimizer, spec and register_compression(model, spec, optimizer, scaler)


def whole_weights(model):
    return [weight.full_tensor() for weight in weights_of(model)]


def test_without_compression_it_trains_and_clips_as_ddp_does():
    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        runs = sharded(mlp(), mesh, "none"), wrap(mlp(), None)
        for model, optimizer, sync in runs:
            GradientProcessor({"clipping": 0.1}).attach(optimizer)
            train(model, optimizer, rank, range(2))
            optimizer.zero_grad()
            with (sync or model).no_sync():
                loss_at(model, 2, rank).backward()
            loss_at(model, 3, rank).backward()
            optimizer.step()
        model, optimizer, sync = runs[0]
        torch.testing.assert_close(whole_weights(model), weights_of(runs[1][0]))
        assert sync.meter.steps == 3
        sync.remove()
        for model, optimizer, _ in runs:
            train(model, optimizer, rank, [4])
        torch.testing.assert_close(whole_weights(runs[0][0]), weights_of(runs[1][0]))

    on_ranks(run, 4)


def test_replicas_agree_and_nothing_is_lost():
    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        for spec in ("default", "topk:k=0.05"):
            (model, _, sync), (native, _, _) = sharded(mlp(), mesh, spec), sharded(mlp(), mesh, None)
            for step in range(3):  # The gradients accumulate.
                for each in (model, native):
                    loss_at(each, step, rank).backward()
            assert_agreed([weight.grad.full_tensor() for weight in model.parameters()])
            for (name, weight), exact in zip(model.named_parameters(), native.parameters(), strict=True):
                state = tensors_of(sync.state_dict())[f"{name} (shard {rank % 2} of 2)"]
                residual = state.get("residual", torch.zeros(())).to(DEVICE)
                dist.all_reduce(residual, group=sync.group)
                torch.testing.assert_close(weight.grad.to_local() + residual / 2, exact.grad.to_local())
            assert sync.metrics()["compression/ratio"] > 10

    on_ranks(run, 4)


def test_a_resume_and_an_overflow_in_one_shard_leave_no_trace():
    def spoil(model):
        """An infinity that ends up in the second shard of one replica only."""
        rows = torch.tensor([200], device=DEVICE)
        return model[2].register_forward_pre_hook(
            lambda layer, _: handles.append(layer.weight.register_hook(lambda g: g.index_fill(0, rows, torch.inf)))
        )

    handles = []

    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        parts = model, optimizer, sync = sharded(mlp(), mesh, "default", adam)
        train(model, optimizer, rank, [0])
        saved = [*copy.deepcopy([model.state_dict(), optimizer.state_dict()]), through_file(sync.state_dict())]
        train(model, optimizer, rank, [2, 3])

        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
        resumed = model, optimizer, sync = sharded(mlp(seed=1), mesh, "default", adam, scaler)
        for part, state in zip(resumed, saved, strict=True):
            part.load_state_dict(state)
        for step in (1, 2, 3):
            handles.extend([spoil(model)] if (step, rank) == (1, 0) else [])
            optimizer.zero_grad()
            scaler.scale(loss_at(model, step, rank)).backward()
            scaler.step(optimizer)
            scaler.update()
            while handles:
                handles.pop().remove()
        assert scaler.get_scale() == 512
        assert_identical(whole_weights(model), whole_weights(parts[0]))

    on_ranks(run, 4)


def test_a_mean_of_states_keeps_each_shard_and_another_sharding_says_what_it_drops():
    def run(rank):
        lines, states = Lines(), [None] * 4
        model, optimizer, sync = sharded(mlp(), hybrid_mesh(DEVICE.type, 2), "default")
        train(model, optimizer, rank, [0])
        dist.all_gather_object(states, sync.state_dict())
        lines.text = ""
        sync.load_state_dict(mean_state(states))
        name = f"2.weight (shard {rank % 2} of 2)"
        first, second = (tensors_of(state)[name]["residual"] for state in states[rank % 2 :: 2])
        torch.testing.assert_close(tensors_of(sync.state_dict())[name]["residual"], (first + second) / 2)
        assert not lines.text
        model, optimizer, sync = sharded(mlp(), hybrid_mesh(DEVICE.type, 1), "default")
        sync.load_state_dict(states[rank])
        train(model, optimizer, rank, [1])
        assert_agreed(whole_weights(model))
        return lines.text

    assert "into=sync" in on_ranks(run, 4)[0]


def test_replicas_that_start_apart_are_brought_together():
    def run(rank):
        model, optimizer, sync = sharded(mlp(seed=rank), hybrid_mesh(DEVICE.type, 1), "default", adam)
        train(model, optimizer, rank, range(14))
        assert sync.drift.repairs == 1
        assert_agreed(whole_weights(model))

    on_ranks(run)


def test_a_parameter_that_one_replica_uses_moves_on_both():
    class Branches(nn.Sequential):  # torch 2.11 shards no ModuleList, even with a forward.
        def forward(self, used):
            return sum(self[index](torch.ones(8, device=DEVICE)).sum() for index in used)

    def run(rank):
        torch.manual_seed(0)
        model = Branches(*(nn.Linear(8, 1, device=DEVICE) for _ in range(3)))  # The second shard is empty.
        register_compression(fully_shard(model, mesh=hybrid_mesh(DEVICE.type, 2)), "none")
        model([0, 1] if rank < 2 else [0]).backward()
        return [None if layer.bias.grad is None else layer.bias.grad.full_tensor().item() for layer in model]

    assert on_ranks(run, 4) == [[1.0, 0.5, None]] * 4


def test_the_mesh_selects_each_ranks_device_before_any_collective(monkeypatch):
    def run(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank % 2))
        monkeypatch.setenv("GROUP_RANK", str(rank // 2))
        calls = mock.Mock(**{"is_initialized.return_value": False, "gather.side_effect": link._all_gather})
        monkeypatch.setattr(torch.distributed.device_mesh, "_get_device_handle", lambda _: calls)
        monkeypatch.setattr(link, "_all_gather", calls.gather)
        assert hybrid_mesh(DEVICE.type).mesh.tolist() == [[0, 1], [2, 3]]
        assert next(call for call in calls.mock_calls if call[0] != "is_initialized") == mock.call.set_device(rank % 2)

    on_ranks(run, 4)


def test_what_is_not_served_is_refused():
    def run(rank):
        with pytest.raises(ValueError, match="needs several machines"):
            hybrid_mesh(DEVICE.type)
        with pytest.raises(ValueError, match="no replicas"):
            sharded(mlp(), init_device_mesh(DEVICE.type, (2,)), "default")
        mesh = hybrid_mesh(DEVICE.type, 1)
        with pytest.raises(ValueError, match="FSDP1"):
            register_compression(FullyShardedDataParallel(mlp(), device_id=DEVICE))
        partly = mlp().to(DEVICE)
        fully_shard(partly[2], mesh=mesh)
        with pytest.raises(ValueError, match=r"'0\.weight' is outside every sharded module"):
            register_compression(partly)

        frozen = mlp()
        frozen[0].requires_grad_(False)
        model, optimizer, _ = sharded(frozen, mesh, "default")
        with pytest.raises(ValueError, match="already compressed"):
            register_compression(model)
        model.requires_grad_()
        with pytest.raises(ValueError, match="was frozen when compression began"):
            train(model, optimizer, rank, [0])

    on_ranks(run)
