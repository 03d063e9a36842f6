"""This module chooses between an op's torch version and its Triton twin.

`triton_kernels/twins.py` lists the pairs. The kernels import Triton and the ops, so the ops import them only inside a
call that needs one.
"""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch

# This is no context variable, because on a GPU the DDP hook runs in one of autograd's threads.
_override: str | None = None


@functools.cache
def _triton_fault(device: torch.device) -> str | None:
    """Return why Triton cannot serve `device`, as a sentence.

    On a GPU, the first call launches a kernel and waits for it.
    """
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed."
    if device.type == "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        try:
            from gradcomp_lightning.triton_kernels import probe

            probe.check_gpu(device)
        except Exception as error:  # Triton's failures have no common type.
            return (
                f"Triton does not work here ({type(error).__name__}: {' '.join(str(error).split())}). It needs a C "
                "compiler, Python's headers, and on NVIDIA a compute capability of 7.0 or more."
            )
    return None


@functools.cache
def _warn_of(fault: str) -> None:
    warnings.warn(
        f"{fault} GPU tensors are compressed with slower torch ops. GRADCOMP_BACKEND=torch silences this warning.",
        stacklevel=1,
    )


@contextmanager
def use_backend(backend: Literal["torch", "triton"]) -> Iterator[None]:
    """Run all ops of this process on `backend` within the block, whatever `GRADCOMP_BACKEND` says.

    Raises:
        ValueError: The backend is neither "torch" nor "triton".
    """
    global _override
    if backend not in ("torch", "triton"):
        raise ValueError(f"The backend must be 'torch' or 'triton', not {backend!r}.")
    previous = _override
    _override = backend
    try:
        yield
    finally:
        _override = previous


def uses_triton(device: torch.device) -> bool:
    """Return whether ops on `device` run as Triton kernels."""
    choice = _override or os.environ.get("GRADCOMP_BACKEND")
    if choice == "torch":
        return False
    if choice == "triton":
        setting = "use_backend('triton')" if _override else "GRADCOMP_BACKEND=triton"
        if fault := _triton_fault(device):
            raise RuntimeError(f"{setting}, but {fault} Remove that setting to fall back to torch ops.")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise RuntimeError(f"{setting} runs on {device.type} tensors only with TRITON_INTERPRET=1.")
        return True
    if choice:
        raise ValueError(
            f"GRADCOMP_BACKEND must be 'torch' or 'triton', or unset to follow the device; got {choice!r}."
        )
    if device.type != "cuda":
        return False
    if fault := _triton_fault(device):
        _warn_of(fault)
    return not fault


def twinned[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """Mark `op` as the torch version of an op that has a Triton twin in `triton_kernels.twins.TWINS`.

    The first argument's `device` decides which of the two runs.
    """

    @functools.wraps(op)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        device = args[0].device  # type: ignore[attr-defined]
        if not uses_triton(device):
            return op(*args, **kwargs)
        from gradcomp_lightning.triton_kernels.twins import TWINS

        twin = TWINS[dispatch]
        if device.type != "cuda":
            return twin(*args, **kwargs)
        with torch.cuda.device(device):
            return twin(*args, **kwargs)

    return dispatch
