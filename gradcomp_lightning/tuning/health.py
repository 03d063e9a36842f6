"""Signals of harm to training, from a few hundred entries of each matrix. See docs/health.md."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.local_sgd.rounds import Rounds
from gradcomp_lightning.spec import describe
from gradcomp_lightning.torch_compat import local_shard

WINDOW = 48
"""The backward passes of one measurement."""
WARN_ABOVE = 1.5
"""Health below 1 is good. Up to this, a noisy code such as randomk may still do little harm."""
_ENTRIES = 384
# A model with more matrices has them measured in turns, so that the cost does not grow with it.
_MOST_WATCHED = 32
_LOST_DESCENT_LIMIT, _DRIFT_UNIT = 0.25, 0.4
# Below this cosine with their gradients, the weights were not moved by an optimizer that applied them.
_LEAST_ALIGNMENT = 0.1
_MOST_PERSISTENCE = 2.0
# A matrix that starts at zero drifts by any multiple of its norm.
_MOST_DRIFT = 2.0
# The passes of a window in which the drift is sampled. They meet every phase of a round about equally.
_DRIFT_PASSES = (1, 8, 15, 22, 29, 36, 43, 48)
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
    """Measures an averager's matrices in windows of passes. Results reach the host a pass later, so no GPU waits."""

    key: ClassVar[str]
    """What `value` is logged as."""

    def __init__(self, averager: Averager) -> None:
        self._parameters, self._link, self._config = averager.parameters, averager.link, averager.config
        matrices = [name for name, p in self._parameters.items() if p.ndim > 1 and local_shard(p).numel() >= _ENTRIES]
        turns = math.ceil(len(matrices) / _MOST_WATCHED) if self._can_harm(averager) else 0
        self._turns = deque(matrices[turn::turns] for turn in range(turns))
        self._passes = 0
        self._arriving: tuple[list[str], HostCopy] | None = None
        self._by_layer: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=2))
        self._by_window: deque[float] = deque(maxlen=2)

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

    def _samples(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A row for each matrix whose turn it is."""
        rows = [_sample(local_shard(tensors[name]).detach()) for name in self._turns[0]]
        return torch.stack([row.to(self._link.device, non_blocking=True) for row in rows]).float()

    def _end_window(self, values: Tensor) -> None:
        """A value that is not finite means that the matrix could not be measured."""
        self._collect()
        self._arriving = self._turns[0], HostCopy(values)
        self._turns.rotate(-1)
        self._passes = 0

    def _collect(self) -> None:
        if self._arriving is None:
            return
        (names, values), self._arriving = self._arriving, None
        measured = {name: value for name, value in zip(names, values.get(), strict=True) if math.isfinite(value)}
        for name, value in measured.items():
            self._by_layer[name].append(value)
        if measured:
            self._by_window.append(fmean(measured.values()))


class LostDescent(Health):
    """For every-step compression: how much less the weights follow the exact gradients than the delivered ones.

    Over a window, error feedback has had time to deliver, and the optimizer's own habits cancel in the ratio of the two
    cosines. The share that is lost is weighted by the exact gradients' persistence: losing noise does no harm, but a
    direction that keeps coming back is one that the model fails to learn.

    A pass is `begin`, `see_own` for every gradient, and `see_means`. Every rank must take part in each.
    """

    key = "compression/health"

    def __init__(self, averager: Averager) -> None:
        super().__init__(averager)
        self._own: dict[str, Tensor] = {}
        self._warned = False

    @torch.no_grad()
    def begin(self) -> None:
        if not self._turns:
            return
        self._warn_if_bad()
        if self._passes == WINDOW:
            self._end_window(self._measure())
        if not self._passes:
            self._start = self._samples(self._parameters)
            # This rank's gradients, the delivered ones, and the squares of the first.
            self._sums = self._start.new_zeros(3, *self._start.shape)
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
        terms = torch.cat([both, both[:1].square()])
        self._sums += torch.where(terms.sum((0, 2), keepdim=True).isfinite(), terms, 0.0)

    def _measure(self) -> Tensor:
        own, delivered, squares = self._sums
        ranks = self._link.size
        exact = self._link.all_reduce(own.bfloat16()).float() / ranks
        descent = self._start - self._samples(self._parameters)
        alignment = _cosines(delivered, descent)
        lost = (1 - _cosines(exact, descent) / alignment).clamp(0, 1)
        # It is 1 for gradients that are independent between the steps and between the ranks.
        persistence = (ranks * exact.square().sum(1) / squares.sum(1)).clamp_max(_MOST_PERSISTENCE)
        return torch.where(alignment > _LEAST_ALIGNMENT, lost * persistence / _LOST_DESCENT_LIMIT, math.nan)

    def _warn_if_bad(self) -> None:
        value = self.value() or 0.0
        if self._warned or value <= WARN_ABOVE or len(self._by_window) < 2:
            return
        self._warned = True
        layers = self.by_layer()
        worst = sorted(layers, key=layers.__getitem__, reverse=True)[:3]
        announce(
            f"{describe(self._config)!r} is probably harming this model: {self.key} is {value:.1f}, and below "
            f"1 is healthy. The worst layers are {', '.join(f'{name} ({layers[name]:.1f})' for name in worst)}. "
            f"{_remedy(self._config, worst[0])} sync.layer_stats() has every layer's figure.",
            world_rank(),
        )


def _remedy(config: CompressionConfig, worst: str) -> str:
    method = config.method_for(worst)
    if not config.error_feedback and method.uses_residual:
        return "Remove error_feedback=false."
    if config.take_over_momentum is False and method.momentum_limit < 1:
        return "Remove take_over_momentum=false."
    override = f"a finer method in overrides, such as ';{worst}=quantization' in the spec."
    setting = next((name for name in _SIZE_SETTINGS if name in method.field_names()), None)
    return f"Raise {method.name}'s {setting}, or give them {override}" if setting else f"Give them {override}"


class LocalDrift(Health):
    """For local steps: the distance of this rank's weights from the global ones, over the norm of those.

    It is too weak a sign of harm to warn by, or to be logged as health.
    """

    key = "compression/drift"

    def __init__(self, averager: Rounds) -> None:
        super().__init__(averager)
        self._model, self._global = averager.model, averager.model.weights

    @torch.no_grad()
    def after_step(self) -> None:
        if not self._turns or not self._model.replicas_diverged:
            return
        self._passes += 1
        if self._passes not in _DRIFT_PASSES:
            return
        # With offload, a download may be under way. Each entry is then of this round or the last, which will do.
        weights = self._samples(self._global)
        squares = torch.stack([self._samples(self._parameters) - weights, weights]).square().sum(2)
        self._squares: Tensor = squares if self._passes == _DRIFT_PASSES[0] else self._squares + squares
        if self._passes == WINDOW:
            self._end_window((self._squares[0] / self._squares[1]).sqrt().clamp_max(_MOST_DRIFT) / _DRIFT_UNIT)
