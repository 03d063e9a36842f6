"""Every rank's compression state in a Trainer's checkpoint. docs/formats.md describes the format.

A rank state holds one rank's `sync.state_dict()` and global step. The record is our entry in the checkpoint. It holds
either all rank states, or the name of a folder beside the checkpoint with a file for each.
"""

import contextlib
import os
import posixpath
from collections.abc import Mapping
from typing import Any, ClassVar

from fsspec.core import url_to_fs

from gradcomp_lightning.comm.objects import all_gather_object, begin_run, gather_object, run_id
from gradcomp_lightning.common import announce, require_version
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.integrations._lightning import internals, state_folders
from gradcomp_lightning.integrations._lightning.callback import ProcessingCallbackMixin
from gradcomp_lightning.integrations._lightning.interruptions import must_save_alone
from gradcomp_lightning.integrations._lightning.state_folders import CHECKPOINT_KEY
from gradcomp_lightning.integrations._lightning.weight_averages import WeightAverages
from gradcomp_lightning.sync.checkpoint import RUN_KEY, save_rank_state
from gradcomp_lightning.sync.resume import (
    agree_on_state,
    collect_state,
    outline_of,
    pick_state,
    require_one_checkpoint,
)
from gradcomp_lightning.sync.shared_state import nbytes_of, sharing_memory

CHECKPOINT_VERSION = 1


class CheckpointMixin:
    """This saves and restores the state of a Trainer strategy's `sync`, which is None until training is set up."""

    max_inline_bytes = 2**28
    """If the rank states are together larger than this, each goes into a file of its own."""
    save_on_each_node = False
    """Whether each machine's first rank writes the checkpoint too, so that it outlives rank 0's disk."""
    ranks_hold_whole_model: ClassVar[bool] = False
    """Whether any rank can write the checkpoint, as the one that raised an exception may have to."""

    sync: Any
    weight_averages: WeightAverages
    # The Lightning strategy provides these.
    lightning_module: Any
    checkpoint_io: Any
    global_rank: int
    local_rank: int
    world_size: int
    lightning_restore_optimizer: bool

    _run_id = "0"
    _loaded_path = ""
    _saved_paths: frozenset[str] = frozenset()

    def setup(self, trainer: Any) -> None:
        """Agree on the id of the folder for states that are saved alone, while the ranks can still talk."""
        self.weight_averages = WeightAverages(trainer)
        super().setup(trainer)  # type: ignore[misc]
        begin_run()
        self._run_id = str(run_id())

    def _processing_callbacks(self) -> list[Any]:
        """Return the callbacks whose state differs by rank, which is so only under local steps."""
        if self.sync.config.local_steps == 1:
            return []
        callbacks = self.lightning_module.trainer.callbacks
        return [callback for callback in callbacks if isinstance(callback, ProcessingCallbackMixin)]

    # Saving

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Add our record to the checkpoint, write it, and delete the folders of the checkpoint that it replaces."""
        path, trainer = os.fspath(filepath), self.lightning_module.trainer
        record: State = {}
        writes_for_rank_0 = False
        if self.sync is not None and "optimizer_states" in checkpoint:  # The key is missing if only weights are saved.
            writes_for_rank_0 = trainer.interrupted and self._must_write_for_rank_0(path)
            record = self._store_rank_states(checkpoint["global_step"], path)
            checkpoint = checkpoint | {CHECKPOINT_KEY: record}

        if writes_for_rank_0 or self._writes_for_its_node:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)  # type: ignore[misc]

        if not trainer.interrupted:
            self._saved_paths |= {path}
        # While a checkpoint is written in the background, the file on disk is still the previous one.
        keep_previous = internals.writes_in_background(self.checkpoint_io)
        if "folder" in record and not record.get("alone"):
            state_folders.prune_on_each_machine(path, self.local_rank, record["folder"], keep_previous)
        elif self.global_rank == 0 or writes_for_rank_0:
            state_folders.prune(path, record.get("folder"), keep_previous)

    @property
    def _writes_for_its_node(self) -> bool:
        return self.save_on_each_node and self.ranks_hold_whole_model and self.local_rank == 0

    def _must_write_for_rank_0(self, path: str) -> bool:
        """The first rank to fail writes the checkpoint, since the launcher may kill rank 0 once that one has exited."""
        if self.global_rank == 0 or not self.ranks_hold_whole_model:
            return False
        filesystem, folder = url_to_fs(self._folder_for_lone_save(path))
        if filesystem.exists(folder):  # Another rank failed first.
            return False
        # Only rank 0 has checked whether another run's checkpoint has this name.
        belongs_to_this_run = path in self._saved_paths or _resolve(path) == self._loaded_path
        return belongs_to_this_run or not filesystem.exists(path)

    def _folder_for_lone_save(self, path: str) -> str:
        if internals.is_requeue_checkpoint(path):
            # Lightning numbers requeue checkpoints by the names that it finds, so ours must not look like one.
            path = posixpath.join(_split(path)[0], "requeue")
        return state_folders.folder_beside(path, self._run_id)

    def _store_rank_states(self, global_step: int, path: str) -> State:
        """Put this rank's state into the record or into a file, and return the record."""
        rank_state = {"sync": self.sync.state_dict(), "global_step": global_step}
        if self.sync.config.local_steps > 1:
            rank_state["callbacks"] = {each.state_key: each.state_dict() for each in self._processing_callbacks()}
            if averages := self.weight_averages.state():
                rank_state["averages"] = averages
        record = {
            "version": CHECKPOINT_VERSION,
            RUN_KEY: run_id(),
            "world_size": self.world_size,
            "outline": outline_of(rank_state["sync"]),
        }
        if must_save_alone(self.lightning_module.trainer, path):
            return record | self._store_alone(rank_state, path)
        return record | self._store_together(rank_state, path)

    def _store_alone(self, rank_state: State, path: str) -> State:
        folder = self._folder_for_lone_save(path)
        filesystem, directory = url_to_fs(folder)
        save_rank_state(rank_state, directory, self.global_rank, self.world_size, filesystem)
        return {"folder": _relative_to_checkpoint(folder), "alone": True}

    def _store_together(self, rank_state: State, path: str) -> State:
        nbytes = nbytes_of(rank_state)
        # Where several machines write a part of the checkpoint, a rank file tells which save each disk's part is of.
        sharded = not self.ranks_hold_whole_model and self.lightning_module.trainer.num_nodes > 1
        if not (self.save_on_each_node or sharded) and sum(all_gather_object(nbytes)) <= self.max_inline_bytes:
            states = gather_object(rank_state)
            return {"ranks": states and sharing_memory(states)}
        folder = state_folders.write_on_all_ranks(rank_state, path, self.global_rank, self.world_size)
        return {"folder": _relative_to_checkpoint(folder)}

    def remove_checkpoint(self, filepath: Any) -> None:
        """Delete the checkpoint at `filepath`, and its folders."""
        if self._writes_for_its_node:
            with contextlib.suppress(FileNotFoundError):  # Machines that share the disk all get here.
                self.checkpoint_io.remove_checkpoint(filepath)
        else:
            super().remove_checkpoint(filepath)  # type: ignore[misc]
        if self.local_rank == 0:
            state_folders.prune(os.fspath(filepath))

    # Loading

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the checkpoint at `checkpoint_path`, and note that path, since its folder lies beside it."""
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)  # type: ignore[misc]
        self._loaded_path = _resolve(os.fspath(checkpoint_path))
        # A strategy that restores the optimizers itself does so here, after its setup.
        if not self.lightning_restore_optimizer and self.lightning_module.trainer.state.fn == "fit":
            self._restore(checkpoint)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the optimizers, and then this rank's compression state.

        Args:
            checkpoint: What `load_checkpoint` returned.

        Raises:
            ValueError: The format is of a newer release.
            RuntimeError: On every rank, if the machines have loaded different saves.
        """
        super().load_optimizer_state_dict(checkpoint)  # type: ignore[misc]
        self._restore(checkpoint)

    def _restore(self, checkpoint: Mapping[str, Any]) -> None:
        if self.sync is None:
            return
        rank_state = self._find_rank_state(checkpoint)
        self.sync.load_state_dict(rank_state["sync"])
        if self.sync.config.local_steps > 1:
            self.weight_averages.load(rank_state.get("averages", []))
        callback_states = rank_state.get("callbacks", {})
        for callback in self._processing_callbacks():
            if callback.state_key in callback_states:
                callback.load_state_dict(callback_states[callback.state_key])

    def _find_rank_state(self, checkpoint: Mapping[str, Any]) -> State:
        record = checkpoint.get(CHECKPOINT_KEY)
        save = record and (record.get(RUN_KEY), posixpath.basename(record.get("folder", "")))
        require_one_checkpoint((save, checkpoint.get("global_step")), self._loaded_path)
        if record is None:
            announce("The checkpoint holds no compression state, so compression starts afresh.", self.global_rank)
            return {"sync": {}}
        require_version(f"This checkpoint's {CHECKPOINT_KEY!r} entry", record.get("version"), CHECKPOINT_VERSION)
        if "ranks" in record:
            return pick_state(record["ranks"], self.world_size, [self.sync])
        recorded = posixpath.join(_split(self._loaded_path)[0], record["folder"])
        renamed_with_checkpoint = state_folders.folder_beside(self._loaded_path, posixpath.basename(recorded))
        found = collect_state([recorded, renamed_with_checkpoint], [self.sync])
        fits = self._fits(found, record, checkpoint["global_step"])
        return agree_on_state(found, recorded, outline={"sync": record["outline"]}, fits=fits)

    def _fits(self, rank_state: State, record: Mapping[str, Any], global_step: int) -> bool:
        """Return whether the rank state exists, and is from the same point of training as the checkpoint."""
        if not rank_state:
            return False
        if not record.get("alone"):
            return True
        return (
            record["world_size"] == self.world_size
            and rank_state["global_step"] == global_step
            and outline_of(rank_state["sync"]) == record["outline"]
            and "mid_pass" not in rank_state["sync"]
        )


def _split(path: str) -> tuple[str, str]:
    return posixpath.split(path) if "://" in path else os.path.split(path)


def _resolve(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)  # last.ckpt may be a link.


def _relative_to_checkpoint(folder: str) -> str:
    """Return `<name>.gradcomp/<id>`, which stays true when the checkpoint's directory is moved."""
    parent, folder_id = _split(folder)
    return f"{_split(parent)[1]}/{folder_id}"
