"""The manifest's records of files, hashed in the background and shared out in a team."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ptq_cli.base.files import file_size, sha256
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.release.manifest import FileRecord

Records = Callable[[], dict[str, FileRecord]]
"""Waits for the hashes."""


@dataclass(frozen=True)
class Hasher:
    pool: ThreadPoolExecutor
    world: ProcessGroup
    releases_pages: bool

    def records(self, files: dict[str, Path]) -> Records:
        """Starts hashing `files`, which are keyed by name. A team waits here, where all its members are."""
        names = {path: name for name, path in files.items()}
        hashes = {
            path: self.pool.submit(sha256, path, releases_pages=self.releases_pages)
            for path in self.world.partition(list(names), file_size)
        }

        @cache
        def wait() -> dict[str, FileRecord]:
            own = {}
            for path, job in hashes.items():
                own[names[path]] = FileRecord(sha256=job.result(), bytes=file_size(path))
                self.world.check()
            found = self.world.merge_dicts(own)
            return {name: found[name] for name in names.values()}

        if self.world.size > 1:
            wait()
        return wait

    def all_records(self, folder: Path) -> Records:
        found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        names = self.world.broadcast(sorted(found) if self.world.is_leader else [])
        return self.records({name: folder / name for name in names})
