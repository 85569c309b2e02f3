"""Safetensors files in which every tensor has its place before it exists, so any thread can write it."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.base.dtypes import DTYPES
from ptq_cli.base.files import release_pages
from ptq_cli.checkpoint.checkpoint import INDEX, WEIGHTS
from ptq_cli.checkpoint.header import StoredTensor, require_finite
from ptq_cli.formats.layout import Slot

DEFAULT_SHARD_BYTES = 5_000_000_000
_WORTH_RELEASING = 1 << 20


class ShardWriter:
    def __init__(
        self,
        folder: Path,
        groups: Iterable[dict[str, Slot]],
        shard_bytes: int,
        manifest_name: str | None = None,
        *,
        creates: bool = True,
        releases_pages: bool = False,
    ) -> None:
        """Creates the files, or keeps the contents of those that exist. The tensors of one group stay in one file.

        `manifest_name` goes into each header, so that the loss of the manifest can be noticed.
        """
        self.checksums: dict[str, int] = {}
        """The CRC-32 of each tensor that has been written."""
        self._releases_pages = releases_pages
        shards = _split(groups, shard_bytes)
        count = len(shards)
        names = [WEIGHTS] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        self.files = [folder / name for name in names]
        self._places: dict[str, StoredTensor] = {}
        for path, slots in zip(self.files, shards, strict=True):
            self._places |= _lay_out(path, slots, manifest_name, creates)
        if count > 1 and creates:
            total = sum(place.nbytes for place in self._places.values())
            weight_map = {name: place.path.name for name, place in self._places.items()}
            write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})

    def write(self, name: str, values: np.ndarray) -> None:
        place = self._places[name]
        if (values.dtype, values.shape) != (DTYPES[place.dtype], place.shape):
            planned = f"{place.dtype} {place.shape}"
            raise AssertionError(f"{name} was planned as {planned}, not {values.dtype} {values.shape}")
        self.write_pieces(name, [values])

    def write_pieces(self, name: str, pieces: Iterable[np.ndarray]) -> None:
        place, checksum = self._places[name], 0
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            for piece in pieces:
                if piece.dtype != DTYPES[place.dtype]:
                    raise AssertionError(f"{name} was planned as {place.dtype}, not {piece.dtype}")
                file.write(data := _bytes_of(piece))
                checksum = zlib.crc32(data, checksum)
                if self._releases_pages and len(data) >= _WORTH_RELEASING:
                    # This sends the new pages on their way to the disk, and frees those that have got there.
                    release_pages(place.path, 0, place.path.stat().st_size)
            if file.tell() != place.offset + place.nbytes:
                raise AssertionError(f"{name} does not fill its {place.nbytes} bytes exactly")
        self.checksums[name] = checksum

    def holds(self, name: str, checksum: int) -> bool:
        """Whether the bytes in a tensor's place have this CRC-32."""
        found = 0
        for piece in self._places[name].pieces():
            found = zlib.crc32(_bytes_of(piece), found)
        return found == checksum

    def read(self, name: str) -> np.ndarray:
        return self._places[name].read()

    def copy(self, tensor: StoredTensor, name: str | None = None) -> None:
        def pieces() -> Iterable[np.ndarray]:
            count = 0
            for piece in tensor.pieces():
                require_finite(tensor, piece)
                count += piece.size
                if self._releases_pages:
                    tensor.release_flat(0, count)
                yield piece

        self.write_pieces(name or tensor.name, pieces())


def _bytes_of(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")


def _split(groups: Iterable[dict[str, Slot]], shard_bytes: int) -> list[dict[str, Slot]]:
    shards: list[dict[str, Slot]] = [{}]
    filled = 0
    for group in groups:
        size = sum(slot.nbytes for slot in group.values())
        if filled and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1] |= group
        filled += size
    return shards


def files_bytes(groups: Iterable[dict[str, Slot]], shard_bytes: int, manifest_name: str | None) -> int:
    """The total size, with headers, of the files that a ShardWriter would make from the same arguments."""
    headers = (_header(slots, manifest_name) for slots in _split(groups, shard_bytes))
    return sum(len(start) + data_bytes for start, _, data_bytes in headers)


def _header(slots: dict[str, Slot], manifest_name: str | None) -> tuple[bytes, dict[str, int], int]:
    """The bytes that start a file, the offset of each tensor in the data after them, and the size of that data."""
    marks = {"manifest": manifest_name} if manifest_name else {}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **marks}}
    offsets, end = {}, 0
    # The format allows no gaps, so wider dtypes go first to keep every tensor aligned.
    for name, slot in sorted(slots.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize):
        offsets[name], end = end, end + slot.nbytes
        header[name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets, end


def _lay_out(path: Path, slots: dict[str, Slot], manifest_name: str | None, creates: bool) -> dict[str, StoredTensor]:
    """The place of each tensor in a file. If it `creates`, it also writes the header and sets the file's size."""
    start, offsets, data_bytes = _header(slots, manifest_name)
    if creates:
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(start)
            file.truncate(len(start) + data_bytes)
    return {name: StoredTensor(s.dtype, s.shape, name, path, len(start) + offsets[name]) for name, s in slots.items()}
