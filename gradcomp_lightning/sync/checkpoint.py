"""Saving and loading each rank's state as a file of its own. Nothing here makes a collective.

What is the same in all replicas goes into a shared file, which is named by its content. Each rank writes it unless it
is there, so every disk has it once.
"""

import contextlib
import functools
import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from gradcomp_lightning.comm.objects import run_id
from gradcomp_lightning.common import require_version
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.sync.shared_state import digest_of, join_shared, nbytes_of, split_shared

RANK_FILE_NAME = re.compile(r"gradcomp-rank-(?P<rank>\d+)-of-(?P<world_size>\d+)\.pt")
SHARED_FILE_NAME = re.compile(r"gradcomp-rank-shared-(?P<run>\d+)-(?P<steps>\d+)-[0-9a-f]+\.pt")
_SHARED_KEY, _SHARED_VERSION = "shared_file", 1
# Less than this is not worth a second file.
_SMALLEST_SHARED = 2**20
FOLDER_SUFFIX = ".gradcomp"
"""Under Lightning and Fabric, the rank files are in `<checkpoint>.gradcomp/<id>`."""
RUN_KEY = "run"
"""An optional entry of a rank file, which tells apart two runs that have saved the same step under the same name."""
Location = str | os.PathLike[str]
Progress = tuple[int, ...]
# The parts of a state that may differ between the ranks in more than their tensors.
RANK_LOCAL_KEYS = ("own", "processing", "callbacks", "averages", "owned")


def rank_file_name(rank: int | str, world_size: int | str) -> str:
    return f"gradcomp-rank-{rank}-of-{world_size}.pt"


def save_rank_state(
    state: Mapping[str, Any], directory: Location, rank: int, world_size: int, filesystem: Any = None
) -> None:
    """Write this rank's file into `directory`, atomically. Rank 0 also deletes the files of any other world size.

    What is the same in all replicas, such as the global weights, goes into a second file, which the ranks share.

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

    On the same world size a rank needs only what it has saved itself, so each node may use its own disk.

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


def progress_of(state: Mapping[str, Any]) -> Progress:
    """Return the run's id or 0, and then the step counts that are equal on all ranks, largest first.

    It is equal for the states of one save, and higher for a later save. Only an empty state has none.
    """

    def counts(part: Mapping[str, Any]) -> Iterator[int]:
        for key, value in part.items():
            if key in ("steps", "global_step") and isinstance(value, int):
                yield value
            elif isinstance(value, Mapping) and key not in RANK_LOCAL_KEYS:
                yield from counts(value)

    return (state.get(RUN_KEY, 0), *sorted({0, *counts(state)}, reverse=True)) if state else ()


def with_shared(content: Mapping[str, Any], shared: Mapping[str, Any]) -> State:
    """Return the content of a rank file together with that of its shared file."""
    return join_shared({key: value for key, value in content.items() if key != _SHARED_KEY}, shared)


def without_run(content: Mapping[str, Any]) -> State:
    """Return the content of a rank file as it was given to `save_rank_state`."""
    return {key: value for key, value in content.items() if key != RUN_KEY}


def read_state(file: IO[bytes] | pathlib.Path, name: str, device: str = "cpu") -> State:
    """Load a rank's state, and unpickle nothing but tensors and plain data. A path's tensors are read on demand."""
    try:
        return torch.load(file, device, weights_only=True, mmap=isinstance(file, pathlib.Path))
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

    def _file(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def _named(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        self.filesystem.invalidate_cache()
        try:
            paths = self.filesystem.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        return [match for path in paths if (match := pattern.fullmatch(posixpath.basename(path)))]

    def ranks_by_world_size(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = {}
        for match in self._named(RANK_FILE_NAME):
            found.setdefault(int(match["world_size"]), set()).add(int(match["rank"]))
        return found

    def open(self, name: str) -> IO[bytes]:
        return self.filesystem.open(self._file(name), "rb")

    def _content(self, name: str, device: str = "cpu") -> State:
        with self.open(name) as file:
            return read_state(file, self._file(name), device)

    def _shared_file_in(self, content: Mapping[str, Any]) -> str | None:
        if _SHARED_KEY not in content:
            return None
        require_version("This rank file", content[_SHARED_KEY].get("version"), _SHARED_VERSION)
        return posixpath.basename(content[_SHARED_KEY]["name"])

    def shared_file_of(self, name: str) -> str | None:
        """The name of the shared file that a rank file needs. No tensor is read."""
        return self._shared_file_in(self._content(name, "meta"))

    def read(self, rank: int, world_size: int) -> State:
        content = self._content(rank_file_name(rank, world_size))
        shared = self._shared_file_in(content)
        return with_shared(content, self._content(shared)) if shared else content

    def write(self, state: Mapping[str, Any], rank: int, world_size: int) -> None:
        self.filesystem.makedirs(self.path, exist_ok=True)
        own, shared = split_shared(state)
        run, steps, *_ = progress_of(state) or (0, 0)
        if world_size > 1 and nbytes_of(shared) >= _SMALLEST_SHARED:
            name = f"gradcomp-rank-shared-{run}-{steps}-{digest_of(shared)}.pt"
            if not any(match[0] == name for match in self._named(SHARED_FILE_NAME)):
                self._write(shared, name, f"{name}.{rank}.part")
            state = own | {_SHARED_KEY: {"version": _SHARED_VERSION, "name": name}}
        name = rank_file_name(rank, world_size)
        self._write(state, name, f"{name}.part")
        for match in self._named(SHARED_FILE_NAME):
            if (int(match["run"]), int(match["steps"])) < (run, steps) and not self._is_needed(match[0], world_size):
                with contextlib.suppress(FileNotFoundError):  # Several ranks that share the disk may get here.
                    self.filesystem.rm(self._file(match[0]))

    def _is_needed(self, shared: str, world_size: int) -> bool:
        """Whether a rank has yet to replace a file that names this shared one."""
        for rank in self.ranks_by_world_size().get(world_size, ()):
            with contextlib.suppress(OSError, ValueError):
                if self.shared_file_of(rank_file_name(rank, world_size)) == shared:
                    return True
        return False

    def _write(self, content: Mapping[str, Any], name: str, unfinished: str) -> None:
        try:
            with self.filesystem.open(self._file(unfinished), "wb") as file:
                torch.save(content, file)
                if isinstance(self.filesystem, LocalFileSystem):  # The bytes must be on the disk before the name is.
                    file.flush()
                    os.fsync(file.fileno())
            self.filesystem.mv(self._file(unfinished), self._file(name))
        except BaseException:
            with contextlib.suppress(OSError):
                self.filesystem.rm(self._file(unfinished))
            raise

    def delete_other_world_sizes(self, kept_size: int) -> None:
        for world_size, ranks in self.ranks_by_world_size().items():
            if world_size != kept_size:
                for rank in ranks:
                    self.filesystem.rm(self._file(rank_file_name(rank, world_size)))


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
