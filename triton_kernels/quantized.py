# mypy: allow-untyped-defs
"""Quantization in one pass: residual add, rounding, packing, residual update and norms."""

import triton
import triton.language as tl
from torch import Tensor

from gradcomp_lightning.ops.grid import Grid
from gradcomp_lightning.ops.layout import Layout
from gradcomp_lightning.ops.wire import Payload, Source
from gradcomp_lightning.triton_kernels import tiles
from gradcomp_lightning.triton_kernels.grid import constants, load_bf16, restore_rows, round_rows, store_bf16
from gradcomp_lightning.triton_kernels.hashing import noise
from gradcomp_lightning.triton_kernels.packing import pack, unpack
from gradcomp_lightning.triton_kernels.tiles import (
    ERROR,
    OPTIONS,
    TILE,
    load_filled,
    load_rows,
    store_rows,
    store_sq_norm,
    tile_rows,
)


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["seed_ptr"])
def _quantize(
    values_ptr, residual_ptr, decay, filled_ptr, seed_ptr, owners_ptr, threshold,
    codes_ptr, scales_ptr, partials_ptr,
    blocks: tl.int64, BLOCK: tl.constexpr, GRID: tl.constexpr,
):  # fmt: skip
    rows = tile_rows(BLOCK)
    live = rows < blocks
    filled = load_filled(filled_ptr, rows, live, BLOCK)
    x, sq_norm = load_rows(values_ptr, residual_ptr, decay, partials_ptr, rows, live, BLOCK)
    offsets = 0.0 if seed_ptr is None else noise(seed_ptr, owners_ptr, rows, live, blocks, BLOCK)
    codes, scales = round_rows(x, sq_norm, filled, offsets, threshold, GRID)
    pack(codes_ptr, rows, live, codes, BLOCK, GRID.bits)
    store_bf16(scales_ptr, rows, live, scales)
    errors = x - restore_rows(codes, scales, GRID)
    store_sq_norm(partials_ptr, ERROR, store_rows(residual_ptr, rows, live, filled, errors))


@triton.jit(do_not_specialize=["scales_stride", "ranks", "blocks"])
def _dequantize(
    codes_ptr, codes_stride: tl.int64, scales_ptr, scales_stride: tl.int64, filled_ptr,
    out_ptr,
    ranks, blocks: tl.int64, BLOCK: tl.constexpr, GRID: tl.constexpr,
):  # fmt: skip
    rows = tile_rows(BLOCK)
    live = rows < blocks
    total = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for _ in range(ranks):
        codes = unpack(codes_ptr, rows, live, BLOCK, BLOCK, GRID.bits)
        total += restore_rows(codes, load_bf16(scales_ptr, rows, live), GRID)
        codes_ptr += codes_stride
        scales_ptr += scales_stride
    store_rows(out_ptr, rows, live, load_filled(filled_ptr, rows, live, BLOCK), total * (1 / ranks))


def quantize(source: Source, layout: Layout, grid: Grid, seed: Tensor | None, payload: Payload) -> None:
    programs = tiles.programs(layout.size)
    partials = tiles.partial_sq_norms(source, programs)
    owners = layout.owners if seed is not None and seed.numel() > 1 else None
    _quantize[(programs,)](
        *tiles.inputs(source), tiles.filled_table(layout), seed, owners, float(grid.threshold),
        payload["codes"], payload["scales"], partials,
        layout.size // layout.align, layout.align, constants(grid, layout.align), **OPTIONS,
    )  # fmt: skip
    tiles.finish_sq_norms(source, partials)


def dequantize(out: Tensor, layout: Layout, grid: Grid, payloads: Payload) -> None:
    _dequantize[(tiles.programs(layout.size),)](
        *tiles.strided(payloads["codes"]), *tiles.strided(payloads["scales"]), tiles.filled_table(layout),
        out,
        *payloads["scales"].shape, layout.align, constants(grid, layout.align), **OPTIONS,
    )  # fmt: skip
