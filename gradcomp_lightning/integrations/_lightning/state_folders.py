"""The folders beside a Trainer's or Fabric's checkpoint, which hold one file of compression state per rank.

    epoch=3.ckpt
    epoch=3.ckpt.gradcomp/<id>/gradcomp-rank-0-of-2.pt

Each save takes a new id, and older folders are deleted only once the checkpoint is written. So a crash while a
checkpoint is overwritten leaves the old one whole.
"""

import posixpath

from fsspec.core import url_to_fs

from gradcomp_lightning.comm.objects import all_gather_object, new_id, raise_on_all_ranks
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.sync.checkpoint import FOLDER_SUFFIX, save_rank_state

CHECKPOINT_KEY = "gradcomp"
"""The key of our entry in the checkpoint itself."""


def folder_beside(checkpoint: str, folder_id: str) -> str:
    """Return the path of one of a checkpoint's folders."""
    return f"{checkpoint}{FOLDER_SUFFIX}/{folder_id}"


def write_on_all_ranks(state: State, checkpoint: str, rank: int, world_size: int) -> str:
    """Write each rank's `state` into a new folder, and return its path once all have. Every rank must call it.

    Raises:
        OSError: On every rank, if any of them could not write its file.
    """
    checkpoint = all_gather_object(checkpoint)[0]  # Rank 0's, because a name may hold a metric that differs by rank.
    folder = folder_beside(checkpoint, str(new_id()))
    failure = None
    try:
        save_rank_state(state, folder, rank, world_size)
    except (OSError, RuntimeError) as error:
        failure = f"Rank {rank} could not write its compression state beside {checkpoint}: {error}"
    raise_on_all_ranks(OSError, failure)
    return folder


def prune_on_each_machine(checkpoint: str, local_rank: int, kept: str | None, keep_previous: bool = False) -> None:
    """`prune` on every disk, once rank 0 has written the checkpoint. Every rank must call it."""
    checkpoint = all_gather_object(checkpoint)[0]
    if local_rank == 0:
        prune(checkpoint, kept, keep_previous)
    all_gather_object(None)  # On a shared disk, a late machine would delete the next save's folder.


def prune(checkpoint: str, kept: str | None = None, keep_previous: bool = False) -> None:
    """Delete a checkpoint's folders, except the folder `kept` and, with `keep_previous`, the latest of the others."""
    filesystem, root = url_to_fs(checkpoint + FOLDER_SUFFIX)
    filesystem.invalidate_cache()
    try:
        folders = sorted(folder.rstrip("/") for folder in filesystem.ls(root, detail=False))
    except FileNotFoundError:
        return
    kept_id = posixpath.basename(kept) if kept else None
    stale = [folder for folder in folders if posixpath.basename(folder) != kept_id]
    if keep_previous:
        stale = stale[:-1]
    if stale == folders:
        stale = [root]
    for folder in stale:
        try:
            filesystem.rm(folder, recursive=True)
        except FileNotFoundError:  # Machines that share the disk all get here.
            continue
