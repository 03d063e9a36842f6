"""The `sitecustomize` of every Python that a script starts. It guards that process as the rank is guarded.

A dataloader's workers need this. Unless they are forked, they begin in a new interpreter, which runs the top level of
the script again. Our files are loaded by their paths, because importing our package would import torch.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType

VARIABLE = "GRADCOMP_TRIAL_GUARD"


def _load(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _guard() -> None:
    settings = json.loads(os.environ.get(VARIABLE, "{}"))
    if settings.get("prefix") == sys.prefix:  # Another installation of Python may lack what we import.
        ours = [os.path.dirname(os.path.realpath(__file__))]
        _load(PathFinder.find_spec("files", ours)).Overlay(settings["copies"], settings["writable"]).install()
        _load(PathFinder.find_spec("services", ours)).disconnect(settings["scratch"])


if __name__ == "sitecustomize":
    _guard()
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if shadowed := PathFinder.find_spec(__name__):
        _load(shadowed)
