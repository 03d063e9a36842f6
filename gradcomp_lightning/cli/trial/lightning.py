"""Puts a script's Lightning `Trainer` or `Fabric` on the trial's ranks and config, without its saves and uploads."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from gradcomp_lightning.cli.trial import internals
from gradcomp_lightning.cli.trial.recorder import Recorder
from gradcomp_lightning.cli.trial.services import HARMLESS_TRACKERS, wrap_on_import

# Lightning ships twice: the Trainer's package, Fabric's, and our module for the two.
_PACKAGES = [
    ("lightning.pytorch", "lightning.fabric", "gradcomp_lightning.integrations.lightning"),
    ("pytorch_lightning", "lightning_fabric", "gradcomp_lightning.integrations.pytorch_lightning"),
]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _ddp_arguments(package: Any, given: Any, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """What the script's strategy, or its name, says of DDP."""
    if isinstance(given, package.strategies.DDPStrategy):
        return read(given)
    if isinstance(given, str) and (given == "auto" or "ddp" in given.lower()):
        return {"find_unused_parameters": given.lower().endswith("find_unused_parameters_true")}
    raise ValueError(f"gradcomp try runs DDP, and cannot stand in for the strategy {given!r}. Run it with 'ddp'.")


def _on_our_ranks(
    package: Any, ours: type, recorder: Recorder, given: dict[str, Any], read: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """The arguments of a Trainer or Fabric, with those replaced that say where it runs."""
    os.environ["LOCAL_RANK"] = os.environ["RANK"]  # It picks from `devices`, in which a GPU may stand twice.
    gpus = 0 if given.get("accelerator") == "cpu" else torch.cuda.device_count()
    ranks = range(int(os.environ["WORLD_SIZE"]))
    devices = [torch.device("cuda", rank % gpus) if gpus else torch.device("cpu") for rank in ranks]
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    strategy = given.get("strategy", "auto")
    arguments = _ddp_arguments(package, strategy, read)
    arguments |= {"parallel_devices": devices, "cluster_environment": environments.TorchElasticEnvironment()}
    if isinstance(strategy, ours):  # The script may read its stats from this very object.
        ours.__init__(strategy, recorder.config, **arguments)  # type: ignore[misc]
    elif recorder.is_plain and "compressed" not in str(strategy):
        strategy = package.strategies.DDPStrategy(**arguments)
    else:
        strategy = ours(recorder.config, **arguments)
    plugins = [each for each in _as_list(given.get("plugins")) if not isinstance(each, environments.ClusterEnvironment)]
    place = {"accelerator": devices[0].type, "devices": 1, "num_nodes": 1}
    return given | place | {"strategy": strategy, "plugins": plugins}


def _harmless_logger(package: Any, given: Any, scratch: str) -> Any:
    """The script's own, or a stand-in for one that may upload."""
    is_known = type(given).__name__.lower().removesuffix("logger") in HARMLESS_TRACKERS
    if is_known and type(given).__module__.startswith(package.__name__) and "://" not in str(given.save_dir):
        return given

    class SilentLogger(package.loggers.logger.DummyLogger):
        save_dir = log_dir = root_dir = scratch

    return SilentLogger()


def _hook_trainer(name: str, our_module: str, recorder: Recorder, scratch: str) -> None:
    def init(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        package, ours = importlib.import_module(name), importlib.import_module(our_module).CompressedDDPStrategy

        class TrialCallback(package.Callback):  # type: ignore[name-defined]
            def on_train_start(self, trainer: Any, _: object) -> None:
                """Only now, since a checkpoint callback finds the checkpoint to resume from."""
                unwanted = package.callbacks.Checkpoint, package.callbacks.EarlyStopping
                trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, unwanted)]

            def on_train_end(self, *_: object) -> None:
                recorder.end()

            on_fit_end = on_train_end  # Training does not even start from the checkpoint of a finished run.

        TrialCallback.is_trial = True
        kwargs = _on_our_ranks(package, ours, recorder, kwargs, internals.ddp_arguments)
        kwargs["callbacks"] = [TrialCallback(), *_as_list(kwargs.get("callbacks"))]
        if kwargs.get("logger") is not False and not kwargs.get("barebones"):
            given = True if kwargs.get("logger") is None else kwargs["logger"]
            kwargs["logger"] = [_harmless_logger(package, each, scratch) for each in _as_list(given)]
        original(*args, **kwargs)

    def backward(original: Callable[..., Any], strategy: Any, args: Any, kwargs: Any) -> Any:
        # The Tuner's searches run without callbacks, and are no part of the training.
        if not any(hasattr(each, "is_trial") for each in strategy.lightning_module.trainer.callbacks):
            recorder.unseen_updates = 0
            return original(*args, **kwargs)
        with recorder.backward(args[0]):
            return original(*args, **kwargs)

    def save_checkpoint(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        """The Tuner must read back the file that it saves before training. A plugin might upload any other."""
        if not recorder.steps and "://" not in str(args[0] if args else kwargs["filepath"]):
            original(*args, **kwargs)

    wrap_on_import(f"{name}.trainer.trainer", "Trainer.__init__", init)
    wrap_on_import(f"{name}.trainer.trainer", "Trainer.save_checkpoint", save_checkpoint)
    wrap_on_import(f"{name}.strategies.strategy", "Strategy.backward", backward)


def _hook_fabric(name: str, our_module: str, recorder: Recorder) -> None:
    def init(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        package, ours = importlib.import_module(name), importlib.import_module(our_module).CompressedFabricStrategy
        compression = getattr(kwargs.get("strategy"), "compression", None)
        kwargs = _on_our_ranks(package, ours, recorder, kwargs, internals.fabric_ddp_arguments)
        if compression is not None:  # It has the script's gradient processing.
            kwargs["strategy"].compression = compression
        original(*args, **kwargs)

    def backward(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        with recorder.backward(args[0] if args else kwargs["tensor"]):
            return original(*args, **kwargs)

    wrap = functools.partial(wrap_on_import, f"{name}.fabric")
    wrap("Fabric.__init__", init)
    wrap("Fabric.backward", backward)
    for method in ("save", "log_dict"):
        wrap(f"Fabric.{method}", lambda *_: None)


def hook_lightning(recorder: Recorder, scratch: str) -> None:
    for trainer_package, fabric_package, our_module in _PACKAGES:
        _hook_trainer(trainer_package, our_module, recorder, scratch)
        _hook_fabric(fabric_package, our_module, recorder)
