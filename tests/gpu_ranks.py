"""Ranks on GPUs. A process that has used CUDA cannot fork them, so what a fork would inherit is sent to them."""

import copyreg
import importlib
import io
import logging
import multiprocessing
import os

import cloudpickle
import pytest
import torch

# The ranks are forked from a server that has imported these, and has not used CUDA.
_PRELOADED = ["torch.distributed.fsdp", "lightning", "pytorch_lightning", "transformers.trainer", "pytest"]
_ACCELERATORS = ["lightning.pytorch", "lightning.fabric", "pytorch_lightning"]

PATCHED = []
"""The objects and names of the attributes that the running test has set with `monkeypatch`."""


class _Log:
    """A rank's `caplog`."""

    def __init__(self):
        self._stream = io.StringIO()
        logging.getLogger().addHandler(logging.StreamHandler(self._stream))

    @property
    def text(self):
        return self._stream.getvalue()


copyreg.pickle(pytest.LogCaptureFixture, lambda _: (_Log, ()))
copyreg.pickle(pytest.MonkeyPatch, lambda _: (pytest.MonkeyPatch, ()))


def context():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that no import starts CUDA in the server.
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_PRELOADED)
    return server


def pack(function):
    patches = [(target, name, getattr(target, name)) for target, name in PATCHED]
    return dict(os.environ), cloudpickle.dumps((function, patches))


def unpack(packed, rank):
    """Set this process up as a rank, and return the test's function."""
    os.environ.update(packed[0])
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    for package in _ACCELERATORS:  # Lightning would refuse ranks that share a GPU.
        accelerator = importlib.import_module(f"{package}.accelerators").CUDAAccelerator
        accelerator.parse_devices = staticmethod(lambda count: count)
        accelerator.get_parallel_devices = staticmethod(lambda count: [device] * count)
    function, patches = cloudpickle.loads(packed[1])
    for patch in patches:
        setattr(*patch)
    return function
