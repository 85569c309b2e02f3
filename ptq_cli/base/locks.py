"""A lock that the system frees when its process dies, however it dies.

Not filelock: it adds 20 ms to the start of every run, and fails on network file systems that have no locks.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_HELD = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether this process has the lock. The holder deletes the file at the end, and its folder if empty."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as after_closing, path.open("ab") as file:
            if not _lock(file.fileno()):
                yield False
                return
            # The last holder may have deleted the file between our opening and our locking it.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
                try:
                    yield True
                finally:
                    # Once it is closed, another may hold it. But Windows deletes no file that anyone has open.
                    after_closing.callback(_quietly, path.parent.rmdir)
                    if not _quietly(lambda: path.unlink(missing_ok=True)):
                        after_closing.callback(_quietly, path.unlink)
                return


def _quietly(delete: Callable[[], None]) -> bool:
    try:
        delete()
    except OSError:
        return False
    return True


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _HELD  # some network file systems have no locks, and must still work
    return True
