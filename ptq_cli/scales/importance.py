"""How much each column of a matrix matters, from the mean square of its inputs."""

import numpy as np

# A column that calibration found silent may not be silent in use.
_FLOOR = 0.01


def floored_importance(squares: np.ndarray) -> np.ndarray:
    """With a mean of about 1. Not all `squares` may be zero."""
    return np.asarray((squares + _FLOOR * np.median(squares[squares > 0])) / squares.mean(), np.float32)
