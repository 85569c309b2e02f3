"""The blocks of weights that a scale strategy is given, and the choices that it may return."""

import math
from dataclasses import dataclass
from typing import Annotated, Self, TypeAlias

from pydantic import Field

from ptq_cli.base import limits
from ptq_cli.base.arrays import Array, namespace, row_ranges
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.scales.grid import Grid

# One entry per block, as [B, 1]: a threshold for magnitudes, a range (low, high), or finished scales.
Choice: TypeAlias = Array | tuple[Array, Array] | Scales

# Options that several strategies take.
Norm = Annotated[float, Field(gt=0, le=16)]
Candidates = Annotated[int, Field(ge=1, le=limits.SEARCH_CANDIDATES)]
Factor = Annotated[float, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class Blocks:
    """Float32 `values` [B, n], one row for each scale. `low` and `high` are [B, 1] and include zero."""

    values: Array
    low: Array
    high: Array
    grid: Grid
    backend: Backend
    importance: Array | None = None
    channels: int = 1
    """The output channels that one block spans."""
    is_guess: bool = False
    """Whether `importance` comes from the weights, and not from data."""

    @classmethod
    def of(
        cls, values: Array, grid: Grid, backend: Backend, importance: Array | None = None, channels: int = 1
    ) -> Self:
        low, high = row_ranges(values)
        return cls(values, low.clip(None, 0)[:, None], high.clip(0, None)[:, None], grid, backend, importance, channels)

    @property
    def is_measured(self) -> bool:
        """Only an importance from data is worth a wider search."""
        return self.importance is not None and not self.is_guess

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def peak(self) -> Array:
        return namespace(self.low).maximum(self.high, -self.low)

    def min_max(self) -> Scales:
        return self.grid.fit(self.low, self.high)

    def unrounded(self, thresholds: Array) -> tuple[Array, Array]:
        """The scales for thresholds [B, C], before they are made storable, and the low ends of their ranges."""
        if not self.grid.is_asymmetric:
            return self.grid.reaching(thresholds), self.low
        xp = namespace(thresholds)
        low = xp.maximum(self.low, -abs(thresholds))
        return self.grid.covering(low, xp.minimum(self.high, abs(thresholds))), low

    def errors(self, candidates: Scales, norm: float, unit: float | None = None) -> Array:
        """The error [B, C] of each candidate, by default in a unit that holds for these blocks only."""
        unit = unit or max(float(self.high.max()), -float(self.low.min())) / 2**self.grid.element.bits
        return self.backend.quantize_error(
            self.values,
            candidates.values,
            self.grid.element,
            zero_points=candidates.zero_points,
            importance=self.importance,
            norm=norm,
            unit=max(unit, 2.0**-108),
        )

    def best(self, candidates: Scales, norm: float) -> Scales:
        return least(candidates, self.errors(candidates, norm))


def least(candidates: Scales, errors: Array) -> Scales:
    """Each block's candidate of least error."""
    flat = least_positions(errors)
    return candidates.map(lambda array: array.reshape(-1)[flat][:, None])


def least_positions(errors: Array) -> Array:
    """Where each row's least error is in the flattened array: the first of equals, and never a NaN."""
    xp = namespace(errors)
    if xp.isnan(xp.max(errors)):
        errors = xp.where(xp.isnan(errors), math.inf, errors)
    rows, columns = errors.shape
    return xp.argmin(errors, axis=1) + xp.arange(0, rows * columns, columns, device=errors.device)
