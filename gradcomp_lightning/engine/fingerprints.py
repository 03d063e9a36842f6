"""Cheap ways to tell whether tensors have changed, or are the same on two ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _in_memory_order(tensor: Tensor) -> Tensor:
    """All entries, flat. It is a view, unless the tensor has gaps."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


def words(tensor: Tensor) -> Tensor:
    """A tensor's bits as flat integers. Long words are summed faster, and changes of sign do not cancel in them."""
    flat = _in_memory_order(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    fits = flat.numel() and flat.nbytes % 8 == 0 and flat.storage_offset() * flat.itemsize % 8 == 0
    return flat.view(torch.int64 if fits else _WORDS[flat.itemsize])


def checksums(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """A wrapping sum of each tensor's bits. It is the same in any order of addition, and copies nothing."""
    sums = [words(tensor).sum().to(device) for tensor in tensors]
    return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.int64, device=device)


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """One number for all the tensors, in their order."""
    sums = checksums(tensors, device)
    return (sums * (2 * torch.arange(len(sums), device=device) + 1) ** 2).sum()


def sample(tensor: Tensor, count: int) -> Tensor:
    """A view of at most `count` entries, spread over the tensor."""
    flat = _in_memory_order(tensor)
    return flat[:: len(flat) // count | 1][:count]
