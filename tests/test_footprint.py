"""The counter of memory on meta tensors."""

import math
import resource

import pytest
import torch

from benchmarks import footprint
from gradcomp_lightning.cli.model_outline import Outline
from gradcomp_lightning.comm.echo import EchoLink
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.tuning.memory import extra_memory, lacks_room
from tests.ranks import DEVICE, on_ranks

SHAPES = [(2048, 1024), (1024,)] * 12
COPY = 4 * sum(map(math.prod, SHAPES))


def test_live_bytes_follow_storages_and_not_views():
    earlier = torch.zeros(1000, device=DEVICE)
    with footprint.LiveBytes() as counter:
        earlier.add_(1).view(10, 100).mul_(2)
        assert counter.peak[DEVICE.type] == 0
        view = (earlier + 1)[:10]
        assert counter.live[DEVICE.type] == 4000
        view.untyped_storage().resize_(0)
        assert counter.live[DEVICE.type] == 0
        view.untyped_storage().resize_(6000)
        del view
    assert (counter.live[DEVICE.type], counter.peak[DEVICE.type]) == (0, 6000)


@pytest.mark.parametrize(
    ("spec", "copies"),
    [("signsgd", 1), ("signsgd:error_feedback=false", 0), ("none", 0)],
)
def test_what_is_held_is_the_residual_and_one_group(spec, copies):
    counted = footprint.count(SHAPES * 8, spec)
    assert copies <= counted.held / (8 * COPY) < copies + 0.2
    assert counted.device >= counted.held


def test_host_memory_is_counted_but_not_touched():
    def park(_):
        on_device = torch.empty(2**28, device="meta")
        parked = torch.zeros(2**28, pin_memory=True).copy_(on_device, non_blocking=True)
        return parked, parked.clone().to("meta"), on_device.to("cpu")

    def run(_):
        footprint.count([(4, 4)], "none")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return footprint.count([(4, 4)], "none", then=park), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    ((counted, kibibytes),) = on_ranks(run, 1)
    assert (counted.device // 2**30, counted.host // 2**30) == (2, 2)
    assert kibibytes < 2**17


@pytest.mark.parametrize(
    ("spec", "replicas", "shards"),
    [
        *((spec, 1, 1) for spec in ("default", "ef21", "topk:residual_dtype=bf16", "fast-link")),
        ("default", 4, 1),
        ("default", 1, 4),
        ("fast-link:sync_delay=2", 2, 1),
        ("slow-link:offload=true", 1, 2),
    ],
)
def test_the_formula_is_a_little_above_the_count(spec, replicas, shards):
    shapes = [(16384, 4096), *[(4096, 4096), (8192, 4096), (4096,)] * 18]
    rank = Outline.of(shapes, torch.float32).shard(shards)
    counted = footprint.count(shapes, spec, ranks_per_machine=replicas, shards=shards)
    predicted, copy = extra_memory(resolve_config(spec), rank.infos, replicas, shards), rank.nbytes
    assert counted.device <= predicted.device <= 1.15 * counted.device + 0.05 * copy
    assert predicted.held == pytest.approx(counted.held, rel=0.1, abs=0.03 * copy)
    assert predicted.host == pytest.approx(counted.host, rel=0.1, abs=0.01 * copy)


@pytest.mark.parametrize(("free_copies", "lacks"), [(0.3, True), (5, False)])
def test_a_card_lacks_room_by_its_peak_and_what_is_free(free_copies, lacks, monkeypatch):
    infos, copy = [TensorInfo(str(index), (4096, 4096), torch.float32) for index in range(64)], 2**32
    for name in ("max_memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 7 * copy)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_copies * copy, 0))
    configs = resolve_config("slow-link"), resolve_config("default")
    assert lacks_room(*configs, infos, EchoLink(2, torch.device("cuda"))) == lacks
    assert not lacks_room(*configs, infos, EchoLink(2, torch.device("cpu")))
