"""Count-Sketch (Charikar et al. 2002) with hashes that need no scatter.

The vector is cut into chunks of `columns` entries. In each row of the table, a chunk is rotated by a random shift, and
an entry's sign is the product of a random sign for its chunk and one for its place in the chunk. Entries of different
chunks then collide with probability 1 / `columns` and independent signs; entries of one chunk never collide.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcomp_lightning.ops import tiles
from gradcomp_lightning.ops.hashing import random_words


class _Hashes:
    def __init__(self, seed: Tensor, table: Tensor, size: int) -> None:
        rows, self.columns = table.shape
        self.size = size
        chunks, words = -(-size // self.columns), -(-self.columns // 8)
        random = random_words(seed, rows * (chunks + words)).view(rows, -1)
        self.shifts = (random[:, :chunks] >> 1) % self.columns
        self.chunk_signs = (random[:, :chunks] & 1).float().mul_(2).sub_(1)
        random_bytes = random.view(torch.int8)[:, 8 * chunks :][:, : self.columns]
        self.place_signs = (random_bytes >> 7).bitwise_or_(1).float()
        self.batch = min(max(tiles.tile_size(table.device) // (2 * self.columns), 1), chunks)

    def batches(self) -> Iterator[tuple[slice, slice]]:
        """Half a tile of chunks at a time, and their entries."""
        chunks = self.shifts.shape[1]
        for first in range(0, chunks, self.batch):
            last = min(first + self.batch, chunks)
            yield slice(first, last), slice(first * self.columns, min(last * self.columns, self.size))


def sketch_add(x: Tensor, table: Tensor, seed: Tensor) -> None:
    """Add the sketch of flat `x` to the fp32 `table` of shape (rows, columns). `seed` is an int64 scalar."""
    hashes = _Hashes(seed, table, x.numel())
    columns = hashes.columns
    # Every rotation of a chunk is a window on two copies of it.
    twice = table.new_empty(hashes.batch, 2, columns)
    windows = twice.view(-1).unfold(0, columns, 1)
    starts = hashes.shifts + torch.arange(hashes.shifts.shape[1], device=x.device) % hashes.batch * (2 * columns)
    for chunks, entries in hashes.batches():
        part = x[entries].float()
        if part.numel() % columns:
            part = torch.nn.functional.pad(part, (0, -part.numel() % columns))
        part = part.view(-1, 1, columns).expand(-1, 2, -1)
        for row, counters in enumerate(table):
            torch.mul(part, hashes.place_signs[row], out=twice[: len(part)])
            turned = windows[starts[row, chunks]]
            counters.add_(turned.mul_(hashes.chunk_signs[row, chunks, None]).sum(0))


def _median(rows: list[Tensor], spare: Tensor) -> Tensor:
    """The elementwise median, by bubbling the larger half to the end. Overwrites its arguments."""
    middle = len(rows) // 2
    for end in range(len(rows) - 1, (len(rows) - 1) // 2 - 1, -1):
        for i in range(end):
            torch.minimum(rows[i], rows[i + 1], out=spare)
            torch.maximum(rows[i], rows[i + 1], out=rows[i + 1])
            rows[i], spare = spare, rows[i]
    return rows[middle] if len(rows) % 2 else rows[middle].add_(rows[middle - 1]).mul_(0.5)


def sketch_estimate(table: Tensor, seed: Tensor, out: Tensor) -> None:
    """Fill flat `out` with each entry's median estimate over the rows of `table`."""
    hashes = _Hashes(seed, table, out.numel())
    columns = hashes.columns
    # A row's counters twice, and then their negatives twice: one window undoes a chunk's rotation and sign.
    windows = torch.cat([table, table, -table, -table], 1).unfold(1, columns, 1)
    starts = columns - hashes.shifts + (hashes.chunk_signs < 0) * (2 * columns)
    work = table.new_empty(len(table) + 1, hashes.batch, columns)
    for chunks, entries in hashes.batches():
        spare, *estimates = work[:, : chunks.stop - chunks.start]
        for row, estimate in enumerate(estimates):
            torch.mul(windows[row][starts[row, chunks]], hashes.place_signs[row], out=estimate)
        out[entries] = _median(estimates, spare).view(-1)[: entries.stop - entries.start]
