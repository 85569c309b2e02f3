"""The bits of an IQ1 to IQ3 block: a factor, each group's scale, each vector's number, and signs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ptq_cli.formats.elements import CodebookFormat

Field = Literal["factor", "scale", "vector", "signs"]
Bit = tuple[Field, int, int]
"""A field, one of its values, and a bit of that."""

SIZE = 256
_STARTS: dict[Field, int] = {"factor": 0, "scale": 1, "signs": 17, "vector": 49}
_SHIFT_BIT = 11  # of an IQ1 vector's number in `CodebookFormat.grid`


@dataclass(frozen=True)
class CodebookBlock:
    element: CodebookFormat
    group: int
    bits: tuple[Bit, ...]
    """From the lowest bit of the first byte on."""

    def pack(self, codes: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """[blocks, bytes] from `codes` [blocks, 256] and `terms` [blocks, 1 + groups]."""
        fields = np.zeros((len(codes), self._field_count), np.uint16)
        fields[:, 0] = terms[:, 0].astype("<f2").view("<u2")
        fields[:, 1 : terms.shape[1]] = terms[:, 1:] // 2
        is_negative = self.element.levels[codes] < 0
        fields[:, _STARTS["signs"] : _STARTS["vector"]] = np.packbits(is_negative, axis=1, bitorder="little")
        fields[:, _STARTS["vector"] :] = self._numbers[self._keys(codes)].reshape(len(codes), -1)
        places, shifts = self._places
        blocks = np.packbits((fields[:, places] >> shifts & 1).astype(np.uint8), axis=1, bitorder="little")
        if not np.array_equal(self._codes_of(self._fields_in(blocks)), codes):
            raise AssertionError(f"a run of codes is no vector of {self.element.type_name}")
        return blocks

    def codes_in(self, blocks: np.ndarray) -> np.ndarray:
        return self._codes_of(self._fields_in(blocks))

    def terms_in(self, blocks: np.ndarray) -> np.ndarray:
        fields = self._fields_in(blocks)
        factors = np.ascontiguousarray(fields[:, :1]).view("<f2")
        return np.concatenate([factors, 2 * fields[:, 1 : 1 + SIZE // self.group] + 1], axis=1, dtype=np.float32)

    def _fields_in(self, blocks: np.ndarray) -> np.ndarray:
        places, shifts = self._places
        bits, fields = (
            np.unpackbits(blocks, axis=1, bitorder="little"),
            np.zeros((self._field_count, len(blocks)), "u2"),
        )
        for shift in range(16):
            fields[places[shifts == shift]] |= bits.T[shifts == shift].astype(np.uint16) << shift
        return fields.T

    def _codes_of(self, fields: np.ndarray) -> np.ndarray:
        element, numbers = self.element, fields[:, _STARTS["vector"] :]
        if element.shifts_by_group:
            count = self.group // element.grid.shape[1]
            numbers = numbers | (numbers[:, ::count] & 1 << _SHIFT_BIT).repeat(count, axis=1)
        codes: np.ndarray = self._grid_codes[numbers].reshape(len(fields), SIZE)
        if element.signs == "in vectors":
            return codes
        signs = fields[:, _STARTS["signs"] : _STARTS["vector"]].astype(np.uint8)
        if element.signs == "even":
            signs |= np.bitwise_count(signs) << 7
        return np.where(np.unpackbits(signs, axis=1, bitorder="little"), len(element.levels) - 1 - codes, codes)

    def _keys(self, codes: np.ndarray) -> np.ndarray:
        """A different number for each run of codes, apart from signs that are stored on their own."""
        count, length = len(self.element.levels), self.element.grid.shape[1]
        if self.element.signs != "in vectors":
            codes, count = np.minimum(codes, count - 1 - codes), count // 2
        return np.asarray(codes.reshape(-1, length).astype("f4") @ (count ** np.arange(length)).astype("f4"), np.int32)

    @cached_property
    def _grid_codes(self) -> np.ndarray:
        return np.asarray(self.element.encode(self.element.grid))

    @cached_property
    def _numbers(self) -> np.ndarray:
        numbers = np.zeros(len(self.element.levels) ** self.element.grid.shape[1], np.uint16)
        numbers[self._keys(self._grid_codes)] = np.arange(len(self._grid_codes))
        return numbers

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        fields, values, bits = zip(*self.bits, strict=True)
        return np.add([_STARTS[each] for each in fields], values), np.array(bits, np.uint16)

    @property
    def _field_count(self) -> int:
        return int(_STARTS["vector"] + SIZE // self.element.grid.shape[1])


def _of(field: Field, values: Iterable[int], width: int, low: int = 0) -> list[Bit]:
    return [(field, value, bit) for value in values for bit in range(low, low + width)]


def _joined(parts: Iterable[list[Bit]]) -> list[Bit]:
    return [bit for part in parts for bit in part]


def _four(number: int) -> range:
    return range(4 * number, 4 * number + 4)


def _signs_and_scale(group: int) -> list[Bit]:
    return _of("signs", _four(group), 7) + _of("scale", [group], 4)


_FACTOR, _LOW_BYTES, _SIGNS = _of("factor", [0], 16), _of("vector", range(32), 8), _of("signs", range(32), 8)
LAYOUTS: dict[str, list[Bit]] = {
    "IQ1_S": _FACTOR
    + _LOW_BYTES
    + _joined(
        _of("vector", _four(n), 3, 8) + _of("scale", [n], 3) + _of("vector", [4 * n], 1, _SHIFT_BIT) for n in range(8)
    ),
    "IQ1_M": _LOW_BYTES
    + _of("vector", range(32), 4, 8)
    + _joined(_of("scale", _four(n), 3) + _of("factor", [0], 4, 4 * n) for n in range(4)),
    "IQ2_XXS": _FACTOR + _joined(_of("vector", _four(n), 8) + _signs_and_scale(n) for n in range(8)),
    "IQ2_XS": _FACTOR
    + _joined(_of("vector", [n], 9) + _of("signs", [n], 7) for n in range(32))
    + _of("scale", range(16), 4),
    "IQ2_S": _FACTOR + _LOW_BYTES + _SIGNS + _of("vector", range(32), 2, 8) + _of("scale", range(16), 4),
    "IQ3_XXS": _FACTOR + _of("vector", range(64), 8) + _joined(map(_signs_and_scale, range(8))),
    "IQ3_S": _FACTOR
    + _of("vector", range(64), 8)
    + _of("vector", range(64), 1, 8)
    + _SIGNS
    + _of("scale", range(8), 4),
}
