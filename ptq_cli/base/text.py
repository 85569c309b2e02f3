"""Text from users' files: reading it as they save it, and keeping it from acting as anything but text."""

import codecs
from pathlib import Path

from ptq_cli.base.errors import InputError

# Neither the csv module nor pyarrow chooses an encoding by its byte order mark.
_BYTE_ORDER_MARKS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)


def decoded(raw: bytes, path: Path | str) -> str:
    """A file's bytes as text, with plain newlines and no byte order mark. Errors name `path`."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        cause = "binary data" if b"\0" in raw else "in another encoding"
        raise InputError(f"{path}, line {line}, is not UTF-8: it seems to be {cause}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def folded(name: str) -> str:
    """`name` in lower case, with `_` for each `-` or run of spaces, so that its spellings compare equal."""
    return "_".join(name.lower().replace("-", "_").split())


def printable(text: str) -> str:
    """`text` with escapes for control codes, and for all else that a terminal or XML would not show as it is."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
