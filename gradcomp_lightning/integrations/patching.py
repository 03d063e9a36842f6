"""Ways into a framework that offers no plugin interface."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def wrap(instance: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """On this one object, turn `method(*args)` into `wrapper(original_method, *args)`."""
    original = getattr(instance, method)
    setattr(instance, method, functools.update_wrapper(functools.partial(wrapper, original), original, updated=()))


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback(module)` now if the module is loaded, or else right after someone imports it."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _NotifyingLoader(spec.loader)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(module.__name__, ()):
            callback(module)
