"""The ranks of a machine divide the codec's work and state.

The fixture was written by `stored_runs`, in the last commit in which each rank held all of its machine's state.
"""

import math
import pathlib
import weakref
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from benchmarks.machines import SHAPES as MODELS
from benchmarks.machines import engines_of_a_machine
from gradcomp_lightning import CompressionMethod, hybrid_mesh, ops, register_compression, restore_rank_state
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import exchange_over, open_link
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo, Transaction, owners
from gradcomp_lightning.methods import Codec, Summed
from gradcomp_lightning.sync.checkpoint import mean_state, save_rank_state
from tests.models import SHAPES, Probe, deliver, gradients_at, residuals_of, tensors_of, wrap
from tests.ranks import DEVICE, FINAL_CHECKS, assert_identical, on_ranks, through_file
from tests.sync.test_exchanges import Lines, assert_agreed, assert_nothing_lost, config, rank_mean

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "machines-state-v2.pt"
TALL = [(2001, 32), (24, 20)]


def two_by_two(spec, shapes=SHAPES, **options):
    return wrap(Probe(shapes), config(spec, ranks_per_machine=2), **options)


def cutting_small_tensors():
    return mock.patch.object(owners, "_LARGE_ENTRIES", 10_000)


def mean_residuals(sync, shapes=SHAPES):
    return [rank_mean(torch.zeros(shape) + each) for shape, each in zip(shapes, residuals_of(sync), strict=True)]


@pytest.mark.parametrize("sharded", [False, True])
def test_eight_ranks_share_a_model_that_is_mostly_one_embedding(sharded):
    shapes = MODELS["268M, 63% embedding"][:33]
    [whole] = engines_of_a_machine(shapes, 1, False, divided=False)
    engines = list(engines_of_a_machine(shapes, 8, sharded))
    for engine in engines:
        work = sum(math.prod(shape) for group in engine.compressed for shape in group.codec_shapes.values())
        assert max(work, sum(map(torch.numel, engine.residuals.values()))) < sum(map(math.prod, shapes)) / 7.5
    ours = sum(engine.payload_bytes(name) for engine in engines[: 8 if sharded else 1] for name in whole.infos)
    assert ours == pytest.approx(sum(map(whole.payload_bytes, whole.infos)), rel=0.03)


def test_a_cut_tensor_loses_nothing_keeps_its_zeros_and_resumes_exactly():
    mask = (gradients_at(9, 0, TALL)[0] > 0) & (torch.arange(2001, device=DEVICE) % 500 > 0)[:, None]

    def masked(ddp, step, rank):
        first, second = gradients_at(step, rank, TALL)
        return deliver(ddp, [first * mask, second])

    def run(rank):
        for spec in ("powersgd:rank=2", "signsgd"):
            with cutting_small_tensors():
                (ddp, _, sync), (resumed, _, second), (dense, _, third) = (two_by_two(spec, TALL) for _ in range(3))
            assert len(sync.averager.engine.residuals["weights.0"]) in (1000, 1001)
            assert_nothing_lost(dense, third, range(2), TALL)
            masked(ddp, 0, rank)
            second.load_state_dict(through_file(sync.state_dict()))
            delivered = masked(ddp, 1, rank)
            assert_identical(masked(resumed, 1, rank), delivered)
            assert not delivered[0][~mask].any()
            assert not residuals_of(sync)[0][~mask.cpu()].any()

    on_ranks(run, 4)


@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_that_are_gathered_from_shards_give_what_pieces_of_the_whole_give(axis):
    shape, settings = (1101, 150), resolve_config("default")

    def run(rank):
        results = []
        for holds_shards in (False, True):
            exchange = Exchange()
            exchange.machine, exchange.holds_shards = Link.world(DEVICE), holds_shards
            tensors = [gradients_at(step, 0, [shape])[0].bfloat16().float() for step in range(2)]
            tensors = [each.chunk(4, axis)[rank].contiguous() for each in tensors] if holds_shards else tensors
            info = TensorInfo("0", tuple(tensors[0].shape), torch.float32, whole=shape, dim=axis)
            with cutting_small_tensors():
                engine = Engine([info], settings, DEVICE, exchange)
            assert sum(map(len, engine.divided[0].pieces)) == 2
            for tensor in tensors:
                transaction = Transaction(engine)
                transaction.submit({"0": tensor})
                transaction.finish()
            results.append([tensors[-1], engine.whole_residuals()["0"]])
        assert_identical(results[1], [whole.chunk(4, axis)[rank] for whole in results[0]])

    on_ranks(run, 4)


def test_each_ranks_own_state_or_their_mean_keeps_the_mean_residual_on_any_topology():
    def run(rank):
        with cutting_small_tensors():
            ddp, _, sync = two_by_two("default", shapes := [*TALL, (160, 144)])
        deliver(ddp, gradients_at(0, rank, shapes))
        expected, everyone = mean_residuals(sync, shapes), [None] * 4
        torch.distributed.all_gather_object(everyone, sync.state_dict())
        assert sum(each.numel() for each in sync.averager.engine.residuals.values()) < 0.65 * (64_032 + 23_520)
        for state in (everyone[rank], mean_state(everyone)):
            for per_machine in (1, 2):  # Neither cuts the first tensor.
                ddp, _, sync = wrap(Probe(shapes), config("default", ranks_per_machine=per_machine))
                sync.load_state_dict(state)
                sync.load_state_dict(through_file(sync.state_dict()))
                torch.testing.assert_close(mean_residuals(sync, shapes), expected)
                assert_nothing_lost(ddp, sync, [1], shapes)

    on_ranks(run, 4)


def test_a_methods_state_survives_another_number_of_ranks_in_a_machine(tmp_path):
    def run(rank):
        ddp, _, sync = two_by_two("ef21")
        delivered = deliver(ddp, gradients_at(0, rank))
        save_rank_state(sync.state_dict(), tmp_path, rank, 4)
        torch.distributed.barrier()
        assert_identical(tensors_of(restore_rank_state(tmp_path, into=sync)), tensors_of(sync.state_dict()))
        lines, (_, _, flat) = Lines(), wrap(Probe(SHAPES), config("ef21", ranks_per_machine=1))
        flat.load_state_dict(restore_rank_state(tmp_path, into=flat))
        assert "Dropped" not in lines.text
        assert_identical(tensors_of(flat.state_dict())["weights.0"]["estimate"], delivered[0].cpu())

    on_ranks(run, 4)


def test_a_lost_file_costs_only_its_own_ranks_residuals(tmp_path):
    def run(rank):
        ddp, _, sync = two_by_two("default")
        deliver(ddp, gradients_at(0, rank))
        before = residuals_of(sync)
        if rank:
            save_rank_state(sync.state_dict(), tmp_path, rank, 4)
        torch.distributed.barrier()
        sync.load_state_dict(restore_rank_state(tmp_path))
        assert any(torch.as_tensor(residual).any() for residual in before)
        assert_identical(residuals_of(sync), [residual * bool(rank) for residual in before])
        assert_nothing_lost(ddp, sync, [1])

    on_ranks(run, 4)


def stored_runs():
    """(model, sync) under DDP and under FSDP2."""
    sharded = fully_shard(Probe([(24, 16)]).to(DEVICE), mesh=hybrid_mesh(DEVICE.type, 2))
    ddp, _, sync = two_by_two("powersgd:rank=2;weights.1=ef21", [(24, 16), (8, 10)])
    return (ddp, sync), (sharded, register_compression(sharded, "powersgd:rank=2"))


def test_states_from_before_the_work_was_divided_open_whole():
    def run(rank):
        (ddp, sync), (_, of_shards) = stored_runs()
        stored, stored_shards, later = torch.load(FIXTURE, weights_only=True)[rank]
        lines = Lines()
        sync.load_state_dict(stored)
        of_shards.load_state_dict(stored_shards)
        assert not lines.text
        for name, kinds in tensors_of(of_shards.state_dict()).items():
            assert_identical(kinds["residual"], tensors_of(stored_shards)[name]["residual"])
        delivered = deliver(ddp, gradients_at(2, rank, [(24, 16), (8, 10)]))
        torch.testing.assert_close(delivered, later, check_device=False, atol=1e-4, rtol=0)

    on_ranks(run, 4)


def test_a_tensor_that_its_owner_never_uses_is_delivered_and_an_unused_one_keeps_its_residual():
    shapes = [(64, 64)] * 2

    def run(rank):
        ddp, _, sync = two_by_two("topk:k=0.25", shapes, find_unused_parameters=True)
        gradients, owned = gradients_at(0, 0, shapes), sync.averager.engine.residuals
        theirs = [None if f"weights.{index}" in owned else each for index, each in enumerate(gradients)]
        total = sum(torch.stack(deliver(ddp, theirs)) for _ in range(12))
        assert (total - 12 * torch.stack(gradients) / 2).norm() < 0.25 * total.norm()
        before = residuals_of(sync)[1]
        assert deliver(ddp, [gradients[0], None])[1] is None
        assert_identical(residuals_of(sync)[1], before)

    on_ranks(run, 4)


def test_machines_whose_shared_state_has_drifted_are_repaired():
    def run(rank):
        ddp, _, sync = two_by_two("ef21", shapes := [(32, 32)] * 2)
        for step in range(14):
            if (step, rank) == (3, 3):
                sync.averager.engine.shared_state(owned=True)[0].add_(1)
            delivered = deliver(ddp, gradients_at(step, rank, shapes))
        assert sync.drift.repairs == 1
        assert_agreed(delivered)

    on_ranks(run, 4)


class Chatty(Codec):
    """It takes more rounds for more rows and in odd steps, and sums in the memory of its result."""

    def __init__(self, shapes, context):
        self.layout = ops.Layout(shapes, device=context.device)

    def fields(self):
        return {"values": ops.Field(torch.bfloat16, self.layout.size)}

    def run(self, step):
        x = step.load().clone()
        ops.settle(step.source, torch.zeros_like(x))
        for _ in range(self.layout.shapes[0][0] + 2 * (int(step.number) % 2)):
            yield Summed("values", x[:1].clone())
        yield Summed("values", step.out.copy_(x))


@dataclass(frozen=True)
class ChattyMethod(CompressionMethod, name="chatty"):
    def codec(self, shapes, context):
        return Chatty(shapes, context)


def test_owners_may_differ_in_their_rounds_and_a_rank_that_has_joined_takes_part():
    shapes = [(1, 300), (3, 100), (5,)]

    def run(rank):
        ddp, _, _ = two_by_two("chatty;weights.2=none", shapes)
        FINAL_CHECKS.pop()  # It saves nothing.
        with ddp.join():
            return [deliver(ddp, gradients_at(step, rank, shapes)) for step in range(2 if rank == 1 else 3)]

    for step, delivered in enumerate(on_ranks(run, 4)[0]):
        given = [gradients_at(step, rank, shapes) for rank in range(4) if (step, rank) != (2, 1)]
        torch.testing.assert_close(delivered, [sum(same).cpu() / 4 for same in zip(*given, strict=True)])


def test_a_transaction_that_is_not_in_place_lets_go_of_its_tensors_and_gives_the_same():
    shapes, settings = [(160, 144), (150, 200), (3,)], resolve_config("default")
    infos = [TensorInfo(str(index), shape, torch.float32) for index, shape in enumerate(shapes)]

    def run(rank):
        for per_machine in (1, 2):
            link, results = open_link(Link.world(DEVICE).group, DEVICE, per_machine), []
            for in_place in (True, False):
                engine = Engine(infos, settings, DEVICE, exchange_over(link, settings, 2**40))
                tensors = dict(zip("012", gradients_at(0, rank, shapes), strict=True))
                first, transaction = weakref.ref(tensors["0"]), Transaction(engine, in_place=in_place)
                transaction.submit(tensors)
                assert (first() is not None) == in_place
                transaction.finish()
                results.append([[transaction.means[name] for name in "012"], engine.state()])
            assert_identical(*results)

    on_ranks(run, 4)
