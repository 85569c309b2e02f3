"""Text from users' files: reading it as they save it, and keeping it from acting as anything but text."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ptq_cli.base.errors import InputError

# Neither the csv module nor pyarrow chooses an encoding by its byte order mark.
_BYTE_ORDER_MARKS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_PIECE = 1 << 16


def decoded(raw: bytes, path: Path | str) -> str:
    """A file's bytes as text, with plain newlines and no byte order mark. Errors name `path`."""
    return "".join(text_pieces(io.BufferedReader(io.BytesIO(raw)), path))


def text_pieces(file: io.BufferedReader, path: Path | str, *, by_line: bool = False) -> Iterator[str]:
    """Yields what `decoded` would give, a line or some thousand characters at a time."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if file.peek(4).startswith(mark)), "utf-8-sig")
    line = 1
    # Undecodable bytes are let through and found afterwards, since a decoder that reads ahead cannot name their line.
    with io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace") as text:
        for piece in text if by_line else iter(partial(text.read, _PIECE), ""):
            if not piece.isascii() and (bad := _UNDECODED.search(piece)):
                line += piece.count("\n", 0, bad.start())
                cause = "binary data" if "\0" in piece else "in another encoding"
                raise InputError(f"{path}, line {line}, is not UTF-8: it seems to be {cause}. Save it as UTF-8 text.")
            if "\0" in piece:
                raise InputError(
                    f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8."
                )
            line += piece.count("\n")
            yield piece


def folded(name: str) -> str:
    """`name` in lower case, with `_` for each `-` or run of spaces, so that its spellings compare equal."""
    return "_".join(name.lower().replace("-", "_").split())


def printable(text: str) -> str:
    """`text` with escapes for control codes, and for all else that a terminal or XML would not show as it is."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
