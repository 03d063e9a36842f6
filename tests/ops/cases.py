"""The wires and inputs that the op tests share."""

import math
from functools import partial

import torch

from gradcomp_lightning.ops import (
    BinnedWire,
    BlockTopKWire,
    Grid,
    Layout,
    QuantizedWire,
    Source,
    ThresholdWire,
    TopKWire,
    round_up,
)
from gradcomp_lightning.ops.grid import BITS

SHAPES = [(3, 700), (), (129,), (256,)]


def quantized(kind, bits, shapes, device, block=128, threshold=0.7):
    return QuantizedWire(Layout(shapes, block, device), Grid(kind, bits, threshold if kind == "ternary" else 0.0))


def binned(num_bins, shapes, device, block=128, apart=False):
    return BinnedWire(Layout(shapes, block, device), num_bins, apart)


def topk(bits, shapes, device, fraction=0.05):
    layout = Layout(shapes, 1, device)
    return TopKWire(layout, [math.ceil(fraction * size) for size in layout.sizes], bits)


def threshold(shapes, device):
    return ThresholdWire(Layout(shapes, 1, device))


def block_topk(block, count, bits, shapes, device):
    return BlockTopKWire(Layout(shapes, BlockTopKWire.alignment(block, count, bits), device), block, count, bits)


BLOCK_SETTINGS = [
    (16, 1, 2),
    (128, 2, 4),
    (4096, 41, None),
    (4, 3, 16),
    (64, 3, 16),
    (512, 1, 7),
    (32, 5, 1),
    (8, 8, 3),
]
WIRES = {
    **{f"{kind}{bits}": partial(quantized, kind, bits) for kind, widths in BITS.items() for bits in widths},
    "gaussian2-wide": partial(quantized, "gaussian", 2, block=4096),
    "gaussian3-wide": partial(quantized, "gaussian", 3, block=4096),
    "gaussian4-wide": partial(quantized, "gaussian", 4, block=4096),
    "sign-narrow": partial(quantized, "sign", 1, block=32),
    "ternary-high": partial(quantized, "ternary", 2, threshold=1.5),
    **{f"binned{bins}": partial(binned, bins) for bins in (2, 5, 256)},
    "binned5-apart": partial(binned, 5, apart=True),
    **{f"topk{bits or ''}": partial(topk, bits) for bits in (None, 16, 1, 2, 4, 8)},
    "threshold": threshold,
    **{"block{}-{}-{}".format(*setting): partial(block_topk, *setting) for setting in BLOCK_SETTINGS},
}

INPUTS = {
    "normal": lambda x: x,
    "heavy": lambda x: x**5,
    "mostly-zero": lambda x: x * (x > 2.3),
    "spike": lambda x: (torch.arange(len(x)) == len(x) // 2) * 3.0,
    "equal": lambda x: torch.full_like(x, -0.3),
    "few-values": lambda x: x.round(),
    "zero": torch.zeros_like,
    "denormal": lambda x: x * 1e-40,
    "squares-underflow": lambda x: x * 3e-23,
    "huge": lambda x: x * 1e15,
}


def vector(layout, kind="normal", seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    flat = layout.zeros(dtype)
    for view in layout.views(flat):
        view.copy_(INPUTS[kind](torch.randn(view.numel(), generator=generator)).view(view.shape))
    return flat


def encode(wire, values, residual=None, decay=1.0, seed=0):
    source = Source(values, residual, decay)
    return wire.encode(source, torch.tensor(seed, device=values.device)), source


def decode(wire, *payloads, dtype=torch.float32):
    """The mean of `payloads`, from rows that lie apart as they do in a gathered buffer."""
    rows = {}
    for name, first in payloads[0].items():
        length = max(len(payload[name]) for payload in payloads)
        rows[name] = first.new_zeros(len(payloads), round_up(length, 16) + 16)[:, :length]
        for row, payload in zip(rows[name], payloads, strict=True):
            row[: len(payload[name])] = payload[name]
    out = wire.layout.zeros(dtype).fill_(torch.nan)
    wire.decode(rows, out)
    return out


def assert_near(actual, expected, tolerance=1e-6):
    """Equal to within `tolerance` of the largest expected magnitude."""
    atol = tolerance * expected.abs().max().item() + 1e-44
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)
