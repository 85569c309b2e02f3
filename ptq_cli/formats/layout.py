"""The tensors that hold a quantized weight on disk: compressed-tensors' layout, and what ptq adds to it.

Keys are suffixes of the weight's name: "_scale" beside "fc.weight" is stored as "fc.weight_scale".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import Array, to_numpy
from ptq_cli.base.dtypes import DTYPES, narrow, widen
from ptq_cli.formats.codes import decode, encode, pack, packed_bytes, unpack
from ptq_cli.formats.elements import E4M3, IntFormat
from ptq_cli.formats.nearest import nearest
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.schemes import TENSOR, Scheme
from ptq_cli.formats.storable import CodedScales

_WORD_BYTES = 4
_E8M0_BIAS = 127


@dataclass(frozen=True)
class Slot:
    """The dtype and shape of one stored tensor."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class WeightLayout:
    """`shape` is [outputs, inputs]. Unless `packed`, a code takes a byte."""

    scheme: Scheme
    shape: tuple[int, int]
    scale_dtype: str
    packed: bool

    def slots(self) -> dict[str, Slot]:
        return self._code_slots() | self._scale_slots() | self._zero_point_slots()

    @property
    def bits(self) -> int:
        """Of the codes, scales and zero points together."""
        return 8 * sum(slot.nbytes for suffix, slot in self.slots().items() if suffix != "_shape")

    @property
    def code_suffix(self) -> str:
        return "_packed" if self.packed else ""

    def store_codes(self, codes: Array) -> np.ndarray:
        """Of any rows."""
        element = self.scheme.element
        integer = isinstance(element, IntFormat)
        if self.packed:
            codes = pack(codes, element.bits, _WORD_BYTES if integer else 1)
        elif integer:
            codes = codes - (1 << (element.bits - 1))
        return np.ascontiguousarray(to_numpy(codes)).view(DTYPES[self._code_slots()[self.code_suffix].dtype])

    def store_scales(self, scales: Scales) -> dict[str, np.ndarray]:
        """Every tensor but the codes."""
        parts = self._store_scales(scales) | {"_shape": np.array(self.shape, np.int64)}
        if scales.zero_points is not None:
            parts["_zero_point"] = self._store_zero_points(to_numpy(scales.zero_points))
        return {
            suffix: np.ascontiguousarray(parts[suffix]).view(DTYPES[slot.dtype]).reshape(slot.shape)
            for suffix, slot in self.slots().items()
            if suffix != self.code_suffix
        }

    def restore(self, read: Callable[[str], np.ndarray]) -> Quantized:
        return Quantized(self.scheme, self.restore_codes(read(self.code_suffix)), self.restore_scales(read))

    def restore_codes(self, stored: np.ndarray) -> np.ndarray:
        """Of any rows."""
        element = self.scheme.element
        if self.packed:
            return unpack(stored, element.bits, self.shape[1])
        return np.asarray(encode(stored, element)) if isinstance(element, IntFormat) else stored.view(np.uint8)

    def restore_scales(self, read: Callable[[str], np.ndarray]) -> Scales:
        blocks = self.scheme.block.count(self.shape)
        outer = None
        if self.scheme.scale_storage == "e8m0":
            values = np.ldexp(np.float32(1), read("_scale").astype(np.int32) - _E8M0_BIAS)
        elif self.scheme.scale_storage == "fp8":
            outer = read("_global_scale")
            values = decode(read("_scale").view(np.uint8), E4M3) / outer
        elif self.scheme.scale_storage == "coded":
            outer = read("_scale_max")
            values = self._restore_coded_scales(outer, _unpack_down(read("_scale_packed"), self._code_bits, blocks[0]))
        else:
            values = widen(read("_scale"))
        zero_points = None
        if self._packs_zero_points:
            element = self.scheme.element
            zero_points = decode(_unpack_down(read("_zero_point"), element.bits, blocks[0]), element)
        elif self.scheme.zero_points != "none":
            zero_points = widen(read("_zero_point")).reshape(blocks)
        return Scales(values.reshape(blocks), zero_points, outer)

    def _code_slots(self) -> dict[str, Slot]:
        element, (rows, columns) = self.scheme.element, self.shape
        if not isinstance(element, IntFormat):
            if self.packed:
                return {"_packed": Slot("U8", (rows, packed_bytes(columns, element.bits, 1)))}
            return {"": Slot(f"F8_{element.name.upper()}", self.shape)}
        if self.packed:
            return {"_packed": Slot("I32", (rows, _words(columns, element.bits))), "_shape": Slot("I64", (2,))}
        return {"": Slot("I8", self.shape)}

    @property
    def _per_block(self) -> tuple[int, ...]:
        return (1,) if self.scheme.block == TENSOR else self.scheme.block.count(self.shape)

    def _scale_slots(self) -> dict[str, Slot]:
        if self.scheme.scale_storage == "e8m0":
            return {"_scale": Slot("U8", self._per_block)}
        if self.scheme.scale_storage == "fp8":
            return {"_scale": Slot("F8_E4M3", self._per_block), "_global_scale": Slot("F32", (1,))}
        if self.scheme.scale_storage == "coded":
            down, across = self._per_block
            packed = Slot("I32", (_words(down, self._code_bits), across))
            return {"_scale_packed": packed, "_scale_max": Slot("F32", (across,))}
        return {"_scale": Slot(self.scale_dtype, self._per_block)}

    def _store_scales(self, scales: Scales) -> dict[str, np.ndarray]:
        values = to_numpy(scales.values)
        if self.scheme.scale_storage == "e8m0":
            return {"_scale": e8m0_bytes(values)}
        if self.scheme.scale_storage == "fp8":
            divisor = to_numpy(scales.outer)
            return {"_scale": encode(nearest(values * divisor, E4M3), E4M3), "_global_scale": divisor}
        if self.scheme.scale_storage == "coded":
            return self._store_coded_scales(to_numpy(scales.outer), values)
        return {"_scale": narrow(values, self.scale_dtype)}

    @property
    def _code_bits(self) -> int:
        """Of a coded scale: its code less one, under a sign bit if scales are signed."""
        return self.scheme.scale_bits + self.scheme.signed_scales

    def _coded_table(self, maxima: np.ndarray) -> np.ndarray:
        bits = self.scheme.scale_bits
        codes = np.tile(np.arange(1, 1 + (1 << bits), dtype=np.float32), (len(maxima), 1))
        return np.asarray(CodedScales(maxima, bits, self.scale_dtype).values(codes))

    def _store_coded_scales(self, maxima: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
        columns = zip(self._coded_table(maxima), np.abs(values).T, strict=True)
        codes = np.stack([np.searchsorted(table, column) for table, column in columns], axis=1)
        codes = (codes | ((values < 0).astype(np.uint8) << self.scheme.scale_bits)).astype(np.uint8)
        if not np.array_equal(self._restore_coded_scales(maxima, codes), values):
            raise AssertionError("a scale has no code")
        return {"_scale_packed": _pack_down(codes, self._code_bits), "_scale_max": maxima}

    def _restore_coded_scales(self, maxima: np.ndarray, codes: np.ndarray) -> np.ndarray:
        signs, indices = np.divmod(codes.astype(np.int32), 1 << self.scheme.scale_bits)
        magnitudes = self._coded_table(maxima)[np.arange(len(maxima)), indices]
        return np.where(signs, -magnitudes, magnitudes)

    @property
    def _packs_zero_points(self) -> bool:
        return self.packed and self.scheme.zero_points == "integer" and self.scheme.block.rows == 1

    def _zero_point_slots(self) -> dict[str, Slot]:
        if self.scheme.zero_points == "none":
            return {}
        if self.scheme.zero_points == "real":
            return {"_zero_point": Slot(self.scale_dtype, self._per_block)}
        if not self._packs_zero_points:
            return {"_zero_point": Slot("I8", self._per_block)}
        down, across = self.scheme.block.count(self.shape)
        return {"_zero_point": Slot("I32", (_words(down, self.scheme.element.bits), across))}

    def _store_zero_points(self, zero_points: np.ndarray) -> np.ndarray:
        if self.scheme.zero_points == "real":
            return narrow(zero_points, self.scale_dtype)
        if not self._packs_zero_points:
            return zero_points.astype(np.int8)
        return _pack_down(encode(zero_points, self.scheme.element), self.scheme.element.bits)


def e8m0_bytes(powers_of_two: np.ndarray) -> np.ndarray:
    return np.asarray(np.frexp(powers_of_two)[1] - 1 + _E8M0_BIAS, np.uint8)


def _words(count: int, bits: int) -> int:
    return packed_bytes(count, bits, _WORD_BYTES) // _WORD_BYTES


def _pack_down(codes: np.ndarray, bits: int) -> np.ndarray:
    """One bit stream per column, running down the output axis."""
    return np.asarray(pack(codes.T, bits, _WORD_BYTES).view(np.int32).T)


def _unpack_down(words: np.ndarray, bits: int, rows: int) -> np.ndarray:
    return unpack(words.T, bits, rows).T


def as_matrix(weight: np.ndarray, output_axis: int) -> np.ndarray:
    """A linear or convolution weight as [outputs, everything else]."""
    return np.ascontiguousarray(np.moveaxis(weight, output_axis, 0)).reshape(weight.shape[output_axis], -1)


def from_matrix(matrix: np.ndarray, shape: tuple[int, ...], output_axis: int) -> np.ndarray:
    others = shape[:output_axis] + shape[output_axis + 1 :]
    return np.ascontiguousarray(np.moveaxis(matrix.reshape(-1, *others), 0, output_axis))
