"""Where each tensor of a group lies in the group's flat buffer."""

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

Shape = tuple[int, ...]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Layout:
    """A layout puts tensors end to end, each padded with zeros to a multiple of `align` entries. No tensor is empty."""

    def __init__(self, shapes: Sequence[Shape], align: int = 1, device: torch.device | str = "cpu") -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.align = align
        self.device = torch.device(device)
        self.sizes = [math.prod(shape) for shape in self.shapes]
        *self.offsets, self.size = itertools.accumulate((round_up(n, align) for n in self.sizes), initial=0)
        self.padded = self.size != sum(self.sizes)

    def zeros(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=self.device)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each tensor's part of `flat`, in its own shape."""
        places = zip(self.offsets, self.sizes, self.shapes, strict=True)
        return [flat[offset : offset + size].view(shape) for offset, size, shape in places]

    def rows(self, flat: Tensor, run: range) -> Tensor:
        """Return the tensors `run`, which are of one size, as the rows of a view of `flat`."""
        size = self.sizes[run.start]
        start = flat.storage_offset() + self.offsets[run.start]
        return flat.as_strided((len(run), size), (round_up(size, self.align), 1), start)

    @cached_property
    def filled(self) -> Tensor:
        """Return how many of every `align` entries are not padding, as int16."""
        filled = torch.full((self.size // self.align,), self.align, dtype=torch.int16, device="cpu")
        ends = torch.tensor([self.offsets, self.sizes], device="cpu").sum(0) - 1
        filled[ends // self.align] = (ends % self.align + 1).short()
        return filled.to(self.device)

    @cached_property
    def owners(self) -> Tensor:
        """Return two rows, with a column for every `align` entries: their tensor, and their number within it."""
        edges = torch.tensor([*self.offsets, self.size], device="cpu") // self.align
        tensors = torch.repeat_interleave(edges.diff())
        return torch.stack([tensors, torch.arange(len(tensors), device="cpu") - edges[tensors]]).to(self.device)

    def clear_padding(self, part: Tensor, start: int = 0) -> None:
        """Zero the padding in contiguous `part`, which begins at entry `start`. Both its ends are aligned."""
        if self.padded:
            ends, bounds, positions = self._padding
            first, last = (bounds[bisect.bisect_right(ends, edge)] for edge in (start, start + part.numel()))
            if last > first:
                part.view(-1).index_fill_(0, positions[first:last] - start, 0)

    @cached_property
    def _padding(self) -> tuple[list[int], list[int], Tensor]:
        """Return where each tensor's padding ends, how much padding comes before each tensor, and all its positions."""
        ends = [*self.offsets[1:], self.size]
        places = zip(self.offsets, self.sizes, ends, strict=True)
        gaps = [torch.arange(offset + size, end, device="cpu") for offset, size, end in places]
        return ends, list(itertools.accumulate(map(len, gaps), initial=0)), torch.cat(gaps).to(self.device)
