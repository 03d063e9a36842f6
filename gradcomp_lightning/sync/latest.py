"""Finding a job's latest checkpoint on any of its machines, and giving the same one to all of them."""

import contextlib
import functools
import glob
import hashlib
import os
import pathlib
import posixpath
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from gradcomp_lightning.comm.objects import (
    all_gather_object,
    begin_run,
    raise_on_all_ranks,
    run_id,
    send_file,
    world_rank,
)
from gradcomp_lightning.common import announce
from gradcomp_lightning.sync.checkpoint import FOLDER_SUFFIX, RANK_FILE_NAME, SHARED_FILE_NAME, Progress
from gradcomp_lightning.sync.resume import saves_in

_UNFINISHED = ".gradcomp-part"
# Accelerate sorts all entries of its checkpoint directory by a number in their names, and fails on one that has none.
_REPLACED = ".gradcomp-replaced.0"
# These are the files of `torch.distributed.checkpoint`. Rank 0 writes the index once all ranks have written a shard.
_INDEX, _SHARD = ".metadata", ".distcp"


class _File(NamedTuple):
    """This describes a file of a checkpoint on one machine."""

    save: Progress
    """The save that has written it, if that is known: it is no older than that save's rank files on the same disk."""
    time: int
    size: int
    digest: str

    def can_stand_for(self, other: "_File") -> bool:
        """Machines that each write the same save may write different bytes, such as their own optimizer state."""
        return self.digest == other.digest or (bool(self.save) and self.save == other.save)


class _Copy(NamedTuple):
    """This is what one machine has under the checkpoint's name. Paths are relative to the checkpoints' directory."""

    files: dict[str, _File]
    last: _File | None
    """The file that was written last. It is None if the copy is unfinished."""
    save: Progress
    """That of its newest rank file."""
    shards: dict[str, dict[str, int]]
    """For each index of a distributed checkpoint, the least size of each shard that it names."""

    def is_of_another_save(self, chosen: "_Copy") -> bool:
        if self.save:
            return chosen.save not in ((), self.save)
        return any(not file.can_stand_for(chosen.files.get(name, file)) for name, file in self.files.items())


def latest_checkpoint(pattern: str | os.PathLike[str], last_file: str | None = None) -> str | None:
    """Return the latest checkpoint that any machine has, once every machine has it. Every rank must call it.

    It is for jobs without a shared disk that restart with other machines, as under `torchrun --max-restarts`. The
    compression state is not copied: each rank fetches its own when it resumes. The shards of a distributed checkpoint
    are collected from all machines. If the machines hold different saves under one name, all get the later one, and
    the files that it replaces are moved to a hidden folder in the same directory.

    Args:
        pattern: A glob for the checkpoints, files or folders, in one local directory. The latest is the one whose
            name has the highest numbers.
        last_file: The file that is written last into such a folder. One that lacks it does not count.

    Returns:
        The checkpoint's path, or None if no machine has one.

    Raises:
        RuntimeError: Several processes were launched, and there is no process group yet.
        FileNotFoundError: On every rank, if a part of a distributed checkpoint is on no machine.
        OSError: On every rank, if a machine cannot read or write its copy.

    Example:
        >>> import pathlib, tempfile
        >>> from gradcomp_lightning import latest_checkpoint
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     for step in (900, 1000):
        ...         pathlib.Path(directory, f"step={step}.ckpt").touch()
        ...     pathlib.Path(latest_checkpoint(f"{directory}/step=*.ckpt")).name
        'step=1000.ckpt'
    """
    directory, rank = pathlib.Path(pattern).parent, world_rank()
    latest = _latest_name(pattern, last_file)
    begin_run()
    if latest is None:
        return None
    own = None
    with _failing_together(f"Rank {rank} cannot read {directory / latest}"):
        if os.environ.get("LOCAL_RANK", "0") == "0":  # One rank acts for each machine.
            own = _describe(directory, latest, last_file)
    copies: dict[int, _Copy] = {each: copy for each, copy in enumerate(all_gather_object(own)) if copy}
    finished = {each: (copy.last.save, copy.save, copy.last.time) for each, copy in copies.items() if copy.last}
    if not finished and last_file:
        raise _lost(directory / latest, [last_file])
    if not finished:  # The folder has nothing but rank files.
        return os.fspath(directory / latest)
    chosen = max(finished, key=finished.__getitem__)
    odd = [each for each, copy in copies.items() if copy.is_of_another_save(copies[chosen])]
    copies |= dict.fromkeys(odd, _Copy({}, None, (), {}))
    sources = _find_sources(copies, chosen, directory / latest)

    replaced = {each: [latest, latest + FOLDER_SUFFIX] for each in odd}
    receivers: dict[str, list[int]] = {}
    for name, source in sources.items():
        for each, copy in copies.items():
            file, wanted = copy.files.get(name), copies[source].files[name]
            # In an unfinished folder, a file may have been cut short.
            if not file or not (file.can_stand_for(wanted) if copy.last else file.digest == wanted.digest):
                receivers.setdefault(name, []).append(each)
                if file:
                    replaced.setdefault(each, []).append(name)
    if replaced:
        _set_aside(directory, replaced.get(rank, []))
        announce(
            f"The machines of ranks {sorted(replaced)} had other files under the name {latest} than that of rank "
            f"{chosen}. Those are now in {_REPLACED}/{run_id()} beside it.",
            rank,
        )
    for name in sorted(receivers, key=lambda name: (name == f"{latest}/{last_file}", name)):
        _copy(directory / name, sources[name], receivers[name])
    if copied := sum(copies[sources[name]].files[name].size for name in receivers):
        announce(f"Copied {copied / 1e6:,.1f} MB of {latest} to the machines that lacked them.", rank)
    return os.fspath(directory / latest)


def _latest_name(pattern: str | os.PathLike[str], last_file: str | None) -> str | None:
    paths = [pathlib.Path(path) for path in glob.glob(os.fspath(pattern)) if not path.endswith(_UNFINISHED)]
    finished = [path.name for path in paths if last_file is None or (path / last_file).exists()]
    # Shards count if nothing else does, since a run must not start anew in silence once rank 0's part is lost.
    sharded = [path.name for path in paths if any(path.rglob(f"*{_SHARD}"))]
    listings = all_gather_object((finished, sharded))
    if len(listings) < int(os.environ.get("WORLD_SIZE", 1)):
        raise RuntimeError("latest_checkpoint() needs the process group. Call torch.distributed.init_process_group().")
    names = [name for own, _ in listings for name in own] or [name for _, own in listings for name in own]
    return max(names, key=_numbers_in, default=None)


def _numbers_in(name: str) -> tuple[list[int], str]:
    return list(map(int, re.findall(r"\d+", name))), name


def _describe(directory: pathlib.Path, name: str, last_file: str | None) -> _Copy:
    root = directory / name
    folders = [root, *(directory / (name + FOLDER_SUFFIX)).glob("*")] if root.exists() else []
    saves = {path: save for folder in folders for path, save in saves_in(folder).items()}
    newest = max(saves.values(), default=())
    # Without a run's id, two saves of the same step look alike.
    begun = [path.stat().st_mtime_ns for path, save in saves.items() if save == newest and any(save[:1])]
    files, shards = {}, {}
    for path in [root, *root.rglob("*")]:
        is_ours = RANK_FILE_NAME.match(path.name) or SHARED_FILE_NAME.match(path.name)
        if path.is_file() and not is_ours and path.suffix != _UNFINISHED:
            relative, status = path.relative_to(directory).as_posix(), path.stat()
            save = newest if begun and status.st_mtime_ns >= min(begun) else ()
            files[relative] = _File(save, status.st_mtime_ns, status.st_size, _digest(path))
            if path.name == _INDEX:
                shards[relative] = _shard_sizes(directory, posixpath.dirname(relative))
    last = files.get(f"{name}/{last_file}") if last_file else max(files.values(), default=None)
    return _Copy(files, last, newest, shards)


def _digest(path: pathlib.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(functools.partial(file.read, 2**20), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _shard_sizes(directory: pathlib.Path, folder: str) -> dict[str, int]:
    from torch.distributed.checkpoint import FileSystemReader  # It is slow to import.

    sizes: dict[str, int] = {}
    for entry in FileSystemReader(directory / folder).read_metadata().storage_data.values():
        name = posixpath.join(folder, entry.relative_path)
        sizes[name] = max(sizes.get(name, 0), entry.offset + entry.length)
    return sizes


def _find_sources(copies: dict[int, _Copy], chosen: int, path: pathlib.Path) -> dict[str, int]:
    """Return the rank that has the best version of each of the checkpoint's files."""

    def best(name: str, ranks: list[int]) -> int:
        return max(ranks, key=lambda each: (copies[each].files[name].save, each == chosen, copies[each].files[name]))

    holders: dict[str, list[int]] = {}
    for each, copy in copies.items():
        for name in copy.files:
            holders.setdefault(name, []).append(each)
    whole = {name: [each for each in ranks if copies[each].last] for name, ranks in holders.items()}
    sources = {name: best(name, ranks) for name, ranks in whole.items() if ranks}
    indexes = {name: copies[source] for name, source in sources.items() if name in copies[source].shards}
    lost = {posixpath.join(posixpath.dirname(name), _INDEX) for name in holders if name.endswith(_SHARD)} - {*indexes}
    # Only rank 0's folder may look finished, so a shard counts wherever it is as long as the index says.
    for index, copy in indexes.items():
        for name, size in copy.shards[index].items():
            ranks = [each for each in holders.get(name, []) if copies[each].files[name].size >= size]
            if copy.files[index].save:  # A shard that is older than its disk's rank files is of an earlier save.
                ranks = [each for each in ranks if copies[each].files[name].save == copies[each].save]
            if ranks:
                sources[name] = best(name, ranks)
            else:
                lost.add(name)
    if lost:
        raise _lost(path, sorted(name.partition("/")[2] for name in lost))
    return sources


def _lost(path: pathlib.Path, names: list[str]) -> FileNotFoundError:
    return FileNotFoundError(
        f"{path} cannot be restored, because no machine has {', '.join(names)} of that save. Bring back the disk with "
        "those files, or delete this checkpoint on every machine to go on from an earlier one or from the start."
    )


@contextlib.contextmanager
def _failing_together(message: str) -> Iterator[None]:
    """Raise `OSError` on all ranks if the block fails on any. No rank goes on before all have left the block."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = f"{message}: {error}"
    raise_on_all_ranks(OSError, failure)


def _set_aside(directory: pathlib.Path, names: list[str]) -> None:
    with _failing_together(f"Rank {world_rank()} cannot move the files of another save out of the way"):
        for name in names:
            target = directory / _REPLACED / str(run_id()) / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Machines that share the disk all get here.
                (directory / name).rename(target)


def _copy(path: pathlib.Path, source: int, receivers: list[int]) -> None:
    rank = world_rank()
    file: IO[bytes] | None = None
    unfinished = path.with_name(f"{path.name}.{rank}{_UNFINISHED}")
    message = f"Rank {rank} cannot take part in copying {path}"
    with contextlib.ExitStack() as stack:
        with _failing_together(message):
            if rank == source:
                file = stack.enter_context(path.open("rb"))
            elif rank in receivers:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(unfinished.open("wb"))
        send_file(file, source, receivers)
        with _failing_together(message):  # After this, the machine's other ranks may read it.
            stack.close()
            if rank in receivers:
                unfinished.replace(path)
