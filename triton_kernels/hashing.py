# mypy: allow-untyped-defs
"""The rounding noise of `ops.hashing`, number for number."""

import triton
import triton.language as tl

from gradcomp_lightning.ops import hashing

_GOLDEN = tl.constexpr(hashing.GOLDEN)
_FIRST, _SECOND = map(tl.constexpr, hashing.MULTIPLIERS)
_RANGE = tl.constexpr(2**hashing.NOISE_BITS)


@triton.jit
def _number(seed, index):
    z = (index + 1).to(tl.uint64) * _GOLDEN + seed
    z = (z ^ (z >> 30)) * _FIRST
    z = (z ^ (z >> 27)) * _SECOND
    return (z ^ (z >> 31)).to(tl.uint32)


@triton.jit
def noise(seed_ptr, owners_ptr, rows, live, blocks, COLUMNS: tl.constexpr):
    """With `Layout.owners`, each tensor has a seed of its own."""
    if owners_ptr is None:
        seed = tl.load(seed_ptr).to(tl.uint64)
    else:
        seed = tl.load(seed_ptr + tl.load(owners_ptr + rows, live, other=0)).to(tl.uint64)
        rows = tl.load(owners_ptr + blocks + rows, live, other=0)
    total = _number(seed, rows + COLUMNS) + _number(seed, tl.arange(0, COLUMNS)[None, :])
    return (total & (_RANGE - 1)).to(tl.float32) * (1 / _RANGE)
