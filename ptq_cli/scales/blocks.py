"""What a strategy is given, and what it may answer."""

import math
from dataclasses import dataclass
from typing import Self, TypeAlias

from ptq_cli.arrays import Array, namespace, row_ranges
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.scales.grid import Grid

# One entry per block, as [B, 1]: a range (low, high), or finished scales.
Choice: TypeAlias = tuple[Array, Array] | Scales


@dataclass(frozen=True)
class Blocks:
    """Float32 `values` [B, n], one row for each scale. `low` and `high` are [B, 1] and include zero."""

    values: Array
    low: Array
    high: Array
    grid: Grid
    backend: Backend
    importance: Array | None = None

    @classmethod
    def of(cls, values: Array, grid: Grid, backend: Backend, importance: Array | None = None) -> Self:
        low, high = row_ranges(values)
        return cls(values, low.clip(None, 0)[:, None], high.clip(0, None)[:, None], grid, backend, importance)

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def min_max(self) -> Scales:
        return self.grid.fit(self.low, self.high)

    def errors(self, candidates: Scales, norm: float) -> Array:
        """The error [B, C] of each candidate, in a unit that holds for these blocks only."""
        xp = namespace(self.values)
        peak = max(float(xp.max(self.high)), -float(xp.min(self.low)), 2.0**-100)
        return self.backend.quantize_error(
            self.values,
            candidates.values,
            self.grid.element,
            zero_points=candidates.zero_points,
            importance=self.importance,
            norm=norm,
            unit=peak / 2**self.grid.element.bits,
        )

    def best(self, candidates: Scales, norm: float) -> Scales:
        return least(candidates, self.errors(candidates, norm))


def least(candidates: Scales, errors: Array) -> Scales:
    """Each block's candidate of least error: the first of equals, and never one whose error is NaN."""
    xp = namespace(errors)
    if xp.isnan(xp.max(errors)):
        errors = xp.where(xp.isnan(errors), math.inf, errors)
    rows, columns = errors.shape
    flat = xp.argmin(errors, axis=1) + xp.arange(0, rows * columns, columns, device=errors.device)
    return candidates.map(lambda array: array.reshape(-1)[flat][:, None])
