"""Saving and loading each rank's state as a file of its own. Nothing here makes a collective."""

import functools
import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from gradcomp_lightning.comm.objects import run_id
from gradcomp_lightning.engine.state import State

RANK_FILE_NAME = re.compile(r"gradcomp-rank-(?P<rank>\d+)-of-(?P<world_size>\d+)\.pt")
FOLDER_SUFFIX = ".gradcomp"
"""Under Lightning and Fabric, the rank files are in `<checkpoint>.gradcomp/<id>`."""
RUN_KEY = "run"
"""An optional entry of a rank file, which tells apart two runs that have saved the same step under the same name."""
Location = str | os.PathLike[str]


def rank_file_name(rank: int | str, world_size: int | str) -> str:
    return f"gradcomp-rank-{rank}-of-{world_size}.pt"


def save_rank_state(
    state: Mapping[str, Any], directory: Location, rank: int, world_size: int, filesystem: Any = None
) -> None:
    """Write this rank's file into `directory`, atomically. Rank 0 also deletes the files of any other world size.

    Args:
        state: What `sync.state_dict()` returned on this rank.
        directory: A local path or an fsspec URL. It is created if it does not exist.
        rank: This process's global rank.
        world_size: The number of ranks.
        filesystem: The fsspec filesystem that `directory` is a path on. None: the one that `directory` names.

    Raises:
        OSError: The file cannot be written. An earlier file of this rank is then left as it was.

    Example:
        >>> import tempfile
        >>> from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_rank_state({"steps": 7}, directory, rank=0, world_size=1)
        ...     load_rank_state(directory, rank=0, world_size=1)
        {'steps': 7}
    """
    files = RankFiles(directory, filesystem)
    files.write({**state, RUN_KEY: run_id()} if run_id() else state, rank, world_size)
    if rank == 0:
        files.delete_other_world_sizes(world_size)


def load_rank_state(directory: Location, rank: int, world_size: int) -> State:
    """Read this rank's state from the files that `save_rank_state` wrote.

    On the same world size a rank needs only its own file, so each node may use its own disk.

    Args:
        directory: A local path or an fsspec URL.
        rank: This process's global rank.
        world_size: The present number of ranks.

    Returns:
        This rank's state, or the mean of all ranks' states if they were saved on another world size. It is empty if
        `directory` holds no state.

    Raises:
        FileNotFoundError: The directory holds the files of some ranks, but lacks one that is needed.
        ValueError: A file is damaged, or the directory holds complete states of several world sizes.

    Example:
        >>> import tempfile, torch
        >>> from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_rank_state({"residual": torch.tensor(1.0)}, directory, rank=0, world_size=2)
        ...     save_rank_state({"residual": torch.tensor(3.0)}, directory, rank=1, world_size=2)
        ...     load_rank_state(directory, rank=0, world_size=4)
        {'residual': tensor(2.)}
    """
    files = RankFiles(directory)
    found = files.ranks_by_world_size()
    if not found:
        return {}
    complete = [size for size, ranks in found.items() if ranks == set(range(size))]
    if len(complete) > 1:
        raise ValueError(f"{files.path} holds the states of runs on {sorted(complete)} ranks. Delete the older files.")
    if complete:
        saved_size = complete[0]
    elif world_size in found:
        saved_size = world_size
    else:
        saved_size = max(found)

    if saved_size == world_size and rank in found[saved_size]:
        return without_run(files.read(rank, saved_size))
    if not complete:
        missing = sorted(set(range(saved_size)) - found[saved_size])
        raise FileNotFoundError(
            f"{files.path} lacks the compression state of ranks {missing} of {saved_size}. Copy their files there, "
            "resume from an earlier checkpoint, or delete the other gradcomp-rank-* files to resume without the "
            "residuals."
        )
    return without_run(mean_state(files.read(other, saved_size) for other in range(saved_size)))


def without_run(content: Mapping[str, Any]) -> State:
    """Return the content of a rank file as it was given to `save_rank_state`."""
    return {key: value for key, value in content.items() if key != RUN_KEY}


def read_state(file: IO[bytes] | pathlib.Path, name: str) -> State:
    """Load a rank's state, and unpickle nothing but tensors and plain data. A path's tensors are read on demand."""
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=isinstance(file, pathlib.Path))
    except Exception as error:
        raise ValueError(f"{name} is damaged, or is not a compression state: {error}") from error


class RankFiles:
    """This is a directory with one file per rank, on any fsspec filesystem."""

    def __init__(self, directory: Location, filesystem: Any = None) -> None:
        self.path, self.filesystem = os.fspath(directory), filesystem
        if filesystem is None and "://" in self.path:
            self.filesystem, _ = url_to_fs(self.path)
        elif filesystem is None:  # A plain path is meant literally, though fsspec gives "::" and "~" a meaning.
            self.path, self.filesystem = os.fspath(pathlib.Path(self.path).absolute()), LocalFileSystem()

    def _file(self, rank: int, world_size: int) -> str:
        return posixpath.join(self.path, rank_file_name(rank, world_size))

    def ranks_by_world_size(self) -> dict[int, set[int]]:
        self.filesystem.invalidate_cache()
        try:
            paths = self.filesystem.ls(self.path, detail=False)
        except FileNotFoundError:
            return {}
        found: dict[int, set[int]] = {}
        for path in paths:
            if match := RANK_FILE_NAME.fullmatch(posixpath.basename(path)):
                found.setdefault(int(match["world_size"]), set()).add(int(match["rank"]))
        return found

    def open(self, rank: int, world_size: int) -> IO[bytes]:
        return self.filesystem.open(self._file(rank, world_size), "rb")

    def read(self, rank: int, world_size: int) -> State:
        with self.open(rank, world_size) as file:
            return read_state(file, self._file(rank, world_size))

    def write(self, state: Mapping[str, Any], rank: int, world_size: int) -> None:
        path = self._file(rank, world_size)
        self.filesystem.makedirs(self.path, exist_ok=True)
        with self.filesystem.open(f"{path}.part", "wb") as file:
            torch.save(state, file)
            if isinstance(self.filesystem, LocalFileSystem):  # The bytes must be on the disk before the name is.
                file.flush()
                os.fsync(file.fileno())
        self.filesystem.mv(f"{path}.part", path)

    def delete_other_world_sizes(self, kept_size: int) -> None:
        for world_size, ranks in self.ranks_by_world_size().items():
            if world_size != kept_size:
                for rank in ranks:
                    self.filesystem.rm(self._file(rank, world_size))


def mean_state(states: Iterable[Any]) -> Any:
    """Return what every rank loads when the world size changes: the mean of each tensor, so also of each residual.

    Other values are the first rank's. Only one state is in memory at a time. The states may differ in their keys, as
    those of different FSDP shards do, which a pytree map would refuse.
    """
    return _divide(functools.reduce(_add, states, None))


class _RunningMean:
    """This sums the tensors at one place in the ranks' states, in fp64, so that equal ones come back unchanged."""

    def __init__(self, first: torch.Tensor) -> None:
        self._dtype = first.dtype
        self._sum = first.to(torch.float64, copy=True)
        self._count = 1

    def add(self, tensor: torch.Tensor) -> None:
        self._sum += tensor
        self._count += 1

    def finish(self) -> torch.Tensor:
        return self._sum.div_(self._count).to(self._dtype)


def _add(total: Any, state: Any) -> Any:
    """Add one state to the running `total`, which is None where no earlier state had an entry."""
    if isinstance(state, Mapping):
        total = total or {}
        return total | {key: _add(total.get(key), value) for key, value in state.items()}
    if isinstance(state, list) and total is None:
        return [_add(None, value) for value in state]
    if isinstance(state, list) and len(total) == len(state):
        return [_add(part, value) for part, value in zip(total, state, strict=True)]
    if not isinstance(state, torch.Tensor) or not state.is_floating_point():
        return state if total is None else total
    if total is None:
        return _RunningMean(state)
    total.add(state)
    return total


def _divide(total: Any) -> Any:
    if isinstance(total, dict):  # Popping frees each fp64 sum as soon as its mean exists.
        return {key: _divide(total.pop(key)) for key in list(total)}
    if isinstance(total, list):
        return [_divide(part) for part in total]
    return total.finish() if isinstance(total, _RunningMean) else total
