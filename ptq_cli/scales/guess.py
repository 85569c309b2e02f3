"""How much each column of a matrix matters, guessed from its weights where there is no data.

Training leaves a column with large inputs unlike the others: far smaller or larger, or with a few outsized weights.
"""

from collections.abc import Iterable

import numpy as np

from ptq_cli.base.dtypes import widen
from ptq_cli.kernel import _native
from ptq_cli.kernel.cpu import native_rows

# The logarithm of a column's mean square input grows by these times the logarithms of its size and its peak. They
# were read off the inputs of SmolLM2 (135M, 360M and 1.7B) and Pythia-160M on Wikipedia, which agree on them.
_PER_SIZE, _PER_PEAK = 2.0, 1.4
# A column that is only small, or only large, says no more beyond this.
_MOST_SIZE = 1.2
# Beyond this, float32 sums would lose the other columns' errors.
_MOST_LOG_IMPORTANCE = 13.5
_SAMPLED_COLUMNS, _LARGE_ROW = 32, 3


@np.errstate(all="ignore")
def guessed_importance(slices: Iterable[np.ndarray], shape: tuple[int, int], norm: float) -> np.ndarray:
    """What |error|^norm counts in each column of the matrix whose runs of rows are `slices`. An ordinary one has 1."""
    rows, columns = shape
    sums, peaks = squares = np.zeros((2, columns), np.float32)
    for values in slices:
        _native.add_column_squares(native_rows(_ordinary_rows(values)), squares)
    size, peak = _beside_median(np.log(sums)), _beside_median(np.log(peaks / sums))
    # Random columns differ too, by about half of these.
    chance_size, chance_peak = 2 * (2 / rows) ** 0.5, 2 / np.log(max(rows, 2))
    logs = _PER_SIZE * (abs(size) - chance_size).clip(0, _MOST_SIZE) + _PER_PEAK * (peak - chance_peak).clip(0)
    return np.asarray(np.exp((logs * norm / 2).clip(0, _MOST_LOG_IMPORTANCE)), np.float32)


def _ordinary_rows(values: np.ndarray) -> np.ndarray:
    """A row that is large throughout would pass for a peak in many columns."""
    sample = np.abs(widen(np.ascontiguousarray(values[:, :_SAMPLED_COLUMNS])))
    levels = np.partition(sample, middle := sample.shape[1] // 2, axis=1)[:, middle]
    is_large = levels > _LARGE_ROW * np.median(levels)
    return values[~is_large] if is_large.any() else values


def _beside_median(logs: np.ndarray) -> np.ndarray:
    """Each column's logarithm less the median, or 0 if it has none, as for a column of zeros."""
    known = np.isfinite(logs)
    return np.where(known, logs - (np.median(logs[known]) if known.any() else 0), 0)
