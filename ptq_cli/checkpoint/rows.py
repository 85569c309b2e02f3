"""Reading a tensor under its edits, whole or a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import Array, as_float32, namespace
from ptq_cli.base.dtypes import widen
from ptq_cli.checkpoint.edits import Edit
from ptq_cli.checkpoint.finite import read_finite
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.quantized import row_slices

SLICE = 1 << 22
"""The values that are handled at once. It is fixed, so that no limit on memory changes a result."""


@dataclass(frozen=True)
class LazyRows:
    """Stands in for a matrix wherever only runs of its rows are taken."""

    shape: tuple[int, int]
    device: str
    read: Callable[[slice], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


def read_edited(tensor: StoredTensor, edits: Sequence[Edit], rows: slice | None = None) -> np.ndarray:
    values = read_finite(tensor, rows)
    for edit in edits:
        values = edit.apply(widen(values))
    return values


def is_worth_slicing(tensor: StoredTensor, edits: Sequence[Edit]) -> bool:
    return tensor.size > SLICE and tensor.is_row_major and all(edit.axis > 0 for edit in edits)


def edited_slices(tensor: StoredTensor, edits: Sequence[Edit]) -> Iterator[np.ndarray]:
    if not is_worth_slicing(tensor, edits):
        yield read_edited(tensor, edits)
        return
    for rows in row_slices((tensor.shape[0], tensor.size // tensor.shape[0]), SLICE):
        yield read_edited(tensor, edits, rows)


def stacked(matrices: list[Array]) -> Array:
    """Layers that share a scale, as one matrix. Their widths differ only where that scale is the only one."""
    if len(matrices) == 1:
        return matrices[0]
    width = math.gcd(*(matrix.shape[1] for matrix in matrices))
    heights = [matrix.shape[0] * matrix.shape[1] // width for matrix in matrices]

    def read(rows: slice) -> Array:
        parts, start = [], 0
        for matrix, height in zip(matrices, heights, strict=True):
            ratio = matrix.shape[1] // width
            if (first := max(rows.start - start, 0)) < (last := min(rows.stop - start, height)):
                own = as_float32(matrix[first // ratio : -(-last // ratio)]).reshape(-1, width)
                parts.append(own[first % ratio :][: last - first])
            start += height
        return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)

    return LazyRows((sum(heights), width), str(matrices[0].device), read)
