"""Which shard a saved state is of, and cutting saved states for another number of shards.

A sharded model's state has entries such as "0.weight (shard 1 of 2)", so a mean of the ranks' states never mixes two
shards. An entry with a plain name is the whole tensor. Shards are cut as `torch.chunk` does.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gradcomp_lightning.engine.state import State, without_owners
from gradcomp_lightning.torch_compat import is_dtensor, tree_leaves

_KEY = re.compile(r"(?P<name>.*) \(shard (?P<index>\d+) of (?P<count>\d+)\)")
# These describe a shard as a whole, even where they happen to have its shape.
_NOT_BY_ENTRY = ("history", "exported", "checksum", "sample", "last_round")
# A shard that lacks one of these has zeros there.
_ZERO_IF_ABSENT = ("residual", "correction")
_Box = list[range]


class Shard(NamedTuple):
    """One of so many."""

    number: int = 0
    of: int = 1

    def box(self, shape: Collection[int], dim: int) -> _Box:
        """The indices that it holds along each dimension of a tensor."""
        box = [range(length) for length in shape]
        if self.of > 1:
            size = -(-len(box[dim]) // self.of)
            box[dim] = box[dim][self.number * size : (self.number + 1) * size]
        return box


def split_key(key: Any) -> tuple[Any, Shard]:
    """The name of an entry, and its shard."""
    match = _KEY.fullmatch(key) if isinstance(key, str) else None
    return (match["name"], Shard(int(match["index"]), int(match["count"]))) if match else (key, Shard())


def _map_tables(state: Mapping[str, Any], change: Callable[[Mapping[str, Any]], State]) -> State:
    """Change the tables of a sync's state that have an entry for each parameter, other than its optimizers'."""
    state = {**state, "tensors": change(state.get("tensors", {}))}
    if "local" in state:
        state["local"] = {**state["local"], "weights": change(state["local"].get("weights", {}))}
    return state


def _with_optimizers(state: State, change: Callable[[Mapping[str, Any]], State | None]) -> State:
    """Change the saved state of each optimizer, or drop it."""
    if "optimizers" not in state.get("own", {}):
        return state
    changed = {key: change(saved) for key, saved in state["own"]["optimizers"].items()}
    return state | {"own": state["own"] | {"optimizers": {key: new for key, new in changed.items() if new}}}


class Sharding:
    """This rank's shard of a model. A model that is not sharded has one.

    Args:
        parameters: The model's, by name. If any is a DTensor, all are, and are sharded along their mesh's last axis.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        mesh = next((p.device_mesh for p in parameters.values() if is_dtensor(p)), None)
        self.shard = Shard() if mesh is None else Shard(mesh.get_coordinate()[-1], mesh.shape[-1])

    def _box(self, name: str, shard: Shard, dim: int | None = None) -> _Box:
        parameter = self._parameters[name]
        if dim is None:
            dim = getattr(parameter.placements[-1], "dim", 0) if is_dtensor(parameter) else 0
        return shard.box(parameter.shape, dim)

    def _key(self, name: str) -> str:
        return f"{name} (shard {self.shard.number} of {self.shard.of})"

    def label(self, state: Mapping[str, Any]) -> State:
        """Return a sync's state with the shard in the name of each entry."""

        def label_optimizer(saved: Mapping[str, Any]) -> State:
            return {**saved, "state": {self._key(saved["names"][i]): kinds for i, kinds in saved["state"].items()}}

        labelled = _map_tables(state, lambda table: {self._key(name): entry for name, entry in table.items()})
        return _with_optimizers(labelled, label_optimizer)

    def needs(self, name: str, shard: Shard) -> bool:
        """Whether the saved entry of that shard has a part of ours. An empty shard goes by the first."""
        if name not in self._parameters:
            return True
        if shard.of == self.shard.of:
            return shard == self.shard
        ours = self._box(name, self.shard)
        return all(_common(ours, self._box(name, shard))) if all(ours) else shard.number == 0

    def take(self, state: Mapping[str, Any]) -> tuple[State, str | None]:
        """Return this rank's state, with plain names, and a sentence for the log if that was not just there.

        `state` is one rank's, or the mean of all ranks'.
        """
        saved = {split_key(key)[1] for key in state.get("tensors", {})}
        if not saved:
            return dict(state), None
        count = min(saved).of
        if self.shard not in saved and len(saved) < count:
            bare = _map_tables(state, lambda table: {split_key(k)[0]: _bare(entry) for k, entry in table.items()})
            return bare | {"own": {}}, (
                f"The saved compression state is of another shard than {self.shard.number} of {self.shard.of}. Kept: "
                "the step count. Dropped: the residuals and each replica's unfinished round. To keep them, read the "
                "state with restore_rank_state(folder, into=sync)."
            )
        taken = _with_optimizers(_map_tables(state, self._take_table), self._take_optimizer)
        if count == self.shard.of or not any(isinstance(leaf, Tensor) for leaf in tree_leaves(state)):
            return taken, None
        return taken, f"The compression state was saved in {count} shards, and has been cut into {self.shard.of}."

    def _take_table(self, table: Mapping[str, Any]) -> State:
        entries: dict[str, dict[Shard, Any]] = defaultdict(dict)
        for key, entry in table.items():
            name, shard = split_key(key)
            entries[name][shard] = entry
        taken = {}
        for name, shards in entries.items():
            if self.shard in shards:
                taken[name] = shards[self.shard]
            elif name in self._parameters:
                needed = {shard: without_owners(shards[shard]) for shard in sorted(shards) if self.needs(name, shard)}
                taken[name] = self._cut(name, needed)
        return taken

    def _take_optimizer(self, saved: Mapping[str, Any]) -> State | None:
        """None if it has state that cannot be cut, such as Adafactor's."""
        names, keys = saved.get("names", []), saved["state"]
        if self.shard.of == 1 and all(isinstance(key, int) for key in keys):
            return dict(saved)
        if not names:
            return None
        table = {names[key] if isinstance(key, int) else key: kinds for key, kinds in keys.items()}
        taken = self._take_table(table)
        for key, kinds in table.items():
            name, shard = split_key(key)
            if self.needs(name, shard) and taken.get(name, {}).keys() != kinds.keys():
                return None
        return {**saved, "state": {names.index(name): kinds for name, kinds in taken.items()}}

    def _cut(self, name: str, entries: Mapping[Shard, Mapping[str, Any]]) -> State:
        """Our entry, from those that overlap it. Plain data is the first one's, and what cannot be cut is left out."""
        cut: State = {}
        for kind in dict.fromkeys(kind for entry in entries.values() for kind in entry):
            values = {shard: entry[kind] for shard, entry in entries.items() if kind in entry}
            first = next(iter(values.values()))
            if isinstance(first, Mapping):
                cut[kind] = self._cut(name, {shard: entry.get(kind, {}) for shard, entry in entries.items()})
            elif not isinstance(first, Tensor) or kind == "history" or (not first.ndim and kind != "checksum"):
                cut[kind] = first
            elif kind not in _NOT_BY_ENTRY and (len(values) == len(entries) or kind in _ZERO_IF_ABSENT):
                cut[kind] = self._join(name, values)
        return {kind: value for kind, value in cut.items() if value is not None}

    def _join(self, name: str, tensors: Mapping[Shard, Tensor]) -> Tensor | None:
        """None unless each tensor has a value for each entry of its shard."""
        ours = self._box(name, self.shard)
        joined = next(iter(tensors.values())).new_zeros(list(map(len, ours)))
        dims = [None] if self.shard.of > 1 else range(len(ours))  # A whole model takes shards along any dimension.
        for shard, tensor in tensors.items():
            boxes = (self._box(name, shard, dim) for dim in dims)
            theirs = next((box for box in boxes if list(map(len, box)) == list(tensor.shape)), None)
            if theirs is None:
                return None
            if all(common := _common(ours, theirs)):
                joined[_within(common, ours)] = tensor[_within(common, theirs)]
        return joined


def _common(first: _Box, second: _Box) -> _Box:
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)]


def _within(inner: _Box, outer: _Box) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def _bare(entry: Mapping[str, Any]) -> State:
    """An entry without its tensors."""
    return {k: _bare(v) if isinstance(v, Mapping) else v for k, v in entry.items() if not isinstance(v, Tensor)}


def needed_part(state: Mapping[str, Any], shardings: Collection[Sharding]) -> State:
    """Return a state, which may hold several syncs', in which the entries that no sharding needs are empty."""
    part: State = {}
    for key, value in state.items():
        name, shard = split_key(key)
        if name != key and shardings and not any(sharding.needs(name, shard) for sharding in shardings):
            part[key] = {}
        else:
            part[key] = needed_part(value, shardings) if isinstance(value, Mapping) else value
    return part


def is_of_other_shards(state: Mapping[str, Any], shardings: Iterable[Sharding]) -> bool:
    """Whether a rank's state, which may hold several syncs', lacks what these shardings need."""

    def shards_in(part: Mapping[str, Any]) -> set[Shard]:
        if "tensors" in part:
            return {split_key(key)[1] for key in part["tensors"]}
        return {shard for value in part.values() if isinstance(value, Mapping) for shard in shards_in(value)}

    ours = {sharding.shard for sharding in shardings}
    return bool(ours) and not shards_in(state) <= ours
