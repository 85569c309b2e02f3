"""Writing to the terminal or a log. Text from users' files is never read as markup or control codes."""

import contextlib
import errno
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from ptq_cli.base.errors import MachineError
from ptq_cli.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = {"error": "bold red", "warning": "yellow"}


class StdoutError(MachineError):
    """A write to stdout failed. It is no OSError, since rich and typer would make exit 1 of some of those."""


class CheckedStdout:
    """Stands in for `sys.stdout`, and raises StdoutError from any write that fails, whoever makes it."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._failure = OSError(errno.EBADF, "It is closed") if stream is None else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._stream is not None and self._failure is None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError as error:
                self._failure = error  # for later writes too, since typer tries one and ignores its error
                silence(self._stream)
        if self._failure:
            raise StdoutError(f"Cannot write to stdout: {self._failure.strerror}.") from self._failure
        return len(text)

    def flush(self) -> None:
        """Each write has flushed."""


def silence(stream: TextIO) -> None:
    """Drops what a failed stream still holds, which Python would try to write again at exit, and then exit 120."""
    with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _escaping(stream: TextIO) -> TextIO:
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return stream


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    class Raising(Console):
        def on_broken_pipe(self) -> NoReturn:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE), "stderr")  # in place of rich's exit 1

    return Raising(file=_escaping(sys.stderr if stderr else sys.stdout), markup=False, emoji=False, highlight=False)


def tell(level: str, message: str) -> None:
    from rich.text import Text

    line = Text.assemble((f"{level}: ", _COLOURS.get(level, "dim")), printable(message))
    console(stderr=True).print(line, soft_wrap=True)


def print_lines(*lines: str) -> None:
    print("\n".join(map(printable, lines)), file=_escaping(sys.stdout))


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
