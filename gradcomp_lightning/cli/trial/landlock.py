"""Has Linux refuse a rank's writes outside some folders, also those of compiled code and of the programs it starts.

Landlock needs no privileges. The numbers are those of <linux/landlock.h> and <linux/prctl.h>.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
# To write a file; to remove a folder or file; to make a folder, file or link; and to move one to another folder.
_CHANGES = sum(1 << bit for bit in (1, 4, 5, 7, 8, 12, 13))
_TRUNCATE = 1 << 14


def _call(function: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def _version() -> int:
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def is_available() -> bool:
    """The first version would forbid every move between folders. The second came with Linux 5.19."""
    return _version() >= 2


def write_only_in(folders: Iterable[str]) -> None:
    """Confine this thread, and the threads and processes that it starts, for good. Missing folders are left out."""
    changes = _CHANGES | _TRUNCATE * (_version() >= 3)
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
