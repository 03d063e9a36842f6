"""A packed code for every entry and a scale for every block."""

import torch
from torch import Tensor

from gradcomp_lightning.ops import tiles
from gradcomp_lightning.ops.backend import twinned
from gradcomp_lightning.ops.grid import Grid, restore_rows, round_rows
from gradcomp_lightning.ops.hashing import RoundingNoise
from gradcomp_lightning.ops.layout import Layout
from gradcomp_lightning.ops.packing import pack, unpack
from gradcomp_lightning.ops.wire import Field, Payload, Source, Wire


def check_block(block: int, smallest: int) -> None:
    if not smallest <= block <= 4096 or block & block - 1:
        raise ValueError(f"The block size must be a power of two from {smallest} to 4096, not {block}.")


def block_fields(layout: Layout, bits: int) -> dict[str, Field]:
    return {
        "codes": Field(torch.uint8, layout.size * bits // 8),
        "scales": Field(torch.bfloat16, layout.size // layout.align),
    }


def filled_rows(layout: Layout, rows: slice) -> Tensor | int:
    return layout.filled[rows, None] if layout.padded else layout.align


class QuantizedWire(Wire):
    """This format rounds every entry to `grid`, in blocks of `layout.align` entries.

    A random grid takes one seed, or one for each tensor.
    """

    def __init__(self, layout: Layout, grid: Grid) -> None:
        check_block(layout.align, 32)
        self.layout = layout
        self.grid = self.mean_grid = grid
        """`mean_grid` is for the mean of several payloads, where that is encoded again."""
        self.keeps_zeros = grid.keeps_zeros
        self.unit = layout.align

    def fields(self) -> dict[str, Field]:
        return block_fields(self.layout, self.grid.bits)

    def encode(self, source: Source, seed: Tensor | None = None) -> Payload:
        if self.grid.random and seed is None:
            raise ValueError(f"A {self.grid.kind} grid rounds at random and needs a seed.")
        payload = self.empty()
        quantize(source, self.layout, self.grid, seed if self.grid.random else None, payload)
        return payload

    def decode(self, payloads: Payload, out: Tensor) -> None:
        dequantize(out, self.layout, self.grid, payloads)

    def check(self, payload: Payload) -> None:
        super().check(payload)
        if payload["scales"].signbit().any():
            raise ValueError("The payload has a negative scale.")

    def resized(self, size: int) -> "QuantizedWire":
        return QuantizedWire(Layout([(size,)], self.layout.align, self.layout.device), self.grid)


@twinned
def quantize(source: Source, layout: Layout, grid: Grid, seed: Tensor | None, payload: Payload) -> None:
    scales = payload["scales"].view(-1, 1)
    packed = payload["codes"].view(len(scales), -1)
    noise = None if seed is None else RoundingNoise(seed, layout)
    work = tiles.scratch(layout.size, source.device).view(-1, layout.align)
    for rows, x in tiles.encoding(source, layout):
        filled = filled_rows(layout, rows)
        codes, scales[rows] = round_rows(grid, x, work[: len(x)], filled, noise[rows] if noise else None)
        pack(codes, grid.bits, packed[rows])


@twinned
def dequantize(out: Tensor, layout: Layout, grid: Grid, payloads: Payload) -> None:
    scales = payloads["scales"].float().unsqueeze(2)
    ranks, blocks, _ = scales.shape
    packed = payloads["codes"].unflatten(1, (blocks, -1))
    # The payloads of a small vector are decoded several at a time, which saves ops.
    batch = min(max(tiles.tile_size(out.device) // layout.size, 1), ranks)
    work = tiles.scratch(batch * layout.size, out.device).view(-1, layout.align)
    for rows, total in tiles.decoding(out, layout, ranks):
        for first in range(0, ranks, batch):
            chosen = slice(first, first + batch), rows
            codes = unpack(packed[chosen].flatten(0, 1), layout.align, grid.bits)
            room = total if first == 0 and batch == 1 else work[: codes.shape[0]]
            values = restore_rows(grid, codes, scales[chosen].flatten(0, 1), room)
            for rank, part in enumerate(values.view(-1, *total.shape).unbind(), first):
                if rank:
                    total.add_(part)
                elif room is not total:
                    total.copy_(part)
