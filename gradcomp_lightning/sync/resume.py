"""Restoring the ranks' states from whatever has survived, on disks that the machines need not share.

Every rank must call these functions. Only states of one run and one step fit together, so either all ranks take their
whole state, or all keep the same outline of it.
"""

import contextlib
import io
import itertools
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradcomp_lightning.comm.objects import all_gather_object, begin_run, broadcast_object, send_file, world_rank
from gradcomp_lightning.common import announce
from gradcomp_lightning.engine.state import State, is_of_another_place
from gradcomp_lightning.sync.base import Sync
from gradcomp_lightning.sync.checkpoint import (
    RANK_LOCAL_KEYS,
    Location,
    Progress,
    RankFiles,
    mean_state,
    progress_of,
    rank_file_name,
    read_state,
    with_shared,
    without_run,
)
from gradcomp_lightning.sync.sharding import Sharding, is_of_other_shards, needed_part, split_key


def restore_rank_state(directory: Location, advice: str = "", into: Sync | Iterable[Sync] = ()) -> State:
    """Read this rank's state from what `save_rank_state` wrote on any machine. Every rank must call it.

    Args:
        directory: A local path or an fsspec URL. Each machine may have its own.
        advice: A sentence to end the notice with, if the resume is not exact.
        into: The sync that will load the state, or several. It is needed to resume on another number of shards, or of
            ranks in a machine.

    Returns:
        What `sync.load_state_dict` takes. If a rank's file is lost, damaged or of another save, every rank gets only
        the step counts and its residuals, and the log says so. It is empty if no machine has a state.

    Example:
        >>> import tempfile
        >>> from gradcomp_lightning import restore_rank_state
        >>> from gradcomp_lightning.sync.checkpoint import save_rank_state
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_rank_state({"steps": 7}, directory, rank=0, world_size=1)
        ...     restore_rank_state(directory)
        {'steps': 7}
    """
    return agree_on_state(collect_state([directory], [into] if isinstance(into, Sync) else into), directory, advice)


def require_one_checkpoint(mark: object, place: Location) -> None:
    """Raise on all ranks if their checkpoints are of different saves. A rank that cannot tell passes None as `mark`."""
    marks = {rank: each for rank, each in enumerate(all_gather_object(mark)) if each is not None}
    groups = [[rank for rank in marks if marks[rank] == each] for each in dict.fromkeys(marks.values())]
    if len(groups) > 1:
        raise RuntimeError(
            f"The machines hold different saves under the name {place}: ranks {' and '.join(map(str, groups))} have "
            "loaded one each. Resume from the path that latest_checkpoint() returns, which gives all the same one."
        )


def _shardings_of(syncs: Iterable[Sync]) -> list[Sharding]:
    return [Sharding(sync.averager.parameters) for sync in syncs]


def _own_states_fit(state: State, syncs: Sequence[Sync]) -> bool:
    """Whether every rank has the shard, and the place in its machine, that its own state is of."""
    moved = bool(syncs) and all(is_of_another_place(state, sync.link.inside) for sync in syncs)
    return not any(all_gather_object(moved or is_of_other_shards(state, _shardings_of(syncs))))


def pick_state(states: Sequence[State], world_size: int, syncs: Iterable[Sync]) -> State:
    """Return what `collect_state` would, where every rank has all the saved ranks' `states`."""
    syncs = list(syncs)
    shardings = _shardings_of(syncs)
    if len(states) == world_size and _own_states_fit(states[world_rank()], syncs):
        return states[world_rank()]
    _announce_mean(len(states), world_size)
    return mean_state(needed_part(state, shardings) for state in states)


def collect_state(folders: Iterable[Location], syncs: Iterable[Sync] = ()) -> State:
    """Return this rank's newest state in any machine's first folder that has rank files. It is empty if there is none.

    On another number of ranks, or if the `syncs` are sharded or dealt to machines otherwise, it is the mean of all
    states or, if some are lost, the outline of one.
    """
    candidates = list(map(RankFiles, folders))
    files = next((each for each in candidates if each.ranks_by_world_size()), candidates[0])
    listings = all_gather_object(files.ranks_by_world_size())
    rank, world_size = world_rank(), len(listings)
    # A machine may still have files from before the number of ranks changed. Each size's first file tells its age.
    sizes = {size for listing in listings for size in listing}
    if len(sizes) > 1:
        ours = [(progress_of(_read(files, min(ranks), size)), size) for size, ranks in listings[rank].items()]
        sizes = {max(itertools.chain(*all_gather_object(ours)))[1]}
    syncs = list(syncs)
    shardings = _shardings_of(syncs)
    if sizes <= {world_size}:
        own = _own_state(files, rank, world_size)
        if _own_states_fit(own, syncs):
            return own
        del own
    (size,) = sizes
    found: list[State] = []

    def states() -> Iterator[State]:
        for saved_rank in range(size):
            if state := _fetch(files, saved_rank, size, range(world_size)):
                found.append(_shared_part(state))
                yield needed_part(state, shardings)

    mean = mean_state(states())
    if len(found) == size and len({progress_of(outline) for outline in found}) == 1:
        _announce_mean(size, world_size)
        return mean
    announce(f"Only {len(found)} of the {size} ranks' files of one step are left, so the residuals are dropped.", rank)
    return max(found, key=progress_of, default={})


def _announce_mean(saved_size: int, world_size: int) -> None:
    announce(
        f"The checkpoint is from {saved_size} ranks. Each of the {world_size} takes the mean of their compression "
        "states.",
        world_rank(),
    )


def _own_state(files: RankFiles, rank: int, world_size: int) -> State:
    state = _read(files, rank, world_size)
    progresses = all_gather_object(progress_of(state))
    for other, progress in enumerate(progresses):
        if not progress or progress < max(progresses):
            state = _fetch(files, other, world_size, [other]) or state
    return state


def _fetch(files: RankFiles, saved_rank: int, size: int, receivers: Iterable[int]) -> State:
    """Give the newest copy of a file to `receivers`. The other ranks get an empty state."""
    state = _read(files, saved_rank, size)
    offers = all_gather_object(progress_of(state))
    rank, newest, receivers = world_rank(), max(offers), list(receivers)
    source = offers.index(newest)
    if lacking := [each for each in receivers if offers[each] < newest]:
        name = rank_file_name(saved_rank, size)
        content = _send(files, name, source, lacking)
        shared_name = broadcast_object(files.shared_file_of(name) if rank == source else None, source)
        shared = _send(files, shared_name, source, lacking) if shared_name else {}
        if rank in lacking:
            state = with_shared(content, shared)
    return state if rank in receivers else {}


def _send(files: RankFiles, name: str, source: int, receivers: list[int]) -> State:
    """Return the content of a file of rank `source` on the `receivers`."""
    with files.open(name) if world_rank() == source else io.BytesIO() as file:
        send_file(file, source, receivers)
        file.seek(0)
        return read_state(file, f"The file that rank {source} sent") if world_rank() in receivers else {}


def _read(files: RankFiles, rank: int, world_size: int) -> State:
    with contextlib.suppress(OSError, ValueError):
        return files.read(rank, world_size)
    return {}


def saves_in(folder: Location) -> dict[pathlib.Path, Progress]:
    """Return the progress of each readable rank file in a local folder. It needs no other rank."""
    saves = {}
    for path in pathlib.Path(folder).glob(rank_file_name("*", "*")):
        with contextlib.suppress(ValueError):
            saves[path] = progress_of(read_state(path, str(path)))
    return saves


def agree_on_state(
    state: State, place: Location, advice: str = "", outline: State | None = None, fits: bool = True
) -> State:
    """Return `state` if every rank has one of the same save. Otherwise return what can be kept, with one notice.

    Args:
        state: This rank's, which may be empty.
        place: Where it was looked for.
        advice: A sentence for the notice.
        outline: That of the state which belongs to the checkpoint. None: that of the newest one.
        fits: False if this rank knows that its state does not belong to the checkpoint.
    """
    begin_run()
    progresses, fitting = zip(*all_gather_object((progress_of(state), fits and bool(state))), strict=True)
    newest, rank = max(progresses), world_rank()
    if all(fitting) and set(progresses) == {newest}:
        return without_run(state)
    # The residuals of an earlier run belong to other weights.
    lost = [other for other, progress in enumerate(progresses) if not progress or progress[0] != newest[0]]
    if not newest and outline is None:
        return {}
    if outline is None:
        outline = broadcast_object(_shared_part(state), progresses.index(newest))
    else:
        outline = outline_of(outline)  # An earlier release kept the first rank's shard in its names.
    if not newest:
        cause = f"{place} is missing"
    elif lost:
        cause = f"No machine has a readable state for ranks {lost} in {place}"
    else:
        cause = "The ranks' states were saved or interrupted at different points"
    announce(
        f"{cause}, so this resume is not exact. Kept: the model, the optimizers, the step counts, and the residuals of "
        f"the ranks whose files are there. The rest of the compression state starts afresh. {advice}".strip(),
        rank,
    )
    return without_run(_with_residuals(outline, {} if rank in lost else state))


def outline_of(state: Mapping[str, Any]) -> State:
    """Return a state without its tensors and its rank-local parts. It is equal on all ranks, and loads."""
    return {
        split_key(key)[0]: outline_of(value) if isinstance(value, Mapping) else value
        for key, value in state.items()
        if key not in RANK_LOCAL_KEYS and not isinstance(value, Tensor)
    }


def _shared_part(state: Mapping[str, Any]) -> State:
    """What one rank's state has for all: the outline, and that of gradient processing."""
    return outline_of(state) | ({"processing": state["processing"]} if "processing" in state else {})


def _with_residuals(outline: Mapping[str, Any], state: Mapping[str, Any]) -> State:
    """Return the outline plus the residuals of `state`, the one kind of state that need not fit the other ranks'."""
    merged, keys = {}, {split_key(key)[0]: key for key in state}
    for name, part in outline.items():
        key = keys.get(name, name)  # It names the shard that a residual is of.
        merged[key] = _with_residuals(part, state.get(key, {})) if isinstance(part, Mapping) else part
    if "residual" in state:
        merged["residual"] = state["residual"]
    if "owned" in state:
        merged["owned"] = {
            place: piece | {"state": _with_residuals({}, piece["state"])} for place, piece in state["owned"].items()
        }
    return merged
