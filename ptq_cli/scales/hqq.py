"""Half-quadratic quantization (Badri and Shaji, 2023): fitting the bulk of a block and forgiving its outliers."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from ptq_cli.base.arrays import Array, namespace, row_sums, sorted_rows
from ptq_cli.formats.quantized import Scales
from ptq_cli.scales.blocks import Blocks
from ptq_cli.scales.grid import Grid

# From the values less their outlying errors, their levels and the present scales to the next scales.
Update = Callable[[Grid, Array, Array, Scales], Scales]


def hqq(
    blocks: Blocks,
    *,
    optimize: Literal["scale", "zero_point", "both"] = "both",
    norm: Annotated[float, Field(gt=0, le=1)] = 0.7,
    beta: Annotated[float, Field(gt=0)] = 3.0,
    kappa: Annotated[float, Field(ge=1, le=2)] = 1.01,
    rounds: Annotated[int, Field(ge=1, le=1000)] = 20,
) -> Scales:
    """Alternates between shrinking the errors and refitting, while a block's absolute error falls."""
    xp, grid, best = namespace(blocks.values), blocks.grid, blocks.min_max()
    updates: list[Update] = []
    if optimize != "scale" and grid.is_asymmetric:
        updates.append(_refit_zero_point)
    if optimize != "zero_point":
        updates.append(_refit_scale)
    # Errors are measured in min-max steps, so that beta means the same for every block.
    unit = abs(best.values)
    for update in updates:
        rows = xp.arange(len(unit), device=unit.device)
        values, scales, least = blocks.values, best.take(rows), xp.full_like(unit, math.inf)
        for turn in range(rounds):
            levels = grid.levels(values, scales)
            errors = (values - levels * scales.values) / unit[rows]
            sizes = abs(errors)
            total = row_sums(sizes)
            gains = (total < least)[:, 0]
            if not xp.any(gains):
                break
            rows, values, levels, errors, sizes, least = (
                a[gains] for a in (rows, values, levels, errors, sizes, total)
            )
            scales = scales.take(gains)
            best.values[rows] = scales.values
            if best.zero_points is not None:
                best.zero_points[rows] = scales.zero_points
            outlying = _shrink(errors, sizes, norm, beta * kappa**turn)
            targets = values if outlying is None else values - outlying * unit[rows]
            scales = update(grid.for_rows(rows), targets, levels, scales)
    return best


def _shrink(errors: Array, sizes: Array, norm: float, beta: float) -> Array | None:
    """The proximal operator of the p-norm, or None where it leaves nothing of any error."""
    xp = namespace(errors)
    large = sizes > beta ** (-1 / (2 - norm))
    if not xp.any(large):
        return None
    shrunk, kept = xp.zeros_like(errors), sizes[large]
    shrunk[large] = xp.copysign(kept - kept ** (norm - 1) / beta, errors[large])
    return shrunk


def _refit_zero_point(grid: Grid, targets: Array, levels: Array, scales: Scales) -> Scales:
    offsets = row_sums(levels - targets / scales.values) / targets.shape[1]
    return Scales(scales.values, grid.store_zero_points(scales.zero_points + offsets))


def _refit_scale(grid: Grid, targets: Array, levels: Array, scales: Scales) -> Scales:
    """The lower median of target / level, over the entries where neither is zero."""
    xp = namespace(targets)
    usable = (targets != 0) & (levels != 0)
    ordered = sorted_rows(xp.where(usable, targets / levels, math.inf))
    middle = (xp.count_nonzero(usable, axis=1, keepdims=True) - 1).clip(0) // 2
    median = xp.take_along_axis(ordered, middle, axis=1)
    return Scales(grid.store(xp.where(xp.isfinite(median), median, scales.values), "nearest"), scales.zero_points)
