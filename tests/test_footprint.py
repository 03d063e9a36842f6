"""The counter of memory on meta tensors."""

import math
import resource

import pytest
import torch

from benchmarks import footprint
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
