"""The manifest's records of files, hashed in the background and shared out in a team."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ptq_cli.release.manifest import FileRecord
from ptq_cli.team.base import Team
from ptq_cli.write.files import file_size, sha256

Records = Callable[[], dict[str, FileRecord]]
"""Waits for the hashes."""


@dataclass(frozen=True)
class Hasher:
    pool: ThreadPoolExecutor
    team: Team
    releases_pages: bool

    def records(self, files: dict[str, Path]) -> Records:
        """Starts hashing `files`, which are keyed by name. A team waits here, where all its members are."""
        names = {path: name for name, path in files.items()}
        hashes = {
            path: self.pool.submit(sha256, path, releases_pages=self.releases_pages)
            for path in self.team.share(list(names), file_size)
        }

        @cache
        def wait() -> dict[str, FileRecord]:
            own = {}
            for path, job in hashes.items():
                own[names[path]] = FileRecord(sha256=job.result(), bytes=file_size(path))
                self.team.check()
            found = self.team.united(own)
            return {name: found[name] for name in names.values()}

        if self.team.size > 1:
            wait()
        return wait

    def all_records(self, folder: Path) -> Records:
        found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        names = self.team.from_leader(sorted(found) if self.team.is_leader else [])
        return self.records({name: folder / name for name in names})
