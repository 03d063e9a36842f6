"""What a step asks of a GPU, counted on meta tensors, which have no values for the host to wait for.

Run by `test_triton.py`.
"""

import contextlib
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.codecs import INPUTS
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, Slot, device, live_rows
from gradcomp_lightning.ops import backend
from gradcomp_lightning.sync.outer_step import OuterStep
from tests.models import SPECS

LAYER = [(256, 256), (256, 1024), (1024, 256), (256,)]


class Launches(TorchDispatchMode):
    """Counts the ops that do work, and refuses those that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        assert op.overloadpacket != torch.ops.aten._linalg_check_errors
        on_host = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim]
        assert not on_host, op
        self.count += not op.is_view and "empty" not in op.__name__
        return result


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(backend, "uses_triton", lambda _: True)
    monkeypatch.setattr(device.Stopwatch, "running", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(live_rows, "Later", lambda flags: mock.Mock(get=lambda: [True] * len(flags)))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())


def launches(spec, shapes, scale=None):
    """Of our kernels, and of torch's."""
    tensors = {str(index): torch.empty(shape, device="meta") for index, shape in enumerate(shapes)}
    slots = [Slot(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
    engine = Engine(slots, resolve_config(spec), torch.device("meta"))
    for mode in (contextlib.nullcontext(), Launches()):
        with mock.patch.object(triton.JITFunction, "run") as kernels, mode:
            step = engine.begin(scale)
            step.submit(tensors)
            step.finish()
    return kernels.call_count, mode.count


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS if not spec.startswith(("threshold", "everynth", "sketching"))]
)
def test_launches_do_not_grow_with_the_number_of_tensors(spec):
    assert launches(spec, LAYER * 30) == launches(spec, LAYER * 12)


@pytest.mark.parametrize("spec", [spec for spec in SPECS if not spec.startswith("threshold")])
def test_a_step_under_a_scaler_never_waits(spec):
    assert sum(launches(spec, LAYER, torch.empty((), device="meta"))) > 0


def test_threshold_waits_and_this_shows():
    with pytest.raises(RuntimeError, match="meta"):
        launches("threshold", LAYER)


def test_the_outer_step_never_waits_and_factorizes_once():
    changes, outer = [torch.empty(shape, device="meta") for shape in LAYER * 4], OuterStep(2.0, 0.0, True)
    with Launches(), mock.patch.object(torch.linalg, "cholesky_ex", wraps=torch.linalg.cholesky_ex) as factorize:
        proposals, norms = outer.propose(changes)
        outer.apply(proposals, norms[None], [])
    assert factorize.call_count == 1


@pytest.mark.parametrize(("spec", "most"), [("default", 340), ("quantization", 50), ("topk", 90)])
def test_launches_for_gpt2(spec, most):
    assert sum(launches(spec, INPUTS["gpt2"].shapes)) <= most
