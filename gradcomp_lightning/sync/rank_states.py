"""Making a rank's state out of saved ones that do not fit: those of another number of ranks, or of unlike steps."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gradcomp_lightning.engine.state import State


class _Mean:
    """Of the tensors at one place in the ranks' states. Summed in fp64, so that equal tensors come back unchanged."""

    def __init__(self, first: torch.Tensor) -> None:
        self.dtype, self.total, self.count = first.dtype, first.to(torch.float64, copy=True), 1


def _add(total: Any, state: Any) -> Any:
    """`total` is None where no earlier state had an entry."""
    if isinstance(state, Mapping):
        total = total or {}
        return total | {key: _add(total.get(key), value) for key, value in state.items()}
    if isinstance(state, list) and (total is None or len(total) == len(state)):
        return [_add(total and total[index], value) for index, value in enumerate(state)]
    if not isinstance(state, torch.Tensor) or not state.is_floating_point():
        return state if total is None else total
    if total is None:
        return _Mean(state)
    total.total += state
    total.count += 1
    return total


def _divide(total: Any) -> Any:
    if isinstance(total, dict):
        return {key: _divide(total.pop(key)) for key in list(total)}
    if isinstance(total, list):
        return list(map(_divide, total))
    return total.total.div_(total.count).to(total.dtype) if isinstance(total, _Mean) else total


def mean_state(states: Iterable[Any]) -> Any:
    """What every rank loads when the number of ranks changes: the mean of each tensor, so also of the residual.

    Other values are the first rank's. One state is read at a time.
    """
    return _divide(functools.reduce(_add, states, None))


def outline(state: Mapping[str, Any]) -> State:
    """A state without its tensors and without the rank's `own` part. What is left is equal on all ranks, and loads."""
    return {
        key: outline(value) if isinstance(value, Mapping) else value
        for key, value in state.items()
        if key != "own" and not isinstance(value, torch.Tensor)
    }


def with_residuals(base: Mapping[str, Any], state: Mapping[str, Any]) -> State:
    """An outline, plus the residuals of `state`: the one kind of state that need not fit the other ranks'."""
    parts = {key: with_residuals(part, state.get(key, {})) for key, part in base.items() if isinstance(part, Mapping)}
    return {**base, **parts, **{key: value for key, value in state.items() if key == "residual"}}
