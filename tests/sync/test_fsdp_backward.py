"""Every-step compression during FSDP2's backward pass, on whole matrices."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from benchmarks.machines import hidden_bytes
from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.engine import group
from gradcomp_lightning.sync.fsdp2 import internals
from tests.models import Probe, gradients_at, mlp, tensors_of, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks
from tests.sync.test_exchanges import assert_agreed
from tests.sync.test_fsdp import sharded, whole_weights


class Stack(nn.Module):
    """Its layers are registered in the opposite order of their use."""

    def __init__(self, depth, width=160):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width, device=DEVICE) for _ in range(depth))

    def forward(self, seed, again=False):
        """`again`: the last layer is also the first, so FSDP reduces it at both ends of the backward pass."""
        x = gradients_at(seed, 0, [(4, self.layers[0].in_features)])[0].requires_grad_()
        for layer in [*self.layers[:again], *reversed(self.layers)]:
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return x.float().square().mean()


def stack(mesh, spec, depth=3, **options):
    model = Stack(depth)
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh, **options)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    return model, optimizer, spec and register_compression(model, spec, optimizer)


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).backward()
    optimizer.step()


def small_groups():
    return mock.patch.object(group, "group_capacity", lambda *_: (20_000, 2**22))


@pytest.mark.parametrize("axis", [0, 1])
def test_shards_get_what_whole_matrices_get_for_the_same_bytes(axis):
    shapes = [(161 + axis, 144), (150, 200)]  # FSDP2 cuts only rows unevenly.

    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        model = fully_shard(Probe(shapes).to(DEVICE), mesh=mesh, shard_placement_fn=lambda _: Shard(axis))
        ours = model, torch.optim.SGD(model.parameters(), 1.0), register_compression(model, "default")
        whole = wrap(Probe(shapes), "default:ranks_per_machine=2", lambda weights: torch.optim.SGD(weights, 1.0))
        for index in range(3):
            for model, optimizer, sync in (ours, whole):
                sync.metrics()
                step(model, optimizer, gradients_at(index, rank, shapes))
        torch.testing.assert_close(whole_weights(ours[0]), weights_of(whole[0]), atol=1e-3, rtol=0)
        logs = [sync.metrics() for _, _, sync in (ours, whole)]
        for key in ("compression/bytes_sent", "compression/relative_error"):
            assert logs[0][key] == pytest.approx(logs[1][key], rel=0.02)

    on_ranks(run, 4)


def test_most_bytes_travel_during_backward_and_that_changes_no_result():
    def run(rank):
        mesh, results = hybrid_mesh(DEVICE.type, 2), []
        for stages in (1, 1024):
            with small_groups():
                model, optimizer, sync = stack(mesh, "default", depth=8)
            sync.link.stages = stages
            step(model, optimizer, rank)
            with hidden_bytes(model.layers) as share:
                step(model, optimizer, 4 + rank)
            results.append((share(), whole_weights(model)))
        (at_once, expected), (staged, weights) = results
        assert at_once == 0
        assert staged > 0.7
        assert_identical(weights, expected)

    on_ranks(run, 4)


def test_a_module_that_is_reduced_again_after_it_was_sent_loses_nothing():
    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 1)
        with small_groups():
            runs = stack(mesh, "none"), stack(mesh, None)
        for model, optimizer, _ in runs:
            for index, again in enumerate([False, False, True, True, False]):
                step(model, optimizer, 2 * index + rank, again)
        torch.testing.assert_close(whole_weights(runs[0][0]), whole_weights(runs[1][0]))

    on_ranks(run)


def test_a_module_that_only_one_replica_reused_at_first_is_awaited_by_both():
    def run(rank):
        with small_groups():
            model, optimizer, _ = stack(hybrid_mesh(DEVICE.type, 1), "none")
        for again in (rank == 1, True, False):
            step(model, optimizer, rank, again)
        return whole_weights(model)

    assert_identical(*on_ranks(run))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 itself does not recover")
def test_a_pass_that_an_error_cuts_short_leaves_no_trace():
    def fail(*_):
        raise torch.OutOfMemoryError

    def run(rank):
        mesh, results = hybrid_mesh(DEVICE.type, 2), []
        for fails in (False, True):
            with small_groups():
                model, optimizer, _ = stack(mesh, "topk:k=0.1", depth=4)
            step(model, optimizer, rank)
            if fails:  # The replicas get to different layers.
                loss = model(9)
                hook = model.layers[2 + rank // 2].register_forward_pre_hook(fail, prepend=True)
                with pytest.raises(torch.OutOfMemoryError):
                    loss.backward()
                hook.remove()
                model.reset_iter_state()
            step(model, optimizer, 4 + rank)
            results.append(whole_weights(model))
        assert_identical(*results)

    on_ranks(run, 4)


def needs(method):
    return pytest.mark.skipif(not hasattr(FSDPModule, method), reason=f"This torch has no {method}")


@pytest.mark.parametrize("public", [pytest.param(True, marks=needs("set_custom_all_reduce")), False])
def test_fsdps_own_switches_mixed_precision_and_the_users_hook_keep_working(public, monkeypatch):
    monkeypatch.setattr(internals, "_takes_custom_all_reduce", functools.partial(bool, public))

    def run(rank):
        mesh, seen = hybrid_mesh(DEVICE.type, 2), []
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        runs = [stack(mesh, None, mp_policy=policy) for _ in range(2)]
        runs[0][0].layers[0].set_all_reduce_hook(seen.append)
        with small_groups():
            sync = register_compression(runs[0][0], "none")
        for model, optimizer, _ in runs:
            for index, switch in enumerate([model.set_requires_gradient_sync, model.set_requires_all_reduce] * 2):
                optimizer.zero_grad()
                for last in (False, True):
                    switch(last)
                    model(8 * index + 4 * last + rank).backward()
            optimizer.step()
        assert sync.meter.steps == 4
        torch.testing.assert_close(whole_weights(runs[0][0]), whole_weights(runs[1][0]))
        sync.remove()
        for model, optimizer, _ in runs:
            step(model, optimizer, rank)
        torch.testing.assert_close(whole_weights(runs[0][0]), whole_weights(runs[1][0]))
        assert len(seen) == (5 if public else 7)  # The old way, a pass without the all-reduce runs the hook too.

    on_ranks(run, 4)


@needs("set_custom_all_reduce")
def test_a_divide_factor_gives_what_it_gives_under_plain_fsdp():
    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        runs = stack(mesh, "none", depth=1), stack(mesh, None, depth=1)
        for model, optimizer, _ in runs:
            model.layers[0].set_gradient_divide_factor(0.5)
            model.layers[0].set_force_sum_reduction_for_comms(True)
            step(model, optimizer, rank)
        torch.testing.assert_close(whole_weights(runs[0][0]), whole_weights(runs[1][0]))

    on_ranks(run, 4)


@needs("finalize_backward")
@pytest.mark.parametrize("spec", ["none", "default", "fast-link"])
def test_passes_that_are_finalized_by_hand_give_what_accumulation_gives(spec):
    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        (model, optimizer, sync), (reference, its_optimizer, its_sync) = (stack(mesh, spec, depth=2) for _ in range(2))
        model.set_manual_backward_finalization(True)
        for index in range(4):
            first, second = 8 * index + rank, 8 * index + 4 + rank
            model.set_requires_gradient_sync(index % 2 == 0)
            for seed in (first, second):
                model(seed).backward()
            model.set_requires_gradient_sync(True)
            if handle := model.finalize_backward(async_op=index > 1):
                handle.wait()
            with its_sync.no_sync():
                reference(first).backward()
            reference(second).backward()
            for each in (optimizer, its_optimizer):
                each.step()
                each.zero_grad()
        assert sync.meter.steps == 4
        for each in (sync, its_sync):
            each.synchronize()
        torch.testing.assert_close(whole_weights(model), whole_weights(reference), atol=1e-4, rtol=0)
        assert_agreed(whole_weights(model))

    on_ranks(run, 4)


@needs("set_custom_all_reduce")
@pytest.mark.parametrize("spec", ["none", "default"])
def test_fp32_gradients_of_bf16_weights_reach_a_replica_that_did_not_use_them(spec):
    class Branches(nn.Sequential):
        def forward(self, inputs, count):
            return sum(self[index](inputs).float().sum() for index in range(count))

    def gradients(rank, dtype):
        model = Branches(*(nn.Linear(160, 160, device=DEVICE, dtype=dtype) for _ in range(2)))
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float32
        register_compression(fully_shard(model, mesh=hybrid_mesh(DEVICE.type, 1)), spec)
        model(torch.arange(160, device=DEVICE, dtype=dtype) / 256, 1 + rank).backward()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    def run(rank):
        ours = gradients(rank, torch.bfloat16)
        torch.testing.assert_close(ours, gradients(rank, torch.float32))
        assert ours[-1].tolist() == pytest.approx([0.5] * 160, rel=0.01)

    on_ranks(run)


def test_a_gradient_that_is_thrown_away_leaves_no_trace_in_a_whole_matrix():
    shapes = [(160, 144)]

    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        results = []
        for factors in ([1, 1, 1], [1, 1e4, 1, 1]):
            model = fully_shard(Probe(shapes).to(DEVICE), mesh=mesh)
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            sync, seeds = register_compression(model, "default", optimizer), iter(range(3))
            for factor in factors:
                optimizer.zero_grad()
                (factor * model(gradients_at(next(seeds) if factor == 1 else 9, rank, shapes))).backward()
                if factor == 1:
                    optimizer.step()
            results.append(whole_weights(model))
        assert_identical(*results)
        return "q" in tensors_of(sync.state_dict())[f"weights.0 (shard {rank % 2} of 2)"]

    assert on_ranks(run, 4) in ([True, False] * 2, [False, True] * 2)


def test_a_shard_that_a_hook_masks_in_mid_run_stays_as_it_is():
    def run(rank):
        model, optimizer, _ = sharded(mlp(), hybrid_mesh(DEVICE.type, 2), "default")
        train(model, optimizer, rank, range(2))
        rows = (torch.arange(256, device=DEVICE) < 100)[:, None]
        model[2].unshard()
        model[2].weight.register_hook(lambda gradient: gradient * rows)
        model[2].reshard()
        before = model[2].weight.full_tensor()
        train(model, optimizer, rank, range(2, 5))
        moved = (model[2].weight.full_tensor() != before).any(1)
        assert moved[:100].float().mean() > 0.9
        assert not moved[100:].any()

    on_ranks(run, 4)


def test_a_torch_that_does_not_fit_is_refused_before_anything_is_changed():
    def run(rank):
        model, optimizer, _ = stack(hybrid_mesh(DEVICE.type, 1), None, depth=1)
        older = mock.patch.object(torch, "__version__", type(torch.__version__)("2.10.0"))
        with older, pytest.raises(RuntimeError, match=r"does not fit torch 2\.10\.0: it needs 2\.11"):
            register_compression(model)
        with mock.patch.dict(vars(state := model._get_fsdp_state())):
            del state._state_ctx
            with pytest.raises(RuntimeError, match="its FSDP2 lacks _state_ctx"):
                register_compression(model)
        step(model, optimizer, rank)
        return whole_weights(model)

    assert_identical(*on_ranks(run))
