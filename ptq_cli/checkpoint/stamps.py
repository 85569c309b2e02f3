"""Noticing that a file was replaced, rewritten or removed after ptq first looked at it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ptq_cli.base.errors import InputError


@dataclass(frozen=True)
class Stamp:
    path: Path
    state: tuple[int, ...] | None

    @classmethod
    def of(cls, path: Path) -> Self:
        """The file's present state. Take it before reading the file."""
        try:
            status = path.stat()
        except OSError:
            return cls(path, None)
        # A copy can keep the size and the modification time, but not the time of the inode's last change.
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def require_unchanged(self) -> None:
        if Stamp.of(self.path) != self:
            raise InputError(f"{self.path} changed while ptq was reading it. Run again when nothing writes to it.")
