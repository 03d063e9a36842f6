"""Pick entries of x by magnitude and take them out of the residual."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.ops import primitives, tiles
from gradcomp_lightning.ops.backend import twinned
from gradcomp_lightning.ops.chunks import Chunks
from gradcomp_lightning.ops.feedback import accumulate, settle
from gradcomp_lightning.ops.wire import Source

MAGNITUDE = 0x7FFFFFFF
"""Masks a float's bits to an integer key that sorts like its magnitude."""


class Selection(NamedTuple):
    """Entries in ascending order of position."""

    positions: Tensor
    """Int64 places in the vector."""
    values: Tensor
    indices: Tensor
    """Int16 places in a chunk."""
    counts: Tensor
    """Int16 entries per chunk."""


def _keys(values: Tensor) -> Tensor:
    return values.view(torch.int32) & MAGNITUDE


def _filter(x: Tensor, edges: Tensor, limits: Tensor) -> Tensor:
    """The positions whose key exceeds the limit of their stretch; stretch i runs from `edges[i]` to `edges[i + 1]`."""
    spans = list(tiles.spans(len(x), x.device))
    bounds = torch.tensor(spans, device=x.device)
    firsts = (torch.searchsorted(edges, bounds[:, 0].contiguous(), right=True) - 1).tolist()
    lasts = torch.searchsorted(edges, bounds[:, 1].contiguous()).tolist()
    work = tiles.scratch(len(x), x.device, torch.int32)
    words = x.view(torch.int32)
    found = []
    for (start, stop), first, last in zip(spans, firsts, lasts, strict=True):
        keys = torch.bitwise_and(words[start:stop], MAGNITUDE, out=work[: stop - start])
        limit = limits[first:last]
        if last > first + 1:
            limit = primitives.repeat(limit, edges[first : last + 1].clamp(start, stop).diff())
        found.append(primitives.where_greater(keys, limit).add_(start))
    return torch.cat(found)


def _ranks(x: Tensor, positions: Tensor) -> Tensor:
    """Distinct numbers that ascend as magnitudes descend, the earlier of two equal entries first.

    The low half of each is the entry's place in `positions`.
    """
    keys = _keys(x.index_select(0, positions))
    return torch.arange(len(keys), device=x.device).add_(keys.bitwise_xor_(MAGNITUDE), alpha=1 << 32)


def _candidates(x: Tensor, chunks: Chunks, counts: Tensor) -> Tensor:
    """Positions that include each tensor's `counts` largest entries, and at least one: those down to a sampled pivot.

    Entries that tie with the pivot count only up to its position, so ties do not swell the result.
    """
    edges, (sample, bounds) = chunks.table.edges, chunks.sample
    sizes, ranks = bounds.diff(), _ranks(x, sample)
    expected = counts * sizes / edges.diff()
    depth = (expected + 4 * expected.sqrt() + 3).long()
    while True:
        pivots = sample[primitives.nth_smallest(ranks, bounds, depth.minimum(sizes - 1)) & 0xFFFFFFFF]
        keys = _keys(x[pivots]).masked_fill_(depth >= sizes, -1)
        stretches = torch.cat([torch.stack([edges[:-1], pivots + 1], 1).view(-1), edges[-1:]])
        positions = _filter(x, stretches, torch.stack([keys - 1, keys], 1).view(-1))
        short = torch.searchsorted(positions, edges).diff() < counts
        if not short.any():
            return positions
        depth = torch.where(short, 4 * depth, depth)


def _take(source: Source, x: Tensor, chunks: Chunks, positions: Tensor) -> Selection:
    values = x.index_select(0, positions)
    settle(source, x.index_fill_(0, positions, 0))
    starts = chunks.table.starts
    counts = torch.searchsorted(positions, starts).diff()
    return Selection(positions, values, (positions - primitives.repeat(starts[:-1], counts)).short(), counts.short())


@twinned
def select_largest(source: Source, chunks: Chunks, counts: Tensor, total: int) -> Selection:
    """The `counts[i]` largest entries of tensor i, `total` in all. The earlier of two equal magnitudes wins."""
    x = accumulate(source)
    positions = _candidates(x, chunks, counts)
    bounds = torch.searchsorted(positions, chunks.table.edges)
    ranks = _ranks(x, positions)
    limits = (primitives.nth_smallest(ranks, bounds, (counts - 1).clamp_min(0)) + 1).masked_fill_(counts == 0, 0)
    chosen = primitives.where_greater(primitives.repeat(limits, bounds.diff()), ranks)
    return _take(source, x, chunks, positions.index_select(0, chosen))


@twinned
def select_above(source: Source, chunks: Chunks, limits: Tensor) -> Selection:
    """The entries of tensor i whose key exceeds `limits[i]`."""
    x = accumulate(source)
    return _take(source, x, chunks, _filter(x, chunks.table.edges, limits))
