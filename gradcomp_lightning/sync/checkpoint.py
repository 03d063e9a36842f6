"""Each rank's state in a file of its own. Nothing here makes a collective."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import IO, Any

import torch

from gradcomp_lightning.engine.state import State
from gradcomp_lightning.sync.rank_states import mean_state

_FILE = re.compile(r"gradcomp-rank-(\d+)-of-(\d+)\.pt")
Location = str | os.PathLike[str]


class _Folder:
    """A directory on the local disk, or on an fsspec filesystem."""

    def __init__(self, directory: Location, filesystem: Any) -> None:
        self.path, self.remote = os.fspath(directory), filesystem
        if filesystem is None and "://" in self.path:
            from fsspec.core import url_to_fs  # torch depends on it

            self.remote, _ = url_to_fs(self.path)

    def file(self, rank: int, world_size: int) -> str:
        return posixpath.join(self.path, f"gradcomp-rank-{rank}-of-{world_size}.pt")

    def ranks_by_world(self) -> dict[int, set[int]]:
        try:
            if self.remote:
                self.remote.invalidate_cache()
            names = self.remote.ls(self.path, detail=False) if self.remote else os.listdir(self.path)
        except FileNotFoundError:
            return {}
        found: dict[int, set[int]] = {}
        for match in filter(None, (_FILE.fullmatch(posixpath.basename(name)) for name in names)):
            found.setdefault(int(match[2]), set()).add(int(match[1]))
        return found

    def open(self, path: str, mode: str) -> IO[bytes]:
        return self.remote.open(path, mode) if self.remote else open(path, mode)

    def read(self, rank: int, world_size: int) -> State:
        path = self.file(rank, world_size)
        with self.open(path, "rb") as file:
            try:
                return torch.load(file, "cpu", weights_only=True)
            except Exception as error:
                raise ValueError(f"{path} is damaged, or is not a compression state: {error}") from error

    def write(self, state: Mapping[str, Any], path: str) -> None:
        (self.remote.makedirs if self.remote else os.makedirs)(self.path, exist_ok=True)
        with self.open(f"{path}.part", "wb") as file:
            torch.save(state, file)
            if not self.remote:
                file.flush()
                os.fsync(file.fileno())
        (self.remote.mv if self.remote else os.replace)(f"{path}.part", path)

    def delete(self, path: str) -> None:
        (self.remote.rm if self.remote else os.remove)(path)


def save_rank_state(
    state: Mapping[str, Any], directory: Location, rank: int, world_size: int, filesystem: Any = None
) -> None:
    """Write this rank's file into `directory`, atomically. Rank 0 deletes the files of any other world size.

    `directory` may be an fsspec URL, or a path on the fsspec `filesystem`.
    """
    folder = _Folder(directory, filesystem)
    folder.write(state, folder.file(rank, world_size))
    for world, ranks in folder.ranks_by_world().items() if rank == 0 else ():
        for stale in ranks if world != world_size else ():
            folder.delete(folder.file(stale, world))


def load_first_rank(directory: Location) -> State:
    """Rank 0's state, whatever the world size was; empty if `directory` holds none."""
    folder = _Folder(directory, None)
    return next((folder.read(0, world) for world, ranks in folder.ranks_by_world().items() if 0 in ranks), {})


def load_rank_state(directory: Location, rank: int, world_size: int) -> State:
    """This rank's state; the mean of all ranks' if they were another number; empty if `directory` holds none.

    On the same world size a rank needs only its own file, so each node may use its own disk. The mean reads one file
    at a time.
    """
    folder = _Folder(directory, None)
    found = folder.ranks_by_world()
    if not found:
        return {}
    complete = [world for world, ranks in found.items() if ranks == set(range(world))]
    if len(complete) > 1:
        raise ValueError(f"{folder.path} holds the states of runs on {sorted(complete)} ranks. Delete the older files.")
    world = complete[0] if complete else world_size if world_size in found else max(found)
    if world == world_size and rank in found[world]:
        return folder.read(rank, world)
    if not complete:
        raise FileNotFoundError(
            f"{folder.path} lacks the compression state of ranks {sorted(set(range(world)) - found[world])} of "
            f"{world}. Copy their files there, resume from an earlier checkpoint, or delete the other "
            "gradcomp-rank-* files to resume without what the ranks had not yet sent."
        )
    return mean_state(folder.read(other, world) for other in range(world))
