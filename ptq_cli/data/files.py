"""Data files, compressed or not, as streams of text; and folders of them."""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path, PurePath

from ptq_cli.base.errors import InputError, message_of
from ptq_cli.base.text import text_pieces

_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


def format_of(path: PurePath) -> str:
    """The suffix that says what a file holds: .json for a.json.gz."""
    suffix = path.suffix.lower()
    return PurePath(path.stem).suffix.lower() if suffix in _CODECS else suffix


def files_in(folder: Path) -> list[Path]:
    """Its files at any depth, without hidden ones."""
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def with_suffixes(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def named_by_files(folder: Path, paths: list[Path]) -> tuple[str, str]:
    """The folder's name, and a hash of its files' names and sizes."""
    contents = repr([(path.name, path.stat().st_size) for path in paths]).encode(errors="replace")
    return folder.resolve().name, hashlib.sha256(contents).hexdigest()


def read_text(path: Path, *, by_line: bool = False) -> Iterator[str]:
    """Yields the file's text in pieces, or in lines. Raises InputError at the end if it was blank."""
    is_blank = True
    try:
        for piece in text_pieces(_opened(path), path, by_line=by_line):
            is_blank &= piece.isspace()
            yield piece
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or message_of(error)}.") from error
    if is_blank:
        raise InputError(f"{path} is empty.")


def _opened(path: Path) -> io.BufferedReader:
    if not (codec := _CODECS.get(path.suffix.lower())):
        return path.open("rb")
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, codec))
