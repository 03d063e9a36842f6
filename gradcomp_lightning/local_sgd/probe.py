"""Tests whether the training loop keeps a change that we make to the weights, as local SGD needs it to.

An optimizer that shards its work over the ranks, or that has a copy of the weights which we cannot find, overwrites
them. So before an update we shrink a random half of some sampled entries, and afterwards we see whether that is still
there, and take it back. The update cannot know which half we chose, so a false alarm is all but impossible.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.engine.fingerprints import sample
from gradcomp_lightning.local_sgd.inner import InnerOptimizers
from gradcomp_lightning.optimizer_hooks import steps_under_way
from gradcomp_lightning.torch_compat import local_data

_UPDATES, _SAMPLED, _SHRINK = 2, 1024, 1 / 8
# A change counts as lost if this share of it is gone, and chance is this many standard deviations away.
_LOST_SHARE, _SIGMAS = 0.25, 6


class _Mark(NamedTuple):
    before: Tensor
    after: Tensor
    contrast: Tensor
    """The change for the entries that were chosen, and minus what it would have been for the others."""


class UpdateProbe:
    """Tests the first updates of each optimizer. It also keeps `inner` up to date.

    Args:
        inner: The optimizers, whose copies of the weights get the same change.
        seed: Ranks with the same seed change the same entries.
        sees_first_update: Whether it tests an optimizer's very first update. That one is no evidence against it, since
            a constraint inside the step then overwrites the initial weights that lie outside.
    """

    def __init__(self, inner: InnerOptimizers, seed: int, sees_first_update: bool = False) -> None:
        self._inner = inner
        self._seed = seed
        self._sees_first_update = sees_first_update
        self._marks: dict[str, _Mark] = {}
        self._updating: weakref.ref[Optimizer] | None = None
        self._decay: dict[str, float] = {}
        self.updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        """How many updates of each optimizer were tested."""
        self.credit = 0
        """The same for an optimizer that is new here. After a resume, the earlier run has tested it."""
        self.fault: str | None = None
        """Why local steps would not work."""

    @property
    def marked(self) -> list[str]:
        return list(self._marks)

    def before_update(self, optimizer: Optimizer) -> None:
        self._inner.add(optimizer)
        self._updating = weakref.ref(optimizer)
        tested = self.updates.setdefault(optimizer, self.credit)
        if tested < _UPDATES:
            self._decay |= self._inner.decay_factors(optimizer)
            self.mark(self._inner.names_of(optimizer), attempt=tested)

    def after_update(self, optimizer: Optimizer) -> None:
        self._updating = None
        fault, tested = self.fault, self.updates.get(optimizer, 0)
        if self._marks and self.finish(self._inner.names_of(optimizer)):
            self.updates[optimizer] = tested + 1
            if self._sees_first_update and not tested:
                self.fault = fault

    def before_forward(self) -> None:
        """Optimizers such as LBFGS decide by the gradient how many passes to make, so ranks would make unequal ones."""
        optimizer = self._updating and self._updating()
        if optimizer and steps_under_way(optimizer):
            self.fault = self.fault or f"{type(optimizer).__name__} makes several backward passes in one step"

    def _entries(self, name: str) -> Tensor:
        return sample(local_data(self._inner.parameters[name]), _SAMPLED)

    @torch.no_grad()
    def mark(self, names: Iterable[str], attempt: int) -> None:
        generator = torch.Generator("cpu").manual_seed(1000 * self._seed + attempt)
        copies = self._inner.copies()
        for name in names:
            if name in self._marks:
                continue
            entries = self._entries(name)
            chosen = (torch.rand(len(entries), generator=generator, device="cpu") < 0.5).to(entries.device)
            before = entries.clone()
            shrunk = before * (1 - _SHRINK)
            entries.copy_(torch.where(chosen, shrunk, before))
            after = self._entries(name).clone()
            change = shrunk.double() - before.double()
            self._marks[name] = _Mark(before, after, torch.where(chosen, change, -change))
            _add_to_samples(copies.get(name, ()), after - before)

    @torch.no_grad()
    def finish(self, names: Iterable[str]) -> bool:
        """Judge and undo the change of these parameters. Return whether anything else has moved them."""
        marks = {name: self._marks.pop(name) for name in names if name in self._marks}
        if not marks:
            return False
        copies, evidence = self._inner.copies(), []
        for name, mark in marks.items():
            entries, decay = self._entries(name), self._decay.pop(name, 1.0)
            update, change = entries.double() - mark.after.double(), mark.after.double() - mark.before.double()
            products = update * mark.contrast
            evidence.append(torch.stack([-products.sum(), products.square().sum(), change.square().sum()]))
            restored = torch.where(update == 0, mark.before.double(), entries - decay * change)
            if not self._is_lost(name, evidence[-1]):
                _add_to_samples(copies.get(name, ()), restored - entries)
                entries.copy_(restored)
        total = torch.stack(evidence).sum(0)
        self._is_lost(next(iter(marks)), total)  # Small tensors tell only together.
        return bool(total[1] != 0)

    def _is_lost(self, name: str, evidence: Tensor) -> bool:
        undone, variance, size = evidence.tolist()
        lost = undone > _LOST_SHARE * size and undone > _SIGMAS * variance**0.5
        if lost and self.fault is None:
            self.fault = (
                f"the optimizer or the loop overwrites {name!r} from another rank or from a copy of the weights, and "
                "so would undo every outer step (optimizers that shard their work over the ranks do that, and those "
                "with master weights in flat buffers)"
            )
        return lost


def _add_to_samples(tensors: Iterable[Tensor], change: Tensor) -> None:
    for tensor in tensors:
        sample(tensor, _SAMPLED).add_(change.to(tensor))
