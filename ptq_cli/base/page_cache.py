"""Asking for the system's cached pages of a file, and giving them back.

A model too large for the cache loses each page before it is read again. Keeping them only pushes out what other
programs have cached, and fresh pages cost more than reused ones, above all in a virtual machine.
"""

import contextlib
import os
import sys
from pathlib import Path

# Linux cuts a request short at the size of the device's largest read.
_REQUESTED_AT_ONCE = 1 << 20


def release_pages(path: Path, offset: int, length: int) -> None:
    """Advises Linux to drop a range of a file from its page cache. Elsewhere, or if it fails, nothing happens."""
    if sys.platform == "linux" and length:  # a length of 0 would mean the rest of the file
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def request_pages(path: Path, offset: int, length: int) -> None:
    """Advises Linux to read a range of a file into its page cache."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), path.open("rb") as file:
            for start in range(offset, offset + length, _REQUESTED_AT_ONCE):
                os.posix_fadvise(file.fileno(), start, _REQUESTED_AT_ONCE, os.POSIX_FADV_WILLNEED)
