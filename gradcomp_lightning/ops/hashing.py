"""Randomness as a function of a seed on the device: no generator state and no host sync."""

import numpy as np
import torch
from torch import Tensor

from gradcomp_lightning.ops.layout import Layout

GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
NOISE_BITS = 23


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _fold(z: Tensor, shift: int) -> Tensor:
    return z.bitwise_xor_((z >> shift).bitwise_and_(2 ** (64 - shift) - 1))


def _scramble(z: Tensor) -> Tensor:
    """Apply the output function of SplitMix64 (Steele et al. 2014), in place."""
    if z.is_cpu:  # NumPy has unsigned words, which need no masks.
        words = z.numpy().view(np.uint64)
        for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
            words ^= words >> shift
            words *= multiplier
        words ^= words >> 31
        return z
    first, second = map(_signed, MULTIPLIERS)
    return _fold(_fold(_fold(z, 30).mul_(first), 27).mul_(second), 31)


def words_at(seed: Tensor, places: Tensor | int) -> Tensor:
    """Return the outputs of SplitMix64 at `places`, as int64. Seeds and places broadcast."""
    if isinstance(places, int):
        return _scramble(seed + _signed((places + 1) * GOLDEN))
    return _scramble(torch.add(seed + _signed(GOLDEN), places, alpha=_signed(GOLDEN)))


def mix_seed(seed: Tensor, salt: Tensor | int) -> Tensor:
    """Return a non-negative int64 seed that is unrelated to `seed` and to the results for other salts."""
    return words_at(seed, salt).bitwise_and_(2**63 - 1)


def random_words(seed: Tensor, count: int) -> Tensor:
    """Return the first `count` outputs of SplitMix64. A column of seeds gives a row for each."""
    return words_at(seed, torch.arange(count, device=seed.device))


def _uniform(words: Tensor) -> Tensor:
    return words.bitwise_and_(2**NOISE_BITS - 1).float().mul_(2.0**-NOISE_BITS)


class RoundingNoise:
    """This is a matrix of uniform numbers in [0, 1): the fractional part of a row's number plus a column's.

    Any two entries are independent, so rounding with them has the mean and variance of fully independent rounding.
    A row is a block of `layout`. Given a seed for each tensor, each gets the numbers that it would get alone.
    """

    def __init__(self, seed: Tensor, layout: Layout) -> None:
        block = layout.align
        self._tensors = None
        if seed.numel() == 1:
            numbers = _uniform(random_words(seed, block + layout.size // block))
            self._columns, self._rows = numbers[:block], numbers[block:, None]
        else:
            self._tensors, places = layout.owners
            self._columns = _uniform(random_words(seed[:, None], block))
            self._rows = _uniform(words_at(seed[self._tensors], block + places))[:, None]

    def __getitem__(self, rows: slice) -> Tensor:
        if self._tensors is None:
            return torch.add(self._rows[rows], self._columns).frac_()
        return self._columns.index_select(0, self._tensors[rows]).add_(self._rows[rows]).frac_()
