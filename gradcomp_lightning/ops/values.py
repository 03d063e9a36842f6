"""How sparse payloads store the values they keep, and low rank its factors."""

import torch

from gradcomp_lightning.ops.grid import Grid


def value_grid(bits: int | None) -> Grid | None:
    """The grid for values of `bits` bits, or None if they are sent as floats."""
    if bits is None or bits == 16:
        return None
    if bits not in range(1, 9):
        raise ValueError(f"Values take 1 to 8 bits, 16, or None for fp32; got {bits!r}.")
    return Grid("sign" if bits == 1 else "bell" if bits <= 4 else "nearest", bits)


def value_dtype(bits: int | None) -> torch.dtype:
    return torch.bfloat16 if bits == 16 else torch.float32
