"""The Fabric strategy, for both `lightning.fabric` and `lightning_fabric`."""

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradcomp_lightning.common import announce
from gradcomp_lightning.config import ConfigLike, resolve_config
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.integrations._lightning import state_folders
from gradcomp_lightning.integrations._lightning.state_folders import CHECKPOINT_KEY
from gradcomp_lightning.integrations._lightning.strategy import forking_in_notebooks, with_machine_seed
from gradcomp_lightning.integrations.run import CompressedRun, ProcessingLike
from gradcomp_lightning.sync.resume import require_one_checkpoint, restore_rank_state


def _optimizers_in(state: object) -> list[Optimizer]:
    """Return the optimizers in a state for `fabric.save` or `fabric.load`. One of a model alone has none."""
    if not isinstance(state, dict):
        return []
    return [value for value in state.values() if isinstance(value, Optimizer)]


class FabricStrategyMixin:
    """This implements `CompressedFabricStrategy`: it hands what Fabric sets up to a `CompressedRun`, and saves that."""

    # Fabric's DDPStrategy provides these.
    global_rank: Any
    local_rank: Any
    world_size: Any
    precision: Any

    def __init__(self, config: ConfigLike = None, processing: ProcessingLike = None, **kwargs: Any) -> None:
        self.compression = CompressedRun(resolve_config(config), processing)
        self._pending_state: State | None = None
        self._pending_optimizers: list[Optimizer] = []
        self._closing_barrier = False
        """Whether the next barrier is the one with which `fabric.load` ends."""
        super().__init__(**forking_in_notebooks(kwargs))

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """In an elastic run, each machine shuffles the data its own way."""
        return with_machine_seed(super().distributed_sampler_kwargs, self.compression.config)  # type: ignore[misc]

    def setup_module(self, module: nn.Module) -> Any:
        """Return `module` wrapped in DDP, with its gradients compressed."""
        model = super().setup_module(module)  # type: ignore[misc]
        self.compression.add_model(model, getattr(self.precision, "scaler", None))
        self._restore_when_ready()
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return `optimizer`, attached to the compression of its model and to gradient processing."""
        optimizer = super().setup_optimizer(optimizer)  # type: ignore[misc]
        self.compression.add_optimizer(optimizer, getattr(self.precision, "scaler", None))
        self._restore_when_ready()
        return optimizer

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass.

        Raises:
            RuntimeError: The method or gradient processing needs an optimizer, and none has been set up.
        """
        self._closing_barrier = False
        self.compression.require_optimizer("Pass the optimizer to fabric.setup().")
        self.compression.meetings.watch_exports("Call fabric.barrier() on every rank before it.")
        super().backward(*args, **kwargs)  # type: ignore[misc]

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Wait for all ranks. With local steps, evaluation and `state_dict()` then show all their training."""
        barrier = functools.partial(super().barrier, *args, **kwargs)  # type: ignore[misc]
        is_closing, self._closing_barrier = self._closing_barrier, False
        if is_closing:
            barrier()
        else:
            self.compression.meetings.barrier(barrier)

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Save `state`. If it holds an optimizer, also write each rank's compression state into `<path>.gradcomp`.

        Args:
            path: A local path or an fsspec URL.
            state: What was given to `fabric.save`.
            *args: Passed on to `DDPStrategy.save_checkpoint`.
            **kwargs: Passed on likewise.

        Raises:
            OSError: On every rank, if any of them could not write its compression state.
        """
        with self.compression.meetings.saving("save", "Call it on every rank.", expected=True, rank_files=True):
            self._save(path, state, *args, **kwargs)

    def _save(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not _optimizers_in(state):
            if any(isinstance(value, dict) and "param_groups" in value for value in state.values()):
                advice = "To save the compression state too, pass the optimizer itself, not its state_dict()."
                announce(advice, self.global_rank)
            super().save_checkpoint(path, state, *args, **kwargs)  # type: ignore[misc]
            return
        rank_state = self.compression.state_dict()
        folder = state_folders.write_on_all_ranks(rank_state, str(path), self.global_rank, self.world_size)
        folder_id = folder.rpartition("/")[2]
        super().save_checkpoint(path, {**state, CHECKPOINT_KEY: folder_id}, *args, **kwargs)  # type: ignore[misc]
        state_folders.prune_on_each_machine(str(path), self.local_rank, kept=folder)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load into `state`. If it holds an optimizer, also restore this rank's compression state.

        Args:
            path: A local path or an fsspec URL.
            state: What was given to `fabric.load`, before or after `fabric.setup`.
            *args: Passed on to `DDPStrategy.load_checkpoint`.
            **kwargs: Passed on likewise.

        Returns:
            The entries of the checkpoint that `state` has no place for.

        Raises:
            RuntimeError: On every rank, if the machines have loaded different saves.
        """
        remainder = super().load_checkpoint(path, state, *args, **kwargs)  # type: ignore[misc]
        folder_id = remainder.pop(CHECKPOINT_KEY, None)
        if optimizers := _optimizers_in(state):
            require_one_checkpoint(folder_id or "", path)
            self._pending_state = self._read_folder(str(path), folder_id) if folder_id else {}
            self._pending_optimizers = optimizers
            self._restore_when_ready()
        elif folder_id and state is None:
            announce("To restore the compression state, give fabric.load a state with the optimizer.", self.global_rank)
        self._closing_barrier = True
        return remainder

    def _read_folder(self, path: str, folder_id: str) -> State:
        folder = state_folders.folder_beside(path, folder_id)
        rank_state = restore_rank_state(folder, into=self.compression.syncs.values())
        if not rank_state:
            announce(f"{folder} is missing, so this resume is not exact.", self.global_rank)
        return rank_state

    def _restore_when_ready(self) -> None:
        """Some scripts load before `fabric.setup`. The state then waits for its models and optimizers."""
        if self._pending_state is None:
            return
        models_ready = len(self.compression.syncs) >= len(self._pending_state.get("models", ()))
        optimizers_ready = set(self._pending_optimizers) <= set(self.compression.optimizers)
        if models_ready and optimizers_ready:
            self.compression.load_state_dict(self._pending_state)
            self._pending_state, self._pending_optimizers = None, []
