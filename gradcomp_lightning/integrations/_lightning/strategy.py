"""The Trainer strategies for DDP and for HSDP, for both `lightning.pytorch` and `pytorch_lightning`."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar

from torch.distributed.device_mesh import init_device_mesh

from gradcomp_lightning.comm.elastic.link import machine_seed
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.integrations._lightning import internals
from gradcomp_lightning.integrations._lightning.checkpoints import CheckpointMixin
from gradcomp_lightning.integrations._lightning.interruptions import InterruptionMixin, must_save_alone
from gradcomp_lightning.integrations._lightning.sigterm import SigtermWatch
from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.spec import PROCESSING, read_environment
from gradcomp_lightning.sync import CompressionSync, ElasticSync, HybridSync, hybrid_mesh
from gradcomp_lightning.sync.elastic.progress import Counter

# `ConfigLike`, in the types and the order that LightningCLI needs to parse it.
_Config = str | dict[str, Any] | CompressionMethod | CompressionConfig | None
_COMM_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class _ConsolidatingSave:
    """This stands in for one Trainer's `save_checkpoint`."""

    def __init__(self, trainer: Any, save: Callable[..., None]) -> None:
        self._trainer = trainer
        self._save = save

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        strategy = self._trainer.strategy
        inside_validation = strategy.weight_averages.showing
        if not must_save_alone(self._trainer, os.fspath(filepath)):
            strategy.show_all_training()
        try:
            self._save(filepath, *args, **kwargs)
        finally:
            if not inside_validation:
                strategy.weight_averages.hide()


class TrainerStrategyMixin(InterruptionMixin, CheckpointMixin):
    """This takes a strategy's `sync` through a Trainer's run, however the model is wrapped. A subclass builds it."""

    # The public class provides these, from its own Lightning package.
    stats_callback: ClassVar[type]
    processing_callback: ClassVar[type]
    config: CompressionConfig
    # The Lightning strategy provides these.
    optimizers: Any
    model: Any
    precision_plugin: Any

    mid_step = False
    """Whether a backward pass has begun, and neither its update nor its batch has ended."""
    _sigterm: SigtermWatch | None = None
    _step_before_batch = 0

    @property
    def _scaler(self) -> Any:
        return getattr(self.precision_plugin, "scaler", None)

    @property
    def _consolidates(self) -> bool:
        """In an elastic run the other machines validate and save at other times."""
        return self.config.may_take_local_steps and self.config.coordinator is None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """In an elastic run, each machine shuffles the data its own way."""
        return with_machine_seed(super().distributed_sampler_kwargs, self.config)  # type: ignore[misc]

    def _start_sync(self, driver: type[CompressionSync] | type[HybridSync]) -> None:
        """Compress the model with `driver`, or make the job a machine of an elastic run."""
        trainer = self.lightning_module.trainer
        if self.config.coordinator is not None:
            self.sync = ElasticSync(self.model, self.config, self._scaler)
            self.sync.progress.counters = [Counter(*pair) for pair in internals.step_counters(trainer)]
            return
        self.sync = driver(self.model, self.config, self._scaler)
        if self.world_size > 1:
            self._sigterm = SigtermWatch(trainer, self.sync)

    def connect(self, model: Any) -> None:
        """Give the Trainer our stats callback, and a processing callback if `GRADCOMP_CONFIG` asks for one."""
        super().connect(model)  # type: ignore[misc]
        callbacks = model.trainer.callbacks
        if not any(isinstance(callback, self.stats_callback) for callback in callbacks):
            callbacks.insert(0, self.stats_callback())
        processing = read_environment().get(PROCESSING)
        if processing is not None and not any(isinstance(callback, self.processing_callback) for callback in callbacks):
            callbacks.insert(0, self.processing_callback(processing))

    def setup(self, trainer: Any) -> None:
        """Have the Trainer consolidate local steps before it reads the weights for a checkpoint."""
        super().setup(trainer)
        self.mid_step = False
        # No hook that runs before the weights are read knows the path, which alone tells a requeue from a joint save.
        if self._consolidates and not isinstance(trainer.save_checkpoint, _ConsolidatingSave):
            trainer.save_checkpoint = _ConsolidatingSave(trainer, trainer.save_checkpoint)

    def show_all_training(self) -> None:
        """With local steps, have evaluation and checkpoints show all ranks' training, unless a step is under way."""
        active = self._consolidates and self.sync is not None and not self.sync.removed
        if active and self.sync.config.local_steps > 1 and not self.mid_step:
            if internals.only_measures_statistics(self.lightning_module.trainer):
                self.sync.synchronize()  # That epoch changes the buffers, but takes no step.
            self.sync.consolidate()
            self.weight_averages.show(self.sync)

    def pre_backward(self, *args: Any, **kwargs: Any) -> None:
        """Note that a step is under way."""
        self.mid_step = True
        super().pre_backward(*args, **kwargs)  # type: ignore[misc]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result of the optimizer's step, and note that it is over."""
        result = super().optimizer_step(*args, **kwargs)  # type: ignore[misc]
        self.mid_step = False
        return result

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Attach the Trainer's current optimizers to the sync, and tell an elastic run how many steps are planned."""
        super().on_train_batch_start(batch, batch_idx)  # type: ignore[misc]
        # At each batch, because users who unfreeze layers replace optimizers during `fit`. Not in a callback, because
        # the Tuner runs without them.
        if self.sync is not None:
            self.sync.set_optimizers(self.optimizers)
            self.weight_averages.forget()
            if batch_idx == 0 and internals.only_measures_statistics(self.lightning_module.trainer):
                self.sync.synchronize()
        if isinstance(self.sync, ElasticSync):
            trainer, progress = self.lightning_module.trainer, self.sync.progress
            self._step_before_batch = trainer.global_step
            # The Tuner's trials are no part of the run.
            self.sync.paused = not any(isinstance(callback, self.stats_callback) for callback in trainer.callbacks)
            if not self.sync.paused:  # The estimate changes with the number of batches that are accumulated.
                progress.planned = max(progress.planned or 0, trainer.estimated_stepping_batches)

    def end_batch(self) -> None:
        """Note that no step is under way. End an elastic run that is done, and save if it has skipped a save."""
        self.mid_step = False
        if isinstance(sync := self.sync, ElasticSync):
            trainer = self.lightning_module.trainer
            last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
            own_end = 0 <= trainer.max_steps <= trainer.global_step or (last_epoch and trainer.is_last_batch)
            if own_end or sync.finished or 0 < (sync.progress.planned or 0) <= sync.steps:
                sync.synchronize()
                trainer.should_stop = True
            internals.save_skipped_checkpoints(trainer, self._step_before_batch)

    def on_train_end(self) -> None:
        """Make the replicas equal once more, after callbacks that put each rank's moving average into the model."""
        super().on_train_end()  # type: ignore[misc]
        if self.sync is not None:
            self.sync.synchronize()
        if self._sigterm is not None:  # A signal may have come too late for a training step to act on it.
            self._sigterm.after_training()

    def teardown(self) -> None:
        """Take our hooks off the model, the optimizers and SIGTERM. The sync's stats and state remain readable."""
        if self._sigterm is not None:
            self._sigterm.remove()
            self._sigterm = None
        if self.sync is not None:
            self.sync.remove()
            self.weight_averages.forget()
        super().teardown()  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sync": None, "_sigterm": None}  # type: ignore[dict-item]


class DDPStrategyMixin(TrainerStrategyMixin):
    """This implements `CompressedDDPStrategy`: it builds a `CompressionSync` on the DDP model."""

    ranks_hold_whole_model = True

    def __init__(self, config: _Config = None, **kwargs: Any) -> None:
        for name in _COMM_HOOK_ARGUMENTS:
            if kwargs.get(name) is not None:
                raise ValueError(
                    f"{type(self).__name__} cannot take {name}: it is DDP's one communication hook. For what torch's "
                    "hooks do, use 'quantization:bits=16', 'powersgd:rank=4' or "
                    "'none:local_steps=8,outer_flatten=false' as its config."
                )
        self.config = resolve_config(config)
        # Built in each rank's own process: tensors made here would be shared between spawned ranks.
        self.sync: CompressionSync | ElasticSync | None = None
        super().__init__(**forking_in_notebooks(kwargs))

    def configure_ddp(self) -> None:
        """Wrap the model in DDP, and compress its gradients."""
        super().configure_ddp()  # type: ignore[misc]
        self._start_sync(CompressionSync)  # Not through `ddp_comm_hook`, which Lightning ignores on the CPU.


class HSDPStrategyMixin(TrainerStrategyMixin):
    """This implements `CompressedModelParallelStrategy`: it builds a `HybridSync` on the model that the user shards."""

    # ModelParallelStrategy provides this.
    root_device: Any

    def __init__(self, config: _Config = None, **kwargs: Any) -> None:
        if kwargs.get("tensor_parallel_size", 1) not in (1, "auto"):
            raise ValueError(f"{type(self).__name__} does not serve tensor parallelism. Remove tensor_parallel_size.")
        self.config = resolve_config(config)
        self.sync: HybridSync | ElasticSync | None = None
        self._hsdp_mesh: Any = None
        kwargs["tensor_parallel_size"] = 1
        super().__init__(**kwargs)

    def setup_environment(self) -> None:
        """Connect the ranks, each of which gets its own share of the data."""
        internals.make_all_ranks_data_parallel(self)
        super().setup_environment()  # type: ignore[misc]

    @property
    def hybrid_mesh(self) -> Any:
        """The HSDP mesh for `fully_shard`, which shards inside each machine and replicates between machines.

        The machines are as launched, or as the config's `ranks_per_machine` says. Every rank must read it. In an
        elastic run this job is one machine, so the mesh has only the dimension "shard".

        Returns:
            A `DeviceMesh` with the dimensions "replicate" and "shard".

        Raises:
            ValueError: There is only one machine, or the machines differ in their number of ranks.
        """
        if self._hsdp_mesh is None and self.config.coordinator is not None:
            self._hsdp_mesh = init_device_mesh(self.root_device.type, (self.world_size,), mesh_dim_names=("shard",))
        elif self._hsdp_mesh is None:
            self._hsdp_mesh = hybrid_mesh(self.root_device.type, self.config.ranks_per_machine)
        return self._hsdp_mesh

    def setup(self, trainer: Any) -> None:
        """Set up the sharded model and, for training, compress its gradients between the replicas."""
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._start_sync(HybridSync)

    def block_backward_sync(self) -> Any:
        """Return a context in which gradients accumulate, and nothing is sent to the other replicas."""
        return self.sync.no_sync() if isinstance(self.sync, HybridSync) else nullcontext()


class StatsCallbackMixin:
    """This implements the callback that both strategies add to their Trainer, for what only a callback can do."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Show the compression ratio in the progress bar, and log `compression/*` every `log_every_n_steps`."""
        sync = trainer.strategy.sync
        trainer.strategy.end_batch()
        if sync.meter.sent_bytes:
            trainer.progress_bar_metrics["compression/ratio"] = sync.meter.ratio
        if internals.logs_this_batch(trainer):
            pl_module.log_dict(sync.metrics(), on_step=True, on_epoch=False, batch_size=1)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Consolidate local steps, before any callback swaps other weights in."""
        # A rank whose dataloader is empty skips the validation.
        sources = (pl_module, trainer.datamodule)
        uneven = any(getattr(source, "allow_zero_length_dataloader_with_multiple_devices", False) for source in sources)
        if not trainer.sanity_checking and not uneven:
            trainer.strategy.show_all_training()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Give `WeightAveraging` this rank's own average back."""
        trainer.strategy.weight_averages.hide()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """End the last round of local steps, so that the user's callbacks see the final global weights."""
        trainer.strategy.sync.synchronize()


def forking_in_notebooks(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a `DDPStrategy`. A notebook has no script to run again, so it forks its ranks."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
    return {"start_method": "fork", **arguments} if is_interactive else arguments


def with_machine_seed(sampler_arguments: dict[str, Any], config: CompressionConfig) -> dict[str, Any]:
    """Return the arguments for Lightning's `DistributedSampler`, with the machine's own seed if the run is elastic."""
    return sampler_arguments if config.coordinator is None else sampler_arguments | {"seed": machine_seed()}


def describe_strategy(strategy: Any) -> str:
    """Return a strategy's repr, which is all that a Trainer or Fabric shows when it rejects one of another kind."""
    return (
        f"<{type(strategy).__module__}.{type(strategy).__name__}; a Trainer takes CompressedDDPStrategy and Fabric "
        "CompressedFabricStrategy, from gradcomp_lightning.integrations.lightning or "
        "gradcomp_lightning.integrations.pytorch_lightning>"
    )
