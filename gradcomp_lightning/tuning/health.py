"""The signal of harm to training, from a few hundred entries of each matrix. See docs/health.md."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import fmean

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.comm.pending import Pending
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.local_sgd.rounds import Rounds
from gradcomp_lightning.optimizer_hooks import parameters_of
from gradcomp_lightning.spec import describe
from gradcomp_lightning.torch_compat import local_shard

KEY = "compression/health"
WINDOW = 48
"""The backward passes of one measurement, unless a round of local steps has more."""
WARN_ABOVE = 1.5
"""Health below 1 is good. Up to this, a noisy or coarse code may still do little harm."""
_ENTRIES = 384
# A model with more matrices has them measured in turns, so that the cost does not grow with it.
_MOST_WATCHED = 32
# What counts as a health of 1: the lost descent in each mode, and the negative cosine of consecutive gradients.
_EVERY_STEP_UNIT, _LOCAL_STEPS_UNIT, _REVERSAL_UNIT = 0.25, 0.35, 0.1
# Below this cosine with their gradients, the weights were not moved by an optimizer that applied them.
_LEAST_ALIGNMENT = 0.1
_MOST_PERSISTENCE = 2.0
_SIZE_SETTINGS = ("rank", "k", "compression_ratio", "base_ratio", "sketch_size", "bits")


def _sample(tensor: Tensor) -> Tensor:
    """The same entries in any memory format, spread over the rows and the columns."""
    size = tensor.numel()
    stride = size // _ENTRIES
    while math.gcd(stride, size) > 1:
        stride -= 1
    if tensor.is_contiguous():
        return tensor.as_strided((_ENTRIES,), (stride,))
    return tensor.take(torch.arange(0, _ENTRIES * stride, stride, device=tensor.device))


def _cosines(left: Tensor, right: Tensor) -> Tensor:
    """Of each pair of rows. A row of zeros gives NaN."""
    return (left / left.norm(dim=1, keepdim=True) * (right / right.norm(dim=1, keepdim=True))).sum(1)


class Health:
    """Measures an averager's matrices in windows of passes, and warns. Results reach the host later, so no GPU waits.

    A sync tells it what the training loop does, and every rank must hear of each pass.
    """

    def __init__(self, averager: Averager) -> None:
        self._parameters, self._link, self._config = averager.parameters, averager.link, averager.config
        matrices = [name for name, p in self._parameters.items() if p.ndim > 1 and local_shard(p).numel() >= _ENTRIES]
        turns = math.ceil(len(matrices) / _MOST_WATCHED) if self._can_harm(averager) else 0
        self._turns = deque(matrices[turn::turns] for turn in range(turns))
        self._passes = 0
        self._arriving: tuple[list[str], HostCopy] | None = None
        self._by_layer: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=2))
        self._by_window: deque[float] = deque(maxlen=2)
        self._warned = False

    @staticmethod
    def _can_harm(averager: Averager) -> bool:
        return averager.config.local_steps > 1 or any(engine.compressed for engine in averager.engines)

    def value(self) -> float | None:
        """The mean over the matrices and the last two windows. None until one has been measured."""
        self._collect()
        return fmean(self._by_window) if self._by_window else None

    def by_layer(self) -> dict[str, float]:
        self._collect()
        return {name: fmean(values) for name, values in self._by_layer.items()}

    def after_pass(self) -> None:
        """A backward pass that counts as a step has ended."""

    def preparing_update(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """A block in which the averager gets ready for an update."""
        return nullcontext()

    def settle(self) -> None:
        """End any transfer that is under way. Every rank must call it."""

    def _samples(self, tensors: Mapping[str, Tensor], names: Iterable[str] | None = None) -> Tensor:
        """A row for each of `names`, or for each matrix whose turn it is."""
        rows = [_sample(local_shard(tensors[name]).detach()) for name in names or self._turns[0]]
        return torch.stack([row.to(self._link.device, non_blocking=True) for row in rows]).float()

    def _end_window(self) -> list[str]:
        """Return the matrices that it measured."""
        self._turns.rotate(-1)
        self._passes = 0
        return self._turns[-1]

    def _report(self, names: list[str], values: Tensor) -> None:
        """A value that is not finite means that the matrix could not be measured."""
        self._collect()
        self._arriving = names, HostCopy(values)

    def _collect(self) -> None:
        if self._arriving is None:
            return
        (names, values), self._arriving = self._arriving, None
        measured = {name: value for name, value in zip(names, values.get(), strict=True) if math.isfinite(value)}
        for name, value in measured.items():
            self._by_layer[name].append(value)
        if measured:
            self._by_window.append(fmean(measured.values(), list(map(self._weight, measured))))

    def _weight(self, name: str) -> int:
        """A matrix's weight in the mean."""
        return 1

    def _warn_if_bad(self) -> None:
        value = self.value() or 0.0
        if self._warned or value <= WARN_ABOVE or len(self._by_window) < 2:
            return
        self._warned = True
        layers = self.by_layer()
        worst = sorted(layers, key=layers.__getitem__, reverse=True)[:3]
        announce(
            f"{describe(self._config)!r} is probably harming this model: {KEY} is {value:.1f}, and below "
            f"1 is healthy. The worst layers are {', '.join(f'{name} ({layers[name]:.1f})' for name in worst)}. "
            f"{_remedy(self._config, worst[0])} sync.layer_stats() has every layer's figure.",
            world_rank(),
        )


def _remedy(config: CompressionConfig, worst: str) -> str:
    method = config.method_for(worst)
    if not config.error_feedback and method.uses_residual:
        return "Remove error_feedback=false."
    if config.local_steps > 1:
        if config.outer_momentum or (config.outer_lr or 1) > 1:
            return "Remove outer_lr and outer_momentum, so that the outer step finds its own length."
        return "Lower local_steps, or take a finer code, as 'fast-link' does."
    if config.take_over_momentum is False and method.momentum_limit < 1:
        return "Remove take_over_momentum=false."
    override = f"a finer method in overrides, such as ';{worst}=quantization' in the spec."
    setting = next((name for name in _SIZE_SETTINGS if name in method.field_names()), None)
    return f"Raise {method.name}'s {setting}, or give them {override}" if setting else f"Give them {override}"


def _lost_descent(gradients: Tensor, descent: Tensor, reference: Tensor) -> Tensor:
    """For each row, the share by which its cosine of `gradients` and `descent` falls short of `reference`."""
    lost = (1 - _cosines(gradients, descent) / reference).clamp(0, 1)
    return torch.where(reference > _LEAST_ALIGNMENT, lost, math.nan)


def _persistence(mean_sums: Tensor, energy: Tensor, ranks: int) -> Tensor:
    """It is 1 for gradients that are independent between steps and ranks. `energy` is the sum of one rank's squares.

    Losing noise does no harm, but a direction that keeps coming back is one that the model fails to learn.
    """
    return (ranks * mean_sums.square().sum(1) / energy).clamp_max(_MOST_PERSISTENCE)


class EveryStepHealth(Health):
    """How much less the weights follow the exact gradients than the delivered ones.

    Over a window, error feedback has had time to deliver, and the optimizer's own habits cancel in the ratio of the two
    cosines. The share that is lost is weighted by the exact gradients' persistence.

    A method that lowers the optimizer's momentum also takes away its damping. That harm cancels over a window, so for
    those methods we also measure how far each gradient turns back from the last.

    A pass is `begin`, `see_own` for every gradient, and `see_means`.
    """

    def __init__(self, averager: Averager) -> None:
        super().__init__(averager)
        self._own: dict[str, Tensor] = {}

    @torch.no_grad()
    def begin(self) -> None:
        if not self._turns:
            return
        self._warn_if_bad()
        if self._passes == WINDOW:
            values = self._measure()
            self._report(self._end_window(), values)
        if not self._passes:
            self._start = self._samples(self._parameters)
            self._last = torch.zeros_like(self._start)
            # This rank's gradients, the delivered ones, and the products of the first with themselves and the last.
            self._sums = self._start.new_zeros(4, *self._start.shape)
        self._passes += 1
        self._own = {}

    @torch.no_grad()
    def see_own(self, gradients: Mapping[str, Tensor]) -> None:
        """Some of this rank's gradients, before they are averaged."""
        if self._turns and (names := [name for name in self._turns[0] if name in gradients]):
            self._own.update(zip(names, torch.stack([_sample(gradients[name]) for name in names]), strict=True))

    @torch.no_grad()
    def see_means(self, means: Mapping[str, Tensor], scale: Tensor | None) -> None:
        """A pass in which a matrix overflowed is left out of its sums."""
        if not self._turns:
            return
        own = torch.stack([self._own[name] for name in self._turns[0]]).float()
        both = torch.stack([own, self._samples(means)])
        if scale is not None:
            both /= scale
        terms = torch.cat([both, both[:1] * torch.stack([both[0], self._last])])
        terms = torch.where(terms.sum((0, 2), keepdim=True).isfinite(), terms, 0.0)
        self._sums += terms
        self._last = terms[0]

    def _measure(self) -> Tensor:
        own, delivered, squares, products = self._sums
        ranks, energy = self._link.size, squares.sum(1)
        exact = self._link.all_reduce(own.bfloat16()).float() / ranks
        descent = self._start - self._samples(self._parameters)
        lost = _lost_descent(exact, descent, _cosines(delivered, descent))
        config = self._config
        undamped = [config.caps_momentum(config.method_for(name)) for name in self._turns[0]]
        reversal = -products.sum(1) / energy * torch.tensor(undamped, device="cpu").to(energy.device, non_blocking=True)
        return torch.maximum(lost * _persistence(exact, energy, ranks) / _EVERY_STEP_UNIT, reversal / _REVERSAL_UNIT)


class LocalStepsHealth(Health):
    """How much less this rank's weights follow all ranks' gradients than the mean of the optimizers' updates does.

    That mean is what exact averaging after every update would apply. The weights differ from it by what the code and
    the outer step add, and by the noise of this rank's batches that no round has averaged away yet. The share
    that is lost is weighted by the gradients' persistence.
    """

    _start: Tensor
    _corrections: Tensor
    _gradients: Tensor
    """For each matrix, the sums of this rank's gradients in the window, and those of their squares."""

    def __init__(self, averager: Rounds) -> None:
        super().__init__(averager)
        self._rounds = averager
        self._window = max(WINDOW, self._config.local_steps)
        self._means: Pending | None = None
        """Of the last window's gradients and updates, while they are on the link."""

    @torch.no_grad()
    def after_pass(self) -> None:
        if not self._turns or self._rounds.local_step <= 0:
            return
        self._warn_if_bad()
        # A hop leaves with the next step's batch, and then gets as long as a fragment, so no rank waits for it.
        hop = min(self._rounds.delay + 1, self._window // 2)
        if self._passes >= 2 * hop:
            self.settle()
        elif self._means and self._passes == hop:
            self._means.advance()
        if self._passes == self._window:
            descent = self._start - self._samples(self._parameters)
            gradients, squares = self._gradients.unbind(1)
            sums = torch.stack([gradients, descent + self._corrections])
            if inside := self._link.inside:
                inside.all_reduce(sums).div_(inside.size)
            self._means = Pending(self._link.slow_part.mean_in_two_hops(sums.bfloat16()))
            self._measured = self._end_window(), descent, squares.sum(1)
        if not self._passes:
            self._start = self._samples(self._parameters)
            self._corrections = torch.zeros_like(self._start)
            self._gradients = self._start.new_zeros(len(self._start), 2, _ENTRIES)
        self._passes += 1

    @contextmanager
    def preparing_update(self, optimizer: Optimizer) -> Iterator[None]:
        """The outer steps' corrections reach the weights in this block. All else that moves them counts as updates."""
        if not self._passes:
            yield
            return
        names, updated = self._turns[0], set(parameters_of(optimizer))
        gradients = {name: p.grad for name in names if (p := self._parameters[name]) in updated and p.grad is not None}
        if gradients:
            rows = self._samples(gradients, gradients).nan_to_num_(0, 0, 0)
            self._add(self._gradients, gradients, torch.stack([rows, rows.square()], 1))
        due = [name for name in names if name in self._rounds.model.corrections]
        before = self._samples(self._parameters, due) if due else None
        yield
        if before is not None:
            self._add(self._corrections, due, self._samples(self._parameters, due) - before)

    def _add(self, sums: Tensor, names: Collection[str], rows: Tensor) -> None:
        if len(names) == len(sums):
            sums += rows
        else:
            torch._foreach_add_([sums[self._turns[0].index(name)] for name in names], rows.unbind())

    @torch.no_grad()
    def settle(self) -> None:
        if self._means is None:
            return
        (gradients, updates), self._means = self._means.result().float(), None
        names, descent, energy = self._measured
        lost = _lost_descent(gradients, descent, _cosines(gradients, updates))
        self._report(names, lost * _persistence(gradients, energy, self._link.size) / _LOCAL_STEPS_UNIT)

    def _weight(self, name: str) -> int:
        """Small matrices, which a coarse code serves well, would otherwise hide the harm to the large ones."""
        return self._parameters[name].numel()
