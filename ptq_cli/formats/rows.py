"""Matrices that are read a few rows at a time, so that memory does not follow their size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ptq_cli.base.arrays import Array, as_float32, namespace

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


def stacked(matrices: list[Array]) -> Array:
    """Joins matrices that share a scale into one. Their widths may differ only under a per-tensor scale."""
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
