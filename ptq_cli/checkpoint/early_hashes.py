"""Hashes of the source that are made before the manifest needs them, and kept so that no file is read twice."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ptq_cli.base.files import file_size, sha256
from ptq_cli.checkpoint.stamps import Stamp

# A run that fails early waits for this much at its exit.
_MOST_BYTES = 1_000_000_000
# Each piece waits twice for the interpreter's lock.
_PIECE_BYTES = 1 << 23

_begun: dict[Stamp, Future[str]] = {}


def begin_hashing(source: Path) -> None:
    """Starts on a small local model while Python imports. Whatever is wrong with it is for its reader to say."""
    pool = ThreadPoolExecutor(1)
    with contextlib.suppress(OSError):
        paths = [path for path in (source, *source.glob("*.safetensors")) if path.is_file()]
        for path in paths if sum(map(file_size, paths)) <= _MOST_BYTES else ():
            stamp = Stamp.of(path)
            _begun[stamp] = pool.submit(sha256, path, piece_bytes=_PIECE_BYTES)
    pool.shutdown(wait=False)


def kept_hash(path: Path) -> str:
    """A file's SHA-256, which `early_hash` will give too."""
    if (stamp := Stamp.of(path)) not in _begun:
        done: Future[str] = Future()
        done.set_result(sha256(path))
        _begun[stamp] = done
    return _begun[stamp].result()


def early_hash(path: Path) -> Future[str] | None:
    """The SHA-256 that was begun for a file, unless the file has changed since."""
    return _begun.pop(Stamp.of(path), None)
