"""`threshold`, `layerwise` and `bimodal` in shards, on many ranks that take turns in one process."""

import pytest
import torch

from gradcomp_lightning.comm.exchange import LinkExchange
from gradcomp_lightning.comm.link import Link, ring_bytes
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, TensorInfo, Transaction
from gradcomp_lightning.methods.interleaved import InterleavedShards
from gradcomp_lightning.ops import Layout
from tests.ranks import DEVICE, assert_identical

SHAPES = [(256, 256), (77,), (256, 256)]
DENSE_BYTES = 4 * sum(torch.Size(shape).numel() for shape in SHAPES)


class Lockstep(Link):
    """Each transfer is complete once every rank has started it. `mail` holds the ranks' rows, by transfer."""

    def __init__(self, rank, ranks, mail):
        super().__init__(torch.distributed.ProcessGroup(rank, ranks), DEVICE)
        self.mail, self.transfers = mail, 0

    def _post(self, rows):
        posted, self.transfers = self.mail.setdefault(self.transfers, []), self.transfers + 1
        posted.append(rows.clone())
        yield self
        return posted

    def _send(self, rows):
        self._count((self.size - 1) * rows[0].nbytes)
        return torch.stack([each[self.rank] for each in (yield from self._post(rows))])

    def wait(self):
        pass


class Ranks:
    def __init__(self, spec, ranks, shapes=SHAPES):
        config, self.mail = resolve_config(spec), {}
        infos = [TensorInfo(str(index), shape, torch.float32) for index, shape in enumerate(shapes)]
        links = [Lockstep(rank, ranks, self.mail) for rank in range(ranks)]
        self.engines = [Engine(infos, config, DEVICE, LinkExchange(link, config.exchange)) for link in links]

    def step(self, gradients):
        """What is delivered, given a list of gradients for each rank. It also checks the first two invariants."""
        owed = self.mean_residual() + torch.stack([flat(each) for each in gradients]).mean(0)
        tensors = [{str(index): tensor.clone() for index, tensor in enumerate(each)} for each in gradients]
        steps = [Transaction(engine) for engine in self.engines]
        for step, given in zip(steps, tensors, strict=True):
            step.submit(given)
            step.start_status_gather()
        for action in [Transaction.advance] * 6 + [Transaction.finish]:
            for step in steps:
                action(step)
        first, *others = (list(each.values()) for each in tensors)
        assert_identical(others, [first] * len(others))
        torch.testing.assert_close(flat(first) + self.mean_residual(), owed, atol=1e-5 * owed.abs().max(), rtol=0)
        return first

    def mean_residual(self):
        each = [flat([engine.residuals[name] for name in engine.infos]) for engine in self.engines]
        return torch.stack(each).mean(0)

    @property
    def bytes_sent(self):
        return self.engines[0].meter.sent_bytes / int(self.engines[0].steps)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def noise(ranks, seed=0, scales=(1, 1, 1), shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [
        [
            (scale * torch.randn(shape, generator=generator)).to(DEVICE)
            for scale, shape in zip(scales, shapes, strict=False)
        ]
        for _ in range(ranks)
    ]


@pytest.mark.parametrize("spec", ["threshold", "threshold:threshold=2", "layerwise", "bimodal"])
def test_traffic_stays_flat_where_a_gather_sends_more_than_plain_ddp(spec):
    """One layer has all the large entries, and they are in every 32nd column."""
    sent = {}
    for count in (2, 32):
        ranks, gradients = Ranks(spec, count), noise(count)
        for each in gradients:
            each[0][:, ::32] *= 100
            each[2] /= 100
        ranks.step(gradients)
        sent[count] = ranks.bytes_sent
    assert sent[32] < 2.9 * sent[2] < ring_bytes(DENSE_BYTES, 32)


def test_layerwise_gives_a_layer_its_share_on_the_way_back_too():
    small, _, large = Ranks("layerwise", 8).step(noise(8, scales=(1, 1, 16)))
    assert large.count_nonzero() / small.count_nonzero() == pytest.approx(16**0.5, rel=0.05)


@pytest.mark.parametrize("spec", ["threshold", "layerwise"])
def test_no_layer_falls_further_behind_a_steady_gradient_than_with_a_gather(spec):
    behind, signal = {}, noise(1, seed=99, scales=(1e-3, 1, 1))[0]
    for exchange in ("gather", "sharded"):
        ranks = Ranks(f"{spec}:exchange={exchange}", 4)
        for _ in range(25):
            ranks.step([signal] * 4)
        behind[exchange] = torch.stack([part.norm() for part in ranks.mean_residual().split([2**16, 77, 2**16])])
    assert (behind["sharded"] < 1.15 * behind["gather"])[::2].all()


def test_a_list_that_crowds_one_shard_loses_nothing():
    shards = InterleavedShards(Layout([(2**16,)], device=DEVICE), 1, 4)
    crowded = torch.zeros(2**16, device=DEVICE)
    shards.put_own(crowded, (torch.arange(2**14, device=DEVICE) % 8 == 0).float())
    ranks = Ranks("threshold:threshold=0.5", 4, [(2**16,)])
    (delivered,) = ranks.step([[crowded]] * 4)
    assert 0.2 < delivered.sum() / crowded.sum() < 0.6


@pytest.mark.parametrize("spec", ["threshold:threshold=0", "threshold:threshold=0.01"])
def test_a_list_that_would_cost_more_than_an_all_reduce_goes_dense(spec):
    ranks, gradients = Ranks(spec, 6), noise(6)
    if spec.endswith("=0"):
        gradients = [[tensor * (tensor > 0.5) for tensor in each] for each in gradients]
    delivered = ranks.step(gradients)
    torch.testing.assert_close(flat(delivered), torch.stack(list(map(flat, gradients))).mean(0), atol=0.01, rtol=0)
    assert ranks.bytes_sent < 1.001 * ring_bytes(DENSE_BYTES, 6)


@pytest.mark.parametrize("spec", ["threshold:exchange=sharded", "layerwise:exchange=sharded"])
@pytest.mark.parametrize(("count", "shapes"), [(2, [(33,)]), (7, [(40,), (3, 11)]), (37, [(35,), (34,), (100,)])])
def test_tiny_tensors_and_zeros(spec, count, shapes):
    ranks = Ranks(spec, count, shapes)
    assert not flat(ranks.step(noise(count, scales=(0, 0, 0), shapes=shapes))).any()
    for seed in range(2):
        ranks.step(noise(count, seed, shapes=shapes))
