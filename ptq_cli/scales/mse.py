"""The search for the storable scale of least error."""

from functools import cache

import numpy as np

from ptq_cli.base.arrays import namespace
from ptq_cli.formats.quantized import Scales, joined
from ptq_cli.scales.blocks import Blocks, Candidates, Norm
from ptq_cli.scales.grid import Grid

_COARSE_SPACING = 1.025
_REFINEMENTS = 8


def mse(blocks: Blocks, *, norm: Norm = 3.0, candidates: Candidates = 32) -> Scales:
    """The scale with the least sum of |error|^norm. Min-max is a candidate, and wins ties."""
    start = blocks.min_max()
    if candidates == 1:
        return start
    if blocks.grid.is_asymmetric:
        return _search_both_ends(blocks, start, norm, candidates)
    grid = blocks.grid
    if (near := grid.neighbours(start.values)) is not None:
        return blocks.best(Scales(near), norm)
    best = start
    for factors in symmetric_rounds(grid, blocks.width, norm, candidates, blocks.is_measured):
        best = blocks.best(Scales(grid.multiples(best.values, factors)), norm)
    return best


def symmetric_rounds(grid: Grid, width: int, norm: float, candidates: int, is_measured: bool) -> list[np.ndarray]:
    """For each round of the search, the factors to try on the best scale so far, which is at first min-max's."""
    if candidates == 1:
        return []
    signs = [1.0, -1.0] if grid.signed else [1.0]
    factors = _factors(grid, width, norm, max(2, candidates // len(signs)))
    first = np.outer(signs, _with_smaller(factors) if is_measured else factors).ravel()
    spacing = _spacing(factors)
    return [first, _between(spacing)] if spacing > _COARSE_SPACING else [first]


def _search_both_ends(blocks: Blocks, start: Scales, norm: float, candidates: int) -> Scales:
    """Tries each scale with the grid at the range's low end, its middle and its high end, then refines."""
    grid, factors = blocks.grid, _factors(blocks.grid, blocks.width, norm, max(2, candidates // 3))
    scales = grid.multiples(start.values, factors if blocks.importance is None else _with_smaller(factors))
    at_low = grid.element.lowest - blocks.low / scales
    at_high = grid.element.highest - blocks.high / scales
    placed = [Scales(scales, grid.store_zero_points(z)) for z in (at_low, (at_low + at_high) / 2, at_high)]
    best = blocks.best(joined(placed, axis=1), norm)

    scales = grid.multiples(best.values, _between(_spacing(factors)))
    zero_points = namespace(scales).broadcast_to(best.zero_points, scales.shape)
    moved = [Scales(scales, grid.store_zero_points(zero_points + step)) for step in (0, -1, 1)]
    return blocks.best(joined(moved, axis=1), norm)


def _factors(grid: Grid, width: int, norm: float, count: int) -> np.ndarray:
    """Multiples of the min-max scale, 1 first, evenly spread over the span where the best can lie."""
    if span := grid.element.search_span:
        return _spread_around_one(*span, count)
    # Past this, clipping the peak alone costs more than rounding all the values does.
    reach = grid.steps / 2
    clipped_steps = 0.5 * (width / (norm + 1)) ** (1 / max(norm, 1))
    lowest, highest = max(1 - clipped_steps / reach, 1 / 16), max(1 + 1.2 / reach, 1.04)
    return _spread_around_one(min(lowest, 0.97), highest, count)


@cache
def _spread_around_one(lowest: float, highest: float, count: int) -> np.ndarray:
    others = np.geomspace(lowest, highest, count)
    return np.concatenate([[1], np.delete(others, np.abs(np.log(others)).argmin())])


def _with_smaller(factors: np.ndarray) -> np.ndarray:
    """The factors, and smaller ones for a weighted search: a peak in an unimportant column is cheap to clip."""
    return np.concatenate([factors, factors.min() * _spacing(factors) ** (-1.5 * np.arange(1, 1 + len(factors) // 2))])


def _spacing(factors: np.ndarray) -> float:
    return float((factors.max() / factors.min()) ** (1 / (len(factors) - 1)))


def _between(spacing: float) -> np.ndarray:
    """1, and finer factors that reach towards its two neighbours."""
    return np.asarray(spacing ** (np.roll(np.arange(_REFINEMENTS) - 4, -4) / 4.5))
