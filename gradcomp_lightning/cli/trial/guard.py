"""Keeps a rank, and all that it starts, away from the user's files and services."""

import contextlib
import json
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterable, Iterator

from gradcomp_lightning.cli.trial import landlock, startup
from gradcomp_lightning.cli.trial.files import SYSTEM, Overlay
from gradcomp_lightning.cli.trial.services import disconnect

_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
)


def _caches() -> Iterator[str]:
    """Downloads and compiled kernels are worth keeping."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    yield from (f"{hugging_face}/{name}" for name in ("hub", "datasets", "modules", "assets"))
    yield from (os.environ.get("TORCH_HOME", f"{cache}/torch") + "/hub", f"{cache}/torch_extensions", "~/.triton")
    yield from filter(None, map(os.environ.get, _CACHE_VARIABLES))


def guard(scratch: str, writable: Iterable[str]) -> None:
    """From now on, writes are real only in `scratch`, `writable`, and the caches that do not hold the project.

    Python's other writes go to copies in `scratch`. Where Linux can do so, it refuses all that are left.
    """
    caches = (pathlib.Path(folder).expanduser().resolve() for folder in _caches())
    real = [scratch, *writable, *(str(cache) for cache in caches if not pathlib.Path.cwd().is_relative_to(cache))]
    for folder in real:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    copies, hooks = os.path.join(scratch, "files"), tempfile.mkdtemp(dir=scratch)
    os.symlink(os.path.abspath(startup.__file__), os.path.join(hooks, "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [hooks, os.environ.get("PYTHONPATH")]))
    settings = {"prefix": sys.prefix, "scratch": scratch, "copies": copies, "writable": real}
    os.environ[startup.VARIABLE] = json.dumps(settings)
    if landlock.is_available():
        landlock.write_only_in([*real, *SYSTEM])
    Overlay(copies, real).install()
    disconnect(scratch)
