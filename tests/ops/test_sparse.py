import pytest
import torch

from gradcomp_lightning.ops import BlockTopKWire, Layout, Source, ThresholdWire, TopKWire, tiles
from gradcomp_lightning.ops.chunks import CHUNK
from tests.ops.cases import INPUTS, block_topk, decode, encode, topk, vector

SHAPES = [(2 * CHUNK + 77,), (), (31, 9), (CHUNK,), (31, 9)]


def keep_largest(x, count):
    order = x.abs().sort(descending=True, stable=True).indices[..., :count]
    return torch.zeros_like(x).scatter(-1, order, x.gather(-1, order))


def expected_topk(layout, x, counts):
    return torch.cat([keep_largest(part, k) for part, k in zip(x.split(layout.sizes), counts, strict=True)])


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("fraction", [0.001, 0.3, 1.0])
def test_topk_is_exact(kind, fraction, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", 8192)
    wire = topk(None, SHAPES, device, fraction)
    x = vector(wire.layout, kind)
    payload, _ = encode(wire, x)
    wire.check(payload)
    assert [len(part["values"]) for part in wire.split(payload)] == wire.counts
    assert torch.equal(decode(wire, payload), expected_topk(wire.layout, x, wire.counts))


@pytest.mark.parametrize("factor", [100, 1, 0.01])
@pytest.mark.parametrize("fraction", [0.07, 0.5])
def test_topk_is_exact_when_the_sample_misleads(factor, fraction, device):
    wire = topk(None, SHAPES, device, fraction)
    x = vector(wire.layout)
    x[wire.chunks.sample[0]] *= factor
    assert torch.equal(decode(wire, encode(wire, x)[0]), expected_topk(wire.layout, x, wire.counts))


def test_other_counts_and_split(device):
    layout = Layout(SHAPES, 1, device)
    wire, x, counts = TopKWire(layout, [400, 1, 1, 1, 1]), vector(layout), [20, 0, 279, 105, 0]
    payload = wire.encode(Source(x), counts=torch.tensor(counts, device=device))
    expected = expected_topk(layout, x, counts)
    assert torch.equal(decode(wire, payload), expected)
    for part, shape, count, values in zip(
        wire.split(payload), SHAPES, counts, expected.split(layout.sizes), strict=True
    ):
        alone = TopKWire(Layout([shape], 1, device), [count])
        alone.check(part)
        assert torch.equal(decode(alone, part), values)


@pytest.mark.parametrize(("bits", "low", "high"), [(16, 1e-4, 4e-3), (8, 1e-3, 1e-2), (4, 0.05, 0.15), (1, 0.05, 0.3)])
@pytest.mark.parametrize("per_block", [False, True])
def test_rounded_values(bits, low, high, per_block, device):
    make = (
        (lambda bits: block_topk(128, 2, bits, [(8192,)], device))
        if per_block
        else (lambda bits: topk(bits, [(8192,)], device))
    )
    exact, rounded = (decode(wire, encode(wire, vector(wire.layout))[0]) for wire in (make(None), make(bits)))
    assert torch.equal(exact != 0, rounded != 0)
    assert low < (rounded - exact).norm() / exact.norm() < high


def test_threshold(device):
    layout = Layout(SHAPES, 1, device)
    wire, x = ThresholdWire(layout), vector(layout, "few-values")
    thresholds = torch.tensor([2.0, 9.0, 0.0, 0.5, torch.inf], device=device)
    expected = x * (x.abs() >= thresholds.repeat_interleave(torch.tensor(layout.sizes, device=device)))
    payload = wire.encode_above(Source(x), thresholds)
    assert len(payload["values"]) == expected.count_nonzero()
    nothing = wire.encode_above(Source(x), thresholds + 100)
    assert len(nothing["values"]) == 0
    assert not decode(wire, nothing).any()
    assert torch.equal(decode(wire, nothing, payload), expected / 2)


@pytest.mark.parametrize(
    ("field", "place", "value", "message"),
    [
        ("indices", 0, -1, "out of range"),
        ("indices", -1, 279, "out of range"),
        ("indices", 1, 0, "repeat or are out of order"),
        ("counts", 0, 3, "counts do not match"),
        ("counts", -1, -1, "counts do not match"),
    ],
)
def test_check_rejects_damage(field, place, value, message, device):
    wire = topk(None, SHAPES, device)
    payload, _ = encode(wire, vector(wire.layout))
    payload[field][place] = value
    with pytest.raises(ValueError, match=message):
        wire.check(payload)


@pytest.mark.parametrize(("block", "count"), [(4, 1), (16, 1), (16, 16), (128, 2), (128, 9), (64, 40), (4096, 41)])
@pytest.mark.parametrize("kind", ["normal", "few-values", "mostly-zero"])
def test_block_topk_keeps_the_largest_of_each_block(block, count, kind, device):
    wire = block_topk(block, count, None, [(9000,), (3,)], device)
    x = vector(wire.layout, kind).half().float()  # Distinct magnitudes differ above the bits that are ignored.
    payload, _ = encode(wire, x)
    assert torch.equal(decode(wire, payload), keep_largest(x.view(-1, block), count).view(-1))


@pytest.mark.parametrize(
    ("block", "count", "bits", "align", "bits_per_pick"),
    [(16, 1, 2, 512, 6.5), (128, 1, 4, 4096, 11.5), (128, 2, None, 512, 39), (4096, 41, 16, 4096, 28.1)],
)
def test_block_topk_sizes(block, count, bits, align, bits_per_pick):
    wire = block_topk(block, count, bits, [(2**16,)], "cpu")
    size = sum(dtype.itemsize * length for dtype, length in wire.fields().values())
    assert wire.unit == align
    assert 8 * size / (2**16 // block * count) == pytest.approx(bits_per_pick, abs=0.01)


def test_block_topk_rejects_repeated_indices(device):
    wire = block_topk(16, 2, None, [(64,)], device)
    payload, _ = encode(wire, vector(wire.layout))
    with pytest.raises(ValueError, match="repeat"):
        wire.check({**payload, "indices": payload["indices"] * 0})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TopKWire(Layout([(9,)]), [10]), "one count per tensor"),
        (lambda: TopKWire(Layout([(9,)]), [1], 9), "1 to 8 bits"),
        (lambda: TopKWire(Layout([(9,)], 8), [1]), "without padding"),
        (lambda: TopKWire(Layout([(9,)]), [1], 4).split({}), "cannot be split"),
        (lambda: TopKWire(Layout([(9,)]), [1]).encode(Source(torch.ones(9)), counts=torch.tensor([2])), "add up to 1"),
        (lambda: BlockTopKWire.alignment(16, 17), "from 1 to the block size"),
        (lambda: BlockTopKWire(Layout([(9,)], 16), 16, 1), "aligned to 128"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
