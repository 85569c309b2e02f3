"""Safetensors files in which every tensor has its place before it exists, so any thread can write it."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.formats.dtypes import DTYPES
from ptq_cli.formats.layout import Slot
from ptq_cli.source.checkpoint import INDEX, WEIGHTS
from ptq_cli.source.finite import require_finite
from ptq_cli.source.header import StoredTensor

DEFAULT_SHARD_BYTES = 5_000_000_000


class ShardWriter:
    def __init__(
        self, folder: Path, groups: Iterable[dict[str, Slot]], shard_bytes: int, mark: str | None = None
    ) -> None:
        """Creates the files, or keeps the contents of those that exist. The tensors of one group stay in one file.

        `mark` is the name of the manifest, which goes into each header so that its loss can be noticed.
        """
        self._checksums: dict[str, int] = {}
        shards = _split(groups, shard_bytes)
        count = len(shards)
        names = [WEIGHTS] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        self.files = [folder / name for name in names]
        self._places: dict[str, StoredTensor] = {}
        for path, slots in zip(self.files, shards, strict=True):
            self._places |= _create(path, slots, mark)
        if count > 1:
            total = sum(place.nbytes for place in self._places.values())
            weight_map = {name: place.path.name for name, place in self._places.items()}
            write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})

    def write(self, name: str, values: np.ndarray) -> None:
        place = self._places[name]
        if (values.dtype, values.shape) != (DTYPES[place.dtype], place.shape):
            raise AssertionError(
                f"{name} was planned as {place.dtype} {place.shape}, not {values.dtype} {values.shape}"
            )
        self._write_pieces(place, [values])
        self._checksums[name] = zlib.crc32(_bytes_of(values))

    def checksum(self, name: str) -> int:
        """Of what this writer has put there, or else of what it found."""
        return self._checksums[name] if name in self._checksums else zlib.crc32(_bytes_of(self.read(name)))

    def read(self, name: str) -> np.ndarray:
        return self._places[name].read()

    def copy(self, tensor: StoredTensor, name: str | None = None) -> None:
        def pieces() -> Iterable[np.ndarray]:
            for piece in tensor.pieces():
                require_finite(tensor, piece)
                yield piece

        self._write_pieces(self._places[name or tensor.name], pieces())

    @staticmethod
    def _write_pieces(place: StoredTensor, pieces: Iterable[np.ndarray]) -> None:
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            for piece in pieces:
                file.write(_bytes_of(piece))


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


def _create(path: Path, slots: dict[str, Slot], mark: str | None) -> dict[str, StoredTensor]:
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **({"manifest": mark} if mark else {})}}
    end = 0
    # The format allows no gaps, so wider dtypes go first to keep every tensor aligned.
    for name, slot in sorted(slots.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize):
        header[name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": (end, end + slot.nbytes)}
        end += slot.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
    return {
        name: StoredTensor(slot.dtype, slot.shape, name, path, start + header[name]["data_offsets"][0])
        for name, slot in slots.items()
    }
