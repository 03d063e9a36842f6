"""The saved form of an engine's state: only tensors, numbers, strings and dicts, keyed by tensor name.

A tensor's entry has its "state" by kind. Where the ranks of a machine own pieces, it also has "owned": under this
rank's place, such as "1 of 2", the whole "shape", and the "rows" and "state" of this rank's piece. A mean of all ranks'
states therefore holds every piece.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.common import require_version
from gradcomp_lightning.engine.divided import GatheredGroup, OwnedGroup
from gradcomp_lightning.engine.engine import Engine, Snapshot
from gradcomp_lightning.engine.exchange import Machine

STATE_VERSION = 3
State = dict[str, Any]
# These mean the same under every method.
_PORTABLE = ("residual", "live_rows")


def save_state(engines: Sequence[Engine]) -> State:
    """CPU copies of the engines' state, from before any transaction that is under way with a backup."""
    tensors = {}
    for engine in engines:
        snapshot = engine.backup or Snapshot(engine.steps, engine.state())
        state, steps = snapshot.tensors, int(snapshot.steps)
        for name, group in engine.group_of.items():
            copies = {kind: view.to("cpu", copy=True) for kind, view in state.get(name, {}).items()}
            tensors[name] = {"method": group.method.name if group.method else "none", "steps": steps, "state": copies}
            if isinstance(group, OwnedGroup):
                _set_piece_apart(tensors[name], group, name, engine.infos[name].shape)
    return {"version": STATE_VERSION, "tensors": tensors}


def _place(machine: Machine) -> str:
    return f"{machine.rank} of {machine.size}"


def is_of_another_place(state: Mapping[str, Any], machine: Machine | None) -> bool:
    """Whether a rank's state, which may hold several syncs', has a method's state for pieces of another owner.

    Only the mean of all ranks' states keeps that. A residual is kept either way.
    """
    if "tensors" not in state:
        return any(is_of_another_place(part, machine) for part in state.values() if isinstance(part, Mapping))
    pieces = (item for entry in state["tensors"].values() for item in entry.get("owned", {}).items())
    return any(place != (machine and _place(machine)) and set(piece["state"]) - {"residual"} for place, piece in pieces)


def _rows(group: OwnedGroup, name: str) -> list[int]:
    return [group.own[name].start, group.own[name].stop] if name in group.own else [0, 0]


def _set_piece_apart(entry: State, group: OwnedGroup, name: str, shape: Sequence[int]) -> None:
    state = entry["state"]
    if group.loaded and name in group.loaded:  # No step has merged it yet, so it is saved as it came.
        state.update({kind: tensor.to("cpu", copy=True) for kind, tensor in group.loaded[name].items()})
        return
    piece = {kind: state.pop(kind) for kind in list(state) if kind != "live_rows"}
    entry["owned"] = {_place(group.machine): {"shape": list(shape), "rows": _rows(group, name), "state": piece}}


def own_state(entry: Mapping[str, Any]) -> dict[str, Tensor]:
    """All kinds in an entry of `save_state`, whether they are of the whole tensor or of this rank's piece."""
    pieces = entry.get("owned", {}).values()
    return entry["state"] | {kind: tensor for piece in pieces for kind, tensor in piece["state"].items()}


def without_owners(entry: Mapping[str, Any]) -> State:
    """The entry as a rank would hold it that has the whole tensor.

    With only some of a machine's pieces, their residuals are scaled up, which keeps the mean over the ranks. The
    method's own state needs them all.
    """
    if "owned" not in entry:
        return dict(entry)
    owned, state = entry["owned"], dict(entry["state"])
    places = int(next(iter(owned)).split()[-1])
    pieces = sorted((piece for piece in owned.values() if piece["state"]), key=lambda piece: piece["rows"])
    for kind, first in pieces[0]["state"].items() if pieces else ():
        shape, parts = tuple(pieces[0]["shape"]), [piece["state"][kind] for piece in pieces]
        if kind == "residual":
            state[kind] = state[kind].clone() if kind in state else first.new_zeros(shape)
            for piece, part in zip(pieces, parts, strict=True):
                torch.atleast_1d(state[kind])[slice(*piece["rows"])].add_(part, alpha=places / len(owned))
        elif len(owned) == places and len(parts) == 1:
            state[kind] = first
        elif len(owned) == places and first.shape == (pieces[0]["rows"][1], *shape[1:]):
            state[kind] = torch.cat(parts)
    return {key: value for key, value in entry.items() if key != "owned"} | {"state": state}


def check_version(state: Mapping[str, Any]) -> None:
    if state:
        require_version("This compression state", state.get("version"), STATE_VERSION)


def load_state(engines: Sequence[Engine], state: Mapping[str, Any]) -> str | None:
    """Replace the engines' state with what fits of `state`. If not all does, return a sentence on what was kept."""
    check_version(state)
    saved = state.get("tensors", {})
    kept: Counter[str] = Counter()
    for engine in engines:
        engine.reset()
        engine.set_steps(max((saved[name]["steps"] for name in engine.group_of if name in saved), default=0))
        for name, views in engine.state().items():
            if name in saved:
                version = saved[name].get("version", state["version"])
                kept.update(_load_tensor(engine, name, views, saved[name], version))
    dropped = Counter(kind for entry in saved.values() for kind in own_state(entry)) - kept
    changed = any(
        name in saved and saved[name]["method"] != (group.method.name if group.method else "none")
        for engine in engines
        for name, group in engine.group_of.items()
    )
    if not dropped and not changed:
        return None
    return (
        f"The saved compression state is for another method, model or topology. Kept: {_list(kept)}. "
        f"Dropped: {_list(dropped)}."
    )


def _load_tensor(engine: Engine, name: str, views: Mapping[str, Tensor], entry: State, version: int) -> list[str]:
    """Return the kinds that this rank has kept, or has left to the tensor's owner."""
    group = engine.group_of[name]
    assert group.method is not None
    same_method = entry["method"] == group.method.name
    piece = entry.get("owned", {}).get(_place(group.machine)) if isinstance(group, OwnedGroup) else None
    fits = isinstance(group, OwnedGroup) and piece and piece["rows"] == _rows(group, name)
    if fits and piece and len(entry["owned"]) == 1:
        kinds = entry["state"] | piece["state"]
    else:
        kinds, fits = without_owners(entry)["state"], False
    kinds = {kind: tensor for kind, tensor in kinds.items() if kind in _PORTABLE or same_method}
    kept = []
    if isinstance(group, OwnedGroup) and not fits:
        left = group.load_whole(name, kinds)
        kept, kinds = [kind for kind in kinds if kind not in left], left
    for kind, tensor in kinds.items():
        if kind in views and views[kind].shape == tensor.shape:
            views[kind].copy_(tensor)
        elif kind == "q" and version == 1:
            _migrate_first_guess(tensor, views.get(kind))
        elif kind in _PORTABLE or not _left_to_owner(group, name, version):
            continue
        kept.append(kind)
    return kept


def _left_to_owner(group: object, name: str, version: int) -> bool:
    """Whether a method's state that does not fit is no loss.

    Up to version 2, each shard had its own first guess for low rank. That has no counterpart in a whole matrix, where
    the codec's own first guess stays.
    """
    if isinstance(group, GatheredGroup):
        return version < 3 or name not in group.own
    return isinstance(group, OwnedGroup) and name not in group.own


def _migrate_first_guess(old: Tensor, new: Tensor | None) -> None:
    """Version 1 kept more directions of low rank's first guess, strongest first, along the columns of whole tensors.

    Where a tensor is now turned or tiled they have no counterpart, and the codec's own first guess stays.
    """
    if new is not None and new.shape[1:] == old.shape[1:]:
        new[: len(old)].copy_(old[: len(new)])


def _list(counts: Counter[str]) -> str:
    return ", ".join(f"{kind} of {count} tensors" for kind, count in counts.items()) or "nothing"
