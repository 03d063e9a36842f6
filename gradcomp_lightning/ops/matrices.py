"""Tensors seen as batches of equal matrices, and the linear algebra that low rank does on such batches."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp_lightning.ops.layout import Layout, Shape, round_up
from gradcomp_lightning.ops.precision import matmul_precision

# Low rank's work per entry grows with a matrix's shorter side. Past this length, it is cut into tiles of `_TILE_ROWS`.
_LONGEST_SHORT_SIDE = 1024
_TILE_ROWS = 512
# The last two axes of a 3-D tensor are a matrix if both are this long. A convolution's kernel is shorter.
_STACKED_SIDE = 32
_TALLEST_STACK = 4096


def as_matrix(shape: Shape) -> Shape:
    """Return the shape with one row per output unit, so a convolution is (out, in x height x width)."""
    return math.prod(shape[:1]), math.prod(shape[1:])


def is_stack(shape: Shape) -> bool:
    """Return whether such a tensor is several matrices, as the experts of a mixture are stored."""
    return len(shape) == 3 and min(shape[1:]) >= _STACKED_SIDE and shape[0] <= _TALLEST_STACK


def tile_shapes(shape: Shape) -> list[Shape]:
    """Return the matrices that lie end to end in a contiguous tensor.

    A stack gives each of its own, and a large matrix its tiles.
    """
    if is_stack(shape):
        return tile_shapes(shape[1:]) * shape[0]
    rows, columns = as_matrix(shape)
    count = -(-rows // _TILE_ROWS) if min(rows, columns) > _LONGEST_SHORT_SIDE else 1
    height, taller = divmod(rows, count)
    return [(height + (index < taller), columns) for index in range(count)]


def equal_runs(keys: Sequence[object]) -> list[range]:
    """Return the index ranges over which `keys` stays the same."""
    lengths = [len(list(run)) for _, run in itertools.groupby(keys)]
    return [range(end - length, end) for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)]


def batches(layout: Layout, flat: Tensor, runs: Sequence[range]) -> list[Tensor]:
    """Return a view of `flat` as (matrix, row, column) for each run of matrices of one shape.

    Leading axes of `flat` stay.
    """
    views = []
    leading, leading_strides, start = tuple(flat.shape)[:-1], flat.stride()[:-1], flat.storage_offset()
    for run in runs:
        rows, columns = layout.shapes[run.start]
        strides = (*leading_strides, round_up(rows * columns, layout.align), columns, 1)
        views.append(flat.as_strided((*leading, len(run), rows, columns), strides, start + layout.offsets[run.start]))
    return views


@functools.cache
def _shifts(rank: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the identity, and the factor and term that raise a Gram matrix's diagonal above `dtype`'s rounding."""
    relative, absolute = (1e-9, 1e-100) if dtype == torch.float64 else (1e-4, 1e-36)
    with torch.inference_mode(False):
        identity = torch.eye(rank, dtype=torch.float64, device=device)
        return identity, 1 + relative * identity, absolute * identity


def orthonormalize(matrices: Sequence[Tensor], outs: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Fill `outs` with an orthonormal basis of each matrix's rows, by Cholesky QR: no host sync, and one factorization
    for all matrices of a rank.

    The factorization is in fp64, and the products around it in `dtype`. fp32 serves rows that are near unit scale and
    far from parallel, as rounding to a few bits leaves them. A shift just above the products' rounding error turns a
    direction that the rows hardly span into a short vector instead of a failure. Columns of zeros stay zero.
    """
    for rank in dict.fromkeys(batch.shape[1] for batch in matrices):
        alike = [(batch.to(dtype), out) for batch, out in zip(matrices, outs, strict=True) if batch.shape[1] == rank]
        counts = [len(batch) for batch, _ in alike]
        identity, factor, term = _shifts(rank, dtype, outs[0].device)
        grams = alike[0][0].new_empty(sum(counts), rank, rank)
        with matmul_precision(tf32=False):
            for (batch, _), gram in zip(alike, grams.split(counts), strict=True):
                torch.bmm(batch, batch.mT, out=gram)
            lower = torch.linalg.cholesky_ex(torch.addcmul(term, grams, factor)).L
            inverses = torch.linalg.solve_triangular(lower, identity, upper=False).to(dtype)
            for (batch, out), inverse in zip(alike, inverses.split(counts), strict=True):
                if out.dtype == dtype:
                    torch.bmm(inverse, batch, out=out)
                else:
                    out.copy_(torch.bmm(inverse, batch))
