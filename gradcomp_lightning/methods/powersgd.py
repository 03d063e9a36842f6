"""Low rank by one warm-started power iteration per step (Vogels et al. 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.batches import equal_runs
from gradcomp_lightning.methods.codec import Codec, Packed, Rounds, Site, Step, Summed
from gradcomp_lightning.methods.quantization import Quantization
from gradcomp_lightning.ops import (
    Field,
    Layout,
    QuantizedWire,
    Shape,
    Source,
    round_up,
    settle,
)
from gradcomp_lightning.ops.values import value_grid
from gradcomp_lightning.settings import one_of

_BLOCK = 128


@dataclass(frozen=True)
class PowerSGD(CompressionMethod, name="powersgd"):
    """Two thin factors of each tensor, seen as a matrix with one row per output unit."""

    rank: int | None = None
    """None: an eighth of the matrix's shorter side, and at least 32."""
    bits: int | None = one_of({*range(3, 9), None}, "a whole number from 3 to 8, or none", default=None)
    """Bits per factor entry, 3 to 8; None for fp32. With bits, tensors too thin for factors are quantized directly."""

    def validate(self) -> None:
        self.require(self.rank is None or self.rank >= 1, "rank", "at least 1, or none")

    def rank_for(self, rows: int, columns: int) -> int:
        return min(self.rank or max(32, round_up(min(rows, columns), 64) // 8), rows, columns)

    def for_tensor(self, shape: Shape, dtype: torch.dtype) -> CompressionMethod | None:
        rows, columns = _as_matrix(shape)
        entries = self.rank_for(rows, columns) * (rows + columns)
        if self.bits is not None and 2 * entries > rows * columns:
            return Quantization(self.bits).for_tensor(shape, dtype)
        return super().for_tensor(shape, dtype)

    def codec(self, shapes: Sequence[Shape], site: Site) -> Codec:
        return LowRankCodec(Layout(shapes, 1, site.device), self, site.seed)


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def orthonormalize(vectors: Tensor) -> Tensor:
    """An orthonormal basis of each matrix's rows, by Cholesky QR: three batched calls and no host sync.

    The shift turns a direction that the rows hardly span into a short vector instead of a failure. Columns of zeros
    stay zero. fp64 keeps the result independent of torch's reduced-precision matmul settings.
    """
    vectors = vectors.double()
    gram = vectors @ vectors.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-9).add_(1e-100)
    lower = torch.linalg.cholesky_ex(gram).L
    identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    return (torch.linalg.solve_triangular(lower, identity, upper=False) @ vectors).float()


def _batches(layout: Layout, flat: Tensor, runs: Sequence[range], shapes: Sequence[Shape]) -> list[Tensor]:
    """Each run of equal matrices in `flat` as one 3-D view."""
    batches = []
    for run in runs:
        rows, columns = shapes[run.start]
        strides = (round_up(rows * columns, layout.align), columns, 1)
        batches.append(
            flat.as_strided((len(run), rows, columns), strides, flat.storage_offset() + layout.offsets[run.start])
        )
    return batches


class Factor:
    """One factor of every matrix, each stored as (rank, length), so that a block lies along one direction."""

    def __init__(self, name: str, shapes: list[Shape], runs: list[range], bits: int | None, device: torch.device):
        self.name, self.runs = name, runs
        self.layout = Layout(shapes, _BLOCK if bits else 1, device)
        grid = value_grid(bits)
        self.wire = QuantizedWire(self.layout, grid) if grid else None

    def fields(self) -> dict[str, Field]:
        if self.wire is None:
            return {self.name: Field(torch.float32, self.layout.size)}
        return {f"{self.name}_{name}": field for name, field in self.wire.fields().items()}

    def batches(self, flat: Tensor) -> list[Tensor]:
        return _batches(self.layout, flat, self.runs, self.layout.shapes)

    def average(self, source: Source, out: Tensor) -> Rounds:
        if self.wire is None:
            yield Summed(self.name, out.copy_(source.values))
        else:
            yield Packed(self.wire, source, out, prefix=f"{self.name}_")


class LowRankCodec(Codec):
    """Round one averages P = X Q for the last step's Q; round two averages Q = X' P for the orthonormalized P."""

    def __init__(self, layout: Layout, method: PowerSGD, seed: int) -> None:
        self.layout, self.seed = layout, seed
        self.matrices: list[Shape] = [_as_matrix(shape) for shape in layout.shapes]
        self.runs = equal_runs(self.matrices)
        self.p, self.q = (
            Factor(name, [(method.rank_for(*m), m[side]) for m in self.matrices], self.runs, method.bits, layout.device)
            for side, name in enumerate("pq")
        )
        self.keeps_zeros = self.p.wire is None or self.p.wire.keeps_zeros

    def fields(self) -> dict[str, Field]:
        return {**self.p.fields(), **self.q.fields()}

    def create_state(self) -> dict[str, Tensor]:
        self.start = self.q.layout.zeros()
        generator = torch.Generator().manual_seed(self.seed)
        for view in self.q.layout.views(self.start):
            view.copy_(torch.randn(view.shape, generator=generator))
        return {"q": self.start}

    def split_state(self, buffer: Tensor) -> list[Tensor]:
        return self.q.layout.views(buffer)

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        return _batches(self.layout, flat, self.runs, self.matrices)

    def run(self, step: Step) -> Rounds:
        x = step.load()
        matrices, starts = self._matrices(x), self.q.batches(self.start)
        p = self.p.layout.zeros()
        for matrix, start, out in zip(matrices, starts, self.p.batches(p), strict=True):
            torch.bmm(orthonormalize(start), matrix.mT, out=out)
        yield from self.p.average(Source(p), p)

        bases = [orthonormalize(batch) for batch in self.p.batches(p)]
        del p, out
        own, unsent, q = (self.q.layout.zeros() for _ in range(3))
        for matrix, basis, out in zip(matrices, bases, self.q.batches(own), strict=True):
            torch.bmm(basis, matrix, out=out)
        yield from self.q.average(Source(own, unsent), q)

        # Each rank subtracts its own rounded share. Subtracting the mean would let the residuals drift apart.
        for matrix, basis, share in zip(matrices, bases, self.q.batches(own.sub_(unsent)), strict=True):
            matrix.baddbmm_(basis.mT, share, alpha=-1)
        settle(step.source, x)
        for start, mean in zip(starts, self.q.batches(q), strict=True):
            # A direction of zeros would stay zero for ever.
            torch.where(mean.abs().amax(2, keepdim=True) > 0, mean, start, out=start)
        if step.wants_result:
            self._expand(bases, q, step.out)

    def replay(self, step: Step) -> Rounds:
        p, q = self.p.layout.zeros(), self.q.layout.zeros()
        yield from self.p.average(Source(p), p)
        yield from self.q.average(Source(q), q)
        self._expand([orthonormalize(batch) for batch in self.p.batches(p)], q, step.out)

    def _expand(self, bases: list[Tensor], q: Tensor, out: Tensor) -> None:
        for basis, mean, matrix in zip(bases, self.q.batches(q), self._matrices(out), strict=True):
            torch.bmm(basis.mT, mean, out=matrix)
