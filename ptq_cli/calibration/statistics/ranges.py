"""Static scales for activations, from what observers saw."""

from functools import partial

import numpy as np

from ptq_cli.calibration.statistics.observers import Histogram, MovingAverage
from ptq_cli.calibration.statistics.recorder import ObserverFactories, ObserverSet
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.scale_formats import FloatScales
from ptq_cli.formats.schemes import Activations
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.recipe.model import ActivationKeys
from ptq_cli.scales.blocks import Blocks
from ptq_cli.scales.grid import Grid
from ptq_cli.scales.kl import level_count, share_to_keep

_KL_BINS = 2001
# Outliers in activations can lie a hundred times beyond the best threshold.
_SHRINKS = np.concatenate([np.geomspace(1, 1 / 8, 48), np.geomspace(1 / 8.5, 1 / 256, 48)]).astype(np.float32)


def observers_for(keys: ActivationKeys) -> ObserverFactories:
    if keys.strategy == "moving_average":
        momentum = None if keys.momentum == "mean" else keys.momentum
        return {(MovingAverage, keys.momentum): partial(MovingAverage, momentum)}
    return {} if keys.strategy == "minmax" else {Histogram: Histogram}


def static_scales(observed: ObserverSet, scheme: Activations, keys: ActivationKeys, dtype: str) -> Scales:
    """The static scale [1, 1] of an observed input, or for NVFP4 its outer divisor."""
    grid = Grid(scheme.element, FloatScales(dtype), "integer" if scheme.asymmetric else "none")
    low, high = min(float(observed.range.low.min()), 0.0), max(float(observed.range.high.max()), 0.0)
    if keys.strategy == "moving_average":
        ends = observed.get((MovingAverage, keys.momentum), MovingAverage).ends
        low, high = min(ends[0], 0.0), max(ends[1], 0.0)
    elif keys.strategy != "minmax":
        edges, counts = observed.get(Histogram, Histogram).bins()
        edges = edges.clip(low, high)
        if keys.strategy == "mse":
            return _least_error(edges, counts, grid, keys.norm)
        is_kl = keys.strategy != "percentile"
        ends = _kl(edges, counts, grid) if is_kl else _percentiles(edges, counts, keys.percentile, grid)
        # An input that is nearly always zero gives an empty range.
        if ends[1] - ends[0] > (high - low) * 2.0**-24:
            low, high = max(low, ends[0]), min(high, ends[1])
    if scheme.scale_format.has_global_scale:
        divisor = scheme.scale_format.outer_for(np.array([max(-low, high) / scheme.element.highest]))
        return Scales(divisor, outer=divisor)
    return grid.fit(np.array([[low]], np.float32), np.array([[high]], np.float32))


def _percentiles(edges: np.ndarray, counts: np.ndarray, percent: float, grid: Grid) -> np.ndarray:
    """The range at a percentile of the magnitudes, or with a zero point of each tail, widened to bin edges."""
    middle, rank = len(counts) // 2, counts.sum() * percent / 100
    if not grid.is_asymmetric:
        within = np.searchsorted(np.cumsum(counts[middle:] + counts[middle - 1 :: -1]), rank)
        return edges[[middle - 1 - within, middle + 1 + within]]
    low = edges[len(counts) - 1 - np.searchsorted(np.cumsum(counts[::-1]), rank)]
    return np.array([min(low, 0), max(edges[1 + np.searchsorted(np.cumsum(counts), rank)], 0)])


def _kl(edges: np.ndarray, counts: np.ndarray, grid: Grid) -> np.ndarray:
    peak, one_sided = max(-edges[0], edges[-1]), edges[0] == 0 or edges[-1] == 0
    # Zeros are stored exactly at any scale, and their spike after a ReLU would pull the threshold towards it.
    counts = counts.copy()
    counts[len(counts) // 2 - 1 : len(counts) // 2 + 1] = 0
    points = np.linspace(0 if edges[0] == 0 else -peak, 0 if edges[-1] == 0 else peak, _KL_BINS + 1)
    below = np.interp(points, edges, np.concatenate([[0], np.cumsum(counts)]))
    even = np.diff(np.round(below)).astype(np.int64)
    share = share_to_keep(even[::-1] if edges[-1] == 0 else even, level_count(grid, one_sided), one_sided)
    return np.array([-share * peak, share * peak])


def _least_error(edges: np.ndarray, counts: np.ndarray, grid: Grid, norm: float) -> Scales:
    """The scale of least error over the histogram's bins, weighted by their counts. Each end shrinks in turn."""
    used = np.flatnonzero(counts)
    # Wide bins span several steps of the grid, so each stands as a few points across it.
    points = edges[used, None] + np.diff(edges)[used, None] * np.array([0.07, 0.31, 0.59, 0.88, 1])
    weights = np.repeat(counts[used] / counts.sum(), points.shape[1])
    backend = best_cpu_backend(1, lambda _: None)
    blocks = Blocks.of(points.reshape(1, -1).astype(np.float32), grid, backend, weights[None].astype(np.float32))
    low, high = (np.full((1, len(_SHRINKS)), end, np.float32) for end in (edges[0], edges[-1]))

    def best(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = np.nanargmin(blocks.errors(grid.fit(lows, highs), norm))
        return np.full_like(lows, lows[0, index]), np.full_like(highs, highs[0, index])

    if grid.is_asymmetric:
        low, high = best(low, high * _SHRINKS)
        low, high = best(low * _SHRINKS, high)
    else:
        low, high = best(low * _SHRINKS, high * _SHRINKS)
    return grid.fit(low[:, :1], high[:, :1])
