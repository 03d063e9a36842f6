"""The one place that chooses between an op's torch version and its Triton twin."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


@functools.cache
def _triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _warn_without_triton() -> None:
    warnings.warn(
        "Triton is not installed, so GPU tensors are compressed with slower torch ops. "
        "Install triton, or set GRADCOMP_BACKEND=torch to silence this warning.",
        stacklevel=1,
    )


def uses_triton(device: torch.device) -> bool:
    """Whether ops on `device` run as Triton kernels."""
    choice = os.environ.get("GRADCOMP_BACKEND")
    if choice == "torch":
        return False
    if choice == "triton":
        if not _triton_installed():
            raise RuntimeError("GRADCOMP_BACKEND=triton, but Triton is not installed.")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise RuntimeError(f"GRADCOMP_BACKEND=triton runs on {device.type} tensors only with TRITON_INTERPRET=1.")
        return True
    if choice:
        raise ValueError(
            f"GRADCOMP_BACKEND must be 'torch' or 'triton', or unset to follow the device; got {choice!r}."
        )
    if device.type != "cuda":
        return False
    if not _triton_installed():
        _warn_without_triton()
    return _triton_installed()


def twinned(op: Callable[P, R]) -> Callable[P, R]:
    """Give `op` a twin: the function of the same name in the module of the same name in `triton_kernels`.

    The first argument's `device` decides which of the two runs.
    """
    module = op.__module__.replace(".ops.", ".triton_kernels.")

    @functools.wraps(op)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        device = args[0].device  # type: ignore[attr-defined]
        if not uses_triton(device):
            return op(*args, **kwargs)
        twin = getattr(importlib.import_module(module), op.__name__)
        if device.type != "cuda":
            return twin(*args, **kwargs)
        with torch.cuda.device(device):
            return twin(*args, **kwargs)

    return dispatch
