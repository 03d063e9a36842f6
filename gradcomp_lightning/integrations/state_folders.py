"""The folders beside a checkpoint, `<checkpoint>.gradcomp/<id>`, that hold a file per rank.

Each save has a new id, so a crash while overwriting a checkpoint leaves the old one whole.
"""

import posixpath

from fsspec.core import url_to_fs

SUFFIX = ".gradcomp"


def delete_folders(checkpoint: str, kept: str | None = None, keep_latest_other: bool = False) -> None:
    """Delete a checkpoint's folders, except the one whose id ends the path `kept`."""
    filesystem, root = url_to_fs(checkpoint + SUFFIX)
    filesystem.invalidate_cache()
    if not filesystem.exists(root):
        return
    folders = sorted(folder.rstrip("/") for folder in filesystem.ls(root, detail=False))
    others = [folder for folder in folders if posixpath.basename(folder) != posixpath.basename(kept or "")]
    if keep_latest_other:
        others = others[:-1]
    for folder in [root] if others == folders else others:
        try:
            filesystem.rm(folder, recursive=True)
        except FileNotFoundError:  # After an exception, two ranks may both get here.
            continue
