"""Puts a script's `Accelerator` or transformers `Trainer` on the trial's config, without its saves and uploads."""

from collections.abc import Callable
from typing import Any

from gradcomp_lightning.cli.runner import compress_accelerators_and_trainers
from gradcomp_lightning.cli.trial.recorder import Recorder
from gradcomp_lightning.cli.trial.services import HARMLESS_TRACKERS, wrap_on_import
from gradcomp_lightning.integrations.huggingface.internals import ACCELERATOR_MODULE, TRAINER_MODULE

_QUIET_ARGUMENTS = {
    "push_to_hub": False,
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "enable_jit_checkpoint": False,
}


def _hook_accelerator(recorder: Recorder) -> None:
    def init(original: Callable[..., None], accelerator: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        accelerator.log_with = [each for each in accelerator.log_with if str(each) in HARMLESS_TRACKERS]

    def backward(original: Callable[..., None], accelerator: Any, args: Any, kwargs: Any) -> None:
        with recorder.backward(args[0] if args else kwargs["loss"], accelerator.gradient_accumulation_steps):
            original(*args, **kwargs)

    wrap_on_import(ACCELERATOR_MODULE, "Accelerator.__init__", init)
    wrap_on_import(ACCELERATOR_MODULE, "Accelerator.backward", backward)
    wrap_on_import(ACCELERATOR_MODULE, "Accelerator.end_training", lambda *_: recorder.end())
    # DDP takes one communication hook, and that is the run's.
    wrap_on_import("accelerate.utils", "DistributedDataParallelKwargs.register_comm_hook", lambda *_: None)


def _hook_trainer(recorder: Recorder) -> None:
    def init(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        if (arguments := args[1] if len(args) > 1 else kwargs.get("args")) is not None:
            trackers = [name for name in HARMLESS_TRACKERS if name in (arguments.report_to or ())]
            vars(arguments).update(_QUIET_ARGUMENTS, report_to=trackers)
        original(*args, **kwargs)

    def train(original: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
        from transformers import EarlyStoppingCallback

        for callback in list(trainer.callback_handler.callbacks):
            trackers = [
                kind for kind in type(callback).mro() if kind.__module__.startswith("transformers.integrations")
            ]
            uploads = any(kind.__name__.lower().removesuffix("callback") not in HARMLESS_TRACKERS for kind in trackers)
            if uploads or isinstance(callback, EarlyStoppingCallback):
                trainer.remove_callback(callback)
        original(*args, **kwargs)
        recorder.end()

    def get_batches(original: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        """Under local steps each rank divides its loss by its own tokens. The scores must all be weighted that way."""
        if recorder.steps >= recorder.plan.steps:
            trainer.args.average_tokens_across_devices = False
        return original(*args, **kwargs)

    wrap_on_import(TRAINER_MODULE, "Trainer.__init__", init)
    wrap_on_import(TRAINER_MODULE, "Trainer.train", train)
    wrap_on_import(TRAINER_MODULE, "Trainer.get_batch_samples", get_batches)


def hook_huggingface(recorder: Recorder) -> None:
    _hook_accelerator(recorder)
    _hook_trainer(recorder)
    if not recorder.is_plain:
        compress_accelerators_and_trainers()
