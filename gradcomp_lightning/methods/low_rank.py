"""The codec of `PowerSGD`: scales for the rows and columns, and two thin factors."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from gradcomp_lightning.methods.codec import Codec, CodecStep, Packed, Rounds, Summed
from gradcomp_lightning.ops import Field, Grid, Layout, Payload, QuantizedWire, Shape, Source, settle
from gradcomp_lightning.ops.grid import value_grid
from gradcomp_lightning.ops.matrices import batches, equal_runs, orthonormalize
from gradcomp_lightning.ops.precision import matmul_precision
from gradcomp_lightning.ops.wire import split_evenly

_BLOCK = 128
_SCALE_DTYPE = torch.bfloat16
# Floors under the sums of squares of a row, and of a column of scaled rows. They keep the inverses within fp32.
_ROW_FLOOR, _COLUMN_FLOOR = 1e-32, 1e-16
# This much of the old warm start stays in the new one. The Gram matrices' dtype must hold its square.
_OLD_START_WEIGHT = {torch.float32: 1e-15, torch.float64: 1e-30}


class Part:
    """This is a part of the payload, with a piece for every matrix. `counts` gives each tensor's number of matrices."""

    def __init__(
        self, name: str, layout: Layout, grid: Grid | None, counts: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> None:
        self.name = name
        self.layout = layout
        self.dtype = dtype
        self._counts = counts
        self.wire = QuantizedWire(layout, grid) if grid else None
        self._runs = equal_runs(layout.shapes)
        self._firsts = list(itertools.accumulate(counts, initial=0))
        edges = [*layout.offsets, layout.size]
        sizes = [(edges[stop] - edges[start],) for start, stop in itertools.pairwise(self._firsts)]
        self._by_tensor = Layout(sizes, layout.align, layout.device)

    def fields(self) -> dict[str, Field]:
        if self.wire is None:
            return {self.name: Field(self.dtype, self.layout.size)}
        return {f"{self.name}_{name}": field for name, field in self.wire.fields().items()}

    def mean(self, source: Source, out: Tensor) -> Summed | Packed:
        """Return the message that averages `source` into `out`."""
        if self.wire is None:
            if out is not source.values:
                out.copy_(source.values)
            return Summed(self.name, out)
        return Packed(self.wire, source, out, prefix=f"{self.name}_")

    def split(self, payload: Payload) -> list[Payload]:
        return split_evenly({name: payload[name] for name in self.fields()}, self._by_tensor)

    def batches(self, flat: Tensor) -> list[Tensor]:
        return batches(self.layout, flat, self._runs)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each tensor's part of `flat`: in the shape of its piece if it has only one, and else flat."""
        views = self._by_tensor.views(flat)
        for index, (first, count) in enumerate(zip(self._firsts, self._counts, strict=False)):
            if count == 1:
                shape = self.layout.shapes[first]
                views[index] = views[index][: math.prod(shape)].view(shape)
        return views


class Scales:
    """A matrix's scales are the norms of its rows, and of its columns once the rows are divided by theirs.

    In that order no scaled entry exceeds 1, whichever rows and columns are small. The ranks average their squares in
    bf16. A coarser code is not safe: scales that jitter from step to step make the residual grow.
    """

    def __init__(
        self, shapes: list[Shape], transposed: list[bool], counts: Sequence[int], device: torch.device
    ) -> None:
        self.part = Part("scales", Layout([(1, sum(shape)) for shape in shapes], 1, device), None, counts, _SCALE_DTYPE)
        self._shapes = shapes
        self._transposed = transposed

    def measure(self, squares: list[Tensor], runs: Sequence[range]) -> Tensor:
        """Return the squared scales, from the squared entries of the matrices in batches of `runs`."""
        layout = self.part.layout
        sums = layout.zeros()
        pieces = batches(layout, sums, runs)
        for batch, piece in zip(squares, pieces, strict=True):
            torch.sum(batch, 2, out=piece[:, 0, : batch.shape[1]])
        inverses = batches(layout, sums.add_(_ROW_FLOOR).reciprocal(), runs)
        for batch, piece, inverse in zip(squares, pieces, inverses, strict=True):
            rows = batch.shape[1]
            piece[..., rows:].baddbmm_(inverse[..., :rows], batch, beta=_COLUMN_FLOOR / _ROW_FLOOR)
        return sums.to(_SCALE_DTYPE)

    @cached_property
    def _places(self) -> tuple[Tensor, list[int]]:
        """Return where the scales along every P lie, and then those along every Q; and how many there are of each."""
        along_p, along_q = [], []
        for shape, transposed, start in zip(self._shapes, self._transposed, self.part.layout.offsets, strict=True):
            rows, columns = torch.arange(start, start + sum(shape), device="cpu").split(shape)
            along_p.append(columns if transposed else rows)
            along_q.append(rows if transposed else columns)
        places = torch.cat(along_p + along_q).to(self.part.layout.device)
        return places, [sum(map(len, along_p)), sum(map(len, along_q))]

    def along_factors(self, squared: Tensor) -> Sequence[Tensor]:
        """Return the scales along P and those along Q. Each has two rows: the scales, and their inverses."""
        places, sizes = self._places
        both = squared.new_empty(2, len(places), dtype=torch.float32)
        torch.reciprocal(both[0].copy_(squared.index_select(0, places)).clamp_min_(_ROW_FLOOR).sqrt_(), out=both[1])
        return both.split(sizes, 1)


class NoScaling:
    """Textbook PowerSGD leaves a factor as it is. The divisions return their input, and do not write `out`."""

    def multiply(self, flat: Tensor) -> None:
        pass

    def divide(self, flat: Tensor, out: Tensor) -> Tensor:
        return flat

    def multiply_and_divide(self, flat: Tensor, out: Tensor) -> Sequence[Tensor]:
        return flat, flat


class FactorScaling:
    """This applies a step's scales to each direction of a factor. Row 1 of `scales` holds the inverses of row 0."""

    def __init__(self, factor: Part, scales: Tensor) -> None:
        self._factor = factor
        self._scales = scales

    def multiply(self, flat: Tensor) -> None:
        """Scale `flat` in place. It may have a leading axis, with a factor in each row."""
        self._apply(flat, self._scales[0], flat)

    def divide(self, flat: Tensor, out: Tensor) -> Tensor:
        return self._apply(flat, self._scales[1], out)

    def multiply_and_divide(self, flat: Tensor, out: Tensor) -> Sequence[Tensor]:
        """Return the product and the quotient, which one pass writes to the two rows of `out`."""
        return self._apply(flat, self._scales, out).unbind()

    def _apply(self, flat: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        sources = self._factor.batches(flat)
        pieces = scales.split([batch.shape[-3] * batch.shape[-1] for batch in sources], -1)
        for batch, piece, target in zip(sources, pieces, self._factor.batches(out), strict=True):
            torch.mul(batch, piece.unflatten(-1, (batch.shape[-3], 1, -1)), out=target)
        return out


Scaling = FactorScaling | NoScaling


class LowRankCodec(Codec):
    """This codec averages P = Y Q for the last step's Q, and then Q = Y' P for the orthonormalized P.

    Y is a matrix of x with its longer side first, and each row and column divided by its scale. Adam gives small
    rows steps as long as those of large ones, so the factors must not follow magnitude. The scales go into the thin
    factors, which spares passes over x. With `textbook`, Y is the matrix itself.

    The ranks' scales are averaged in the same round as P. That is only a basis, so a guess of their mean serves it.

    Factors are stored as (rank, length), so that a block of their code lies along one direction.

    Args:
        matrices: For each tensor of `layout`, the shapes of the matrices that it consists of.
        rank_for: The rank for a matrix's numbers of rows and columns.
    """

    splits = True
    keeps_zeros = False

    def __init__(
        self,
        layout: Layout,
        matrices: list[list[Shape]],
        rank_for: Callable[[int, int], int],
        bits: int | None,
        textbook: bool,
        seed: int,
    ) -> None:
        self.layout = layout
        self.seed = seed
        device = layout.device
        shapes = list(itertools.chain(*matrices))
        counts = list(map(len, matrices))
        self._matrices = Layout(shapes, 1, device)
        self._runs = equal_runs(shapes)
        self._transposed = [rows < columns and not textbook for rows, columns in shapes]
        """Where this is true, P belongs to the matrix's columns, and Q to its rows."""

        def factor(name: str, side: int) -> Part:
            pieces = []
            for shape, transposed in zip(shapes, self._transposed, strict=True):
                oriented = shape[::-1] if transposed else shape
                pieces.append((rank_for(*shape), oriented[side]))
            return Part(name, Layout(pieces, _BLOCK if bits else 1, device), value_grid(bits), counts)

        self.p, self.q = factor("p", 0), factor("q", 1)
        if bits and bits <= 4 and self.q.wire:
            # The ranks' own rounding errors average out, and that of their mean does not. In P it only tilts a basis.
            self.q.wire.mean_grid = Grid("nearest", bits + 1)
        self.scales = None if textbook else Scales(shapes, self._transposed, counts, device)
        self._parts = [self.scales.part, self.p, self.q] if self.scales else [self.p, self.q]
        self._gram_dtype = torch.float32 if bits and not textbook else torch.float64
        self._tf32 = bits is not None and device.type != "cpu"

    def fields(self) -> dict[str, Field]:
        return {name: field for part in self._parts for name, field in part.fields().items()}

    def create_state(self) -> dict[str, Tensor]:
        self.start = self.q.layout.zeros()
        generator = torch.Generator().manual_seed(self.seed)
        for view in self.q.layout.views(self.start):
            view.copy_(torch.randn(view.shape, generator=generator, device="cpu"))
        if self.scales is None:
            return {"q": self.start}
        self.last_sq_scales = self.scales.part.layout.zeros(_SCALE_DTYPE)
        return {"q": self.start, "scales": self.last_sq_scales}

    def split_state(self, buffer: Tensor) -> list[Tensor]:
        return (self.scales.part if self.scales and buffer.dtype == _SCALE_DTYPE else self.q).views(buffer)

    def split(self, payload: Payload) -> list[Payload]:
        by_tensor = zip(*(part.split(payload) for part in self._parts), strict=True)
        return [{name: field for part in parts for name, field in part.items()} for parts in by_tensor]

    def run(self, step: CodecStep) -> Rounds:
        x = step.load()
        sq_scales = self._measure_scales(x, step)
        p_scaling, q_scaling = self._scalings(self._guess_mean(sq_scales, step.ranks))

        p_size, q_size = self.p.layout.size, self.q.layout.size
        buffer = x.new_zeros(2 * p_size + 4 * q_size)
        ps = buffer[: 2 * p_size].view(2, -1)
        qs = buffer[2 * p_size :].view(4, -1)
        p = ps[1]
        local_q, mean_q, start, q_error = qs

        self._orthonormalize(self.q, self.start, start)
        self._project(x, self.q, q_scaling.divide(start, out=local_q), self.p, p)
        p_scaling.divide(p, out=p)
        if sq_scales is None:
            yield self.p.mean(Source(p), p)
        else:
            yield [Summed("scales", sq_scales), self.p.mean(Source(p), p)]
        if sq_scales is not None and step.ranks > 1:  # A single rank's scales are their own mean.
            p_scaling, q_scaling = self._scalings(sq_scales)
            torch.nan_to_num(sq_scales, 0, 0, out=self.last_sq_scales)

        orthonormal = torch.empty_like(p)
        self._orthonormalize(self.p, p, orthonormal)
        basis, directions = p_scaling.multiply_and_divide(orthonormal, out=ps)
        del orthonormal
        self._project(x, self.p, directions, self.q, local_q)
        q_scaling.divide(local_q, out=local_q)
        yield self.q.mean(Source(local_q, q_error), mean_q)

        # Without a trace of the old start, a direction of zeros would stay zero for ever.
        torch.add(mean_q, start, alpha=_OLD_START_WEIGHT[self._gram_dtype], out=self.start)
        # Each rank subtracts its own rounded share. Subtracting the mean would let the residuals drift apart.
        local_q.sub_(q_error)
        q_scaling.multiply(qs[:2])  # These rows are local_q and mean_q.
        for matrix, left, right in self._products(x, basis, local_q):
            matrix.baddbmm_(left.mT, right, alpha=-1)
        settle(step.source, x)
        if step.wants_result:
            self._expand(basis, mean_q, step.out)

    def replay(self, step: CodecStep) -> Rounds:
        received = {part: part.layout.zeros(part.dtype) for part in self._parts}
        for part, flat in received.items():
            yield part.mean(Source(flat), flat)
        basis = self.p.layout.zeros()
        q = received[self.q]
        self._orthonormalize(self.p, received[self.p], basis)
        p_scaling, q_scaling = self._scalings(received[self.scales.part] if self.scales else None)
        p_scaling.multiply(basis)
        q_scaling.multiply(q)
        self._expand(basis, q, step.out)

    def _measure_scales(self, x: Tensor, step: CodecStep) -> Tensor | None:
        """Return this rank's squared scales, unless the codec has none."""
        if self.scales is None:
            return None
        scratch = None if x is step.out else step.out
        return self.scales.measure(batches(self._matrices, torch.square(x, out=scratch), self._runs), self._runs)

    def _guess_mean(self, sq_scales: Tensor | None, ranks: int) -> Tensor | None:
        """The last step's mean, but at least our share of this one. Our own scales would lift our noise in a row that
        only another rank has used.
        """
        return sq_scales if sq_scales is None or ranks == 1 else torch.maximum(self.last_sq_scales, sq_scales / ranks)

    def _scalings(self, sq_scales: Tensor | None) -> tuple[Scaling, Scaling]:
        """Return the scalings of P and Q."""
        if self.scales is None or sq_scales is None:
            return NoScaling(), NoScaling()
        along_p, along_q = self.scales.along_factors(sq_scales)
        return FactorScaling(self.p, along_p), FactorScaling(self.q, along_q)

    def _orthonormalize(self, factor: Part, flat: Tensor, out: Tensor) -> None:
        orthonormalize(factor.batches(flat), factor.batches(out), self._gram_dtype)

    def _project(self, x: Tensor, given: Part, directions: Tensor, wanted: Part, out: Tensor) -> None:
        """Multiply the matrices by one factor, to get the other."""
        pairs = (self._matrices, x), (given.layout, directions), (wanted.layout, out)
        views = (batches(layout, flat, self._runs) for layout, flat in pairs)
        with matmul_precision(self._tf32):  # The residual takes what the payload leaves out, rounding errors too.
            for run, matrix, factor, target in zip(self._runs, *views, strict=True):
                along_rows = (given is self.p) != self._transposed[run.start]
                torch.bmm(factor, matrix if along_rows else matrix.mT, out=target)

    def _products(self, flat: Tensor, p: Tensor, q: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each batch of matrices, with the factor of its rows and that of its columns."""
        pairs = (self._matrices, flat), (self.p.layout, p), (self.q.layout, q)
        views = (batches(layout, each, self._runs) for layout, each in pairs)
        return [
            (matrix, qs, ps) if self._transposed[run.start] else (matrix, ps, qs)
            for run, matrix, ps, qs in zip(self._runs, *views, strict=True)
        ]

    def _expand(self, p: Tensor, q: Tensor, out: Tensor) -> None:
        for matrix, left, right in self._products(out, p, q):
            torch.bmm(left.mT, right, out=matrix)
