"""Notices when the user's gradient hooks begin to zero further entries, as when their mask is changed in place.

Zeros alone do not show that, since ReLU units and embeddings make many by chance. So the gradient is seen before and
after the hooks. That costs nothing for hooks that only read it.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gradcomp_lightning.engine.state import State
from gradcomp_lightning.engine.zero_rows import pack_flags
from gradcomp_lightning.torch_compat import gradient_hooks, to_front, version_of

# The examination that follows a change also sees the next pass, so only a streak this long needs another at its end.
_LONG_STREAK = 3


class _Watch:
    """A hook of ours on either side of a tensor's other hooks. Sets of entries are packed bits."""

    def __init__(self, leaf: Tensor, known: Tensor | None) -> None:
        self.leaf, self.others = leaf, gradient_hooks(leaf)
        self.known = known
        """The entries that were zero at the last change, and ever since. Empty for as long as the hooks only read."""
        self.grew: Tensor | bool = False
        self._before: tuple[Tensor, int, Tensor | None] | None = None
        self._handles = [to_front(leaf.register_hook(self._first)), leaf.register_hook(self._last)]

    def fits(self, leaf: Tensor) -> bool:
        return leaf is self.leaf and gradient_hooks(leaf) == [self._first, *self.others, self._last]

    def _first(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            writes = self.known is not None and len(self.known) > 0
            self._before = gradient, version_of(gradient), _zeros(gradient) if writes else None

    def _last(self, gradient: Tensor | None) -> None:
        before, self._before = self._before, None
        if before is None or gradient is None:
            return
        given, version, zeros_given = before
        if self.known is not None and zeros_given is not None:
            zeros = _zeros(gradient)
            grew = (zeros & ~zeros_given & ~self.known).bool().any()
            self.known, self.grew = torch.where(grew, zeros, zeros & self.known), grew | self.grew
        elif gradient is given and version_of(gradient) == version:
            self.known = gradient.new_empty(0, dtype=torch.uint8)
        else:  # New hooks have their tensor examined anyway.
            self.known, self.grew = _zeros(gradient), self.known is not None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


class HookZeros:
    """Watches the tensors that have a gradient hook of the user's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._watches: dict[str, _Watch] = {}
        self._unwatched: dict[str, Tensor] = {}
        """The `known` of the tensors that have no watch at present."""
        self._streaks: dict[str, Tensor] = {}
        """In how many passes in a row a tensor's hooks have zeroed further entries, up to `_LONG_STREAK`."""

    def watch(self, name: str, leaf: Tensor, ours: Callable[..., object]) -> int:
        """Before a forward pass: return the number of the user's hooks. `ours` is not one of them."""
        watch = self._watches.get(name)
        if watch is not None and not watch.fits(leaf):
            self._watches.pop(name).remove()
            if watch.known is not None:  # A hook may have been replaced by one with another mask.
                self._unwatched[name] = watch.known
            watch = None
        count = sum(hook != ours for hook in (watch.others if watch else gradient_hooks(leaf)))
        if count and watch is None and leaf.requires_grad:
            known = self._unwatched.pop(name, None)
            fits = known is not None and len(known) in (0, -(-leaf.numel() // 8))
            self._watches[name] = _Watch(leaf, known if fits else None)
        return count

    def report(self, is_sparse: Callable[[str], bool]) -> dict[str, Tensor]:
        """Whether each watched tensor needs examining, because its hooks have zeroed further entries.

        Hooks that do so in every pass, as gradient dropout does, keep no mask, and count only when they start and
        stop. Over sparse weights they always count, since there the mask moves.
        """
        report = {}
        for name, watch in self._watches.items():
            if watch.grew is not False or name in self._streaks:
                before = self._streaks.get(name, torch.zeros((), dtype=torch.uint8, device=self._device))
                self._streaks[name] = streak = (before + 1).clamp_max(
                    1 if is_sparse(name) else _LONG_STREAK
                ) * watch.grew
                report[name], watch.grew = (streak == 1) | ((streak == 0) & (before == _LONG_STREAK)), False
        return report

    def save_into(self, tensors: State) -> None:
        for name, known in (self._unwatched | {name: watch.known for name, watch in self._watches.items()}).items():
            if known is not None:
                tensors[name]["hook_zeros"] = known.to("cpu", copy=True)
        for name, streak in self._streaks.items():
            tensors[name]["hook_streak"] = streak.to("cpu", copy=True)

    def load_from(self, tensors: Mapping[str, State]) -> None:
        self.remove()
        self._unwatched, self._streaks = (
            {name: entry[kind].to(self._device) for name, entry in tensors.items() if kind in entry}
            for kind in ("hook_zeros", "hook_streak")
        )

    def remove(self) -> None:
        while self._watches:
            self._watches.popitem()[1].remove()


def _zeros(gradient: Tensor) -> Tensor:
    return pack_flags((gradient == 0).flatten())
