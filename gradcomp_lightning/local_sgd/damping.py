"""Gives the newest gradient more weight in each local step, as quasi-hyperbolic momentum does.

Momentum answers a change in the gradient late, and a round adds its own steps to that lag, so the weights oscillate
along the directions of high curvature. Less momentum would damp them, but a rank's noisy gradients need its long
memory. So only the update leans toward the newest gradient, and the optimizer's average stays what it would have been.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.torch_compat import local_shard

# The newest gradient gets this many times its own weight in the update, and at most this share.
_GAIN, _LARGEST_SHARE = 2.5, 0.25


class _Shift(NamedTuple):
    averages: list[Tensor]
    gradients: list[Tensor]
    weight: float


def _average_of(optimizer: Optimizer, group: Mapping[str, Any]) -> tuple[str, float] | None:
    """The kind of state that is a moving average of the gradient, and its share of the update. None if not known."""
    if isinstance(optimizer, getattr(torch.optim, "Muon", ())):
        kind, momentum, power = "momentum_buffer", group["momentum"], 2 if group["nesterov"] else 1
    elif type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = type(optimizer) is torch.optim.AdamW or group.get("decoupled_weight_decay")
        if group["maximize"] or (group["weight_decay"] and not decoupled):
            return None
        kind, momentum, power = "exp_avg", group["betas"][0], 1
    else:
        return None
    return None if isinstance(momentum, Tensor) else (kind, momentum**power)


class MomentumDamper:
    """Moves the moving averages toward the gradients before an update, and away from them afterwards.

    The update makes a move of the same kind in between. Such moves commute, so ours cancel, and need no memory.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = set(parameters)
        self._shifts: dict[int, list[_Shift]] = {}

    def before_update(self, optimizer: Optimizer, steps: int) -> None:
        """The weight grows over the first `steps`, as an average does that starts at zero."""
        self._shifts[id(optimizer)] = shifts = []
        if getattr(optimizer, "found_inf", None) is not None:  # A loss scaler leaves overflows to a fused optimizer.
            return
        for group in optimizer.param_groups:
            kind, old = _average_of(optimizer, group) or ("", 0.0)
            damped = 1 - min(_GAIN * (1 - old), _LARGEST_SHARE)
            if old <= damped:
                continue
            ours = (p for p in group["params"] if p in self._parameters and p.grad is not None)
            if ready := [p for p in ours if kind in optimizer.state.get(p, ())]:
                averages = [local_shard(optimizer.state[parameter][kind]) for parameter in ready]
                gradients = [local_shard(parameter.grad) for parameter in ready]
                shifts.append(_Shift(averages, gradients, (1 - damped / old) * (1 - old**steps)))
                torch._foreach_lerp_(*shifts[-1])

    @torch.no_grad()
    def after_update(self, optimizer: Optimizer) -> None:
        for averages, gradients, weight in self._shifts.pop(id(optimizer), ()):
            torch._foreach_lerp_(averages, gradients, weight / (weight - 1))
