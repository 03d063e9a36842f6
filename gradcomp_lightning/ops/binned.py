"""A bin number for every entry, with bin centres fitted to the vector."""

from functools import cached_property

import torch
from torch import Tensor

from gradcomp_lightning.ops import primitives, tiles
from gradcomp_lightning.ops.backend import twinned
from gradcomp_lightning.ops.grid import TINY, rms
from gradcomp_lightning.ops.layout import Layout
from gradcomp_lightning.ops.packing import pack, unpack
from gradcomp_lightning.ops.quantized import block_fields, check_block, filled_rows
from gradcomp_lightning.ops.wire import Field, Payload, Source, Wire, split_evenly

SAMPLE_SIZE = 1 << 15
LLOYD_ROUNDS = 12
_CELLS = 4096


class BinnedWire(Wire):
    """Each block is divided by its RMS, and each entry goes to the nearest of `num_bins` shared centres.

    The scale that is sent is the least-squares fit of the chosen centres to the block. It is close to the RMS, and
    keeps the error below the input in blocks that are unlike the rest.

    With `apart`, each tensor has centres of its own. `decode` takes either kind of payload.
    """

    keeps_zeros = False

    def __init__(self, layout: Layout, num_bins: int, apart: bool = False) -> None:
        check_block(layout.align, 32)
        if num_bins not in range(2, 257):
            raise ValueError(f"num_bins must be from 2 to 256, not {num_bins!r}.")
        self.layout = layout
        self.num_bins = num_bins
        self.bits = (num_bins - 1).bit_length()
        self._sizes = layout.sizes if apart else [layout.size]
        """These stretches of the vector each have a set of centres."""

    def fields(self) -> dict[str, Field]:
        centres = Field(torch.float32, len(self._sizes) * self.num_bins)
        return {**block_fields(self.layout, self.bits), "centres": centres}

    @cached_property
    def _samples(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return batches of stretches, the evenly spread blocks that each samples, and those blocks' real entries.

        Short rows are filled up with blocks that count as empty.
        """
        block, device = self.layout.align, self.layout.device
        blocks = torch.tensor([-(-size // block) for size in self._sizes], device="cpu")
        strides = -(-blocks * block // SAMPLE_SIZE) | 1
        firsts, counts = blocks.cumsum(0) - blocks, -(-blocks // strides)
        batches, waiting = [], counts.argsort(descending=True, stable=True)
        while len(waiting):
            places = torch.arange(int(counts[waiting[0]]), device="cpu")
            chosen, waiting = waiting.tensor_split([max(tiles.tile_size(device) // (len(places) * block), 1)])
            real = places < counts[chosen, None]
            rows = (firsts[chosen, None] + places * strides[chosen, None] * real).to(device)
            batches.append((chosen.to(device), rows, self.layout.filled[rows] * real.to(device)))
        return batches

    def encode(self, source: Source, seed: Tensor | None = None) -> Payload:
        payload = self.empty()
        centres = payload["centres"].view(-1, self.num_bins)
        for chosen, rows, filled in self._samples:
            centres.index_copy_(0, chosen, _lloyd_max(_sample(source, self.layout.align, rows, filled), self.num_bins))
        assign_bins(source, self.layout, self.bits, {**payload, "centres": centres})
        return payload

    def decode(self, payloads: Payload, out: Tensor) -> None:
        centres = payloads["centres"].unflatten(1, (-1, self.num_bins))
        look_up_bins(out, self.layout, self.bits, {**payloads, "centres": centres})

    @property
    def splits(self) -> bool:
        return True

    def split(self, payload: Payload) -> list[Payload]:
        parts = split_evenly({name: payload[name] for name in ("codes", "scales")}, self.layout)
        centres = payload["centres"].view(-1, self.num_bins).expand(len(parts), -1)
        return [{**part, "centres": own} for part, own in zip(parts, centres, strict=True)]

    def check(self, payload: Payload) -> None:
        super().check(payload)
        if self.num_bins == 1 << self.bits:
            return
        block = self.layout.align
        for packed in payload["codes"].view(len(payload["scales"]), -1).split(tiles.CPU_TILE // block):
            if unpack(packed, block, self.bits).max() >= self.num_bins:
                raise ValueError(f"The payload has a bin number outside its {self.num_bins} bins.")


def _sample(source: Source, block: int, rows: Tensor, filled: Tensor) -> Tensor:
    """Return the sorted entries of each row of blocks. A block is divided by its RMS.

    Unusable entries come last, as infinity.
    """
    picked, filled = rows.view(-1), filled.view(-1, 1)
    x = source.values.view(-1, block).index_select(0, picked).float()
    if source.residual is not None:
        x.add_(source.residual.view(-1, block).index_select(0, picked), alpha=source.decay)
    norms = rms(x, filled)
    usable = filled * ((norms > 0) & (norms < torch.inf))
    x.div_(norms).masked_fill_(torch.arange(block, dtype=usable.dtype, device=x.device) >= usable, torch.inf)
    return primitives.sort(x.view(len(rows), -1))


def _running_totals(values: Tensor) -> Tensor:
    """Return the cumulative sums, below 2^31, in units of 2^-32: a GPU's float scan is not repeatable.

    This overwrites `values`.
    """
    return values.mul_(2.0**32).long().cumsum_(1)


def _lloyd_max(sample: Tensor, num_bins: int) -> Tensor:
    """Return the centres for each row of `sample`."""
    size = torch.searchsorted(sample, sample.new_full((len(sample), 1), torch.inf))
    # The best centres are as dense as the cube root of the data's density: a gap weighs its length to the power 2/3.
    gaps = sample.diff(prepend=sample[:, :1]).nan_to_num_(0, 0).clamp_min_(1e-18)  # That weighs nothing in fixed point.
    weights = _running_totals(gaps.log_().mul_(2 / 3).exp_()).float()  # On a CPU, `pow` is several times slower.
    shares = (torch.arange(num_bins, device=sample.device) + 0.5) / num_bins
    centres = sample.gather(1, torch.searchsorted(weights, shares * weights[:, -1:]))
    sums = _running_totals(torch.nn.functional.pad(sample, (1, 0)).nan_to_num_(0, 0)).double().mul_(2.0**-32)
    # A sample of a very sparse vector may be empty, and the rest of it must still get through.
    centres = torch.where(size > 0, centres, 4 * shares - 2)
    refine_centres(centres, sample, sums, size)
    # With the low byte clear, an encoder can keep a bin's number and centre in one word.
    return centres.sort().values.view(torch.int32).bitwise_and_(~0xFF).view(torch.float32)


def _between(centres: Tensor) -> Tensor:
    return (centres[:, 1:] + centres[:, :-1]) / 2


@twinned
def refine_centres(centres: Tensor, sample: Tensor, sums: Tensor, size: Tensor) -> None:
    """Run Lloyd's rounds in place, on the first `size` entries of each sorted row. `sums` are its running totals."""
    zero = torch.zeros_like(size)
    for _ in range(LLOYD_ROUNDS):
        edges = torch.cat([zero, torch.searchsorted(sample, _between(centres)), size], 1)
        counts = edges.diff()
        torch.where(counts > 0, (sums.gather(1, edges).diff() / counts).float(), centres, out=centres)


def _nearest_centres(centres: Tensor, cell: Tensor) -> Tensor:
    """Return the nearest centre for each of many equal cells, set after set. The table replaces a search per entry.

    One look-up finds both a centre and its bin number, which rides in the low byte.
    """
    points = ((torch.arange(_CELLS, device=cell.device) + 0.5) * cell).add_(centres[:, :1])
    ends = torch.nn.functional.pad(torch.searchsorted(points, _between(centres), right=True), (0, 1), value=_CELLS)
    words = centres.view(torch.int32) | torch.arange(centres.shape[1], dtype=torch.int32, device=cell.device)
    return primitives.repeat(words.view(-1), ends.diff(prepend=ends[:, :1] * 0).view(-1), points.numel())


@twinned
def assign_bins(source: Source, layout: Layout, bits: int, payload: Payload) -> None:
    """`centres` has one row, or one for each tensor."""
    centres, scales = payload["centres"], payload["scales"].view(-1, 1)
    packed = payload["codes"].view(len(scales), -1)
    cell = ((centres[:, -1:] - centres[:, :1]) / _CELLS).clamp_min(1e-6)
    table, shift = _nearest_centres(centres, cell), -centres[:, :1] / cell
    work = tiles.scratch(layout.size, source.device).view(-1, layout.align)
    for rows, x in tiles.encoding(source, layout):
        sets = layout.owners[0, rows] if len(centres) > 1 else 0
        inverse = rms(x, filled_rows(layout, rows)).mul_(cell[sets]).clamp_min_(TINY).reciprocal_()
        cells = torch.mul(x, inverse, out=work[: len(x)]).add_(shift[sets]).clamp_(0, _CELLS - 1).int()
        found = _look_up(table, cells, sets, _CELLS)
        pack(found.to(torch.uint8), bits, packed[rows])
        levels = found.bitwise_and_(~0xFF).view(torch.float32)
        layout.clear_padding(levels, rows.start * layout.align)
        weight = primitives.row_dots(levels, levels).clamp_min_(1e-6)
        scales[rows] = primitives.row_dots(x, levels).div_(weight)
        x.addcmul_(levels, scales[rows].float(), value=-1)


def _look_up(table: Tensor, indices: Tensor, sets: Tensor | int, length: int) -> Tensor:
    """Row i of `indices`, which may be overwritten, refers to part `sets[i]` of a table with parts of this `length`."""
    if isinstance(sets, Tensor):
        indices.add_(sets.int()[:, None], alpha=length)
    return table.view(-1).index_select(0, indices.view(-1)).view_as(indices)


@twinned
def look_up_bins(out: Tensor, layout: Layout, bits: int, payloads: Payload) -> None:
    """A rank's `centres` have one row, or one for each tensor."""
    centres, scales = payloads["centres"], payloads["scales"].float().unsqueeze(2)
    ranks, blocks, _ = scales.shape
    packed = payloads["codes"].unflatten(1, (blocks, -1))
    for rows, total in tiles.decoding(out, layout, ranks):
        sets = layout.owners[0, rows] if centres.shape[1] > 1 else 0
        total.zero_()
        for rank in range(ranks):
            bins = unpack(packed[rank, rows], layout.align, bits).int()
            total.addcmul_(_look_up(centres[rank], bins, sets, centres.shape[2]), scales[rank, rows])
