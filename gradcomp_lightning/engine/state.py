"""The saved form of an engine's state: only tensors, numbers, strings and dicts, keyed by tensor name."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from gradcomp_lightning.engine.engine import Engine

STATE_VERSION = 1
State = dict[str, Any]
# These mean the same under every method.
_PORTABLE = ("residual", "live_rows")


def save_state(engines: Sequence[Engine]) -> State:
    """CPU copies of the engines' state."""
    tensors = {}
    for engine in engines:
        state, steps = engine.state(), int(engine.steps)
        for name, group in engine.group_of.items():
            copies = {kind: view.to("cpu", copy=True) for kind, view in state.get(name, {}).items()}
            tensors[name] = {"method": group.method.name if group.method else "none", "steps": steps, "state": copies}
    return {"version": STATE_VERSION, "tensors": tensors}


def check_version(state: Mapping[str, Any]) -> None:
    if state and state.get("version") != STATE_VERSION:
        raise ValueError(
            f"This compression state has format version {state.get('version')!r}, and this release of "
            f"gradcomp-lightning reads version {STATE_VERSION}. A higher version needs a newer release."
        )


def load_state(engines: Sequence[Engine], state: Mapping[str, Any]) -> str | None:
    """Replace the engines' state with what fits of `state`. If not all does, return a sentence on what was kept."""
    check_version(state)
    saved = state.get("tensors", {})
    kept: Counter[str] = Counter()
    for engine in engines:
        engine.reset()
        engine.set_steps(max((saved[name]["steps"] for name in engine.group_of if name in saved), default=0))
        for name, views in engine.state().items():
            method, entry = engine.group_of[name].method, saved.get(name)
            if entry is None or method is None:
                continue
            for kind, tensor in entry["state"].items():
                same_meaning = kind in _PORTABLE or entry["method"] == method.name
                if same_meaning and kind in views and views[kind].shape == tensor.shape:
                    views[kind].copy_(tensor)
                    kept[kind] += 1
    dropped = Counter(kind for entry in saved.values() for kind in entry["state"]) - kept
    changed = any(
        name in saved and saved[name]["method"] != (group.method.name if group.method else "none")
        for engine in engines
        for name, group in engine.group_of.items()
    )
    if not dropped and not changed:
        return None
    return (
        f"The saved compression state is for another method or model. Kept: {_list(kept)}. Dropped: {_list(dropped)}."
    )


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{kind} of {count} tensors" for kind, count in counts.items()) or "nothing"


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
