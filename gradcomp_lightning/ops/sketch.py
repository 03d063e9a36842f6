"""Count-Sketch (Charikar et al. 2002) with hashes that need no scatter.

A vector is cut into chunks of `columns` entries. In each row of the table, a chunk is rotated by a random shift, and an
entry's sign is the product of a random sign for its chunk and one for its place in the chunk. Entries of different
chunks then collide with probability 1 / `columns` and independent signs; entries of one chunk never collide.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcomp_lightning.ops import tiles
from gradcomp_lightning.ops.hashing import random_words


class Sketch:
    """A sketch holds the hashes for vectors of `size` entries, given int64 `seeds`: one for all, or one for each.

    It works on many such vectors at once.
    """

    def __init__(self, seeds: Tensor, size: int, rows: int, columns: int) -> None:
        self.size = size
        self.columns = columns
        self.chunks = chunks = -(-size // columns)
        random = random_words(seeds.view(-1, 1), rows * (chunks + -(-columns // 8))).view(seeds.numel(), rows, -1)
        words, signs = random[..., :chunks], random.view(torch.int8)[..., 8 * chunks : 8 * chunks + columns]
        self._shifts, self._positive = (words >> 1) % columns, words & 1
        self._place_signs = (signs >> 7).bitwise_or_(1)
        batch = max(tiles.tile_size(seeds.device) // (2 * columns), 1)
        self._batch = max(batch // chunks, 1), min(batch, chunks)

    def _vectors(self, count: int) -> Iterator[tuple[slice, slice]]:
        """Yield some of `count` vectors at a time, and which hashes are theirs."""
        for first in range(0, count, self._batch[0]):
            vectors = slice(first, first + self._batch[0])
            yield vectors, vectors if len(self._shifts) > 1 else slice(None)

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yield some chunks at a time, and their entries. Those of a batch of vectors fill half a tile."""
        for first in range(0, self.chunks, self._batch[1]):
            last = min(first + self._batch[1], self.chunks)
            yield slice(first, last), slice(first * self.columns, min(last * self.columns, self.size))

    def add(self, x: Tensor, tables: Tensor) -> None:
        """Add the sketch of each row of fp32 `x` to its table. `tables` has the shape (vectors, rows, columns)."""
        columns = self.columns
        # Every rotation of a chunk is a window on two copies of it.
        twice = x.new_empty(min(self._batch[0], x.shape[0]), self._batch[1], 2, columns)
        windows = twice.view(-1).unfold(0, columns, 1)
        places = torch.arange(0, twice.numel(), 2 * columns, device=x.device).view(twice.shape[0], 1, -1)
        chunk_signs = self._positive.float().mul_(2).sub_(1)
        for vectors, hashes in self._vectors(x.shape[0]):
            place_signs = self._place_signs[hashes, :, None, None].float().unbind(1)
            for chunks, entries in self._chunks():
                part = x[vectors, entries]
                if gap := -part.shape[1] % columns:
                    part = torch.nn.functional.pad(part, (0, gap))
                part = part.view(part.shape[0], -1, 1, columns).expand(-1, -1, 2, -1)
                count, length = part.shape[:2]
                room = twice[:count, :length]
                starts = (places[:count, :, :length] + self._shifts[hashes, :, chunks]).unbind(1)
                signs = chunk_signs[hashes, :, chunks, None].unbind(1)
                for row, counters in enumerate(tables[vectors].unbind(1)):
                    torch.mul(part, place_signs[row], out=room)
                    rotated = windows.index_select(0, starts[row].reshape(-1)).view(count, length, columns)
                    if length == 1:
                        counters[:, None].addcmul_(rotated, signs[row])
                    else:
                        counters.add_(rotated.mul_(signs[row]).sum(1))

    def estimate(self, tables: Tensor, out: Tensor) -> None:
        """Fill each row of `out` with its entries' median estimates over the rows of its table."""
        columns = self.columns
        turns = (3 * columns - self._shifts).sub_(self._positive, alpha=2 * columns)
        for vectors, hashes in self._vectors(out.shape[0]):
            # A row's counters twice, then their negatives twice: one window undoes a chunk's rotation and sign.
            table = tables[vectors]
            count, negative = table.shape[0], -table
            windows = torch.cat([table, table, negative, negative], 2).view(-1).unfold(0, columns, 1)
            starts = torch.arange(0, 4 * table.numel(), 4 * columns, device=out.device).view(count, -1, 1)
            starts, place_signs = starts + turns[hashes], self._place_signs[hashes, :, None].float().unbind(1)
            for chunks, entries in self._chunks():
                estimates = [
                    windows.index_select(0, start.reshape(-1)).view(count, -1, columns).mul_(signs)
                    for start, signs in zip(starts[..., chunks].unbind(1), place_signs, strict=True)
                ]
                out[vectors, entries] = _median(estimates).view(count, -1)[:, : entries.stop - entries.start]


def _median(rows: list[Tensor]) -> Tensor:
    """Return the elementwise median. This overwrites its arguments."""
    spare = torch.empty_like(rows[0])
    while len(rows) > 3:  # Neither the largest nor the smallest is the median: bubble each to the end, and drop it.
        for keep, push in ((torch.minimum, torch.maximum), (torch.maximum, torch.minimum)):
            for i in range(len(rows) - 1):
                keep(rows[i], rows[i + 1], out=spare)
                push(rows[i], rows[i + 1], out=rows[i + 1])
                rows[i], spare = spare, rows[i]
            rows.pop()
    if len(rows) == 3:
        first, second, third = rows
        return third.clamp_(torch.minimum(first, second, out=spare), torch.maximum(first, second, out=second))
    return rows[0].add_(rows[1]).mul_(0.5) if len(rows) == 2 else rows[0]
