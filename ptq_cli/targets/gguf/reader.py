"""Reading any GGUF file's header, and saying what is wrong with a damaged one.

The gguf package's reader takes seconds for a vocabulary, and never ends on a damaged count.
"""

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from gguf.gguf_writer import GGUFValue

from ptq_cli.base import limits
from ptq_cli.base.dtypes import DTYPES, widen
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.files import reading
from ptq_cli.checkpoint.file_names import first_file, shard_of, without_shard
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stamps import Stamp

# struct's letter for each type of value, by its number.
_LETTERS = {ValueType(number): letter for number, letter in enumerate("BbHhIif?  Qqd") if letter != " "}
_MOST_AXES = 4
_SHARDS = gguf.Keys.Split.LLM_KV_SPLIT_COUNT


@dataclass(frozen=True)
class NewerType:
    """A type that the gguf package does not know yet."""

    name: str


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]
    type: Type | NewerType
    data: StoredTensor
    """Its bytes, as [rows, bytes in a row]. A vector counts as one row, and so does a tensor of a newer type."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.type, NewerType) or gguf.GGML_QUANT_SIZES[self.type][0] > 1

    @property
    def is_decodable(self) -> bool:
        return not self.is_quantized or hasattr(gguf.quants, self.type.name)

    def values(self, rows: slice | None = None) -> np.ndarray:
        """Those rows, or all, in float32, as llama.cpp decodes them."""
        if isinstance(self.type, NewerType) or not self.is_decodable:
            raise InputError(f"{self.name} is {self.type.name}, which the gguf package cannot decode. Upgrade that.")
        stored = self.data.read(rows)
        if not self.is_quantized:
            return widen(stored.view(DTYPES[self.type.name]))
        with np.errstate(all="ignore"):
            return gguf.dequantize(stored, self.type)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, GGUFValue]
    """Strings are bytes, since a token need not be UTF-8."""
    tensors: dict[str, GgufTensor]
    shards: tuple[Path, ...]
    """Its files, of which `path` is the first."""

    def text(self, key: str) -> str | None:
        value = self.metadata[key].value if key in self.metadata else None
        return value.decode(errors="replace") if isinstance(value, bytes) else None

    @property
    def nbytes(self) -> int:
        return sum(each.stat().st_size for each in self.shards)

    @property
    def undecodable(self) -> list[str]:
        """The names of its types that the gguf package cannot decode."""
        return sorted({each.type.name for each in self.tensors.values() if not each.is_decodable})


def read_gguf(path: Path) -> GgufFile:
    """The metadata and the places of the tensors, from all shards. Raises InputError unless the files hold them all."""
    file = _read_one(first_file(path))
    if (count := file.metadata[_SHARDS].value if _SHARDS in file.metadata else 0) not in (0, 1):
        if (
            type(count) is not int
            or not 0 < count <= limits.TENSORS
            or (whole := without_shard(file.path)) == file.path
        ):
            raise InputError(f"{path} is one part of a split model, but is not named like NAME-00001-of-00002.gguf.")
        paths = tuple(shard_of(whole, number + 1, count) for number in range(count))
        if missing := [each.name for each in paths if not each.is_file()]:
            raise InputError(f"{path} is one of {count} shards, and {listing(missing)} is missing. Download all.")
        shards = list(map(_read_one, paths))
        tensors = {name: each for shard in shards for name, each in shard.tensors.items()}
        if (stated := shards[0].metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)) and stated.value != len(
            tensors
        ):
            raise InputError(
                f"The shards of {whole} hold {len(tensors)} of its {stated.value} tensors. Download them again."
            )
        file = GgufFile(paths[0], shards[0].metadata, tensors, paths)
    if not file.tensors:
        raise InputError(f"{path} holds no tensors.")
    return file


def _read_one(path: Path) -> GgufFile:
    stamp = Stamp.of(path)
    with reading(path), path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file: it does not begin with GGUF. Download it again.")
        size = os.fstat(file.fileno()).st_size
        with mmap.mmap(file.fileno(), min(size, limits.HEADER_BYTES), access=mmap.ACCESS_READ) as content:
            try:
                metadata, tensors = _Header(content).parse(stamp, size)
            except (ValueError, KeyError, struct.error) as error:
                cause = "it ends too early" if isinstance(error, struct.error) else error
                raise InputError(f"{path} has a damaged header ({cause}). Download or write it again.") from error
    if size < (end := max((each.data.offset + each.data.nbytes for each in tensors.values()), default=0)):
        raise InputError(f"{path} is truncated: it has {size:,} bytes and needs {end:,}. Download or copy it again.")
    return GgufFile(path, metadata, tensors, (path,))


class _Header:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self._position = content, len(b"GGUF")

    def parse(self, stamp: Stamp, size: int) -> tuple[dict[str, GGUFValue], dict[str, GgufTensor]]:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, and ptq reads little-endian files of version 2 or 3")
        if max(tensor_count, key_count) > limits.TENSORS:
            raise ValueError(f"it counts {tensor_count:,} tensors and {key_count:,} keys")
        metadata = {self._string().decode(): self._value() for _ in range(key_count)}
        entries = {self._string().decode(): self._entry() for _ in range(tensor_count)}
        if (len(metadata), len(entries)) != (key_count, tensor_count):
            raise ValueError("a name appears twice")
        stated = metadata.get("general.alignment")
        alignment = stated.value if stated else gguf.GGUF_DEFAULT_ALIGNMENT
        if type(alignment) is not int or alignment.bit_count() != 1:
            raise ValueError("its alignment is no power of two")
        start, expected, tensors = self._position + -self._position % alignment, 0, {}
        ends = [*(offset for *_, offset in entries.values()), size - start][1:]
        for (name, (shape, kind, offset)), end in zip(entries.items(), ends, strict=True):
            if isinstance(kind, NewerType):  # it has all that lies before the next tensor
                weights, rows = 1, (1, max(end - offset, 1))
            else:
                weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
                rows = math.prod(shape[:-1]), shape[-1] // weights * nbytes
            if shape[-1] % weights or 0 in shape or offset != expected:
                raise ValueError(f"{name!r} is not in its place, or cannot be {kind.name} {list(shape)}")
            data = StoredTensor("U8", rows, name, stamp.path, start + offset, stamp=stamp)
            tensors[name], expected = (
                GgufTensor(name, shape, kind, data),
                offset + data.nbytes + -data.nbytes % alignment,
            )
        return metadata, tensors

    def _entry(self) -> tuple[tuple[int, ...], Type | NewerType, int]:
        if not 1 <= (axes := self._numbers("I")[0]) <= _MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        *shape, kind, offset = self._numbers(f"{axes}QIQ")
        return tuple(shape[::-1]), Type(kind) if kind in gguf.GGML_QUANT_SIZES else NewerType(f"type {kind}"), offset

    def _value(self) -> GGUFValue:
        if (kind := ValueType(self._numbers("I")[0])) != ValueType.ARRAY:
            return GGUFValue(self._items(kind, 1)[0], kind)
        inner, count = self._numbers("IQ")
        return GGUFValue(self._items(ValueType(inner), count), kind, ValueType(inner))

    def _items(self, kind: ValueType, count: int) -> list[Any]:
        if kind == ValueType.ARRAY:
            raise ValueError("it nests arrays, which llama.cpp does not read")
        if kind == ValueType.STRING:
            return [self._string() for _ in range(count)]
        return list(self._numbers(f"{count}{_LETTERS[kind]}"))

    def _string(self) -> bytes:
        return bytes(self._numbers(f"{self._numbers('Q')[0]}s")[0])

    def _numbers(self, letters: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{letters}", self._content, self._position)
        self._position += struct.calcsize(f"<{letters}")
        return values
