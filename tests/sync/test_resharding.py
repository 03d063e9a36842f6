"""Resuming a sharded run from a distributed checkpoint and rank files, on the same mesh and on others."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import register_compression, restore_rank_state
from gradcomp_lightning.sync.checkpoint import rank_file_name, save_rank_state
from gradcomp_lightning.sync.sharding import split_key
from tests.ranks import assert_identical, on_ranks
from tests.sharded import Awkward, adamw, sharded, train, whole
from tests.sync.test_exchanges import Lines, assert_agreed

NAME = "block.0.weight"


def save(model, optimizer, sync, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    save_rank_state(sync.state_dict(), folder, dist.get_rank(), dist.get_world_size())
    dist.barrier()


def load(model, optimizer, sync, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    sync.load_state_dict(restore_rank_state(folder, into=sync))


def build(spec, shards, seed):
    """No `shards`: DDP."""
    if shards:
        return sharded(spec, shards, seed)
    ddp = DistributedDataParallel(Awkward(seed))
    optimizer = adamw(ddp)
    return ddp, optimizer, register_compression(ddp, spec, optimizer)


def mean_over_replicas(sync, shards):
    """One matrix's residual, and under local steps its local weights and Adam's second moment."""

    def entry(table):
        return next(value for key, value in table.items() if split_key(key)[0] in (NAME, 1))

    state = sync.state_dict()
    tensors = [entry(state["tensors"])["state"]["residual"]]
    if "local" in state:
        tensors += [entry(state["local"]["weights"])["own"]]
        tensors += [entry(state["own"]["optimizers"]["0"]["state"])["exp_avg_sq"]]
    ranks, shards = [None] * dist.get_world_size(), shards or 1
    dist.all_gather_object(ranks, torch.stack(tensors))
    return torch.stack([torch.cat(ranks[first : first + shards], 1) for first in range(0, len(ranks), shards)]).mean(0)


@pytest.mark.parametrize("consolidates", [False, True])
def test_a_resume_in_mid_round_is_exact(consolidates, tmp_path):
    def run(rank):
        model, optimizer, sync = sharded("slow-link")
        train(model, optimizer, range(8))
        if consolidates:
            sync.consolidate()
        save(model, optimizer, sync, tmp_path)
        resumed = sharded("slow-link", seed=1)
        load(*resumed, tmp_path)
        assert_identical(whole(resumed[0].state_dict()), whole(model.state_dict()))
        for each, stepper, each_sync in ((model, optimizer, sync), resumed):
            train(each, stepper, range(8, 15))
            each_sync.synchronize()
        assert_identical(whole(resumed[0].state_dict()), whole(model.state_dict()))

    on_ranks(run, 4)


@pytest.mark.parametrize(
    "spec", ["slow-link", pytest.param("slow-link:residual_dtype=fp32", marks=pytest.mark.slow), "default"]
)
def test_the_mean_state_survives_other_numbers_of_shards_and_replicas(spec, tmp_path):
    def follow(layouts, first):
        """Each run goes on from the one before, and returns the mean state at its start and its end."""

        def run(rank):
            means = []
            for number, shards in enumerate(layouts, first):
                model, optimizer, sync = build(spec, shards, seed=number)
                if number:
                    load(model, optimizer, sync, tmp_path / str(number - 1))
                    means.append(mean_over_replicas(sync, shards))
                train(model, optimizer, range(8 * number, 8 * number + 8))
                assert_agreed(list(whole(model.state_dict()).values()))
                save(model, optimizer, sync, tmp_path / str(number))
                means.append(mean_over_replicas(sync, shards))
            return means

        return run

    means = on_ranks(follow([None, 2], 0), 4)[0] + on_ranks(follow([3, 2], 2), 6)[0] + on_ranks(follow([None], 4))[0]
    assert len(means) == 9
    for saved, loaded in zip(means[::2], means[1::2], strict=False):
        if spec == "slow-link":  # Its residuals are in bf16, where two replicas' may cancel by chance.
            assert (saved[0] == 0).sum(1).max() <= 1
            saved[0] = saved[0].bfloat16()
        else:
            assert saved[0].abs().min() > 0
        torch.testing.assert_close(loaded, saved)


def test_after_a_lost_file_no_step_mixes_two_replicas_moments(tmp_path):
    """A replica has a second moment of zero for an entry that only the other has had a gradient for."""

    def run(rank):
        lines, (model, optimizer, sync) = Lines(), sharded("slow-link")
        train(model, optimizer, [0])
        optimizer.state[model.head.weight]["exp_avg_sq"].zero_()  # What the checkpoint may take from the other replica.
        save(model, optimizer, sync, tmp_path)
        (tmp_path / rank_file_name(3, 4)).unlink(missing_ok=True)
        dist.barrier()
        model, optimizer, sync = sharded("slow-link", seed=1)
        load(model, optimizer, sync, tmp_path)
        before = model.head.weight.full_tensor().detach().clone()
        model(torch.zeros(1, dtype=torch.long, device=before.device)).mul(0).backward()
        optimizer.step()
        assert (model.head.weight.full_tensor() - before).abs().max() < 0.05
        train(model, optimizer, range(1, 8))
        assert_agreed(list(whole(model.state_dict()).values()))
        return lines.text

    assert "not exact" in on_ranks(run, 4)[0]
