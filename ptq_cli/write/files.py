"""Carrying a model's other files over, and hashing files."""

import hashlib
import shutil
from pathlib import Path

from ptq_cli.errors import InputError


def copy_files(names: list[Path], origin: Path, folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            source = (origin / name).open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {origin / name}: {error.strerror}.") from error
        with source, (folder / name).open("wb") as copy:
            shutil.copyfileobj(source, copy)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
