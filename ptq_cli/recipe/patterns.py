"""Patterns that pick layers by name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ptq_cli.errors import listing, suggest

_REGEX = "re:"


def checked_pattern(pattern: str) -> str:
    if pattern.startswith(_REGEX):
        try:
            re.compile(pattern.removeprefix(_REGEX))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is not a valid regex ({error})") from error
    return pattern


def matches(pattern: str, names: Iterable[str]) -> bool:
    if pattern.startswith(_REGEX):
        return any(re.fullmatch(pattern.removeprefix(_REGEX), name) for name in names)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def nearest_names(pattern: str, modules: list[str]) -> str:
    """A sentence that helps to mend a pattern that matched none of `modules`."""
    word = pattern.removeprefix(_REGEX).replace("\\", "").strip("^$.*")
    if word and (inside := [name for name in modules if word in name]):
        return f"A pattern matches the whole name; '*{word}*' would match {listing(inside)}."
    if pattern.removeprefix(_REGEX).lstrip(".").startswith("*"):
        return suggest(f"*.{word}", (f"*.{name.rpartition('.')[2]}" for name in modules))
    return suggest(word, modules)
