"""Small statistics that the manifest and the reports share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_LOSSLESS_DB = 150.0  # beyond float32's precision; JSON has no infinity
_HISTOGRAM_BINS = 8
_INNER_EDGES = np.arange(1, _HISTOGRAM_BINS) / _HISTOGRAM_BINS
_OUTLIER_RATIO = 4.0


def figure(value: ArrayLike) -> float:
    """`value` rounded to six significant digits, as the manifest and the reports hold statistics."""
    return float(f"{float(np.asarray(value)):.6g}")


def sqnr_db(signal: ArrayLike, noise: ArrayLike) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = 10 * np.log10(np.divide(signal, noise))
    return np.asarray(np.where(np.equal(noise, 0), _LOSSLESS_DB, ratio).clip(-_LOSSLESS_DB, _LOSSLESS_DB))


def scale_figures(scales: np.ndarray) -> dict[str, Any]:
    ordered = np.sort(np.abs(scales), axis=None)  # vectorized, and quicker than np.median
    median = (float(ordered[len(ordered) // 2]) + float(ordered[(len(ordered) - 1) // 2])) / 2
    ends = {"scale_min": float(ordered[0]), "scale_median": median, "scale_max": float(ordered[-1])}
    return {**ends, "scale_histogram": log_histogram(ordered, median)}


def log_histogram(magnitudes: np.ndarray, median: float) -> list[int]:
    """Counts in logarithmic bins. The first takes all far below `median`, so a dead channel cannot squash the rest."""
    high = float(magnitudes.max())
    low = max(float(magnitudes.min()), median / 16, high * 2.0**-40)
    if low >= high:
        return [magnitudes.size] + [0] * (_HISTOGRAM_BINS - 1)
    below = [int(np.count_nonzero(magnitudes < edge)) for edge in low * (high / low) ** _INNER_EDGES]
    return [int(count) for count in np.diff([0, *below, magnitudes.size])]


def outliers(magnitudes: np.ndarray) -> list[int]:
    """The indices of the channels whose magnitude is at least four times the median of the nonzero ones."""
    live = magnitudes[magnitudes > 2.0**-100].astype(np.float64)
    return np.flatnonzero(magnitudes >= _OUTLIER_RATIO * np.median(live)).tolist() if live.size else []
