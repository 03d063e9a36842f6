"""Keeps the entries whose gradient is exactly zero on every rank, as under a pruning mask, at zero.

Low rank and codes with no zero spread their error over all entries, and any residual would drain into a weight that has
just been pruned. A tensor is examined at its first gradient, and again when it gains zero weights or a gradient hook.
If some entries are zero on all ranks, they become its mask. An entry leaves the mask in the very pass in which any rank
has a gradient for it, so no gradient is ever held back.

Each rank's findings ride on the step's status. More is exchanged only for a tensor that all ranks have flagged, so a
rank that flags none never needs to read the report, and a GPU step without masks does not wait.

Sets of entries are kept as packed bits, in whole blocks.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.engine import Engine
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.engine.zero_rows import bitwise_or, pack_flags, unpack_flags
from gradcomp_lightning.ops import primitives, round_up
from gradcomp_lightning.torch_compat import gradient_hooks

# What a rank reports of a tensor's candidates, the entries that may be in its mask after this pass.
_SOME_ZERO, _SOME_NOT_ZERO, _NEEDS_MASK, _MORE_THAN_MASK, _UNEXAMINED = 1, 2, 4, 8, 16
REPORT_BITS = 5
# Ranks first tell each other in which blocks entries have left a mask, and then the bits of those blocks.
_BLOCK_BYTES = 32
# The entries that leave a mask of at most so many bytes can ride on the status, which saves those two hops.
_SMALL_BYTES = 2048
# Fewer new zeros than this share of a tensor's weights arise by chance.
_PRUNED_SHARE = 1e-4
# A smaller mask, on a tensor with no hook and over no zero weights, is chance too: ReLU units that have not yet met.
_SMALLEST_SHARE = 1e-3


@dataclass
class _Sighting:
    """One tensor in one pass, on this rank."""

    candidates: Tensor
    moved: Tensor
    """The candidates that have a gradient."""
    flags: Tensor


class GradientMasks:
    """In each pass: `before_forward`, `before_pass`, `observe` for every gradient, `report`, and `apply`.

    For pseudo-gradients, `examine` takes the place of the first two. `examine_all` is for a caller that itself fills
    in zeros before the codec sees them.
    """

    def __init__(self, engine: Engine, examine_all: bool = False) -> None:
        self._engine, self._names = engine, engine.compressed_names
        self._masks: dict[str, Tensor] = {}
        self._unexamined = {
            name for group in engine.compressed if examine_all or not group.codec.keeps_zeros for name in group.names
        }
        self._hooked: set[str] = set()
        self._again: set[str] = set()
        self._pruned: set[str] = set()
        self._hooks: dict[str, int] = {}
        self._nonzero: dict[str, float] = {}
        """Each tensor's most weights that were not zero, since it was last examined."""
        self._unmasked_zeros: dict[str, int] = {}
        """For a tensor with a mask, its zero weights outside it. They show a mask that moves without growing."""
        self._weights: Mapping[str, Tensor] = {}
        self._counts: HostCopy | None = None
        self._sightings: dict[str, _Sighting] = {}
        self._small: dict[str, Tensor] = {}
        """The small masks as they were before `observe`, when they were still the same on all ranks."""

    def before_forward(self, weights: Mapping[str, Tensor], hooks: Mapping[str, int]) -> None:
        """`hooks` is each parameter's number of gradient hooks."""
        self._hooked.update(name for name in self._names if hooks[name] > self._hooks.get(name, hooks[name]))
        self._hooks, self._weights = dict(hooks), weights
        if self._names:
            self._counts = HostCopy(primitives.nonzero_counts([weights[name] for name in self._names]))

    def before_pass(self) -> None:
        self._sightings.clear()
        counts, self._counts = self._counts, None
        if counts is None:
            return
        for name, count in zip(self._names, counts.get(), strict=True):
            most, size = max(self._nonzero.get(name, count), count), self._weights[name].numel()
            if name in self._masks:
                zeros = self._count_unmasked_zeros(name) if count < size else 0
                pruned = zeros > self._unmasked_zeros.get(name, 0)
                self._unmasked_zeros[name] = zeros
            else:
                pruned = most - count > _PRUNED_SHARE * size
            self._nonzero[name] = count if pruned or name in self._masks else most
            if pruned:
                self._pruned.add(name)

    def examine(self, parameters: Mapping[str, Tensor], changed: Iterable[str]) -> None:
        """Have the next `observe` look for a mask in new tensors, and in those that the user has `changed`."""
        self._hooked.update(name for name in changed if name in self._names)
        self._sightings.clear()
        self._weights = {name: parameters[name].detach() for name in self._names if self._masks}
        self._small = {name: bits for name, bits in sorted(self._masks.items()) if len(bits) <= _SMALL_BYTES}
        if self._hooked or self._unexamined:
            hooks = {name: len(gradient_hooks(parameters[name])) for name in self._names}
            self.before_forward({name: parameters[name].detach() for name in self._names}, hooks)
            self.before_pass()

    def examine_again(self, names: Iterable[str]) -> None:
        """Treat these tensors as if they had gained a gradient hook, also after a resume."""
        self._again.update(names)
        self._hooked |= self._again

    def is_sparse(self, name: str) -> bool:
        """Whether these weights had zeros at the last forward pass, as pruned ones do."""
        return name in self._weights and self._nonzero.get(name, math.inf) < self._weights[name].numel()

    def _count_unmasked_zeros(self, name: str) -> int:
        return int(_count(_bits(self._weights[name] == 0) & ~self._masks[name]))

    def take_over_news(self, other: "GradientMasks") -> None:
        """What `other` has noticed of the same tensors, and not yet examined."""
        self._hooked, self._pruned, self._weights = other._hooked, other._pruned, other._weights

    def observe(self, gradients: Mapping[str, Tensor]) -> None:
        """Look at this rank's gradients before they are averaged."""
        for name, gradient in gradients.items():
            candidates = self._masks.get(name)
            anew = name in self._unexamined or name in self._hooked
            if not (anew or name in self._pruned or candidates is not None):
                continue
            is_zero = gradient == 0
            if anew and not is_zero.any() and not gradient.sum().isnan():  # An overflow hides the zeros.
                self._let_go(name)
                continue
            zero = _bits(is_zero)
            if anew:
                candidates = _bits(torch.ones_like(is_zero))
            elif name in self._pruned:
                zeros = _bits(self._weights[name] == 0)
                candidates = zeros if candidates is None else zeros | candidates
            assert candidates is not None
            zero, moved = candidates & zero, candidates & ~zero
            needed = self._needs_mask(name, is_zero, zero)
            flags = _SOME_ZERO * zero.bool().any() + _SOME_NOT_ZERO * moved.bool().any() + _NEEDS_MASK * needed
            flags += _MORE_THAN_MASK * (candidates is not self._masks.get(name))
            flags += _UNEXAMINED * (name in self._unexamined)
            self._sightings[name] = _Sighting(candidates, moved, flags.to(torch.uint8))

    def _needs_mask(self, name: str, is_zero: Tensor, candidates: Tensor) -> Tensor:
        """The engine itself keeps rows at zero that were never used, so only the candidates in other rows count.

        Otherwise a few zeros by chance would give an embedding a mask that shrinks with every new token.
        """
        rows = is_zero.flatten(1) if is_zero.ndim > 1 else is_zero.view(1, -1)
        used = ~rows.all(1)
        if name not in self._unexamined:
            used |= self._engine.live_rows.flags.get(name, True)
        at_stake = candidates & _bits(used[:, None].expand_as(rows))
        if self._hooks.get(name):
            return at_stake.bool().any()
        count = _count(at_stake)
        needed = (count > 0) & (count >= _SMALLEST_SHARE * rows.shape[1] * used.sum())
        if self._nonzero.get(name) != is_zero.numel():
            needed |= (at_stake & _bits(self._weights[name] == 0)).bool().any()
        return needed

    def report(self) -> Tensor:
        """A byte for each compressed tensor."""
        flags = torch.zeros(len(self._names), dtype=torch.uint8, device=self._engine.device)
        for index, name in enumerate(self._names):
            if name in self._sightings:
                flags[index] = self._sightings[name].flags
        return flags

    def report_small(self) -> Tensor | None:
        """After `examine` and `observe`: the entries that leave the small masks, such as an attention's key bias."""
        seen = self._sightings
        moved = [seen[name].moved if name in seen else torch.zeros_like(bits) for name, bits in self._small.items()]
        return torch.cat(moved) if moved else None

    def apply(
        self, means: Mapping[str, Tensor], reports: Tensor, overflow: Tensor, small: Tensor | None = None
    ) -> None:
        """Update the masks from all ranks' reports, and clear their entries in the means and the residuals."""
        sightings, self._sightings = self._sightings, {}
        if not sightings or overflow:
            return
        leaving, known = {}, {}
        if small is not None:
            unions = dict(zip(self._small, bitwise_or(small).split(list(map(len, self._small.values()))), strict=True))
        for name, flags in zip(self._names, reports.T.tolist(), strict=True):
            if (seen := sightings.get(name)) is None:
                continue
            everywhere, anywhere = functools.reduce(operator.and_, flags), functools.reduce(operator.or_, flags)
            if anywhere & _UNEXAMINED and everywhere & _SOME_ZERO and not anywhere & _SOME_NOT_ZERO:
                continue  # No rank has had a gradient yet.
            self._let_go(name)
            if not (everywhere & _SOME_ZERO and anywhere & _NEEDS_MASK):
                continue
            if anywhere & _MORE_THAN_MASK:  # The ranks' candidates may differ, so the mask is made from all entries.
                self._masks[name], leaving[name] = torch.full_like(seen.moved, 255), seen.moved | ~seen.candidates
            else:
                self._masks[name] = seen.candidates
                if anywhere & _SOME_NOT_ZERO and small is not None and name in unions:
                    known[name] = unions[name]
                elif anywhere & _SOME_NOT_ZERO:
                    leaving[name] = seen.moved
        known.update(zip(leaving, _union(list(leaving.values()), self._engine.exchange), strict=True))
        for name, left in known.items():
            self._masks[name] &= ~left
            self._unmasked_zeros[name] = self._count_unmasked_zeros(name) if self._weights else 0
        for name, bits in self._masks.items():
            mask = unpack_flags(bits, means[name].numel()).view(means[name].shape)
            means[name].masked_fill_(mask, 0)
            if name in self._engine.residuals:
                self._engine.residuals[name].masked_fill_(self._engine.own_rows(name, mask), 0)

    def _let_go(self, name: str) -> None:
        self._masks.pop(name, None)
        self._pruned.discard(name)
        self._unexamined.discard(name)
        self._hooked.discard(name)
        self._again.discard(name)

    def save_into(self, tensors: State) -> None:
        for name in self._names:
            if name in self._masks:
                tensors[name]["mask"] = self._masks[name].to("cpu", copy=True)
            if name in self._nonzero and name not in self._unexamined:
                hooks = self._hooks[name] - (name in self._again)
                counts = [int(self._nonzero[name]), hooks, self._unmasked_zeros.get(name, 0)]
                tensors[name]["examined"] = torch.tensor(counts, device="cpu")

    def load_from(self, tensors: Mapping[str, State]) -> None:
        """Call it on a new instance. A tensor that the state says nothing about is examined as at the start."""
        for name in self._names:
            entry, shape = tensors.get(name, {}), torch.Size(self._engine.infos[name].shape)
            group = self._engine.group_of[name]
            if "examined" not in entry or group.method is None or entry["method"] != group.method.name:
                continue
            self._unexamined.discard(name)
            self._nonzero[name], self._hooks[name], self._unmasked_zeros[name] = entry["examined"].tolist()
            if "mask" in entry and len(entry["mask"]) == round_up(shape.numel(), 8 * _BLOCK_BYTES) // 8:
                self._masks[name] = entry["mask"].to(self._engine.device, copy=True)


def _bits(flags: Tensor) -> Tensor:
    packed = pack_flags(flags.flatten())
    return pad(packed, (0, -len(packed) % _BLOCK_BYTES))


def _count(bits: Tensor) -> Tensor:
    return unpack_flags(bits, 8 * len(bits)).count_nonzero()


def _union(sets: list[Tensor], exchange: Exchange) -> Sequence[Tensor]:
    """The union of each set over all ranks. It sends little if few bits are set."""
    if not sets:
        return []
    blocks = torch.cat(sets).view(-1, _BLOCK_BYTES)
    touched = unpack_flags(exchange.any_rank(pack_flags(blocks.bool().any(1))), len(blocks))
    if touched.any():
        blocks[touched] = exchange.any_rank(blocks[touched].view(-1)).view(-1, _BLOCK_BYTES)
    return blocks.view(-1).split(list(map(len, sets)))
