import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import gpu_ranks

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def monkeypatch(monkeypatch):
    """Ranks on a GPU get the attributes that it sets, too."""
    set_attribute = monkeypatch.setattr

    def record(target, *arguments, **options):
        set_attribute(target, *arguments, **options)
        if not isinstance(target, str):
            gpu_ranks.PATCHED.append((target, arguments[0]))

    monkeypatch.setattr = record
    yield monkeypatch
    gpu_ranks.PATCHED.clear()


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
