"""The sharded exchange and the two levels, on real DDP."""

import logging
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.sync.checkpoint import mean_state
from tests.models import SHAPES, Probe, deliver, gradients_at, loss_at, mlp, residuals_of, train, weights_of, wrap
from tests.ranks import DEVICE, FINAL_CHECKS, assert_identical, on_ranks, through_file

CUT = ["default", "topk:k=0.05", "topk:k=0.1,bits=4", "topk:k=0.0625,block_size=16,bits=2", "signsgd", "natural"]
CUT += ["threshold", "layerwise", "bimodal"]
UNCUT = ["randomk", "everynth", "none"]
LAYOUTS = {
    "5 ranks": (5, {"exchange": "sharded"}),
    "2 machines of 2": (4, {"ranks_per_machine": 2}),
    "3 machines of 2": (6, {"ranks_per_machine": 2}),
}
layouts = pytest.mark.parametrize(("ranks", "settings"), LAYOUTS.values(), ids=LAYOUTS)


def config(spec, **settings):
    return resolve_config(spec).to_dict() | settings


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-3)


def rank_mean(tensor):
    total = torch.as_tensor(tensor).to(DEVICE, torch.float32, copy=True)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_agreed(tensors):
    own = torch.cat([tensor.flatten() for tensor in tensors])
    first = own.clone()
    dist.broadcast(first, 0)
    assert_identical(own, first)


def assert_nothing_lost(ddp, sync, steps, shapes=SHAPES, tolerance=1e-4):
    """Deliver `steps`, and check that this and the change of the mean residual add up to the mean of the gradients."""
    owed = [torch.as_tensor(residual).to(DEVICE).float() for residual in residuals_of(sync)]
    for step in steps:
        given = gradients_at(step, dist.get_rank(), shapes)
        delivered = deliver(ddp, given)
        assert_agreed(delivered)
        owed = [old + new - out for old, new, out in zip(owed, given, delivered, strict=True)]
    gaps = [old - torch.as_tensor(kept).to(DEVICE) for old, kept in zip(owed, residuals_of(sync), strict=True)]
    assert rank_mean(torch.cat([gap.flatten() for gap in gaps])).abs().max() < tolerance, sync.config


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.text = ""
        logging.getLogger("gradcomp_lightning").addHandler(self)

    def emit(self, record):
        self.text += record.getMessage()


@layouts
def test_replicas_agree_and_nothing_is_lost(ranks, settings):
    def run(rank):
        for spec in CUT + (UNCUT if ranks == 4 else []):
            ddp, _, sync = wrap(Probe(), config(spec, **settings))
            assert_nothing_lost(ddp, sync, range(3))
        for spec in ("quantization", "layerwise"):
            ddp, _, sync = wrap(Probe(), config(spec, residual_dtype="bf16", **settings))
            assert_nothing_lost(ddp, sync, range(3), tolerance=0.02 if spec == "quantization" else 0.05)
        # Fewer blocks than ranks, so some own no shard.
        ddp, _, sync = wrap(Probe([(200,)]), config("signsgd", **settings))
        assert_nothing_lost(ddp, sync, range(3), [(200,)])

    on_ranks(run, ranks)


@layouts
def test_an_overflow_and_a_resume_leave_no_trace(ranks, settings):
    def run(rank):
        for spec in ("default", "ef21", "threshold", "layerwise"):
            parts = wrap(mlp(), config(spec, **settings), adam)
            train(*parts[:2], rank, [0])
            saved = through_file([part.state_dict() for part in parts])
            train(*parts[:2], rank, [2, 3])

            scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
            resumed = ddp, optimizer, _ = wrap(mlp(seed=1), config(spec, **settings), adam, scaler, bucket_cap_mb=0.05)
            for part, state in zip(resumed, saved, strict=True):
                part.load_state_dict(state)
            for step in (1, 2, 3):
                optimizer.zero_grad()
                scaler.scale(loss_at(ddp, step, rank) * (torch.inf if (step, rank) == (1, 3) else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
            assert_identical(weights_of(ddp), weights_of(parts[0]))

    on_ranks(run, ranks)


@pytest.mark.parametrize(("ranks", "settings"), list(LAYOUTS.values())[:2], ids=list(LAYOUTS)[:2])
def test_local_steps_meet_and_resume_exactly(ranks, settings):
    def run(rank):
        first, second = (wrap(mlp(), config("fast-link", **settings)) for _ in range(2))
        train(*first[:2], rank, range(5))
        saved = through_file([part.state_dict() for part in first])
        train(*first[:2], rank, range(5, 8))
        first[2].synchronize()
        for part, state in zip(second, saved, strict=True):
            part.load_state_dict(state)
        train(*second[:2], rank, range(5, 8))
        second[2].synchronize()
        assert_agreed(weights_of(first[0]))
        assert_identical(weights_of(second[0]), weights_of(first[0]))

    on_ranks(run, ranks)


def test_sharded_signs_follow_the_two_stage_recursion():
    """Three ranks, and a block each; the last block is part padding."""
    size, steps = 2 * 128 + 40, 3

    def signs(x):
        return torch.cat([block.sign() * block.abs().mean().bfloat16().float() for block in x.split(128)])

    def run(rank):
        ddp, _, _ = wrap(Probe([(size,)]), "signsgd:exchange=sharded")
        return [deliver(ddp, gradients_at(step, rank, [(size,)]))[0] for step in range(steps)]

    owner = torch.arange(size) // 128 == torch.arange(3)[:, None]
    residuals = torch.zeros(3, size)
    for step, delivered in enumerate(on_ranks(run, 3)[0]):
        x = residuals + torch.stack([gradients_at(step, rank, [(size,)])[0].cpu() for rank in range(3)])
        sent = torch.where(owner, x, torch.stack([signs(own) for own in x]))
        mean = sent.mean(0)
        residuals = x - sent + 3 * owner * (mean - signs(mean))
        torch.testing.assert_close(delivered, signs(mean))


def test_sharded_top_k_delivers_the_largest_of_the_ranks_picks():
    """Each rank has its own 64 large entries in every shard. The way back holds 2.2 times that, in blocks of 64."""
    size = 4 * 6400

    def gradient(rank):
        return [((torch.arange(size, device=DEVICE) % 100 == rank) * (1.0 + rank))]

    delivered = on_ranks(lambda rank: deliver(wrap(Probe([(size,)]), "topk:k=0.01")[0], gradient(rank))[0], 4)[0]
    torch.testing.assert_close(delivered, sum(gradient(rank)[0].cpu() for rank in (1, 2, 3)) / 4, atol=0.01, rtol=0)


def test_two_levels_are_two_ranks_with_each_machines_mean():
    specs = ["default", "topk:k=0.05", "signsgd:majority_vote=true", "sketching", "ef21"]

    def run(rank, starts=({},) * 5):
        os.environ["GROUP_RANK"] = str(rank % 2)  # A machine's ranks need not be consecutive.
        ranks = [rank] if dist.get_world_size() == 4 else [rank, rank + 2]
        gradients = [sum(same) / len(ranks) for same in zip(*(gradients_at(0, r) for r in ranks), strict=True)]
        # A sketch mixes the tensors that one rank owns, and so it is compared on a single one.
        wrapped = [wrap(Probe([(640, 144)] if spec == "sketching" else SHAPES), spec) for spec in specs]
        for (_, _, sync), start in zip(wrapped, starts, strict=True):
            sync.load_state_dict(start)  # It has low rank's random first guess.
        starts, tall = [sync.state_dict() for _, _, sync in wrapped], [gradients[0].repeat(4, 1)]
        results = [deliver(ddp, gradients if len(ddp.module.weights) > 1 else tall) for ddp, _, _ in wrapped]
        return results, [sync.metrics() for _, _, sync in wrapped], starts

    two, expected_logs, starts = on_ranks(run, 2)[1]
    four, logs, _ = on_ranks(lambda rank: run(rank, starts), 4)[3]
    torch.testing.assert_close(four, two)
    for log, expected in zip(logs, expected_logs, strict=True):
        assert log["compression/bytes_sent"] == pytest.approx(expected["compression/bytes_sent"] / 2, rel=0.02)
        assert log["compression/ratio"] == pytest.approx(1.5 * expected["compression/ratio"], rel=0.02)
        assert log["compression/relative_error"] == pytest.approx(expected["compression/relative_error"], rel=1e-3)


def test_state_from_another_topology_loses_nothing():
    def run(rank):
        ddp, _, sync = wrap(Probe(), "default")
        deliver(ddp, gradients_at(0, rank))
        everyone = [None] * 4
        dist.all_gather_object(everyone, sync.state_dict())
        for state in (everyone[rank], mean_state(everyone)):
            ddp, _, sync = wrap(Probe(), "default:ranks_per_machine=2")
            sync.load_state_dict(state)
            assert residuals_of(sync)[0].any()
            assert_nothing_lost(ddp, sync, [1, 2])

        # EF21 keeps its own per-rank state. On a constant gradient it must still reach the exact mean.
        ddp, _, sync = wrap(Probe(), "ef21:compression_ratio=0.5,momentum=0")
        deliver(ddp, gradients_at(0, rank))
        state = sync.state_dict()
        ddp, _, sync = wrap(Probe(), "ef21:compression_ratio=0.5,momentum=0,ranks_per_machine=2")
        sync.load_state_dict(state)
        delivered = [deliver(ddp, gradients_at(1, rank))[0] for _ in range(4)]
        torch.testing.assert_close(delivered[-1], rank_mean(gradients_at(1, rank)[0]), atol=1e-4, rtol=0)

    on_ranks(run, 4)


@pytest.mark.parametrize(("ranks", "settings"), [(4, {}), LAYOUTS["3 machines of 2"]])
def test_unused_rows_of_a_large_table_stay_zero(ranks, settings):
    def run(rank):
        ddp, _, _ = wrap(nn.Embedding(140_000, 2), config("signsgd", **settings))
        ddp(torch.tensor([rank * 20_001], device=DEVICE)).sum().backward()
        assert ddp.module.weight.grad.any(1).nonzero()[:, 0].tolist() == [r * 20_001 for r in range(ranks)]

    on_ranks(run, ranks)


def test_costly_and_impossible_layouts_are_named():
    def run(rank):
        lines = Lines()
        with pytest.raises(ValueError, match="ranks_per_machine=3 must divide the number of ranks, 5"):
            wrap(Probe(), "default:ranks_per_machine=3")
        os.environ["NODE_RANK"] = str(rank // 2)
        deliver(wrap(Probe(), "topk:k=0.4")[0], gradients_at(0, rank))
        before = lines.text
        deliver(wrap(Probe(), "topk:k=0.4,exchange=gather")[0], gradients_at(0, rank))
        FINAL_CHECKS.pop()  # That one is meant to save nothing.
        return before, lines.text

    before, after = on_ranks(run, 5)[0]
    assert "unequal numbers of ranks" in before
    assert "more bytes than plain DDP" not in before
    assert "more bytes than plain DDP" in after
