"""The errors that ptq raises on purpose, each with its exit code."""

import difflib
import errno
import re
from collections.abc import Iterable
from typing import Any

_DEVICE_FAILURE = re.compile(
    "can't allocate|Cannot allocate memory|not enough memory|out of memory|bad_alloc"
    "|CUDA error|HIP error|BLAS_STATUS|SOLVER_STATUS|CUDNN_STATUS"
)


class PtqError(Exception):
    """The base of every error that ptq raises on purpose."""

    kind = "internal"
    exit_code = 70


class CheckError(PtqError):
    """A check or a gate failed. After verification, `document` has every check's result."""

    kind = "check"
    exit_code = 1

    def __init__(self, message: str, document: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.document = document or {}


class InputError(PtqError):
    """Bad usage or bad input."""

    kind = "input"
    exit_code = 2
    location: tuple[int | str, ...] = ()
    """The path of the key at fault, if it is one in a recipe."""


class MachineError(PtqError):
    """The disk, the memory, a device or the network failed."""

    kind = "machine"
    exit_code = 3


def is_device_failure(error: BaseException) -> bool:
    """Whether memory ran out or a GPU failed. Torch's errors are told by name, since torch may not be imported."""
    if isinstance(error, RuntimeError):
        is_named_so = type(error).__name__ in ("OutOfMemoryError", "AcceleratorError")
        return is_named_so or _DEVICE_FAILURE.search(str(error)) is not None
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def message_of(error: BaseException) -> str:
    """The first line of another library's error, with no full stop, to go inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def first_line(error: BaseException) -> str:
    """`message_of(error)`, after the name of the error's type."""
    return f"{type(error).__name__}: {message_of(error)}"


def require_fit(model: str, checkpoint: object, problems: dict[str, list[str]]) -> None:
    """Raises InputError if any of `problems`, which maps a verb such as "needs" to tensor names, has a name."""
    if details := "; it ".join(f"{verb} {listing(names)}" for verb, names in problems.items() if names):
        raise InputError(f"{model} does not fit {checkpoint}: it {details}.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to `word`, or the first few when none is near."""
    known = list(dict.fromkeys(choices))
    if near := difflib.get_close_matches(word, known, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from {listing(known, limit=24)}."


def listing(names: Iterable[object], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
