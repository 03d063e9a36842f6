"""Compression for an `Accelerator`. It has no plugin interface, so we wrap methods of the one instance."""

import atexit
import functools
import os
import pathlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradcomp_lightning.comm.elastic.link import machine_seed
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.integrations.huggingface.epochs import EpochPacer
from gradcomp_lightning.integrations.run import CompressedRun
from gradcomp_lightning.sync.checkpoint import (
    Progress,
    RankFiles,
    load_rank_state,
    progress_of,
    rank_file_name,
    save_rank_state,
)
from gradcomp_lightning.sync.elastic.driver import ElasticSync, vary_random_numbers
from gradcomp_lightning.sync.fsdp2.internals import is_sharded
from gradcomp_lightning.sync.resume import require_one_checkpoint, restore_rank_state, saves_in
from gradcomp_lightning.torch_compat import uncompiled

_REMEDY = "Call accelerator.wait_for_everyone() on every process before it."
_UNSUPPORTED_TYPES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP1", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def has_adapter(target: Any) -> bool:
    """Return whether compression is enabled on an accelerator or a Trainer, which then holds its adapter."""
    return hasattr(target, "gradcomp_adapter")


def adapter_of(accelerator: Any) -> "AcceleratorAdapter":
    """Return the accelerator's adapter. If it has none, it gets one with the settings of `GRADCOMP_CONFIG`."""
    if not has_adapter(accelerator):
        if internals.has_prepared_anything(accelerator):
            raise RuntimeError("Call enable_compression() before accelerator.prepare() or trainer.train().")
        accelerator.gradcomp_adapter = AcceleratorAdapter(accelerator, CompressedRun())
    return accelerator.gradcomp_adapter


def wrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On this one object, turn the call `instance.name(*args)` into `wrapper(original_method, *args)`."""
    original = getattr(instance, name)
    wrapped = functools.partial(wrapper, original)
    setattr(instance, name, functools.update_wrapper(wrapped, original, updated=()))


class AcceleratorAdapter:
    """This hands what an accelerator prepares to a `CompressedRun`, and joins in its logging and checkpoints."""

    def __init__(self, accelerator: Any, run: CompressedRun) -> None:
        _check_setup(accelerator)
        self.accelerator = accelerator
        self.run = run
        self.meters: list[Any] = []
        """The step counters of all models that were ever compressed here. They keep no model alive."""
        self._strides: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._has_prepared = False
        self._has_trained = False
        self._has_logged = False
        self._loading_from = ""
        self._restored_alone = ""
        """What this rank has restored without the others, until the next backward pass compares it with theirs."""
        self.consolidates_epochs = True
        """Whether the end of a training dataloader consolidates."""
        self._trained_on_last_batch = False
        # `prepare` calls the other two, and may then replace an optimizer's parameters.
        for name in ("prepare", "prepare_model", "prepare_optimizer"):
            wrap_method(accelerator, name, self._prepare)
        wrap_method(accelerator, "backward", self._backward)
        wrap_method(accelerator, "log", self._log)
        wrap_method(accelerator, "load_state", self._load_state)
        wrap_method(accelerator, "free_memory", self._free_memory)
        wrap_method(accelerator, "end_training", self._end_training)
        wrap_method(accelerator, "wait_for_everyone", self._wait_for_everyone)
        for name in ("get_state_dict", "save_model", "save_state"):
            wrap_method(accelerator, name, functools.partial(self._export, name))
        internals.watch_dataloaders(self._between_dataloaders)
        atexit.register(_at_exit, weakref.ref(self), os.getpid())
        accelerator.register_save_state_pre_hook(self._on_save)
        accelerator.register_load_state_pre_hook(self._on_load)

    def adopt(self, *prepared: Any) -> None:
        """Hand the optimizers and the replicated models among these objects to the run."""
        for item in prepared:
            if isinstance(item, Optimizer):
                self.run.add_optimizer(item, self.accelerator.scaler)
            elif internals.steps_for_each_process(item):
                self._strides[item.scheduler] = self.accelerator.num_processes
            elif isinstance(item, nn.Module) and (_is_replicated(item) or (self._is_elastic and _trains(item))):
                sync = self.run.add_model(uncompiled(item), self.accelerator.scaler)
                if sync.meter not in self.meters:
                    self.meters.append(sync.meter)
        if isinstance(self.run.sync, ElasticSync):
            self.run.sync.progress.strides = self._strides

    @property
    def _is_elastic(self) -> bool:
        return self.run.config.coordinator is not None

    def save(self, directory: str) -> None:
        """Write this rank's state into a checkpoint's folder."""
        rank, world_size = self.accelerator.process_index, self.accelerator.num_processes
        save_rank_state(self.run.state_dict(), directory, rank, world_size)

    def load(self, directory: str, advice: str = "") -> None:
        """Restore this rank's state from a checkpoint's folder on any machine. Every rank must call it."""
        run, *_ = _newest_save(directory)
        require_one_checkpoint(run or None, directory)
        self.run.load_state_dict(restore_rank_state(directory, advice, self.run.syncs.values()))
        self._restored_alone = ""

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._has_prepared:
            check_replicas(self.accelerator, self.run.config)
        if not self._has_prepared and self._is_elastic:  # A dataloader takes its seed when it is prepared.
            vary_random_numbers()
            self._pacer = EpochPacer(lambda: self.run.sync)
            if (dataloaders := self.accelerator.dataloader_config).data_seed is not None:
                dataloaders.data_seed += machine_seed()
        self._has_prepared = True
        result = prepare(*args, **kwargs)
        prepared = result if isinstance(result, tuple | list) else [result]
        self.adopt(*prepared)
        return result

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.require_optimizer("Pass the optimizer to accelerator.prepare().")
        self.run.meetings.watch_exports(_REMEDY)
        if self._restored_alone:
            self._require_same_restore()
        if not self._has_trained and not self.run.syncs:
            alone = self.accelerator.num_processes == 1
            cause = "there is only one process" if alone else "accelerator.prepare() has wrapped no model in DDP"
            announce(f"Nothing is compressed, because {cause}.", self.accelerator.process_index)
        self._has_trained = True
        self._trained_on_last_batch = self.accelerator.gradient_state.end_of_dataloader
        return backward(*args, **kwargs)

    def _between_dataloaders(self) -> None:
        """One has ended or begins. A loop that breaks at its last batch never lets it end, but may evaluate next.

        Right after the optimizer's step it would be too early: a clamp or a moving average may still follow.
        """
        was_last_batch, self._trained_on_last_batch = self._trained_on_last_batch, False
        if was_last_batch and self.consolidates_epochs:
            self.run.meetings.consolidate("last batch", expected=self.accelerator.even_batches)

    def _wait_for_everyone(self, barrier: Callable[[], None]) -> None:
        self.run.meetings.barrier(barrier)

    def _export(self, name: str, export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.run.meetings.saving(name, _REMEDY, rank_files=name == "save_state"):
            return export(*args, **kwargs)

    def _log(self, log: Callable[..., Any], values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Within the script's own calls, because some trackers drop a step that is lower than the last one.
        self._has_logged = True
        if self.accelerator.is_main_process and self.accelerator.trackers:
            values = {**self.run.metrics(), **values}
        return log(values, *args, **kwargs)

    def _on_save(self, models: object, weights: object, directory: str) -> None:
        self.save(directory)

    def _on_load(self, models: object, directory: str) -> None:
        # Only this hook learns which folder Accelerate chose, but it runs before the weights are loaded.
        self._loading_from = directory

    def _load_state(self, load_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        together = self.run.meetings.all_come_to("load_state", self.accelerator.is_main_process)
        with self.run.meetings.busy():  # safetensors reads the model's state dict in order to load it.
            result = load_state(*args, **kwargs)
        if together:
            self.load(self._loading_from, "For an exact resume, call save_state() on every process.")
        else:
            self._load_alone(self._loading_from)
        return result

    def _load_alone(self, directory: str) -> None:
        """The other ranks do not load, or are late. If only the main process saved, compression starts afresh."""
        rank, world_size = self.accelerator.process_index, self.accelerator.num_processes
        if internals.saved_by_several_ranks(directory) or self.accelerator.project_configuration.save_on_each_node:
            state = load_rank_state(directory, rank, world_size)
        else:
            files = RankFiles(directory)
            sizes = [size for size, ranks in files.ranks_by_world_size().items() if 0 in ranks]
            saved = files.read(0, sizes[0]) if sizes else {}
            state = {key: part for key, part in saved.items() if key == "processing"}
        self.run.load_state_dict(state)
        own = saves_in(directory).get(pathlib.Path(directory, rank_file_name(rank, world_size)))
        self._restored_alone = repr((own if own and "models" in state else _newest_save(directory), progress_of(state)))

    def _require_same_restore(self) -> None:
        """Ranks may load different checkpoints to evaluate them, but must not train on from there."""
        if others := self.run.meetings.restored_otherwise(self._restored_alone):
            raise RuntimeError(
                f"The ranks came to load_state() too far apart to share their files, and rank "
                f"{self.accelerator.process_index} has restored another state from {self._loading_from} than ranks "
                f"{others}. {_REMEDY}"
            )
        self._restored_alone = ""

    def _free_memory(self, free_memory: Callable[..., Any], *objects: Any) -> Any:
        self.run.release()
        return free_memory(*objects)

    def _end_training(self, end_training: Callable[[], None]) -> None:
        self.run.meetings.end()
        if self._is_elastic:
            self.run.synchronize()
        if not self._has_logged and self.run.sync:
            self.accelerator.log({}, step=self.run.sync.meter.steps)
        for sync in self.run.syncs.values():
            sync.log_summary()
        end_training()


def _newest_save(directory: str) -> Progress:
    """Return which save this machine's folder is of, going by its rank files."""
    return max(saves_in(directory).values(), default=()) or (0,)


def _at_exit(reference: "weakref.ref[AcceleratorAdapter]", process_id: int) -> None:
    adapter = reference()
    if adapter is not None and os.getpid() == process_id:  # A forked child is no rank.
        adapter.run.meetings.exit()
        if isinstance(sync := adapter.run.sync, ElasticSync) and not sync.finished and not hasattr(sys, "last_value"):
            announce(
                "This machine leaves without ending the run, so its model lacks the last round. If training is done, "
                "call accelerator.end_training() before you save.",
                adapter.accelerator.process_index,
            )


def _trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _is_replicated(model: nn.Module) -> bool:
    if is_sharded(model):
        return _trains(model)
    return isinstance(uncompiled(model), DistributedDataParallel)


def check_distributed_type(distributed_type: str) -> None:
    """Refuse a `distributed_type` of Accelerate that exchanges gradients out of our reach. "FSDP" means FSDP1."""
    if distributed_type in _UNSUPPORTED_TYPES:
        raise ValueError(
            f"{_UNSUPPORTED_TYPES[distributed_type]} exchanges gradients by itself, where they cannot be compressed. "
            "Use DDP: distributed_type MULTI_GPU or MULTI_CPU. Or use FSDP2 with dp_replicate_size above 1."
        )


def check_replicas(accelerator: Any, config: CompressionConfig) -> None:
    """Refuse FSDP2 with no replicas to compress between. In an elastic run those are other jobs."""
    if not accelerator.is_fsdp2:
        return
    parallelism = accelerator.parallelism_config
    replicas = parallelism.dp_replicate_size if parallelism else 1
    is_data_parallel = not parallelism or parallelism.total_size == replicas * parallelism.dp_shard_size
    if not is_data_parallel or (replicas == 1 and config.coordinator is None):
        raise ValueError(
            "FSDP2 is compressed between replicas. Use ParallelismConfig(dp_replicate_size=<machines>, "
            f"dp_shard_size=<ranks per machine>) and no other parallelism, not {parallelism}."
        )


def _check_setup(accelerator: Any) -> None:
    parallelism = accelerator.parallelism_config
    if not accelerator.is_fsdp2:
        check_distributed_type(accelerator.distributed_type.value)
        if parallelism and parallelism.total_size != parallelism.dp_replicate_size:
            raise ValueError(f"Compression serves replicas of a whole model, not {parallelism}.")
    if accelerator.num_processes == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            f"{os.environ['WORLD_SIZE']} processes were started, but Accelerate found no GPU and did not connect them, "
            "so each would train alone. To train on CPUs, set ACCELERATE_USE_CPU=true or use `gradcomp launch`."
        )
