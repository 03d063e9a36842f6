"""Keeps rows whose gradient has always been zero at zero.

A quantizer with no zero level, such as the sign, leaks its neighbours' scale into unused embedding rows, and Adam blows
any leak up to full-size steps. So ranks tell each other, one bit per row, which rows have had a gradient, until all of
a tensor's rows have.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from gradcomp_lightning.engine.device import HostCopy

OwnRows = Callable[[str, Tensor], Tensor]
"""Picks from a named tensor's rows those that this rank has a residual for."""


def pack_flags(flags: Tensor) -> Tensor:
    if flags.is_cpu:
        return torch.from_numpy(np.packbits(flags.numpy(), bitorder="little"))
    octets = torch.nn.functional.pad(flags.to(torch.uint8), (0, -len(flags) % 8)).view(-1, 8)
    return (octets << torch.arange(8, dtype=torch.uint8, device=flags.device)).sum(1, dtype=torch.uint8)


def unpack_flags(packed: Tensor, count: int) -> Tensor:
    if packed.is_cpu:
        return torch.from_numpy(np.unpackbits(packed.numpy(), -1, count, bitorder="little")).view(torch.bool)
    bits = packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=packed.device)
    return bits.bitwise_and_(1).flatten(-2)[..., :count].view(torch.bool)


def bitwise_or(rows: Tensor) -> Tensor:
    """The bitwise or of rows of bytes, found by halving their number."""
    while len(rows) > 1:
        half = -(-len(rows) // 2)
        rows = rows[:half] | rows[-half:]
    return rows[0]


def clear_rows(tensor: Tensor, live: Tensor) -> None:
    tensor.mul_(live.view(-1, *[1] * (tensor.ndim - 1)))


class LiveRows:
    """Which rows of some tensors have ever had a gradient, on any rank.

    In each step: `begin_step`, `observe` for each tensor, `merge` of all ranks' `observations`, and `end_step`.
    """

    def __init__(self, rows: Mapping[str, int], device: torch.device) -> None:
        self._rows = dict(rows)
        self.buffer = torch.zeros(sum(rows.values()), dtype=torch.bool, device=device)
        self.flags = self.split()
        self.watch_all()

    def split(self, copy: bool = False) -> dict[str, Tensor]:
        """Each tensor's flags."""
        if not self._rows:
            return {}
        buffer = self.buffer.clone() if copy else self.buffer
        return dict(zip(self._rows, buffer.split(list(self._rows.values())), strict=True))

    def watch_all(self) -> None:
        """Forget which tensors are known to have no unused row."""
        self.watched: dict[str, Tensor] = dict(self.flags)
        """The flags of the tensors that may still have an unused row."""
        self._steps = 0
        self._complete: HostCopy | None = None
        self._observed: dict[str, Tensor] = {}

    def begin_step(self) -> None:
        if self._complete is not None:
            for name, complete in zip(list(self.watched), self._complete.get(), strict=True):
                if complete:
                    del self.watched[name]
            self._complete = None

    def observe(self, name: str, tensor: Tensor, residual: Tensor | None, own_rows: OwnRows) -> None:
        if name in self.watched:
            self._observed[name] = _nonzero_rows(tensor)
            if self._steps == 0 and residual is not None:  # It may come from another method's state.
                own_rows(name, self._observed[name]).logical_or_(_nonzero_rows(residual))

    def observations(self) -> Tensor:
        """This rank's rows with a gradient in this step, as packed bits."""
        return pack_flags(torch.cat([self._observed.pop(name) for name in self.watched]))

    def merge(self, observations: Tensor, counts: Tensor | bool) -> None:
        """Take in the ranks' `observations`, a row each, if the step `counts`."""
        sizes = [len(flags) for flags in self.watched.values()]
        seen = unpack_flags(observations, sum(sizes)).any(0) & counts
        for flags, new in zip(self.watched.values(), seen.split(sizes), strict=True):
            flags |= new

    def clear_others(self, tensors: Mapping[str, Tensor], own_rows: OwnRows = lambda _, flags: flags) -> None:
        """Set the rows that are not live to zero."""
        for name, flags in self.watched.items():
            if name in tensors:
                clear_rows(tensors[name], own_rows(name, flags))

    def end_step(self) -> None:
        self._steps += 1
        if self.watched and self._steps.bit_count() == 1:
            self._complete = HostCopy(torch.stack([flags.all() for flags in self.watched.values()]))


def _nonzero_rows(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, 1, dim=tuple(range(1, tensor.ndim))) != 0
