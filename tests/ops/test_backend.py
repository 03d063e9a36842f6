import subprocess
import sys

import pytest
import torch

from gradcomp_lightning.ops import backend

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("GRADCOMP_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backend, "_triton_installed", lambda: True)


def test_the_device_decides_unless_overridden(monkeypatch):
    assert backend.uses_triton(GPU)
    assert not backend.uses_triton(CPU)
    monkeypatch.setenv("GRADCOMP_BACKEND", "torch")
    assert not backend.uses_triton(GPU)
    monkeypatch.setenv("GRADCOMP_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backend.uses_triton(CPU)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backend.uses_triton(CPU)
    monkeypatch.setenv("GRADCOMP_BACKEND", "cuda")
    with pytest.raises(ValueError, match="'torch' or 'triton'"):
        backend.uses_triton(CPU)


def test_a_gpu_without_triton_warns_once(monkeypatch):
    monkeypatch.setattr(backend, "_triton_installed", lambda: False)
    backend._warn_without_triton.cache_clear()
    with pytest.warns(UserWarning, match="Triton is not installed") as caught:
        assert not backend.uses_triton(GPU)
        assert not backend.uses_triton(GPU)
    assert len(caught) == 1
    monkeypatch.setenv("GRADCOMP_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="not installed"):
        backend.uses_triton(GPU)


def test_cpu_ops_work_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; import torch; from gradcomp_lightning import ops;"
        "ops.TopKWire(ops.Layout([(99,)]), [5], 4).encode(ops.Source(torch.ones(99)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
