"""Keeps a trial away from experiment trackers, the Hub and cloud storage, also where a script calls them itself.

`startup.py` loads this file alone, so it imports nothing of our package.
"""

import functools
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

HARMLESS_TRACKERS = ("csv", "tensorboard", "wandb")
"""These only write files or are disabled, so they stay. Scripts reach into them, and name checkpoints after them."""
_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_XET": "1",  # It downloads in compiled code, whose writes cannot be redirected.
}
_CHANGES_THE_HUB = re.compile(r"(create|upload|preupload|delete|permanently_delete|update|move|copy|batch|sync|super)_")
# fsspec's protocols for this machine, and those that only pass their writes on to another file system.
_LOCAL = {"file", "memory", "abstract", "dir", "zip", "tar", "blockcache", "filecache", "simplecache"}
_CHANGES_STORAGE = re.compile(r"(rm|mv|cp|put|pipe)(_file)?$|(rmdir|mkdir|makedirs|copy|touch)$")


def _skip_hub_call(name: str, module: ModuleType, *args: Any, **kwargs: Any) -> Any:
    if name == "create_repo":  # Scripts take the full name from its answer.
        repo_id = kwargs.get("repo_id") or next(each for each in args if isinstance(each, str))
        return module.RepoUrl(f"{module.HfApi().endpoint}/{repo_id if '/' in repo_id else f'trial/{repo_id}'}")
    return None


def _disable_pushes(module: ModuleType) -> None:
    for name in filter(_CHANGES_THE_HUB.match, dir(module.HfApi)):
        skip = functools.partial(_skip_hub_call, name, module)
        setattr(module.HfApi, name, staticmethod(skip))
        setattr(module, name, skip)


def _discard_remote_writes(init: Callable[..., None], storage: Any, args: Any, kwargs: Any) -> None:
    """Of an fsspec file system, through which the frameworks reach a URL such as s3://."""

    def open_file(path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            return open(os.devnull, "wb" if "b" in mode else "w")
        return type(storage).open(storage, path, mode, *args, **kwargs)

    init(*args, **kwargs)
    if _LOCAL.isdisjoint([storage.protocol] if isinstance(storage.protocol, str) else storage.protocol):
        storage.open = open_file
        for name in filter(_CHANGES_STORAGE.match, dir(storage)):
            setattr(storage, name, lambda *args, **kwargs: None)


def _disable_wandb(init: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def disconnect(scratch: str) -> None:
    """Switch the services off for this process. MLflow has no switch, and gets a database in `scratch`."""
    database = f"sqlite:///{scratch}/mlflow.db"
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=database)
    os.environ.pop("MLFLOW_RUN_ID", None)
    wrapt.register_post_import_hook(_disable_pushes, "huggingface_hub.hf_api")
    wrap_on_import("wandb", "init", _disable_wandb)
    wrap_on_import("mlflow", "set_tracking_uri", lambda set_uri, *_: set_uri(database))
    wrap_on_import("mlflow", "MlflowClient.__init__", lambda init, *_: init(database))
    wrap_on_import("fsspec", "AbstractFileSystem.__init__", _discard_remote_writes)


def wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Once `module` is imported, turn calls of its `name` into `wrapper(original, instance, args, kwargs)`.

    We wait for the script's own import, because scripts set variables such as HF_HOME before it.
    """
    wrapt.register_post_import_hook(lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper), module)
