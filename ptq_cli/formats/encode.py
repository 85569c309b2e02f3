"""Rounding each weight to the nearest code, and measuring what that loses."""

from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import Array, as_float32, like, namespace, to_numpy
from ptq_cli.base.errors import InputError
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.quantized import Quantized, Scales, row_slices, slice_size, spread
from ptq_cli.formats.schemes import Scheme

# Outside this span of sums, float32 squares may have underflowed or overflowed.
_SAFE_SUMS = (1e-20, 1e30)


@dataclass(frozen=True)
class SquaredErrors:
    """Sums of squares for each output channel, and the number of weights beyond the grid's reach."""

    signal: np.ndarray
    noise: np.ndarray
    clipped: int

    @classmethod
    def joined(cls, parts: "list[SquaredErrors]") -> "SquaredErrors":
        signal, noise = np.concatenate([part.signal for part in parts]), np.concatenate([part.noise for part in parts])
        return cls(signal, noise, sum(part.clipped for part in parts))


def round_to_nearest(
    matrix: Array, scales: Scales, scheme: Scheme, limit: float, chosen: Array | None = None
) -> tuple[Quantized, SquaredErrors]:
    """A matrix's codes under `scales`, and their errors. No weight dequantizes to a magnitude beyond `limit`.

    Where the levels are already `chosen`, those are stored, and the loss is still against `matrix`.
    """
    xp, element = namespace(matrix), scheme.element
    codes = xp.empty(matrix.shape, dtype=xp.uint8, device=matrix.device)
    may_overflow = float(xp.max(xp.abs(scales.values))) * (element.highest - element.lowest) > limit
    signal, noise, clipped = [], [], 0
    for rows in row_slices(matrix.shape, slice_size(matrix)):
        steps, zero_points = spread(scales, scheme, matrix.shape, rows)
        weights = as_float32(matrix[rows])
        ratios = weights.reshape(*steps.shape[:2], -1) / steps
        if zero_points is not None:
            ratios += zero_points
        clipped += _count_clipped(ratios, element)
        if chosen is not None:
            ratios = chosen[rows].reshape(ratios.shape) + (0 if zero_points is None else zero_points)
        levels = element.nearest(ratios)
        levels = _within(limit, levels, steps, zero_points, element) if may_overflow else levels
        codes[rows] = element.encode(levels).reshape(weights.shape)
        errors = _restored(levels, steps, zero_points).reshape(weights.shape)
        errors -= weights
        signal.append(row_energy(weights))
        noise.append(row_energy(errors))
    return Quantized(scheme, codes, scales), SquaredErrors(np.concatenate(signal), np.concatenate(noise), clipped)


def row_energy(rows: Array) -> np.ndarray:
    """The sum of squares of each float32 row, in float64."""
    xp = namespace(rows)
    sums = to_numpy(xp.vecdot(rows, rows))
    if not _SAFE_SUMS[0] < sums.min() <= sums.max() < _SAFE_SUMS[1]:
        sums = to_numpy(xp.sum(xp.astype(rows, xp.float64) ** 2, axis=1))
    return sums.astype(np.float64)


def _within(limit: float, levels: Array, steps: Array, zero_points: Array | None, element: ElementFormat) -> Array:
    """The levels, with each one that dequantizes beyond `limit` moved to the nearest that does not."""
    xp, table = namespace(levels), like(np.unique(element.levels[np.isfinite(element.levels)]), levels)
    for _ in table:
        restored = _restored(levels, steps, zero_points)
        if not xp.any(beyond := xp.abs(restored) > limit):
            return levels
        places = xp.searchsorted(table, levels) + xp.where((restored > 0) == (steps > 0), -1, 1)
        levels = xp.where(beyond, table[places.clip(0, len(table) - 1)], levels)
    raise InputError(f"Some weights have no code that stays below {limit:g}. Save the model in float32.")


def _restored(levels: Array, steps: Array, zero_points: Array | None) -> Array:
    return (levels if zero_points is None else levels - zero_points) * steps


def _count_clipped(ratios: Array, element: ElementFormat) -> int:
    """Weights more than half a step beyond the ends of the grid."""
    xp = namespace(ratios)
    margin = element.last_step / 2
    above, below = ratios > element.highest + margin, ratios < element.lowest - margin
    return int(xp.count_nonzero(above)) + int(xp.count_nonzero(below))
