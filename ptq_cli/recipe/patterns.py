"""Patterns that pick layers by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from ptq_cli.base.errors import listing, suggest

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


class NameIndex:
    """Finds what a pattern picks without trying it on every name, since a recipe may have a rule for each layer."""

    def __init__(self, aliases: Mapping[str, Sequence[str]]) -> None:
        """`aliases` has, for each tensor, the names by which a pattern may pick it."""
        self._aliases = aliases
        self._by_part: dict[str, list[str]] = {}
        for tensor, names in aliases.items():
            for part in {part for name in names for part in name.split(".")}:
                self._by_part.setdefault(part, []).append(tensor)

    def picked_by(self, pattern: str) -> list[str]:
        """The tensors that match, in their given order."""
        holders = [self._by_part.get(part, []) for part in _required_parts(pattern)]
        candidates = min(holders, key=len) if holders else self._aliases
        return [tensor for tensor in candidates if matches(pattern, self._aliases[tensor])]


def _required_parts(pattern: str) -> list[str]:
    """Parts between dots that every matching name has: "3" and "mlp" for "*.3.mlp.*_proj". It may miss some."""
    if pattern.startswith(_REGEX):
        regex = pattern.removeprefix(_REGEX).removeprefix("^").removesuffix("$")
        # As a glob, if it has only words, dots, `.*` and plain choices such as `(q|k)`.
        if not re.fullmatch(r"(\w|\\\.|\.\*?|\([\w|]*\))*", regex):
            return []
        pattern = re.sub(r"\\\.|\.\*?|\(.*?\)", lambda found: "." if found[0] == r"\." else "*", regex)
    glob = re.sub(r"(?s)\[.*", "*", pattern)
    return [part for part in glob.split(".") if "*" not in part and "?" not in part]


def nearest_names(pattern: str, modules: list[str]) -> str:
    """A sentence that helps to mend a pattern that matched none of `modules`."""
    word = pattern.removeprefix(_REGEX).replace("\\", "").strip("^$.*")
    if word and (inside := [name for name in modules if word in name]):
        return f"A pattern matches the whole name; '*{word}*' would match {listing(inside)}."
    if pattern.removeprefix(_REGEX).lstrip(".").startswith("*"):
        return suggest(f"*.{word}", (f"*.{name.rpartition('.')[2]}" for name in modules))
    return suggest(word, modules)
