"""The manifest's records of files, hashed in the background and shared out among the workers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ptq_cli.base.files import file_size, sha256
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.release.manifest import FileRecord

Records = Callable[[], dict[str, FileRecord]]
"""A function that waits for the hashes, and returns the record of each file by its name."""


@dataclass(frozen=True)
class Hasher:
    pool: ThreadPoolExecutor
    world: ProcessGroup
    releases_pages: bool
    trails: bool = False
    """Whether the source is hashed behind the work on it, and not before."""

    def records(self, files: dict[str, Path]) -> Records:
        """Starts hashing `files`, which are keyed by name. Several workers wait here, to exchange hashes in step."""
        share = self.world.partition(list(files), lambda name: file_size(files[name]))
        hashes = {name: self.pool.submit(sha256, files[name], releases_pages=self.releases_pages) for name in share}

        @cache
        def wait() -> dict[str, FileRecord]:
            own = {}
            for name, job in hashes.items():
                own[name] = FileRecord(sha256=job.result(), bytes=file_size(files[name]))
                self.world.check()
            found = self.world.merge_dicts(own)
            return {name: found[name] for name in files}

        if self.world.size > 1:
            wait()
        return wait

    def all_records(self, folder: Path) -> Records:
        found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        names = self.world.broadcast(sorted(found) if self.world.is_leader else [])
        return self.records({name: folder / name for name in names})
