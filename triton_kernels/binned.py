# mypy: allow-untyped-defs
"""Fitting bins to a sample, and assigning entries to them in one pass, by binary search among the centres."""

import triton
import triton.language as tl
from torch import Tensor

from gradcomp_lightning.ops.binned import LLOYD_ROUNDS
from gradcomp_lightning.ops.layout import Layout
from gradcomp_lightning.ops.wire import Payload, Source
from gradcomp_lightning.triton_kernels import tiles
from gradcomp_lightning.triton_kernels.grid import TINY, load_bf16, round_bf16, store_bf16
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


@triton.jit
def _look_up(table, indices):
    return tl.reshape(tl.gather(table, tl.reshape(indices, (TILE,)), 0), indices.shape)


@triton.jit
def _load_centres(centres_ptr, num_bins, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """Return the centre of bin i + `SHIFT` at place i; bins outside the range repeat the nearest one."""
    return tl.load(centres_ptr + tl.minimum(tl.maximum(tl.arange(0, 1 << BITS) + SHIFT, 0), num_bins - 1))


@triton.jit
def _centres_of(centres_ptr, owners_ptr, rows, live, bins, num_bins, BITS: tl.constexpr):
    """With `Layout.owners`, each tensor has centres of its own."""
    if owners_ptr is None:
        centres = _look_up(_load_centres(centres_ptr, num_bins, 0, BITS), bins)
    else:
        firsts = tl.load(owners_ptr + rows, live, other=0) * num_bins
        centres = tl.load(centres_ptr + firsts + tl.minimum(bins, num_bins - 1))
    return centres


@triton.jit(do_not_specialize=["length", "num_bins", "rounds", "halvings"])
def _refine_centres(centres_ptr, sample_ptr, sums_ptr, size_ptr, length, num_bins, rounds, halvings):
    """This runs as one program for each sample, with a lane for each bin there can be."""
    row = tl.program_id(0)
    centres_ptr += row * num_bins
    sample_ptr += row * length
    sums_ptr += row * (length + 1)
    bins, size = tl.arange(0, 256), tl.load(size_ptr + row).to(tl.int32)
    centres = _load_centres(centres_ptr, num_bins, 0, 8)
    for _ in range(rounds):
        edges = (tl.gather(centres, tl.maximum(bins - 1, 0), 0) + centres) / 2
        starts = tl.where(bins < num_bins, 0, size)
        limits = tl.where(bins > 0, size, 0)
        for _halving in range(halvings):
            middles = (starts + limits) // 2
            below = tl.load(sample_ptr + middles, starts < limits, other=float("inf")) < edges
            starts, limits = tl.where(below, middles + 1, starts), tl.where(below, limits, middles)
        stops = tl.where(bins < 255, tl.gather(starts, tl.minimum(bins + 1, 255), 0), size)
        means = (tl.load(sums_ptr + stops) - tl.load(sums_ptr + starts)) / tl.maximum(stops - starts, 1)
        centres = tl.where(stops > starts, means.to(tl.float32), centres)
    tl.store(centres_ptr + bins, centres, bins < num_bins)


@triton.jit(do_not_specialize=["num_bins", "blocks"])
def _assign_bins(
    values_ptr, residual_ptr, decay, filled_ptr, centres_ptr, owners_ptr,
    codes_ptr, scales_ptr, partials_ptr,
    num_bins, blocks: tl.int64, BLOCK: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    rows = tile_rows(BLOCK)
    live = rows < blocks
    filled = load_filled(filled_ptr, rows, live, BLOCK)
    x, sq_norm = load_rows(values_ptr, residual_ptr, decay, partials_ptr, rows, live, BLOCK)
    normalized = x * (1 / tl.maximum(tl.sqrt(sq_norm) / tl.sqrt(filled.to(tl.float32)), TINY))
    centres = _load_centres(centres_ptr, num_bins, 0, BITS)
    lower_edges = (_load_centres(centres_ptr, num_bins, -1, BITS) + centres) / 2
    bins = tl.zeros(x.shape, tl.int32)
    for step in range(BITS):
        higher = bins + ((1 << BITS - 1) >> step)
        if owners_ptr is None:
            edges = _look_up(lower_edges, higher)
        else:
            below = _centres_of(centres_ptr, owners_ptr, rows, live, higher - 1, num_bins, BITS)
            edges = (below + _centres_of(centres_ptr, owners_ptr, rows, live, higher, num_bins, BITS)) / 2
        bins = tl.where(normalized > edges, higher, bins)
    bins = tl.minimum(bins, num_bins - 1)
    levels = _centres_of(centres_ptr, owners_ptr, rows, live, bins, num_bins, BITS)
    levels = tl.where(tl.arange(0, BLOCK)[None, :] < filled, levels, 0.0)
    weight = tl.maximum(tl.sum(levels * levels, 1, keep_dims=True), 1e-6)
    scales = round_bf16(tl.sum(x * levels, 1, keep_dims=True) / weight)
    pack(codes_ptr, rows, live, bins, BLOCK, BITS)
    store_bf16(scales_ptr, rows, live, scales)
    store_sq_norm(partials_ptr, ERROR, store_rows(residual_ptr, rows, live, filled, x - levels * scales))


@triton.jit(do_not_specialize=["scales_stride", "centres_stride", "num_bins", "ranks", "blocks"])
def _look_up_bins(
    codes_ptr, codes_stride: tl.int64, scales_ptr, scales_stride: tl.int64, centres_ptr, centres_stride: tl.int64,
    filled_ptr, owners_ptr,
    out_ptr,
    num_bins, ranks, blocks: tl.int64, BLOCK: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    rows = tile_rows(BLOCK)
    live = rows < blocks
    total = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for _ in range(ranks):
        bins = unpack(codes_ptr, rows, live, BLOCK, BLOCK, BITS)
        levels = _centres_of(centres_ptr, owners_ptr, rows, live, bins, num_bins, BITS)
        total += levels * load_bf16(scales_ptr, rows, live)
        codes_ptr += codes_stride
        scales_ptr += scales_stride
        centres_ptr += centres_stride
    store_rows(out_ptr, rows, live, load_filled(filled_ptr, rows, live, BLOCK), total * (1 / ranks))


def refine_centres(centres: Tensor, sample: Tensor, sums: Tensor, size: Tensor) -> None:
    (count, length), num_bins = sample.shape, centres.shape[1]
    _refine_centres[(count,)](
        centres, sample, sums, size, length, num_bins, LLOYD_ROUNDS, length.bit_length(), **OPTIONS
    )


def assign_bins(source: Source, layout: Layout, bits: int, payload: Payload) -> None:
    programs = tiles.programs(layout.size)
    partials = tiles.partial_sq_norms(source, programs)
    sets, num_bins = payload["centres"].shape
    _assign_bins[(programs,)](
        *tiles.inputs(source), tiles.filled_table(layout), payload["centres"], layout.owners if sets > 1 else None,
        payload["codes"], payload["scales"], partials,
        num_bins, layout.size // layout.align, layout.align, bits, **OPTIONS,
    )  # fmt: skip
    tiles.finish_sq_norms(source, partials)


def look_up_bins(out: Tensor, layout: Layout, bits: int, payloads: Payload) -> None:
    _, sets, num_bins = payloads["centres"].shape
    _look_up_bins[(tiles.programs(layout.size),)](
        *tiles.strided(payloads["codes"]), *tiles.strided(payloads["scales"]), *tiles.strided(payloads["centres"]),
        tiles.filled_table(layout), layout.owners if sets > 1 else None,
        out,
        num_bins, *payloads["scales"].shape, layout.align, bits, **OPTIONS,
    )  # fmt: skip
