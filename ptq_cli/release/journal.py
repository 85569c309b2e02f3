"""What an unfinished run has done, so that the same command can carry on.

One line of JSON for each finished piece, after a first line that identifies the inputs. A piece counts only if the
output still holds its checksums, so nothing has to be synced along the way, and a damaged file costs only time.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import listing
from ptq_cli.base.files import replace_file
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.shards import ShardWriter

Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path, identify: Callable[[], dict[str, str]], progress: Progress) -> None:
        """Reads the journals that have the inputs' digests from `identify`, which may be slow, or else deletes all."""
        self._path, self._identify = path, identify
        self._entries: list[Entry] = []
        self.is_resumed = False
        changed: list[str] = []
        for before, *entries in filter(None, map(_read, (path, *self._others()))):
            if differing := [name for name, digest in identify().items() if before.get(name) != digest]:
                changed = differing
            else:
                self._entries, self.is_resumed = self._entries + entries, True
        if changed and not self.is_resumed:
            progress.warn(f"Starting afresh: since the unfinished run, there is a change in {listing(changed, 6)}.")
        for file in () if self.is_resumed else (path, *self._others()):
            file.unlink(missing_ok=True)

    @staticmethod
    def identity_in(path: Path) -> Entry | None:
        """The digests of the inputs of the run that left the journal at `path`, if there is one."""
        return next(iter(_read(path)), None)

    def _others(self) -> list[Path]:
        """The journals of the other workers, which the leader of the next run takes in."""
        return sorted(self._path.parent.glob(f"{self._path.name}-*"))

    def keep_intact(self, writer: ShardWriter) -> list[Entry]:
        """Returns the entries whose checksums the files match, up to the first damaged block, and drops the rest."""
        kept, is_broken = [], False
        for entry in self._entries:
            is_intact = all(writer.holds(name, crc) for name, crc in entry["checksums"].items())
            is_broken |= "block" in entry and not is_intact
            kept += [entry] if is_intact and not is_broken else []
        if self.is_resumed:
            replace_file(self._path, b"".join(map(_line, [self._identify(), *kept])))
            for file in self._others():
                file.unlink()
        return kept

    def add(self, entry: Entry) -> None:
        lines = _line(entry) if self._path.exists() else _line(self._identify()) + _line(entry)
        with self._path.open("ab") as file:
            file.write(lines)


def _line(entry: Entry) -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _read(path: Path) -> list[Entry]:
    """A journal's entries, up to the first line that is cut short or damaged."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        if line[:9] != b"%08x " % zlib.crc32(line[9:]) or not line[9:]:
            break
        entries.append(json.loads(line[9:]))
    return entries
