"""The manifest's records of files, hashed in the background and shared out among the workers."""

from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ptq_cli.base.files import file_size, sha256
from ptq_cli.checkpoint.early_hashes import early_hash
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.release.manifest import FileRecord


class Records:
    """The records of files that are being hashed. Calling it waits for them, and gives each by its name."""

    def __init__(self, files: dict[str, Path], hashes: dict[str, Future[str]], world: ProcessGroup) -> None:
        self._files, self._hashes, self._world = files, hashes, world

    @property
    def are_ready(self) -> bool:
        return all(job.done() for job in self._hashes.values())

    def __call__(self) -> dict[str, FileRecord]:
        return self._found

    @cached_property
    def _found(self) -> dict[str, FileRecord]:
        own = {}
        for name, job in self._hashes.items():
            own[name] = FileRecord(sha256=job.result(), bytes=file_size(self._files[name]))
            self._world.check()
        found = self._world.merge_dicts(own)
        return {name: found[name] for name in self._files}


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
        hashes = {name: self._started(files[name]) for name in share}
        records = Records(files, hashes, self.world)
        if self.world.size > 1:
            records()
        return records

    def all_records(self, folder: Path, but: Container[Path] = ()) -> Records:
        found = (
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and path not in but
        )
        names = self.world.broadcast(sorted(found) if self.world.is_leader else [])
        return self.records({name: folder / name for name in names})

    def _started(self, path: Path) -> Future[str]:
        return early_hash(path) or self.pool.submit(sha256, path, releases_pages=self.releases_pages)
