"""Temporary folders that last no longer than their run: the next run removes those that a killed one left."""

import contextlib
import shutil
import tempfile
import weakref
from pathlib import Path

from ptq_cli.base.locks import try_lock

_PREFIX = "ptq-scratch-"


class Scratch:
    """A private `folder` in TMPDIR, which is removed with the last reference to this object."""

    def __init__(self) -> None:
        root, stack = Path(tempfile.mkdtemp(prefix=_PREFIX)), contextlib.ExitStack()
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        stack.enter_context(try_lock(root / "lock"))
        weakref.finalize(self, stack.close)
        self.folder = root / "files"
        self.folder.mkdir()  # only under the lock, so that no other run takes a new folder for an abandoned one


def remove_abandoned() -> None:
    """Removes the scratch folders whose process has died."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/files"):
        lock = folder.with_name("lock")
        with contextlib.suppress(OSError):
            if lock.is_symlink():
                continue
            # Where the file system has no locks, both succeed, and a live run cannot be told from a dead one.
            with try_lock(lock) as is_free, try_lock(lock) as has_no_locks:
                is_abandoned = is_free and not has_no_locks
            if is_abandoned:
                shutil.rmtree(folder.parent)
