"""The tensors that hold a quantized weight on disk: compressed-tensors' layout, and what ptq adds to it.

Keys are suffixes of the weight's name: "_scale" beside "fc.weight" is stored as "fc.weight_scale".
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.dtypes import DTYPES, narrow, widen
from ptq_cli.formats.block_types import BlockType
from ptq_cli.formats.packing import Slot as Slot
from ptq_cli.formats.packing import pack, pack_columns, packed_columns_slot, unpack, unpack_columns, word_count
from ptq_cli.formats.quantized import Quantized, Scales, converted, row_slices, slice_size
from ptq_cli.formats.scale_formats.base import Read
from ptq_cli.formats.schemes import TENSOR, Scheme


@dataclass(frozen=True)
class WeightLayout:
    """How one matrix of `shape` [outputs, inputs] is stored. Unless `packed`, a code takes a byte."""

    scheme: Scheme
    shape: tuple[int, int]
    scale_dtype: str
    packed: bool

    def slots(self) -> dict[str, Slot]:
        scales = self.scheme.scales_of(self.scale_dtype).slots(self._per_block)
        return self._code_slots() | scales | self._zero_point_slots()

    @property
    def bits(self) -> int:
        """The stored size of the codes, scales and zero points together."""
        return 8 * sum(slot.nbytes for suffix, slot in self.slots().items() if suffix != "_shape")

    @property
    def code_suffix(self) -> str:
        return "_packed" if self.packed else ""

    @property
    def can_be_stored(self) -> bool:
        """Whether the element, the scales and the zero points go together, as they may not in a damaged manifest."""
        scheme, element = self.scheme, self.scheme.element
        fits_element = element.evenly_spaced or (scheme.zero_points == "none" and not element.narrow)
        fits_scales = scheme.scale_format.can_be_stored(scheme.block.rows)
        return fits_element and fits_scales and element.can_be_stored(self.packed)

    def store_codes(self, rows: Quantized) -> np.ndarray:
        """The stored form of the codes of some rows."""
        codes, element, dtype = rows.codes, self.scheme.element, DTYPES[self._code_slots()[self.code_suffix].dtype]
        if self.packed:
            codes = pack(codes, element.bits, dtype.itemsize)
        elif element.byte_offset:
            codes = codes - element.byte_offset
        return np.ascontiguousarray(to_numpy(codes)).view(dtype)

    def store_scales(self, scales: Scales) -> dict[str, np.ndarray]:
        """Every stored tensor but the codes, by suffix."""
        outer = None if scales.outer is None else to_numpy(scales.outer)
        parts = self.scheme.scales_of(self.scale_dtype, outer).store(to_numpy(scales.values))
        parts["_shape"] = np.array(self.shape, np.int64)
        if scales.zero_points is not None:
            parts["_zero_point"] = self._store_zero_points(to_numpy(scales.zero_points))
        return {
            suffix: np.ascontiguousarray(parts[suffix]).view(DTYPES[slot.dtype]).reshape(slot.shape)
            for suffix, slot in self.slots().items()
            if suffix != self.code_suffix
        }

    def restore(self, read: Read) -> Quantized:
        return Quantized(self.scheme, self.restore_codes(read(self.code_suffix)), self.restore_scales(read))

    def restore_codes(self, stored: np.ndarray) -> np.ndarray:
        """The uint8 codes of some stored rows."""
        element = self.scheme.element
        if self.packed:
            return unpack(stored, element.bits, self.shape[1])
        return stored.view(np.uint8) + element.byte_offset if element.byte_offset else stored.view(np.uint8)

    def restore_scales(self, read: Read) -> Scales:
        element, blocks = self.scheme.element, self.scheme.block.count(self.shape)
        values, outer = self.scheme.scales_of(self.scale_dtype).restore(read, blocks)
        zero_points = None
        if self._packs_zero_points:
            zero_points = element.decode(unpack_columns(read("_zero_point"), element.bits, blocks[0]))
        elif self.scheme.zero_points != "none":
            zero_points = widen(read("_zero_point")).reshape(blocks)
        return Scales(values.reshape(blocks), zero_points, outer)

    def _code_slots(self) -> dict[str, Slot]:
        element, (rows, columns) = self.scheme.element, self.shape
        if not self.packed:
            return {"": Slot(element.byte_dtype, self.shape)}
        word_bytes = DTYPES[element.word_dtype].itemsize
        codes = {"_packed": Slot(element.word_dtype, (rows, word_count(columns, element.bits, word_bytes)))}
        # Padding to a long word hides the number of columns.
        return codes | ({"_shape": Slot("I64", (2,))} if word_bytes > 1 else {})

    @property
    def _per_block(self) -> tuple[int, ...]:
        return (1,) if self.scheme.block == TENSOR else self.scheme.block.count(self.shape)

    @property
    def _packs_zero_points(self) -> bool:
        return self.packed and self.scheme.zero_points == "integer" and self.scheme.block.rows == 1

    def _zero_point_slots(self) -> dict[str, Slot]:
        if self.scheme.zero_points == "none":
            return {}
        if self._packs_zero_points:
            return {"_zero_point": packed_columns_slot(self._per_block, self.scheme.element.bits)}
        return {"_zero_point": Slot(self.scale_dtype if self.scheme.zero_points == "real" else "I8", self._per_block)}

    def _store_zero_points(self, zero_points: np.ndarray) -> np.ndarray:
        if self._packs_zero_points:
            return pack_columns(self.scheme.element.encode(zero_points), self.scheme.element.bits)
        is_real = self.scheme.zero_points == "real"
        return narrow(zero_points, self.scale_dtype) if is_real else zero_points.astype(np.int8)


class BlockLayout(WeightLayout):
    """A matrix of a GGUF type, as the rows of blocks that a GGUF file has. Scales are inside the blocks."""

    code_suffix = "_blocks"

    @property
    def kind(self) -> BlockType:
        assert self.scheme.block_type is not None
        return self.scheme.block_type

    @property
    def can_be_stored(self) -> bool:
        return self.shape[1] % self.kind.size == 0

    def slots(self) -> dict[str, Slot]:
        return {self.code_suffix: Slot("U8", (self.shape[0], self.shape[1] // self.kind.size * self.kind.nbytes))}

    def store_codes(self, rows: Quantized) -> np.ndarray:
        scales, codes = converted(rows.scales, to_numpy), to_numpy(rows.codes)
        terms = np.stack([scales.values, np.ones_like(scales.values)], -1) if scales.terms is None else scales.terms
        return np.concatenate([self.kind.pack(codes[each], terms[each]) for each in _in_cache(codes)])

    def store_scales(self, scales: Scales) -> dict[str, np.ndarray]:
        return {}

    def restore_codes(self, stored: np.ndarray) -> np.ndarray:
        return np.concatenate([self.kind.codes_in(stored[rows]) for rows in _in_cache(stored)])

    @np.errstate(all="ignore")  # other tools write scales of zero
    def restore_scales(self, read: Read) -> Scales:
        stored = read(self.code_suffix)
        terms = np.concatenate([self.kind.terms_in(stored[rows]) for rows in _in_cache(stored)])
        scales = Scales.of_terms(terms, self.scheme.element)
        return scales if self.scheme.has_terms else Scales(scales.values)


def weight_layout(scheme: Scheme, shape: tuple[int, int], scale_dtype: str, packed: bool) -> WeightLayout:
    return (BlockLayout if scheme.block_type else WeightLayout)(scheme, shape, scale_dtype, packed)


def _in_cache(matrix: np.ndarray) -> Iterator[slice]:
    return row_slices(matrix.shape, slice_size(matrix))


def as_matrix(weight: np.ndarray, output_axis: int) -> np.ndarray:
    """A linear or convolution weight as [outputs, everything else]."""
    return np.ascontiguousarray(np.moveaxis(weight, output_axis, 0)).reshape(weight.shape[output_axis], -1)


def from_matrix(matrix: np.ndarray, shape: tuple[int, ...], output_axis: int) -> np.ndarray:
    others = shape[:output_axis] + shape[output_axis + 1 :]
    return np.ascontiguousarray(np.moveaxis(matrix.reshape(-1, *others), 0, output_axis))
