"""What is copied into a release or an export: the model's own files, and any others that the user includes."""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ptq_cli.base.errors import InputError, listing, suggest
from ptq_cli.base.files import copy_file, file_size
from ptq_cli.checkpoint.checkpoint import CONFIG, INDEX, MANIFEST, Checkpoint
from ptq_cli.checkpoint.companions import companion_files, is_hidden, is_reserved, origin_of, require_plain
from ptq_cli.recipe.patterns import checked_pattern, matches

_NAMES_HIDDEN = re.compile(r"(?!re:)(.*/)?\.|re:(.*/)?\\\.")


@dataclass(frozen=True)
class Shipment:
    origins: dict[str, Path]
    """Where each file is copied from, by its name in the result."""
    left_behind: int
    """How many other files lie beside the model. A hidden folder or a virtual environment counts as one."""

    @classmethod
    def of(cls, source: Checkpoint, include: Sequence[str] = ()) -> Self:
        """Raises InputError for a pattern in `include` that adds nothing."""
        origins = {path.as_posix(): source.folder / path for path in companion_files(source)}
        for pattern in [include] if isinstance(include, str) else include:
            origins = {name: source.folder / name for name in _included(source, pattern)} | origins
        used = {*origins, *source.files, CONFIG, INDEX, MANIFEST}
        beside = _files(source.folder, opens_all=False) if source.owns_folder else ()
        return cls(dict(sorted(origins.items())), sum(name not in used for name in beside))

    @property
    def nbytes(self) -> int:
        return sum(map(file_size, self.origins.values()))

    def without(self, names: Container[str]) -> Self:
        return replace(self, origins={name: path for name, path in self.origins.items() if name not in names})

    def copy_to(self, folder: Path) -> None:
        for name, origin in self.origins.items():
            copy_file(origin, folder / name)

    def document(self) -> dict[str, Any]:
        return {"copied": list(self.origins), "left_behind": self.left_behind}


def _included(source: Checkpoint, pattern: str) -> list[str]:
    """The files whose path, or a folder of it, matches. As in a shell, hidden ones match only a leading dot."""
    try:
        glob = checked_pattern(pattern).removeprefix("./").removesuffix("/")
    except ValueError as error:
        raise InputError(f"Cannot use --include {pattern!r}: {error}.") from None
    folder = source.folder
    names = [name for name in _files(folder, opens_all=True) if _NAMES_HIDDEN.match(glob) or not is_hidden(name)]
    found = [name for name in names if matches(glob, [name, *(each.as_posix() for each in Path(name).parents[:-1])])]
    if not found:
        raise InputError(
            f"--include {pattern!r} matches no file by its path inside the model's folder. {suggest(glob, names)}"
        )
    if not (added := [name for name in found if not is_reserved(name) and folder / name not in source.weight_files]):
        raise InputError(
            f"--include {pattern!r} matches only {listing(found)}, which would take the place of the result's own "
            "weights or config. Remove it."
        )
    for name in (name for name in added if name != glob and origin_of(source, name).is_symlink()):
        require_plain(source, name)
    return added


def _files(folder: Path, opens_all: bool, place: str = "") -> Iterator[str]:
    """The paths of the files in `folder`, and of the folders that stay closed. Only links at the top are followed."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder / place) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        is_closed = not opens_all and (is_hidden(entry.name) or os.path.exists(Path(entry, "pyvenv.cfg")))  # noqa: PTH110
        if is_closed or os.path.isfile(entry):  # noqa: PTH113 - the other ways to ask raise on a link in a circle
            yield place + entry.name
        elif not (place and entry.is_symlink()):
            yield from _files(folder, opens_all, f"{place}{entry.name}/")
