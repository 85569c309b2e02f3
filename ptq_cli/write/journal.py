"""What an unfinished run has done, so that the same command can carry on.

One line of JSON for each finished piece, after a first line that identifies the inputs. A piece counts only if the
output still holds its checksums, so nothing has to be synced along the way, and a damaged file costs only time.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptq_cli.errors import listing
from ptq_cli.progress import Progress
from ptq_cli.write.shards import ShardWriter

Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path, identify: Callable[[], dict[str, str]], progress: Progress) -> None:
        """`identify` gives a digest of each input, by what a person would call it. It may be slow."""
        self._path, self._identify = path, identify
        self.entries = _read(path)
        self.is_resumed = False
        if self.entries:
            before, now = self.entries.pop(0), identify()
            if changed := [name for name in now if before.get(name) != now[name]]:
                progress.warn(f"Starting afresh: since the unfinished run, there is a change in {listing(changed, 6)}.")
            self.is_resumed = not changed
        if not self.is_resumed:
            self.entries = []
            path.unlink(missing_ok=True)

    def keep_intact(self, writer: ShardWriter) -> None:
        """Drops the pieces that the output no longer holds, and the blocks after such a block."""
        kept, is_broken = [], False
        for entry in self.entries:
            is_intact = all(writer.checksum(name) == crc for name, crc in entry["checksums"].items())
            is_broken |= "block" in entry and not is_intact
            kept += [entry] if is_intact and not is_broken else []
        self.entries = kept
        if self.is_resumed:
            fresh = self._path.with_suffix(".new")
            fresh.write_bytes(b"".join(map(_line, [self._identify(), *kept])))
            fresh.replace(self._path)

    def add(self, entry: Entry) -> None:
        lines = _line(entry) if self._path.exists() else _line(self._identify()) + _line(entry)
        with self._path.open("ab") as file:
            file.write(lines)


def _line(entry: Entry) -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _read(path: Path) -> list[Entry]:
    """Up to the first line that is cut short or damaged."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        if line[:9] != b"%08x " % zlib.crc32(line[9:]) or not line[9:]:
            break
        entries.append(json.loads(line[9:]))
    return entries
