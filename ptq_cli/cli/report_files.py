"""Writing report files whole, and keeping an earlier run's verdict from standing for this one."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq_cli.base.errors import InputError, MachineError, PtqError


def require_writable(*paths: Path | None) -> None:
    """Refuses, before the slow part, a report that would take the place of a folder or of a model's own file."""
    from ptq_cli.checkpoint.checkpoint import CONFIG, MANIFEST

    for path in filter(None, paths):
        if (
            path.is_dir()
            or path.name == CONFIG
            or path.name.endswith((".safetensors", ".index.json", ".gguf", MANIFEST))
        ):
            raise InputError(
                f"{path} is a folder, or is named like a part of a model. Give another file for the report."
            )


def save(path: Path, text: str) -> None:
    """Appends `text` to a stream, or replaces a file with it in one step."""
    from ptq_cli.base.files import replace_file

    try:
        if _is_stream(path):
            with path.open("a", encoding="utf-8", newline="") as stream:
                stream.write(text)
        else:
            replace_file(Path(os.path.realpath(path)), text.encode())
    except OSError as error:
        raise MachineError(f"Cannot write {path}: {error.strerror}. Free some space, or give another file.") from error


def _is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor, such as /dev/stdout, which must not be replaced."""
    return str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd") or (path.exists() and not path.is_file())


class ReportFiles:
    """The --junit and --markdown files of a command line, found without the parser, which may refuse that line."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._files: dict[str, Path] = {}
        if arguments and arguments[0] in ("quantize", "verify", "diff"):
            self._files = {form: path for form in ("junit", "markdown") for path in self._paths(f"--{form}")}

    def mark_unfinished(self) -> None:
        """Replaces earlier reports as the run starts, since a run that is killed can write nothing."""
        if {"--dry-run", "--help", "-h"}.isdisjoint(self._arguments):
            self._write("unfinished", "The run has not finished. If it has ended, it was killed.", only_replace=True)

    def record_error(self, kind: str, message: str) -> None:
        self._write(kind, message, only_replace=False)

    def _write(self, kind: str, message: str, only_replace: bool) -> None:
        """Writes an error as the reports, and removes one that cannot be replaced. It never raises."""
        if not self._files:
            return
        from ptq_cli.distributed.launch import is_follower
        from ptq_cli.report import formats

        if is_follower():
            return
        document = formats.error_document(kind, message)
        for form, path in self._files.items():
            with contextlib.suppress(OSError, ValueError, PtqError):
                require_writable(path)
                is_stale = path.is_file() and not _is_stream(path)
                # A new file in the output folder would make the next run refuse that folder.
                if not is_stale and (only_replace or self._is_in_output(path)):
                    continue
                render = formats.junit if form == "junit" else formats.markdown
                try:
                    save(path, render(f"ptq {self._arguments[0]}", document))
                except MachineError:
                    if is_stale:
                        path.unlink()

    def _is_in_output(self, path: Path) -> bool:
        outputs = (*self._paths("-o"), *self._paths("--output"))
        return any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(output)) for output in outputs)

    def _paths(self, flag: str) -> Iterator[Path]:
        for word, following in itertools.pairwise([*self._arguments, "-"]):
            if word.startswith(f"{flag}="):
                yield Path(word.removeprefix(f"{flag}="))
            elif word == flag and not following.startswith("-"):
                yield Path(following)
