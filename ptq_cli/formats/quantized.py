"""A quantized matrix in memory, and the arithmetic that turns it back into floats."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.base.dtypes import DTYPES, narrow
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.schemes import Scheme

# On a CPU, slices of about this many values stay in cache from one pass to the next.
_CPU_SLICE = 1 << 18
GPU_SLICE = 1 << 24
"""Enough to keep a large GPU busy. A search takes up to 60 bytes for each value, which a small one has room for."""


@dataclass(frozen=True)
class Scales:
    """One float32 scale, and perhaps a zero point, per block: weight = (code - zero point) * scale.

    `outer` is the second level where the scales are themselves quantized: NVFP4's global divisor,
    or the maximum of each column of coded scales. `values` already includes it.

    `terms` are what a GGUF block holds, from which the rest follows. They are [rows, blocks, kinds, 1 + groups]: for
    the scales, and then any offsets, the block's factor and each group's multiplier.
    """

    values: Array
    zero_points: Array | None = None
    outer: Array | None = None
    terms: Array | None = None

    @classmethod
    def of_terms(cls, terms: Array, element: ElementFormat) -> "Scales":
        scales, *offsets = products_of(terms)
        return cls(scales, offsets[0] / scales + element.lowest if offsets else None, None, terms)

    def map(self, function: Callable[[Array], Array]) -> "Scales":
        """New scales, with `function` applied to the values and to the zero points."""
        zero_points = None if self.zero_points is None else function(self.zero_points)
        return Scales(function(self.values), zero_points, self.outer)

    def take(self, rows: Array | slice) -> "Scales":
        return replace(self.map(lambda array: array[rows]), terms=None if self.terms is None else self.terms[rows])


def products_of(terms: Array) -> list[Array]:
    """The scales [rows, groups across] that `terms` stand for, and any offsets."""
    kinds = (terms[:, :, kind] for kind in range(terms.shape[2]))
    return [(each[..., :1] * each[..., 1:]).reshape(len(terms), -1) for each in kinds]


def converted(scales: Scales, function: Callable[[Array], Array]) -> Scales:
    """Moves every part of the scales to another library or device."""
    parts = scales.values, scales.zero_points, scales.outer, scales.terms
    return Scales(*(None if part is None else function(part) for part in parts))


def joined(parts: Sequence[Scales], axis: int) -> Scales:
    if len(parts) == 1:
        return parts[0]
    fields = zip(*((part.values, part.zero_points, part.terms) for part in parts), strict=True)
    xp = namespace(parts[0].values)
    values, zero_points, terms = (None if each[0] is None else xp.concat(each, axis=axis) for each in fields)
    return Scales(values, zero_points, None, terms)


@dataclass(frozen=True)
class Quantized:
    scheme: Scheme
    codes: Array
    scales: Scales

    def dequantize(self, dtype: str) -> np.ndarray:
        restored = np.empty(self.codes.shape, DTYPES[dtype])
        for rows in row_slices(self.codes.shape, _CPU_SLICE):
            scales, zero_points = spread(self.scales, self.scheme, self.codes.shape, rows)
            values = self.scheme.element.decode(self.codes[rows]).reshape(*scales.shape[:2], -1)
            if zero_points is None:
                values *= scales
            elif self.scales.terms is None:
                values = (values - zero_points) * scales
            else:  # in llama.cpp's order of operations, for its last bits
                values = (values - self.scheme.element.lowest) * scales
                values -= products_of(self.scales.terms[rows])[1][:, :, None]
            restored[rows] = narrow(values, dtype).reshape(len(values), -1)
        return restored


def slice_size(matrix: Array) -> int:
    return _CPU_SLICE if str(matrix.device) == "cpu" else GPU_SLICE


def row_slices(shape: tuple[int, int], size: int, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows that hold about `size` values, each starting at a multiple of `multiple`."""
    step = max(1, size // (shape[1] * multiple)) * multiple
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def spread(scales: Scales, scheme: Scheme, shape: tuple[int, int], rows: slice) -> tuple[Array, Array | None]:
    """The scales and zero points of some rows as [rows, groups, 1], to broadcast over each group."""
    height, width = scheme.block.size(shape)

    def for_rows(per_block: Array) -> Array:
        if height == 1:
            per_row = per_block[rows]
        else:
            per_row = per_block[like(np.arange(rows.start, rows.stop) // height, per_block)]
        if shape[1] % width:
            per_row = per_row[:, like(np.arange(shape[1]) // width, per_block)]
        return per_row[:, :, None]

    return for_rows(scales.values), None if scales.zero_points is None else for_rows(scales.zero_points)
