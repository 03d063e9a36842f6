"""All that we use of Lightning beyond its public interface: private attributes, and things recognised by their name.

tests/integrations/test_internals.py pins each against the installed Lightning.
"""

import os
from collections.abc import Callable
from typing import Any

SAVE_BARRIER = "Trainer.save_checkpoint"
"""The name of the barrier that the Trainer passes after it has saved."""
_REQUEUE_PREFIX = "hpc_ckpt_"
# Classes are recognised by name because each exists twice, once in either package.
_BACKGROUND_WRITERS = {"AsyncCheckpointIO"}
_WEIGHT_AVERAGERS = {"WeightAveraging"}
_CHECKPOINTERS = {"ModelCheckpoint"}
_STRATEGIES_THAT_HIDE_GRADIENTS = {"FSDPStrategy", "DeepSpeedStrategy"}


def _is_one_of(instance: object, class_names: set[str]) -> bool:
    return any(base.__name__ in class_names for base in type(instance).__mro__)


def is_requeue_checkpoint(path: str) -> bool:
    """Return whether this is the checkpoint that Lightning saves when SLURM is about to requeue the job."""
    return os.path.basename(path).startswith(_REQUEUE_PREFIX)


def writes_in_background(checkpoint_io: object) -> bool:
    """Return whether the plugin's `save_checkpoint` returns before the file is written."""
    return _is_one_of(checkpoint_io, _BACKGROUND_WRITERS)


def hides_gradients(strategy: object) -> bool:
    """Return whether the optimizer sees flattened or partitioned gradients under this strategy."""
    return _is_one_of(strategy, _STRATEGIES_THAT_HIDE_GRADIENTS)


def averaged_models(trainer: Any) -> list[Any]:
    """Return the `AveragedModel` of each of the Trainer's `WeightAveraging` callbacks."""
    models = (callback._average_model for callback in trainer.callbacks if _is_one_of(callback, _WEIGHT_AVERAGERS))
    return [model for model in models if model is not None]


def only_measures_statistics(trainer: Any) -> bool:
    """Return whether this is the epoch that `StochasticWeightAveraging` adds, to run BatchNorm on its average."""
    return trainer.fit_loop._skip_backward


def logs_this_batch(trainer: Any) -> bool:
    """Return whether the Trainer writes to its loggers after the current training batch."""
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def step_counters(trainer: Any) -> list[tuple[Callable[[], int], Callable[[int], None]]]:
    """Return functions that read and add to the step of the Trainer's loggers, and its global step."""
    loop = trainer.fit_loop.epoch_loop

    def add_steps(steps: int) -> None:
        automatic = trainer.lightning_module.automatic_optimization
        progress = loop.automatic_optimization.optim_progress.optimizer.step
        total = (progress if automatic else loop.manual_optimization.optim_step_progress).total
        total.ready += steps
        total.completed += steps

    def add_batches(batches: int) -> None:
        loop._batches_that_stepped += batches

    return [(lambda: loop._batches_that_stepped, add_batches), (lambda: trainer.global_step, add_steps)]


def save_skipped_checkpoints(trainer: Any, since: int) -> None:
    """Have each `ModelCheckpoint` save now, if the global step has jumped over one of its steps after `since`."""
    step = trainer.global_step
    for saver in (callback for callback in trainer.callbacks if _is_one_of(callback, _CHECKPOINTERS)):
        every = saver._every_n_train_steps
        if every and step % every and step // every > since // every:
            metrics = saver._monitor_candidates(trainer)
            if saver.monitor is not None and saver.monitor not in metrics:
                saver._defer_save_until_validation = True
            elif not saver._should_skip_saving_checkpoint(trainer):
                saver._save_topk_checkpoint(trainer, metrics)
                saver._save_last_checkpoint(trainer, metrics)


def make_all_ranks_data_parallel(strategy: Any) -> None:
    """Make a `ModelParallelStrategy` read `data_parallel_size="auto"` as the world size, not the number of nodes.

    The constructor cannot be told so, because the world size is not known until the environment is set up.
    """
    if strategy._data_parallel_size == "auto":
        strategy.set_world_ranks()
        strategy._data_parallel_size = strategy.world_size


def take_over_sigterm(trainer: Any, on_signal: Callable[[int, object], None], before_batch: Callable[[], None]) -> None:
    """Replace the handler that the Trainer is about to register for SIGTERM, and its broadcast before each batch."""
    trainer._signal_connector._sigterm_notifier_fn = on_signal
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = before_batch


def give_back_sigterm(trainer: Any) -> None:
    """Undo `take_over_sigterm`."""
    vars(trainer._signal_connector).pop("_sigterm_notifier_fn", None)
    vars(trainer.fit_loop.epoch_loop).pop("_broadcast_sigterm_tensor", None)


def note_sigterm(trainer: Any) -> None:
    """Have this rank's Trainer raise its `SIGTERMException` after the current batch of training or validation."""
    trainer._signal_connector.received_sigterm = True


def stop_for_sigterm(trainer: Any) -> None:
    """Raise that exception now, after a barrier. Every rank must call it."""
    note_sigterm(trainer)
    loop = trainer.fit_loop.epoch_loop
    type(loop)._broadcast_sigterm_tensor(loop)
