"""Pins what we use of torch's private attributes, so that a change upstream fails here and not in silence."""

import copy
import io
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import hybrid_mesh, torch_compat
from gradcomp_lightning.sync.ddp import internals
from gradcomp_lightning.sync.fsdp2.internals import ShardedModel, is_sharded
from tests.models import loss_at, mlp, train, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks


def test_modules():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2), nn.LayerNorm(2))
    model[2].register_buffer("cache", torch.ones(1), persistent=False)
    compiled = torch.compile(model, backend="eager")
    assert torch_compat.uncompiled(compiled) is model
    assert list(map(torch_compat.plain_name, compiled.state_dict())) == list(model.state_dict())
    assert list(map(torch_compat.is_norm_layer, model)) == [True, True, False]
    assert list(torch_compat.persistent_buffers(model)) == ["0.running_mean", "0.running_var", "0.num_batches_tracked"]


def users_hook(module, inputs, output):
    return 2 * output


def test_a_transient_hook_stays_out_of_copies_and_the_users_stays_in():
    model = nn.Identity()
    model.register_forward_hook(users_hook)
    handle = torch_compat.transient(model.register_forward_hook(lambda *args: args[2] + 1, always_call=True))
    assert [each(3) for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))] == [7, 6, 6]
    handle.remove()
    assert model(3) == 6


@pytest.mark.parametrize("spec", ["default", "slow-link"])
def test_a_pickled_model_names_nothing_of_ours(spec):
    def run(rank):
        ddp, optimizer, _ = wrap(nn.Sequential(nn.BatchNorm1d(32), mlp()), spec)
        train(ddp, optimizer, rank, range(3))
        for model in (ddp, ddp.module):
            torch.save(model, file := io.BytesIO())
            assert b"gradcomp" not in file.getvalue()

    on_ranks(run)


def test_tensors_and_autograd():
    weight, seen = torch.ones(2, requires_grad=True), []

    def hook(gradient):
        torch_compat.after_backward(lambda: seen.append(weight.grad.clone()))
        seen.append(torch_compat.backward_id())

    weight.register_hook(hook)
    assert torch_compat.gradient_hooks(weight) == [hook]
    for _ in range(2):
        weight.sum().backward()
    assert 0 <= seen[0] < seen[2]
    assert_identical(seen[1::2], [torch.ones(2), 2 * torch.ones(2)])
    assert torch_compat.backward_id() == -1
    version = torch_compat.version_of(weight)
    weight.data.add_(1)
    weight.detach().add_(1)
    assert torch_compat.version_of(weight) == version + 1
    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    assert torch_compat.stored_values(uncoalesced).tolist() == [1, 2]
    assert torch_compat.tree_leaves(torch_compat.tree_map_only(int, str, {"a": [1, None]})) == ["1", None]


def test_optimizer_and_scaler():
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=8)
    handle = optimizer.register_step_pre_hook(print)
    assert list(torch_compat.step_pre_hooks(optimizer)) == [handle.id]
    order = []
    handle.remove()
    optimizer.register_step_post_hook(lambda *_: order.append("user's"))
    torch_compat.to_front(optimizer.register_step_post_hook(lambda *_: order.append("ours")))
    optimizer.step()
    assert order == ["ours", "user's"]
    scaler.scale(weight.sum()).backward()
    assert torch_compat.scale_left_in_gradients(scaler, optimizer) == 8
    scaler.unscale_(optimizer)
    assert torch_compat.scale_left_in_gradients(scaler, optimizer) is None


def test_process_groups_and_fsdp1():
    def run(rank):
        count = torch_compat.process_group_count()
        group = dist.new_group(timeout=timedelta(seconds=77))
        assert torch_compat.process_group_count() == count + 1
        collectives = torch_compat.collectives_so_far()
        dist.all_reduce(torch.ones(1, device=DEVICE), group=group)
        assert torch_compat.collectives_so_far() == collectives + 1
        assert torch_compat.timeout_of(group, DEVICE) == timedelta(seconds=77)
        assert not any(map(torch_compat.is_fsdp1_parameter, mlp().parameters()))
        for use_orig_params in (False, True):
            model = FullyShardedDataParallel(mlp(), device_id=DEVICE, use_orig_params=use_orig_params)
            assert all(map(torch_compat.is_fsdp1_parameter, model.parameters()))

    on_ranks(run)


def test_ddp():
    def run(rank):
        model = nn.Sequential(nn.BatchNorm1d(32), mlp()).to(DEVICE)
        model[1][0].bias.requires_grad_(False)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.weight"])
        ddp = internals.check_ddp(DistributedDataParallel(model))
        internals.check_forward(ddp)
        assert list(internals.reduced_parameters(ddp)[0])[:3] == ["0.bias", "1.0.weight", "1.2.weight"]
        assert list(internals.frozen_parameters(ddp)) == ["1.0.bias"]
        assert internals.synced_buffers(ddp) == dict(model.named_buffers())
        assert (internals.will_reduce(ddp), internals.under_join(ddp)) == (True, False)
        with ddp.no_sync():
            assert not internals.will_reduce(ddp)
        for on in (False, True):
            internals.set_syncs_buffers(ddp, on)
            assert internals.syncs_buffers(ddp) == internals.will_sync_buffers(ddp) == on
            model[0].num_batches_tracked.fill_(10 * rank)
            loss_at(ddp, 0, rank).backward()
            assert model[0].num_batches_tracked == (1 if on else 10 * rank + 1)
        with ddp.join(divide_by_initial_world_size=False):
            assert internals.under_join(ddp)
            with pytest.raises(ValueError, match="divide_by_initial_world_size"):
                internals.check_forward(ddp)

    on_ranks(run)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_the_group_on_which_ddp_reduces_its_map_of_used_parameters(options):
    class Spy(dist.ProcessGroup):
        def allreduce(self, tensors, *options):
            maps.append(tensors[0].tolist())
            return dist.group.WORLD.allreduce(tensors, *options)

    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "none", **options)
        train(ddp, optimizer, rank, range(3))
        internals.set_reducer_group(ddp, spy := Spy(rank, 2))
        train(ddp, optimizer, rank, range(3, 5))
        del spy
        return maps, internals.reduces_used_map(ddp)

    maps, expected = [], "find_unused_parameters" in options
    assert on_ranks(run) == [([[1] * 6] * 2 * expected, expected)] * 2


def test_fsdp2():
    def run(rank):
        model, events = mlp(), []
        assert not is_sharded(model)
        sharded = ShardedModel(fully_shard(model, mesh=hybrid_mesh(DEVICE.type, ranks_per_machine=1)))
        assert is_sharded(model)
        assert sharded.parameters.keys() == dict(model.named_parameters()).keys()
        assert (sharded.replicas.size(), sharded.shards.size()) == (2, 1)

        def gradient():
            model.zero_grad()
            loss_at(model, 0, rank).backward()
            return torch_compat.local_shard(model[0].weight.grad)

        sharded.take_over(lambda: events.append("before"), events.append, lambda: events.append("after"))
        local = gradient()
        sharded.give_back()
        mean = gradient()
        assert events == ["before", 0, "after"]
        return local, mean

    (first, mean), (second, _) = on_ranks(run)
    assert not torch.equal(first, second)
    torch.testing.assert_close(mean, (first + second) / 2)
