"""Row balancing gives small rows their share of a code that selects by magnitude, or whose blocks span several rows.

A head with a small loss weight has rows far smaller than its neighbours', and Adam would give them steps as long. So
the ranks agree on a power of two for each row that scales it up to near the typical row of its matrix, encode the
scaled values, and divide again. Powers of two change no digit, and rows of about one size are left as they are.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradcomp_lightning.methods.codec import CodecStep, Rounds, Summed, WireCodec
from gradcomp_lightning.ops import Layout, Shape, Source, Wire, accumulate, settle
from gradcomp_lightning.ops.matrices import equal_runs, is_stack

_MOST_DOUBLINGS = 20
# For a shorter row, its norm would add too many bytes.
_SHORTEST_ROW = 32
# A row counts as at least this share of its residual, so that no factor makes that far larger than the others'.
_RESIDUAL_SHARE = 1 / 16


def _rows(shape: Shape) -> int:
    """Return how many rows of such a tensor are balanced, which may be none."""
    rows = math.prod(shape[:2] if is_stack(shape) else shape[:1])
    return rows if rows > 1 and math.prod(shape) >= _SHORTEST_ROW * rows else 0


def rows_share_blocks(shapes: Sequence[Shape], block: int) -> bool:
    """Return whether a block of `block` entries can span two rows of one of these matrices."""
    row_lengths = [math.prod(shape) // _rows(shape) for shape in shapes if _rows(shape)]
    return any(length % block for length in row_lengths)


def _matrices(layout: Layout, flat: Tensor) -> list[Tensor]:
    """Return a view of each run of equal tensors as (tensor, row, column)."""
    runs = ((run, _rows(layout.shapes[run.start])) for run in equal_runs(layout.shapes))
    return [layout.rows(flat, run).unflatten(1, (rows, -1)) for run, rows in runs if rows]


def _by_matrix(per_row: Tensor, matrices: list[Tensor]) -> list[Tensor]:
    parts = per_row.split([batch.shape[0] * batch.shape[1] for batch in matrices])
    return [part.view(len(batch), -1, 1) for part, batch in zip(parts, matrices, strict=True)]


def row_norms(layout: Layout, gradient: Tensor) -> Tensor | None:
    """Return the norms of all rows that are balanced, end to end, or None if there are none."""
    matrices = _matrices(layout, gradient)
    if not matrices:
        return None
    norms = gradient.new_empty(sum(batch.shape[0] * batch.shape[1] for batch in matrices), dtype=torch.float32)
    for batch, out in zip(matrices, _by_matrix(norms, matrices), strict=True):
        torch.linalg.vector_norm(batch, dim=2, keepdim=True, dtype=torch.float32, out=out)
    return norms


def with_balanced_rows(layout: Layout, step: CodecStep, run: Callable[[CodecStep], Rounds]) -> Rounds:
    """Yield the rounds of `run`, on balanced rows if the step has `row_norms`."""
    if step.row_norms is None:
        yield from run(step)
        return
    x = accumulate(step.source)
    # It is the gradient that tells a row's size: the residual of a row that has to wait grows as large as the others'.
    sizes = row_norms(layout, x)
    assert sizes is not None
    sizes.mul_(_RESIDUAL_SHARE).clamp_min_(step.row_norms).mul_(step.row_norms.sign())
    sq_norms = sizes.square_().bfloat16()
    yield Summed("rows", sq_norms)

    matrices = _matrices(layout, x)
    ratios = sq_norms.float()
    for rows in _by_matrix(ratios, matrices):
        torch.div(rows.mean(1, keepdim=True), rows, out=rows)
    # A row ends between a quarter and a half of the typical norm. One with no gradient is not scaled.
    doublings = ratios.nan_to_num_(1, 1).log2_().div_(2).floor_().sub_(1).clamp_(0, _MOST_DOUBLINGS)
    factors = _by_matrix(doublings.exp2_(), matrices)
    for batch, factor in zip(matrices, factors, strict=True):
        batch.mul_(factor)
    yield from run(dataclasses.replace(step, source=Source.in_place(x), in_place=False))

    scaled = [x, step.out] if step.wants_result else [x]
    for flat in scaled:
        for batch, factor in zip(_matrices(layout, flat), factors, strict=True):
            batch.div_(factor)
    settle(step.source, x)


class BalancedCodec(WireCodec):
    """This codec sends one packed format, after a small round that balances the rows if the step asks for it."""

    def __init__(self, wire: Wire, balances_rows: bool = True) -> None:
        super().__init__(wire)
        self.balances_rows = balances_rows

    def run(self, step: CodecStep) -> Rounds:
        return with_balanced_rows(self.layout, step, super().run)
