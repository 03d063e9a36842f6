"""Logged bytes against the counter of a private loopback interface."""

import ctypes
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

from benchmarks import link
from tests.models import SPECS, Probe, deliver, gradients_at, wrap
from tests.ranks import DEVICE, on_ranks

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu" or not shutil.which("ip"), reason="needs gloo and iproute2")
CLONE_NEWNET = 0x40000000
SHAPES = [(512, 512), (1001,)]
# TCP's and gloo's headers and acknowledgements per rank and step, at three ranks, barriers included.
HEADERS = 12_000


def count(specs, ranks):
    """For each spec, the bytes of one step per rank: on the interface, and as logged. None without a namespace."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return None
    link.bring_up(None, ranks)

    def step(ddp, sync, gradients):
        dist.barrier()
        before = link.bytes_sent()
        dist.barrier()
        deliver(ddp, gradients)
        dist.barrier()
        return (link.bytes_sent() - before) / ranks, sync.metrics()["compression/bytes_sent"]

    def run(rank):
        counts = {}
        for spec in specs:
            ddp, _, sync = wrap(Probe(SHAPES), spec)
            gradients = gradients_at(0, rank, SHAPES)
            deliver(ddp, gradients)
            sync.metrics()
            # TCP's retransmissions only ever add bytes, so the quietest step counts.
            counts[spec] = min((step(ddp, sync, gradients) for _ in range(3)), key=lambda pair: pair[0] - pair[1])
        return counts

    return on_ranks(run, ranks)[0]


def count_in_private(specs, ranks):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(count, specs, ranks).result() or pytest.skip("network namespaces are not allowed here")


def test_logged_bytes_agree_with_the_interface():
    for spec, (counted, logged) in count_in_private(SPECS, 3).items():
        assert logged <= counted <= 1.02 * logged + HEADERS, spec


def test_traffic_stays_flat_from_two_ranks_to_eight():
    specs = ["default", "topk:k=0.05", "quantization", "signsgd"]
    two, eight = (count_in_private(specs, ranks) for ranks in (2, 8))
    for spec in specs:
        assert eight[spec][1] < 2.05 * two[spec][1], spec
        assert eight[spec][0] <= 1.02 * eight[spec][1] + 4 * HEADERS, spec
