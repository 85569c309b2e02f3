"""Writing to the terminal or a log. Text from users' files is never read as markup or control codes."""

import json
import sys
from typing import TYPE_CHECKING, Any

from ptq_cli.text import printable

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = {"error": "bold red", "warning": "yellow"}


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def tell(level: str, message: str) -> None:
    from rich.text import Text

    line = Text.assemble((f"{level}: ", _COLOURS.get(level, "dim")), printable(message))
    console(stderr=True).print(line, soft_wrap=True)


def print_lines(*lines: str) -> None:
    console().print("\n".join(map(printable, lines)), soft_wrap=True)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
