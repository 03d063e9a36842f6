"""All that a trial uses of other libraries beyond their public interfaces. tests/trial/test_internals.py pins each."""

import io
import os
import pathlib
from typing import Any


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the arguments of a Lightning `DDPStrategy` that bear on what it computes."""
    return {**strategy._ddp_kwargs, "precision_plugin": strategy._precision_plugin}


def fabric_ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the same of Fabric's."""
    return {**strategy._ddp_kwargs, "precision": strategy._precision}


def rebind_pathlib() -> None:
    """Have `pathlib` call the functions that `os` and `io` hold now. In Python 3.10 it keeps those of its import."""
    if accessor := getattr(pathlib, "_normal_accessor", None):
        for name in ("stat", "listdir", "scandir", "chmod", "mkdir", "unlink", "rmdir", "rename", "replace", "symlink"):
            setattr(accessor, name, getattr(os, name))
        accessor.open = io.open
