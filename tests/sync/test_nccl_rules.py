"""Rules that NCCL has and gloo lacks, checked on what we ask of gloo."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradcomp_lightning.comm import link
from tests.models import mlp, train, weights_of, wrap
from tests.ranks import assert_identical, on_ranks


@pytest.mark.parametrize("obstacle", ["a bound device", "a rank in one more group"])
def test_a_subgroup_splits_into_machines_without_the_other_ranks(obstacle):
    def run(rank):
        group, world = dist.new_group([1, 2, 3, 4]), dist.group.WORLD
        if obstacle == "a rank in one more group":
            dist.new_group([0, 1])
        if rank == 0:
            return None
        world.bound_device_id = bound = torch.device("cuda", 0) if obstacle == "a bound device" else None
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", return_value=None) as split_the_world:
            ddp, optimizer, _ = wrap(mlp(), "default:ranks_per_machine=2", process_group=group)
        assert not split_the_world.called
        assert world.bound_device_id == bound
        world.bound_device_id = None
        train(ddp, optimizer, rank, range(2))
        return weights_of(ddp)

    _, first, *others = on_ranks(run, 5, timeout=20)
    assert_identical(others, [first] * 3)


@pytest.mark.parametrize("spec", ["default", "fast-link"])
def test_all_ranks_use_their_communicators_in_one_order(spec, monkeypatch):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), f"{spec}:ranks_per_machine=2", bucket_cap_mb=0.05)
        calls = mock.Mock()
        for module, name in [
            *((dist, name) for name in ("all_reduce", "reduce", "broadcast", "all_to_all_single")),
            (link, "_all_gather"),
            (link, "_reduce_scatter"),
        ]:
            getattr(calls, name).side_effect = getattr(module, name)
            monkeypatch.setattr(module, name, getattr(calls, name))
        train(ddp, optimizer, rank, range(12))
        sync.synchronize()
        kinds = {sync.link.inside.group: "inside", sync.link.between.group: "between"}
        return [(name, kinds.get(options["group"], "all")) for name, _, options in calls.mock_calls]

    calls = on_ranks(run, 4)
    assert {kind for _, kind in calls[0]} == {"inside", "between", "all"}
    assert calls[2:] == calls[:2]
    # The ranks of a machine own different tensors, and send those over communicators that they do not share.
    first, second = ([call for call in each if call[1] != "between"] for each in calls[:2])
    assert first == second


@pytest.mark.parametrize("occasion", ["repair", "average"])
def test_a_whole_model_is_never_queued_at_once(occasion, monkeypatch):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "fast-link" if occasion == "average" else "default")
        train(ddp, optimizer, rank, range(3))
        with torch.no_grad():
            for parameter in ddp.parameters():
                parameter.fill_(2 + rank)
        queued = [0]

        def queue(collective):
            def call(tensor, *args, **options):
                queued[-1] += tensor.nbytes
                collective(tensor, *args, **options)

            return call

        for name in ("broadcast", "all_reduce"):
            monkeypatch.setattr(dist, name, queue(getattr(dist, name)))
        monkeypatch.setattr(link, "_PIECE_BYTES", 10_000)
        monkeypatch.setattr(link, "wait_for", lambda _: queued.append(0))
        if occasion == "average":
            sync.synchronize()
        else:
            sync.drift.repair(sync.averager, [])
            sync.drift.before_update()
        # Two flags of a byte for each of the six parameters may come first.
        assert max(queued) - 12 <= 10_000 < sum(queued) / 25
        return torch.cat([weight.flatten() for weight in weights_of(ddp)]).unique().tolist()

    assert on_ranks(run) == [[2.5 if occasion == "average" else 2.0]] * 2
