"""Showing and saving what `verify`, `diff` and a recipe's gates found."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.base.errors import CheckError, listing
from ptq_cli.base.text import printable
from ptq_cli.cli.report_files import require_writable, save
from ptq_cli.cli.tables import print_table, short_names
from ptq_cli.cli.terminal import console, print_json, print_lines, tell
from ptq_cli.report import formats
from ptq_cli.report.formats import Document

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


@dataclass(frozen=True)
class Reports:
    title: str
    junit: Path | None
    markdown: Path | None

    def __post_init__(self) -> None:
        require_writable(self.junit, self.markdown)

    def save(self, document: Document) -> None:
        for path, render in ((self.junit, formats.junit), (self.markdown, formats.markdown)):
            if path:
                save(path, render(self.title, document))

    def on_success(self, document: Document, show: Callable[[Document], None], as_json: bool) -> None:
        self.save(document)
        for note in document.get("notes", ()):
            tell("warning", note)
        (print_json if as_json else show)(document)

    @contextlib.contextmanager
    def on_failure(self, show: Callable[[Document], None], as_json: bool) -> Iterator[None]:
        """Saves and shows the checks of a CheckError in the block. With --json, they are printed with the error."""
        try:
            yield
        except CheckError as error:
            if error.document:
                self.save(error.document)
                if not as_json:
                    show(error.document)
            raise


def show_checks(document: Document) -> None:
    from rich.text import Text

    out = console()
    indent = max((len(check["name"]) for check in document["checks"]), default=0) + 2
    wrapper = textwrap.TextWrapper(max(out.width - indent - 9, 30), break_long_words=False, break_on_hyphens=False)
    for check in document["checks"]:
        messages = map(printable, (check["message"], *formats.other_kinds(check)))
        status = check["status"].replace("failed", "FAILED").ljust(9), _STYLES[check["status"]]
        text = f"\n{'':{indent + 9}}".join(line for message in messages for line in wrapper.wrap(message))
        out.print(Text.assemble(status, check["name"].ljust(indent), text), soft_wrap=True)


def show_diff(document: Document, top: int) -> None:
    if settings := formats.setting_changes(document):
        print_lines(*(f"{key}: {old} -> {new}" for key, old, new in settings))
    if document["files"]:
        print_lines(f"Files that differ: {listing(document['files'], 6)}")
    if rows := formats.tensor_changes(document):
        columns = [list(column) for column in zip(*rows[:top], strict=True)]
        heading, names = short_names(columns[0])
        titled = dict(zip(("tensor", "scheme", "SQNR", "dB", "scales"), [names, *columns[1:]], strict=True))
        count = f"{len(rows)} tensors changed, and {document['unchanged_tensors']} did not. The worst come first."
        print_table([count, *heading], {title: list(map(printable, cells)) for title, cells in titled.items()})
    else:
        print_lines("The files are identical." if document["identical"] else "No tensor changed.")
    show_checks(document)
