"""A lock that the system frees when its process dies, however it dies.

Not filelock: it adds 20 ms to the start of every run, and fails on network file systems that have no locks.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_HELD = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether this process has the lock. The holder may delete the file and its folder."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            is_ours = _lock(file.fileno())
            # The last holder may have deleted the file between our opening and our locking it.
            if not is_ours or (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                yield is_ours
                return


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
