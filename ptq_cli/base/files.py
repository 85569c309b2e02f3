"""Reading, copying, replacing, syncing and hashing files, and advising the system on their cached pages."""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ptq_cli.base.errors import InputError

_HASHED_AT_ONCE = 1 << 18
_TURNS_PER_RELEASE = 128
# Linux cuts a request short at the size of the device's largest read.
_REQUESTED_AT_ONCE = 1 << 20


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Raises an OSError in the block as InputError: a file that cannot be read is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def copy_file(origin: Path, goal: Path) -> None:
    goal.parent.mkdir(parents=True, exist_ok=True)
    with reading(origin):
        source = origin.open("rb")
    with source, goal.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file in one step, so that a write that fails leaves the old one. It keeps the old permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".ptq-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system with nothing to sync
            raise
    finally:
        os.close(descriptor)


def file_size(path: Path) -> int:
    return path.stat().st_size


def sha256(path: Path, *, releases_pages: bool = False, piece_bytes: int = _HASHED_AT_ONCE) -> str:
    digest = hashlib.sha256()
    hash_range(digest, path, 0, file_size(path), releases_pages=releases_pages, piece_bytes=piece_bytes)
    return digest.hexdigest()


def hash_range(
    digest: "hashlib._Hash",
    path: Path,
    start: int,
    stop: int,
    *,
    releases_pages: bool,
    piece_bytes: int = _HASHED_AT_ONCE,
) -> None:
    """Adds a file's bytes from `start` to `stop` to `digest`."""
    buffer = memoryview(bytearray(piece_bytes))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        for turn, count in enumerate(iter(lambda: file.readinto(buffer[: stop - file.tell()]), 0), 1):
            digest.update(buffer[:count])
            if releases_pages and (turn % _TURNS_PER_RELEASE == 0 or file.tell() == stop):
                release_pages(path, start, file.tell() - start)


def release_pages(path: Path, offset: int, length: int) -> None:
    """Advises Linux to drop a range of a file from its page cache. Elsewhere, or if it fails, nothing happens.

    A model too large for the cache loses each page before it is read again. Keeping them only pushes out what other
    programs have cached, and fresh pages cost more than reused ones, above all in a virtual machine.
    """
    if sys.platform == "linux" and length:  # a length of 0 would mean the rest of the file
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def request_pages(path: Path, offset: int, length: int) -> None:
    """Advises Linux to read a range of a file into its page cache."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), path.open("rb") as file:
            for start in range(offset, offset + length, _REQUESTED_AT_ONCE):
                os.posix_fadvise(file.fileno(), start, _REQUESTED_AT_ONCE, os.POSIX_FADV_WILLNEED)
