"""Clipping at the threshold whose quantized histogram is closest to the original, by KL divergence."""

from typing import Annotated

import numpy as np
from pydantic import Field

from ptq_cli.base.arrays import namespace, to_numpy
from ptq_cli.formats.quantized import row_slices, slice_size
from ptq_cli.scales.blocks import Blocks, Choice
from ptq_cli.scales.grid import Grid

Bins = Annotated[int, Field(ge=256, le=8192)]

_SMOOTHING = 1e-4
_WINDOWS_AT_ONCE = 64


def kl(blocks: Blocks, *, bins: Bins = 1001) -> Choice:
    """One histogram of all blocks, each relative to its peak, gives the share of that peak to keep."""
    xp, peak = namespace(blocks.values), blocks.peak
    one_sided = not (xp.any(blocks.low < 0) and xp.any(blocks.high > 0))
    counts = np.zeros(bins, np.int64)
    for rows in row_slices(blocks.values.shape, slice_size(blocks.values)):
        shares = blocks.values[rows] / peak[rows].clip(2.0**-126)
        places = (abs(shares) if one_sided else shares / 2 + 0.5) * bins
        counts += to_numpy(xp.bincount(xp.astype(places.clip(0, bins - 1), xp.int32).reshape(-1), minlength=bins))
    threshold = peak * share_to_keep(counts, level_count(blocks.grid, one_sided), one_sided)
    return xp.maximum(blocks.low, -threshold), xp.minimum(blocks.high, threshold)


def level_count(grid: Grid, one_sided: bool) -> int:
    """How many of the grid's levels fall within the histogram's span."""
    if grid.is_asymmetric:
        return int(grid.steps) + 1
    return int(grid.element.highest + 1 if one_sided else 2 * grid.element.highest + 1)


def share_to_keep(counts: np.ndarray, levels: int, one_sided: bool) -> float:
    """Tries every window of at least `levels` bins, and takes the narrowest of least divergence."""
    bins = len(counts)
    trimmed = np.arange((bins - levels) // (1 if one_sided else 2), -1, -1)
    starts, stops = trimmed * (not one_sided), bins - trimmed
    batches = (slice(first, first + _WINDOWS_AT_ONCE) for first in range(0, len(trimmed), _WINDOWS_AT_ONCE))
    best = np.concatenate([_divergences(counts, starts[batch], stops[batch], levels) for batch in batches]).argmin()
    return float((stops[best] - starts[best]) / bins)


def _divergences(counts: np.ndarray, starts: np.ndarray, stops: np.ndarray, levels: int) -> np.ndarray:
    """The KL divergence for each window of bins, between its clipped and its quantized histogram."""
    windows, widths = np.arange(len(starts)), (stops - starts)[:, None]
    offsets = np.arange(widths.max())
    inside = offsets < widths
    window = counts.take(starts[:, None] + offsets, mode="clip") * inside
    below = np.concatenate([[0], np.cumsum(counts)])

    clipped = window.astype(np.float64)
    clipped[:, 0] += below[starts]
    clipped[windows, widths[:, 0] - 1] += below[-1] - below[stops]

    # Each level takes a run of bins, the last also the remainder, and spreads its total over those in use.
    edges = starts[:, None] + widths // levels * np.arange(levels + 1)
    edges[:, -1] = stops
    used_below = np.concatenate([[0], np.cumsum(counts > 0)])
    per_bin = np.diff(below[edges]) / np.diff(used_below[edges]).clip(1)
    quantized = np.take_along_axis(per_bin, np.minimum(offsets // (widths // levels), levels - 1), 1) * (window > 0)

    with np.errstate(divide="ignore", invalid="ignore"):
        p, q = _smoothed(clipped, inside), _smoothed(quantized, inside)
        divergences = np.sum(p * np.log(p / q), axis=1, where=inside)
    return np.where(window.any(axis=1), divergences, np.inf)


def _smoothed(counts: np.ndarray, inside: np.ndarray) -> np.ndarray:
    used = np.count_nonzero(counts, axis=1, keepdims=True)
    empty = inside.sum(axis=1, keepdims=True) - used
    smoothed = np.where(counts > 0, counts - _SMOOTHING * empty / used, _SMOOTHING)
    return np.asarray(smoothed / counts.sum(axis=1, keepdims=True))
