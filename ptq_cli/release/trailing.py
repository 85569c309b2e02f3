"""Hashing a source just behind the work on it, so that one read from the disk serves both."""

import hashlib
import threading
from collections.abc import Iterable
from pathlib import Path

from ptq_cli.base.files import file_size, hash_range
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.release.manifest import FileRecord


class TrailingHashes:
    """Each file is hashed up to the first tensor that is still to be read, while its pages are cached."""

    def __init__(self, files: dict[str, Path], unread: Iterable[StoredTensor]) -> None:
        self._files = files
        self._unread: dict[Path, set[int]] = {path: set() for path in files.values()}
        for tensor in unread:
            self._unread[tensor.path].add(tensor.offset)
        self._digests = {path: hashlib.sha256() for path in self._unread}
        self._hashed = dict.fromkeys(self._unread, 0)
        self._hashing = {path: threading.Lock() for path in self._unread}

    def passed(self, tensor: StoredTensor) -> None:
        """Notes that a tensor will not be read again. The calling thread hashes what it can, unless another is."""
        self._unread[tensor.path].discard(tensor.offset)
        if (lock := self._hashing[tensor.path]).acquire(blocking=False):
            try:
                self._hash(tensor.path, min(self._unread[tensor.path].copy(), default=file_size(tensor.path)))
            finally:
                lock.release()

    def records(self) -> dict[str, FileRecord]:
        """Hashes the rest. Call it when no other thread is at work."""
        for path in self._digests:
            self._hash(path, file_size(path))
        files = self._files.items()
        return {name: FileRecord(sha256=self._digests[path].hexdigest(), bytes=file_size(path)) for name, path in files}

    def _hash(self, path: Path, stop: int) -> None:
        hash_range(self._digests[path], path, self._hashed[path], stop, releases_pages=True)
        self._hashed[path] = stop
