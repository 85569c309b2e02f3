"""The folder of a ladder: several sizes of one model, and the record of what each of them is."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import replace_file, sha256, sync
from ptq_cli.base.validation import explain
from ptq_cli.checkpoint.checkpoint import read_json_object
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.release.manifest import QualityRecord, Record

LADDER_FILE, PLOT = "ptq_ladder.json", "kl.svg"
EntryName = Annotated[str, Field(pattern=r"^[^/\\]*[^/\\.][^/\\]*$")]


class Size(Record):
    name: EntryName = Field(description="The file or the folder that a runtime is given.")
    entries: list[EntryName] = Field(description="All that belongs to it in the ladder's folder.")
    bytes: int = Field(description="Of its weight files.")
    recipe_sha256: str
    quality: QualityRecord | None = Field(description="A file of floats has none.")
    calibration: str | None = Field(None, description="In words.")


class Ladder(Record):
    format_version: Literal[1] = 1
    inputs_sha256: str = Field(description="Of the model and the data, which all sizes share.")
    sizes: dict[str, Size] = Field({}, description="By scheme.")
    projector: EntryName | None = Field(None, description="The mmproj that serves all its GGUF files.")
    base_model: str | None = None
    card_sha256: list[str] = Field([], description="Of the card that ptq wrote, and of one that it was replacing.")

    @classmethod
    def read(cls, folder: Path) -> "Ladder | None":
        if not os.path.lexists(path := folder / LADDER_FILE):
            return None
        try:
            return cls.model_validate(read_json_object(path))
        except ValidationError as error:
            raise InputError(f"{path} is damaged, or from a newer ptq. {explain(error, cls)}") from None

    def saved(self, folder: Path, **changes: object) -> "Ladder":
        changed = self.model_copy(update=changes)
        replace_file(folder / LADDER_FILE, changed.model_dump_json(indent=2).encode() + b"\n")
        return changed

    def whole_sizes(self, folder: Path) -> dict[str, Size]:
        """Those of which nothing is missing from the `folder`, from the smallest."""
        whole = (each for each in self.sizes.items() if all((folder / name).exists() for name in each[1].entries))
        return dict(sorted(whole, key=lambda each: each[1].bytes))

    @property
    def entries(self) -> set[str]:
        return {name for size in self.sizes.values() for name in size.entries} | {*filter(None, [self.projector])}

    def has_edited_card(self, folder: Path) -> bool:
        return (folder / CARD).exists() and sha256(folder / CARD) not in self.card_sha256


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def move_into(folder: Path, path: Path) -> None:
    remove(folder / path.name)
    path.rename(folder / path.name)
    sync(folder)


def outdone(sizes: list[Size]) -> dict[str, str]:
    """For each of the rising `sizes` that loses more than a smaller one, the best of those."""
    found, best, lowest = {}, "", float("inf")
    for size in sizes:
        if size.quality and size.quality.kl is not None:
            if size.quality.kl > lowest:
                found[size.name] = best
            else:
                best, lowest = size.name, size.quality.kl
    return found
