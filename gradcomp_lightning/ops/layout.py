"""Where each tensor of a group lies in the group's flat buffer."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = tuple[int, ...]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Layout:
    """Tensors end to end, each padded with zeros to a multiple of `align` entries. No tensor is empty."""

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
        """Each tensor's part of `flat`, in its own shape."""
        places = zip(self.offsets, self.sizes, self.shapes, strict=True)
        return [flat[offset : offset + size].view(shape) for offset, size, shape in places]
