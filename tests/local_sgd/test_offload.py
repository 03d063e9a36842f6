"""Where the state lives changes no result, and neither does the size of the pieces that are worked on."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.local_sgd import offload, rounds
from gradcomp_lightning.torch_compat import local_data
from tests.models import loss_at, mlp, train, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(offload, "SMALLEST_OFFLOADED", 1000)
    monkeypatch.setattr(offload, "_SMALLEST_TILE", 20_000)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 3e-3, weight_decay=0.1)


def copies(tensors):
    return [local_data(tensor).to("cpu", copy=True) for tensor in tensors]


def eventful_run(build, specs, rank):
    """All that a user sees of a run that writes, evaluates, and resumes in mid-round under the second spec."""
    model, optimizer, sync = build(specs[0])
    train(model, optimizer, rank, range(8))
    with torch.no_grad():
        local_data(next(model.parameters())).mul_(0.5 + rank // 2 / 4)
    train(model, optimizer, rank, range(8, 16))
    seen = [copies(model.state_dict().values())]
    sync.consolidate()
    with torch.no_grad():
        seen.append(loss_at(model.eval(), 99, 0))
    train(model.train(), optimizer, rank, range(16, 19))

    states = model.state_dict(), optimizer.state_dict(), through_file(sync.state_dict())
    model, optimizer, sync = build(specs[1])
    for owner, state in zip((model, optimizer, sync), states, strict=True):
        owner.load_state_dict(state)
    train(model, optimizer, rank, range(19, 27))
    seen.append(copies(model.parameters()))
    sync.synchronize()
    return [*seen, copies(model.parameters())]


def assert_offload_changes_nothing(build, spec, ranks):
    def run(rank):
        with_offload = f"{spec},offload=true"
        expected = eventful_run(build, [spec, spec], rank)
        assert_identical(eventful_run(build, [with_offload, with_offload], rank), expected)
        assert_identical(eventful_run(build, [with_offload, spec], rank), expected)

    on_ranks(run, ranks)


@pytest.mark.parametrize(
    ("spec", "dtype", "ranks"),
    [
        ("slow-link:seed=0", torch.float32, 2),
        ("slow-link:sync_delay=2", torch.bfloat16, 3),
        ("very-slow-link:ranks_per_machine=2", torch.float32, 4),
        ("default:local_steps=4,outer_momentum=0.5", torch.float32, 2),
    ],
)
def test_offload_changes_no_bit_under_ddp(spec, dtype, ranks):
    assert_offload_changes_nothing(lambda spec: wrap(mlp().to(dtype), spec, adamw), spec, ranks)


def test_offload_changes_no_bit_under_fsdp2():
    def build(spec):
        model = fully_shard(mlp().to(DEVICE), mesh=hybrid_mesh(DEVICE.type, 2))
        optimizer = adamw(model.parameters())
        return model, optimizer, register_compression(model, spec, optimizer)

    assert_offload_changes_nothing(build, "fast-link:seed=0", 4)


def test_between_steps_the_large_state_is_on_the_host():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link:offload=true,sync_delay=3", adamw)
        train(ddp, optimizer, rank, range(9))
        model, fragments = sync.averager.model, sync.averager.fragments
        state = [*model.weights.values(), *ddp.state_dict().values()]
        for fragment in fragments:
            state += [*fragment.pseudo_grads, *fragment.engine.residuals.values()]
        assert any(fragment.pseudo_grads for fragment in fragments)
        assert all(model.store.is_offloaded(tensor) and tensor.is_cpu for tensor in state if tensor.numel() >= 1000)

    on_ranks(run)


def test_the_host_does_not_wait_for_the_copies_in_a_step():
    def run(rank):
        ddp, optimizer, _ = wrap(mlp(), "slow-link:offload=true", adamw)
        train(ddp, optimizer, rank, range(12))
        with mock.patch.object(offload.HostStore, "wait") as wait:
            train(ddp, optimizer, rank, range(12, 30))
        return wait.call_count

    assert on_ranks(run) == [0, 0]


def test_pieces_give_what_whole_fragments_give():
    def run(rank):
        results = []
        for rounds._SMALLEST_PIECE in (2**23, 1):
            ddp, optimizer, sync = wrap(mlp(), "fast-link", adamw)
            train(ddp, optimizer, rank, range(10))
            sync.synchronize()
            results.append((len(sync.averager.fragments), copies(ddp.parameters())))
        (few, expected), (many, actual) = results
        assert few < many
        torch.testing.assert_close(actual, expected)

    on_ranks(run)
