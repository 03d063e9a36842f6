"""The rule for what enters the residual: a backward pass counts only as far as the optimizer used its gradient.

A gradient that is skipped, cleared or cut down by clipping would otherwise come back from the residual in later steps.
So each gradient's norm is taken when we deliver it, and again when an optimizer is about to apply it. Their ratio is
the share that was applied. It is judged against the parameter's usual share: clipping that shrinks every step alike is
part of the learning rate, and must not weaken error feedback.

An optimizer can also clip where we cannot see it, as on a copy of the gradient. So a pass that is far larger than the
recent ones is taken to have been clipped, unless one of torch's own optimizers applies it.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradcomp_lightning.engine import Engine, Transaction
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.group import copy_by_dtype
from gradcomp_lightning.engine.state import State, own_state
from gradcomp_lightning.ops import Shape, primitives

# State up to this size always has a copy to go back to.
CHEAP_COPY_BYTES = 2**26
# A larger one gets a copy for each parameter that is cleared twice, and in more than this share of the passes.
_OFTEN = 0.01
# A pass is an outlier if its norm is over this many times the usual one, or, if it is unchecked, the next.
_OUTLIER = 10
# The latest pass has this weight in the usual squared norm, in which an outlier counts as so many times the usual norm.
# So a lasting rise soon becomes usual, but not a corrupt batch in every ten.
_NEWEST, _OUTLIER_COUNTS = 0.05, 3
# An optimizer that lets this many passes go by before its first step may not be what applies the gradients.
_PATIENCE = 10


def weight_of_pass(share: float, usual: float) -> float:
    """1 down to half the usual share, and from there quadratically to 0, so that a corrupt batch leaves nothing."""
    return min(2 * share / usual, 1.0) ** 2 if math.isfinite(share) else 0.0


@dataclass
class _Account:
    """One parameter's state in the engine, and what has become of its gradients."""

    state: list[Tensor]
    shape: Shape | None
    """That of the part of the tensor whose gradients this rank keeps."""
    shared: bool
    """Whether some of `state` must be the same on all ranks."""
    saved: list[Tensor] = field(default_factory=list)
    """A copy of `state` from before the gradient that is pending. Empty if none is kept."""
    pending: float | None = None
    """The norm of the gradient that was delivered and is not yet applied."""
    unchecked: float | None = None
    """The norm of the last gradient, if that was the first or no optimizer showed what became of it."""
    usual_norm: float = 0.0
    """The root mean square of the recent gradients' norms. It leaves out the first, which may be an outlier."""
    most_weight: float = 1.0
    """The most that the pending pass may count. It is below 1 for an outlier."""
    kept: float = 1.0
    """The product of the weights that were given since the last pass began."""
    usual_share: float = 1.0
    times_cleared: int = 0
    ever_applied: bool = False

    @property
    def sums(self) -> list[Tensor]:
        """The part of `state` that is made of gradients, and so starts at zero."""
        return [view for view in self.state if view.shape == self.shape]

    @property
    def screens_next(self) -> bool:
        """A rank's own gradient is no judge of shared state."""
        return self.unchecked is not None and not self.shared and bool(self.sums)

    @property
    def expected_norm(self) -> float:
        return self.usual_norm or self.unchecked or 0.0

    def note_norm(self, norm: float) -> None:
        if self.expected_norm:
            self.usual_norm = math.sqrt((1 - _NEWEST) * (self.usual_norm or norm) ** 2 + _NEWEST * norm**2)
        self.unchecked = None if self.usual_norm else norm

    def count_pass(self, weight: float) -> None:
        """Keep that much of the pending pass. Without a copy, the residual from before it shrinks too."""
        weight = min(weight, self.most_weight)
        self.pending, self.most_weight = None, 1.0
        self.kept *= weight
        if weight == 1:
            return
        if not self.saved:
            for tensor in self.sums:
                tensor.mul_(weight)
            return
        for tensor, saved in zip(self.state, self.saved, strict=True):
            if weight:
                tensor.lerp_(saved, 1 - weight)
            else:
                tensor.copy_(saved)


class AppliedGradients:
    """Follows each compressed gradient from its delivery to an optimizer, and weighs its trace in the engine's state.

    The norms reach the host while the next forward pass is queued, so a GPU does not run dry.

    Args:
        engine: Its state is changed in place.
        gradient_of: A parameter's `.grad` by name, or this rank's shard of it.
    """

    def __init__(self, engine: Engine, gradient_of: Callable[[str], Tensor | None]) -> None:
        self._gradient_of = gradient_of
        self._names = engine.compressed_names
        self._accounts: dict[str, _Account] = {}
        for group in engine.compressed:
            for info, kinds in zip(group.infos, group.state().values(), strict=True):
                if state := list(kinds.values()):
                    shape = group.codec_shapes.get(info.name) if group in engine.owned else info.shape
                    self._accounts[info.name] = _Account(state, shape, bool(group.codec.shared_state))
        nbytes = sum(view.nbytes for account in self._accounts.values() for view in account.state)
        self._copy_is_cheap = nbytes <= CHEAP_COPY_BYTES
        self._passes = 0
        self._delivered: tuple[list[str], HostCopy] | None = None
        self._applied: list[tuple[list[str], HostCopy]] = []
        self._left: list[tuple[list[str], HostCopy]] = []
        """The norms of the gradients that an optimizer has written to, as it left them."""
        self._maybe_clipped: set[str] = set()
        self._joined = False
        self.named: Collection[str] = ()
        """The parameters of the optimizers that the user has named."""

    def before_pass(self, scaled: bool) -> None:
        """A loss scaler skips steps as a matter of course, so under one (`scaled`) there is always a copy."""
        copies, sources = [], []
        for account in self._accounts.values():
            often_cleared = account.times_cleared > max(_OFTEN * self._passes, 1)
            if account.pending is None and account.saved:
                copies += account.saved
                sources += account.state
            elif account.pending is None and (scaled or self._copy_is_cheap or often_cleared):
                account.saved = [view.clone() for view in account.state]
            account.kept = 1.0
        copy_by_dtype(copies, sources)
        self._passes += 1

    def follow(self, least: Callable[[list[float]], list[float]]) -> None:
        """Under `join()`, before a pass: a rank that had joined sees no update, and takes the others' weights.

        `least` gives the smallest of each value over the ranks.
        """
        accounts = [self._accounts.get(name) for name in self._names]  # The ranks of a machine have different ones.
        weights = least([account.kept if account else 1.0 for account in accounts])
        for account, weight in zip(accounts, weights, strict=True):
            if account and self._joined:
                account.count_pass(weight)

    def screen(self, gradients: Mapping[str, Tensor], scale: Tensor | None) -> None:
        """See this rank's new gradients. They are the only evidence on the last ones that are unchecked."""
        accounts = {name: self._accounts[name] for name in gradients if name in self._accounts}
        accounts = {name: account for name, account in accounts.items() if account.screens_next}
        if accounts:
            norms = _unscaled_norms([gradients[name] for name in accounts], scale)
            for account, norm in zip(accounts.values(), norms, strict=True):
                torch._foreach_mul_(account.sums, ~((norm > 0) & (_OUTLIER * norm < account.unchecked)))

    def after_pass(self, gradients: Mapping[str, Tensor], transaction: Transaction, joined: bool) -> None:
        self._joined = joined
        if not self._accounts:
            return
        names = list(self._accounts)
        norms = _unscaled_norms([gradients[name] for name in names], transaction.scale)
        if transaction.unused_everywhere:
            no = norms.new_zeros((), dtype=torch.bool)
            norms.masked_fill_(torch.stack([transaction.unused_everywhere.get(name, no) for name in names]), 0)
        if joined:  # It keeps the usual norms up to date, and takes the weights from the others.
            self._judge_size(dict(zip(names, norms.tolist(), strict=True)))
            for account in self._accounts.values():
                account.most_weight = 1.0
        else:
            self._delivered = names, HostCopy(norms)

    def before_update(self, names: Collection[str], scale: Tensor | None, may_clip: bool) -> None:
        """An optimizer is about to apply these parameters' gradients, which still carry the loss scale `scale`."""
        if may_clip:
            self._maybe_clipped.update(names)
        self._applied += self._take_norms(names, scale)

    def after_update(self, names: Collection[str]) -> None:
        """The optimizer has written to these gradients. If that made them smaller, it has clipped them."""
        self._left += self._take_norms(names, None)

    def _take_norms(self, names: Collection[str], scale: Tensor | None) -> list[tuple[list[str], HostCopy]]:
        if self._delivered is None and all(account.pending is None for account in self._accounts.values()):
            return []
        gradients = {
            name: found for name in names if name in self._accounts and (found := self._gradient_of(name)) is not None
        }
        return [(list(gradients), HostCopy(_unscaled_norms(list(gradients.values()), scale)))] if gradients else []

    @torch.no_grad()
    def settle(self) -> None:
        """Act on what has become of the pending gradients. Call it before a backward pass adds to `.grad`."""
        if self._delivered is not None:
            delivered, self._delivered = _read([self._delivered]), None
            self._judge_size(delivered)
            for name, norm in delivered.items():
                if not math.isfinite(norm):
                    self._accounts[name].count_pass(0.0)
                elif norm:
                    self._accounts[name].pending = norm
        # The last word is that of the innermost of several optimizers.
        applied, left = _read(self._applied), _read(self._left)
        maybe_clipped, self._applied, self._left, self._maybe_clipped = self._maybe_clipped, [], [], set()
        for name, norm in applied.items():
            if name not in maybe_clipped:
                self._accounts[name].most_weight = 1.0
            # An optimizer that leaves zeros has cleared the gradient after using it.
            self._count_applied(self._accounts[name], min(norm, left.get(name) or norm))
        self._count_cleared()

    def _judge_size(self, norms: Mapping[str, float]) -> None:
        """The tensors are judged together, since one alone may well jump, as behind a gate that starts at zero."""
        passing = [(self._accounts[name], norm) for name, norm in norms.items() if 0 < norm < math.inf]
        size = math.hypot(*(norm for account, norm in passing if account.expected_norm))
        bound = _OUTLIER * math.hypot(*(account.expected_norm for account, _ in passing))
        share = bound / size if size > bound else 1.0
        for account, norm in passing:
            account.most_weight = share**2
            account.note_norm(norm if share == 1 else _OUTLIER_COUNTS / _OUTLIER * share * norm)

    def _count_applied(self, account: _Account, norm: float) -> None:
        account.ever_applied = True
        if account.pending is not None:
            share, usual = norm / account.pending, account.usual_share
            account.count_pass(weight_of_pass(share, usual))
            if 0 < share < math.inf:  # It halves at most, so that a run of bad batches does not become the usual.
                account.usual_share = math.sqrt(usual * max(share, usual / 4))

    def _count_cleared(self) -> None:
        """A pending gradient that is still in `.grad` is being accumulated, and shares the fate of the sum."""
        gradients = {}
        for name, account in self._accounts.items():
            if account.pending is None:
                continue
            # A rank's own gradient is no judge of shared state. Such methods have their optimizer named.
            if account.ever_applied or (account.shared and name in self.named and self._passes <= _PATIENCE):
                gradients[name] = self._gradient_of(name)
            else:  # The user may well apply it in some other way.
                account.unchecked = account.pending
                account.count_pass(1.0)
        kept = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        norms = dict(zip(kept, primitives.norms(list(kept.values())).tolist(), strict=True))
        for name in gradients:
            if not norms.get(name):
                self._accounts[name].count_pass(0.0)
                self._accounts[name].times_cleared += 1

    def save_into(self, tensors: State) -> None:
        """Add to the engine's saved state. No checkpoint holds gradients, so a pending one counts as cleared there."""
        for name, account in self._accounts.items():
            entry, waiting = tensors[name], account.pending is not None
            if waiting:
                stored = [tensor for kind, tensor in own_state(entry).items() if kind != "live_rows"]
                replace(account, state=stored).count_pass(0.0)
            history = account.usual_share, account.times_cleared + waiting, account.ever_applied, bool(account.saved)
            values = [self._passes, account.unchecked or 0, *history]
            entry["applied"] = torch.tensor(values, dtype=torch.float64, device="cpu")
            if account.usual_norm:
                entry["usual_norm"] = torch.tensor(account.usual_norm, dtype=torch.float64, device="cpu")

    def load_from(self, tensors: Mapping[str, State]) -> None:
        """Call it on a new instance, once the engine's state is loaded."""
        for name, account in self._accounts.items():
            if (history := tensors.get(name, {}).get("applied")) is not None:
                passes, unchecked, account.usual_share, cleared, applied, copied = history.tolist()
                self._passes, account.times_cleared, account.ever_applied = int(passes), int(cleared), bool(applied)
                account.unchecked, account.usual_norm = unchecked or None, float(tensors[name].get("usual_norm", 0))
                account.saved = [view.clone() for view in account.state] if copied else []


def _read(copies: list[tuple[list[str], HostCopy]]) -> dict[str, float]:
    return {name: norm for names, norms in copies for name, norm in zip(names, norms.get(), strict=True)}


def _unscaled_norms(gradients: list[Tensor], scale: Tensor | None) -> Tensor:
    norms = primitives.norms(gradients)
    return norms if scale is None else norms / scale
