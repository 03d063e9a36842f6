"""Compression for a transformers `Trainer`.

Its callbacks see neither the checkpoint's path nor the log in time, so we also wrap methods of the one instance.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.integrations.huggingface.accelerate import AcceleratorAdapter, adapter_of, wrap_method
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.sync import CompressionSync, ElasticSync, HybridSync
from gradcomp_lightning.sync.elastic.progress import Counter


class TrainerAdapter(TrainerCallback):
    """This joins in the logging and checkpoints of a Trainer whose accelerator is compressed."""

    def __init__(self, trainer: Any) -> None:
        if internals.was_sharded_while_loading(trainer):
            raise ValueError("Compression serves replicas of a whole model, not one that was sharded while loading.")
        self._trainer = trainer
        wrap_method(trainer, "log", self._log)
        wrap_method(trainer, internals.CREATE_ACCELERATOR, self._renew_accelerator)
        wrap_method(trainer, internals.SAVE_TRAINING_STATE, self._save)
        wrap_method(trainer, internals.LOAD_TRAINING_STATE, self._load)
        wrap_method(trainer, internals.LOAD_BEST_MODEL, self._load_best)
        wrap_method(trainer, internals.SAVE_CHECKPOINT, self._save_checkpoint)
        wrap_method(trainer, internals.COUNT_TOKENS, self._count_tokens)
        wrap_method(trainer, "save_model", self._save_model)
        for name in ("evaluate", "predict"):
            wrap_method(trainer, name, functools.partial(self._evaluate, name))
        trainer.add_callback(self)

    @property
    def _adapter(self) -> AcceleratorAdapter:
        return adapter_of(self._trainer.accelerator)

    def _log(self, log: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if internals.is_training_log(logs):
            logs.update(self._adapter.run.metrics())
        return log(logs, *args, **kwargs)

    def _count_tokens(self, count: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A replica that keeps its own gradient divides by its own tokens, and need not wait for the others' count."""
        arguments, sync = self._trainer.args, self._adapter.run.sync
        averager = sync.averager if isinstance(sync, CompressionSync | HybridSync) else None
        steps_alone = isinstance(averager, LocalSGD) and not averager.warming_up
        if not (steps_alone and torch.is_grad_enabled() and arguments.average_tokens_across_devices):
            return count(*args, **kwargs)
        arguments.average_tokens_across_devices = False
        try:
            tokens = count(*args, **kwargs)
        finally:
            arguments.average_tokens_across_devices = True
        if tokens is None:
            return None
        tokens, replicas = torch.as_tensor(tokens), arguments.world_size
        if isinstance(sync, HybridSync):
            tokens, replicas = sync.shards.all_reduce(tokens.clone()), replicas // sync.shards.size
        # The Trainer multiplies the loss by the number of ranks. A batch with no label has a loss of zero, not NaN.
        return tokens.clamp(min=1) * replicas

    def _renew_accelerator(self, create: Callable[[], None]) -> None:
        """The new accelerator takes over the run, which has the user's settings."""
        run = self._adapter.run
        run.release()
        create()
        self._adapter.run = run

    def _evaluate(self, name: str, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adapter.run.meetings.consolidate(name)
        return evaluate(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A callback may set `should_save` on the main process alone.
        remedy = "Set `control.should_save` on every process."
        with self._adapter.run.meetings.saving("save_checkpoint", remedy, expected=True, rank_files=True):
            return save(*args, **kwargs)

    def _save_model(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._adapter.run.meetings.saving("save_model", "Call it on every process."):
            return save(*args, **kwargs)

    def _save(self, save: Callable[[str], None], output_dir: str) -> None:
        self._adapter.save(output_dir)
        save(output_dir)

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        load(checkpoint)
        if checkpoint is not None:  # transformers 5.0 also comes here when it does not resume.
            self._adapter.load(checkpoint)

    def _load_best(self, load: Callable[[], None]) -> None:
        # If the last round of local steps ended later, its pseudo-gradient would be added to the best weights.
        self._adapter.run.synchronize()
        load()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Adopt the wrapped model, which a second `train()` keeps without preparing it again."""
        self._adapter.adopt(self._trainer.model_wrapped)
        self._adapter.consolidates_epochs = False  # We see each evaluation and each save.
        if isinstance(sync := self._adapter.run.sync, ElasticSync):
            sync.progress.counters = [Counter(lambda: self._trainer.state.global_step, self._add_steps)]
            sync.progress.planned = self._trainer.state.max_steps

    def _add_steps(self, steps: int) -> None:
        """Skip ahead with an elastic run, and do after this step what was due in between."""
        trainer, state = self._trainer, self._trainer.state
        kinds = {"log": "logging", "evaluate": "eval", "save": "save"}
        for action, kind in kinds.items():
            every = getattr(state, f"{kind}_steps") if getattr(trainer.args, f"{kind}_strategy") == "steps" else 0
            if every and (state.global_step + steps) // every > state.global_step // every:
                setattr(trainer.control, f"should_{action}", True)
        internals.skip_steps(trainer, steps)

    def on_step_end(self, args: Any, _state: Any, control: Any, **_: Any) -> None:
        """End an elastic run before the last evaluation and checkpoint, or stop if another machine has ended it."""
        if isinstance(sync := self._adapter.run.sync, ElasticSync) and (sync.finished or control.should_training_stop):
            sync.synchronize()
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """End the last round of local steps."""
        self._adapter.run.synchronize()
        for sync in self._adapter.run.syncs.values():
            sync.log_summary()
