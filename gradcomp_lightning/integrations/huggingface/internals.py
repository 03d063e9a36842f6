"""All that we use of Accelerate and transformers beyond their documented interfaces.

tests/integrations/test_internals.py pins each against the installed libraries. Importing this file imports neither.
"""

import argparse
import functools
import os
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

# Accelerate

ACCELERATOR_MODULE = "accelerate.accelerator"
"""The module that defines `Accelerator`."""
CONVERTED_CONFIG_KEYS = ("fp16", "dynamo_backend")
"""Old keys that are valid in a config file, because Accelerate's own reader converts them."""
_dataloader_watchers: list[weakref.WeakMethod[Callable[[], None]]] = []
_dataloader_filters: list[weakref.WeakMethod[Any]] = []


def has_prepared_anything(accelerator: Any) -> bool:
    """Return whether the accelerator holds a prepared model or optimizer."""
    return bool(accelerator._models or accelerator._optimizers)


def steps_for_each_process(item: object) -> bool:
    """Return whether this is a prepared scheduler that steps the user's once for each process."""
    from accelerate.scheduler import AcceleratedScheduler

    return isinstance(item, AcceleratedScheduler) and item.step_with_optimizer and not item.split_batches


def saved_by_several_ranks(directory: str) -> bool:
    """Return whether rank 1 took part in the `save_state` that wrote `directory`, going by its generators' file."""
    return os.path.exists(os.path.join(directory, "random_states_1.pkl"))


def watch_dataloaders(method: Callable[[], None]) -> None:
    """For as long as its object lives, call `method()` whenever a prepared dataloader begins or has run out."""
    _hook_gradient_state()
    _dataloader_watchers.append(weakref.WeakMethod(method, _dataloader_watchers.remove))


@functools.cache
def _hook_gradient_state() -> None:
    """On the class, because dataloaders are pickled with its instance, and `skip_first_batches` makes new ones."""
    from accelerate.state import GradientState

    def watched(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            for watcher in list(_dataloader_watchers):
                if method := watcher():
                    method()

        return wrapper

    for name in ("_add_dataloader", "_remove_dataloader"):
        setattr(GradientState, name, watched(getattr(GradientState, name)))


def filter_dataloaders(method: Callable[[Any, Iterator[Any]], Iterator[Any]]) -> None:
    """For as long as its object lives, iterate over `method(dataloader, batches)` for each prepared dataloader."""
    _hook_dataloaders()
    _dataloader_filters.append(weakref.WeakMethod(method, _dataloader_filters.remove))


@functools.cache
def _hook_dataloaders() -> None:
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    def filtered(original: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        @functools.wraps(original)
        def wrapper(loader: Any) -> Iterator[Any]:
            method = _dataloader_filters[-1]() if _dataloader_filters else None
            return method(loader, original(loader)) if method else original(loader)

        return wrapper

    for kind in (DataLoaderShard, DataLoaderDispatcher):
        kind.__iter__ = filtered(kind.__iter__)


def end_epoch(loader: Any) -> None:
    """Do what a prepared dataloader does after its last batch."""
    loader.iteration += 1
    loader.end()


def config_file_types() -> dict[str, Any]:
    """Return the type of each key in an Accelerate config file."""
    from accelerate.commands.config.config_args import ClusterConfig

    return typing.get_type_hints(ClusterConfig)


def default_config_file() -> str:
    """Return the path of the file that `accelerate config` writes."""
    from accelerate.commands.config import config_args

    return config_args.default_config_file


def launch_parser() -> argparse.ArgumentParser:
    """Return a new parser with the flags of `accelerate launch`."""
    from accelerate.commands.launch import launch_command_parser

    return launch_command_parser()


def launch(args: argparse.Namespace) -> None:
    """Do what `accelerate launch` does with these parsed flags."""
    from accelerate.commands.launch import launch_command

    launch_command(args)


# transformers

TRAINER_MODULE = "transformers.trainer"
"""The module that defines `Trainer`. The package itself is lazy, so asking it for the class would import this."""
SAVE_CHECKPOINT = "_save_checkpoint"
"""The Trainer's method that every rank calls to write a checkpoint, before anything reads the weights."""
SAVE_TRAINING_STATE = "_save_optimizer_and_scheduler"
"""The Trainer's method that every rank calls with a new checkpoint's folder, before rotation and upload."""
LOAD_TRAINING_STATE = "_load_scaler"
"""The Trainer's method that every rank calls with the folder that it resumes from, after weights and optimizer."""
LOAD_BEST_MODEL = "_load_best_model"
"""The Trainer's method that carries out `load_best_model_at_end`, before the callbacks' `on_train_end`."""
COUNT_TOKENS = "_get_num_items_in_batch"
"""The Trainer's method that counts the labels by which a loss is divided, over all ranks by default."""
CREATE_ACCELERATOR = "create_accelerator_and_postprocess"
"""The Trainer's method that replaces its accelerator, as in each trial of a hyperparameter search."""


def skip_steps(trainer: Any, steps: int) -> None:
    """Move the Trainer's global step on. The logged loss stays the mean over the steps that were taken."""
    trainer.state.global_step += steps
    trainer._globalstep_last_logged += steps


def is_training_log(logs: dict[str, float]) -> bool:
    """Return whether this entry for `Trainer.log` is a training step's, or the summary at the end of training."""
    return "loss" in logs or "train_loss" in logs


def was_sharded_while_loading(trainer: Any) -> bool:
    """Return whether `from_pretrained` has spread the Trainer's model over the ranks."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)
