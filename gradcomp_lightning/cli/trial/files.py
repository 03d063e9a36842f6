"""Copy-on-write for a script's files: it reads the user's real ones, and whatever it writes goes to a scratch folder.

A script that saves, rotates checkpoints or appends to a log works as usual, and reads back what it has written. This
guards against accidents. It is no sandbox: other programs and most compiled libraries do not pass through it.
`startup.py` loads this file alone, so it imports nothing of our package.
"""

import builtins
import contextlib
import errno
import functools
import io
import operator
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import wrapt

SYSTEM = ("/dev", "/proc", "/sys")
_MOST_LINKS = 40
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Compiled code that takes a path: its module, its name, the argument's place and name, and what it does to the file.
_COMPILED = [
    ("torch", "save", 1, "f", "replaces"),
    ("torch", "load", 0, "f", "reads"),
    ("torch.jit", "ScriptModule.save", 1, "f", "replaces"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f", "replaces"),
    ("torch.utils.tensorboard.writer", "FileWriter.__init__", 1, "log_dir", "replaces"),  # It may use TensorFlow.
    ("safetensors", "serialize_file", 1, "filename", "replaces"),
    ("safetensors", "safe_open", 0, "filename", "reads"),
    ("tokenizers", "Tokenizer.save", 1, "path", "replaces"),
    ("pyarrow", "memory_map", 0, "path", "reads"),
    ("sqlite3.dbapi2", "connect", 0, "database", "changes"),
]
# Python's audit events that change a file, and the places of their paths.
_CHANGES = {"open": [0], "os.remove": [0], "os.rename": [0, 1], "os.truncate": [0], "os.link": [0, 1]}


def _is_in(path: str, folders: Iterable[str]) -> bool:
    return (path + os.sep).startswith(tuple(folder.rstrip(os.sep) + os.sep for folder in folders))


def _is_of_the_system(path: str) -> bool:
    """/dev/shm is a disk like any other."""
    return _is_in(path, SYSTEM) and not _is_in(path, ["/dev/shm"])


class _Entry:
    """An `os.DirEntry` whose path begins with the folder as the script has named it, wherever the file is."""

    def __init__(self, entry: os.DirEntry, folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(os.fsdecode(folder), os.fsdecode(entry.name))

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Entries:
    """What `os.scandir` returns, over entries that have been read already."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


class Overlay:
    """Maps each path that this process writes to its copy below `folder`, except for those in `writable`."""

    def __init__(self, folder: str, writable: Iterable[str]) -> None:
        self._folder = os.path.realpath(folder)
        self._writable = [self._folder, *map(os.path.realpath, writable)]
        self._removed: set[str] = set()
        """Real paths that the script believes it has removed."""
        self._removals, self._removals_read = f"{self._folder}.removed", 0
        """The file through which its processes tell each other of those, and how many bytes of it this one knows."""
        self._thread = threading.local()

    def _note_removal(self, real: str) -> None:
        self._removed.add(real)
        with open(self._removals, "ab", buffering=0) as file:
            file.write(os.fsencode(real) + b"\0")

    def _learn_of_removals(self) -> None:
        if os.path.exists(self._removals) and os.path.getsize(self._removals) > self._removals_read:
            with open(self._removals, "rb") as file:
                notes = file.read()
            self._removed = set(map(os.fsdecode, notes.split(b"\0")[:-1]))
            self._removals_read = len(notes)

    def _resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """`os.path.realpath` of an absolute path, by the links that the script sees."""
        folder, name = os.path.split(path)
        if folder == path or _is_of_the_system(path):  # /dev/stdout may lead to a file.
            return path
        real = os.path.normpath(os.path.join(self._resolve(folder, links=links), name))
        if follow and links < _MOST_LINKS and os.path.islink(seen := self._seen(real)):
            return self._resolve(os.path.join(os.path.dirname(real), os.readlink(seen)), links=links + 1)
        return real

    def _is_removed(self, real: str) -> bool:
        return real in self._removed or (real != (folder := os.path.dirname(real)) and self._is_removed(folder))

    def _seen(self, real: str) -> str:
        """The copy, if there is one or the script has removed the real file. Of two folders, the real one."""
        copy = self._folder + real
        if self._is_removed(real):
            return copy
        return copy if os.path.lexists(copy) and not (os.path.isdir(real) and os.path.isdir(copy)) else real

    def _name(self, path: Any, follow: bool = True) -> str | None:
        """The one name of a file. None for an open file, and for whatever else is no path."""
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return None
        full = os.path.join(os.getcwd(), os.fsdecode(path))
        # The script sees the path of a copy when it changes into a folder that it has made.
        return self._resolve(full.removeprefix(self._folder) if _is_in(full, [self._folder]) else full, follow)

    def _must_not_change(self, real: str) -> bool:
        return not _is_of_the_system(real) and not _is_in(real, self._writable)

    def _guarded(self, path: Any, follow: bool = True) -> str | None:
        """That name, if it is of a real file that must not change."""
        real = self._name(path, follow)
        return real if real is not None and self._must_not_change(real) else None

    def _is_real(self, path: Any) -> bool:
        """Whether the system itself would take `path` to such a file."""
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        return self._must_not_change(os.path.realpath(os.fsdecode(path)))

    def reads(self, path: Any, follow: bool = True) -> Any:
        """Where the script's view of `path` is. That is `path` itself if it leads there, since a name may matter."""
        if (real := self._name(path, follow)) is None:
            return path
        seen, name = self._seen(real), os.fsdecode(path)
        return path if seen == os.path.abspath(name) or (follow and seen == os.path.realpath(name)) else seen

    def replaces(self, path: Any, follow: bool = True) -> Any:
        """Where to write a new `path`."""
        if (real := self._guarded(path, follow)) is None:
            return self.reads(path, follow)
        if os.path.isdir(self._seen(os.path.dirname(real))):
            os.makedirs(os.path.dirname(self._folder + real), exist_ok=True)
        return self._folder + real

    def changes(self, path: Any, follow: bool = True) -> Any:
        """The same, with the old contents in place."""
        target, real = self.replaces(path, follow), self._guarded(path, follow)
        if real is not None and self._seen(real) == real and os.path.lexists(real):
            if os.path.isdir(real) and not os.path.islink(real):
                shutil.copytree(real, target, symlinks=True, dirs_exist_ok=True, copy_function=self._copy)
            else:
                self._copy(real, target)
        return target

    def _copy(self, real: str, target: str) -> None:
        """Unless the copy is there. Ranks open a file at the same time, and none may see a part of it."""
        if not os.path.lexists(target):
            draft = f"{self._folder}.{os.getpid()}.{threading.get_ident()}"
            shutil.copy2(real, draft, follow_symlinks=False)
            with contextlib.suppress(FileExistsError):
                os.link(draft, target, follow_symlinks=False)
            os.remove(draft)

    def _mapping(self, kind: str, place: int = 0, name: str = "path") -> Callable[..., Any]:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(args) > place:
                args = (*args[:place], getattr(self, kind)(args[place]), *args[place + 1 :])
            elif name in kwargs:
                kwargs[name] = getattr(self, kind)(kwargs[name])
            return original(*args, **kwargs)

        return call

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if opener := kwargs.get("opener"):  # It calls `os.open` itself.
            return original(file, mode, *args, **kwargs | {"opener": functools.partial(self._as_the_script, opener)})
        where = self.replaces if "w" in mode else self.changes if set(mode) & set("ax+") else self.reads
        return original(where(file), mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        keeps = not flags & os.O_TRUNC and not os.path.isdir(path)
        where = self.reads if not flags & _WRITING else self.changes if keeps else self.replaces
        return original(where(path), flags, *args, **kwargs)

    def _of_link(self, original: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
        return original(self.reads(path, follow=False), **kwargs)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.lexists(self.reads(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        original(self.replaces(path), *args, **kwargs)

    def _symlink(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(src, self.replaces(dst, follow=False), *args, **kwargs)

    def _remove(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        real = self._guarded(path, follow=False)
        if real is not None and os.path.lexists(real) and not self._is_removed(real):
            self._note_removal(real)
            if not os.path.lexists(self._folder + real):
                return
        original(self.replaces(path, follow=False), *args, **kwargs)

    def _rmdir(self, original: Callable[..., Any], path: Any, **kwargs: Any) -> None:
        if self._listdir(None, path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._remove(original, path, **kwargs)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self.changes(src, follow=False), self.replaces(dst, follow=False)
        original(source, target, **kwargs)
        if real := self._guarded(src, follow=False):
            self._note_removal(real)

    def _set_attribute(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """A real file keeps its times and permissions. A missing one must raise, or `Path.touch` would not make it."""
        if not self._is_real(seen := self.reads(path)) or not os.path.lexists(seen):
            original(seen, *args, **kwargs)

    def _scandir(self, original: Callable[..., Any], path: Any = ".") -> Any:
        real, seen = self._guarded(path), self.reads(path)
        if real is None or self._seen(real) != real or not (self._removed or os.path.isdir(self._folder + real)):
            return original(path) if seen is path else _Entries([_Entry(entry, path) for entry in original(seen)])
        entries = {e.name: e for e in original(seen) if os.path.join(real, os.fsdecode(e.name)) not in self._removed}
        with contextlib.suppress(FileNotFoundError):
            entries |= {e.name: e for e in original(self._folder + real) if e.name not in entries or not e.is_dir()}
        return _Entries(_Entry(entry, path) for entry in entries.values())

    def _listdir(self, _: object, path: Any = None) -> list[str]:
        with self._scandir(os.scandir, "." if path is None else path) as entries:
            return [entry.name for entry in entries]

    def _as_the_script(self, function: Callable[..., Any], *args: Any) -> Any:
        self._thread.inside = False
        try:
            return function(*args)
        finally:
            self._thread.inside = True

    def _wrap(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """The wrappers' own calls, and those relative to an open folder, reach the real functions."""

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "inside", False) or kwargs.get("dir_fd") is not None:
                return original(*args, **kwargs)
            self._thread.inside = True
            try:
                self._learn_of_removals()
                return wrapper(original, *args, **kwargs)
            finally:
                self._thread.inside = False

        return wrapped

    def _refuse_real_changes(self, event: str, args: tuple[Any, ...]) -> None:
        """For the ways to change a file that have no wrapper, such as `io.FileIO` and hard links."""
        if event not in _CHANGES or (event == "open" and not args[2] & _WRITING):
            return
        if not getattr(self._thread, "inside", False):
            for place in _CHANGES[event]:
                if self._wrap(self._is_real, operator.call)(path := args[place]):
                    raise PermissionError(f"gradcomp try does not let the script change {path}. See --writable.")

    def install(self) -> None:
        """Redirect this process and those that it forks, for good."""
        wrappers: dict[Callable[..., Any], list[str]] = {
            self._os_open: ["open"],
            self._mapping("reads"): ["stat", "access", "chdir", "statvfs", "listxattr", "getxattr"],
            self._of_link: ["lstat", "readlink"],
            self._mapping("changes"): ["truncate"],
            self._mkdir: ["mkdir"],
            self._symlink: ["symlink"],
            self._remove: ["remove", "unlink"],
            self._rmdir: ["rmdir"],
            self._rename: ["rename", "replace"],
            self._set_attribute: ["chmod", "chown", "utime", "setxattr"],
            self._scandir: ["scandir"],
            self._listdir: ["listdir"],
        }
        pairs = [(getattr(os, n), wrapper) for wrapper, names in wrappers.items() for n in names if hasattr(os, n)]
        pairs += [(io.open, self._open), (shutil.rmtree, self._remove)]
        _replace_everywhere({id(original): self._wrap(original, wrapper) for original, wrapper in pairs})
        for module, name, place, argument, kind in _COMPILED:
            patch = functools.partial(self._wrap_compiled, name, self._mapping(kind, place, argument))
            wrapt.register_post_import_hook(patch, module)
        sys.addaudithook(self._refuse_real_changes)

    def _wrap_compiled(self, name: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
        owner, attribute, original = wrapt.resolve_path(module, name)
        setattr(owner, attribute, wrapped := self._wrap(original, wrapper))
        _replace_everywhere({id(original): wrapped}, module.__name__.partition(".")[0])


def _replace_everywhere(replacements: dict[int, Any], package: str = "") -> None:
    """Replace functions, given by id, also where a module has imported them by name. Python's importer is spared."""
    for name, module in list(sys.modules.items()):
        is_built_in = name in sys.builtin_module_names and module is not builtins
        if isinstance(module, ModuleType) and name.startswith(package) and not is_built_in:
            names = vars(module)
            names.update({key: replacements[id(value)] for key, value in names.items() if id(value) in replacements})
