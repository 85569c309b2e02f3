import enum

import numpy as np
from numpy.typing import NDArray

class Probe(enum.Enum):
    MULTIPLY_ADD = 0
    MIXED = 1
    SQUARE_ROOT = 2

def bodies() -> list[str]: ...
def quantize_error(
    body: str,
    values: NDArray[np.float32],
    scales: NDArray[np.float32],
    zero_points: NDArray[np.float32] | None,
    importance: NDArray[np.float32] | None,
    errors: NDArray[np.float32],
    lowest: float,
    highest: float,
    mantissa_bits: int,
    min_exponent: int,
    norm: float,
    unit: float,
    threads: int,
) -> None: ...
def sweep(
    body: str,
    values: NDArray[np.float32],
    anchors: NDArray[np.float32],
    scales: NDArray[np.float32],
    zero_points: NDArray[np.float32] | None,
    feedback: NDArray[np.float32],
    levels: NDArray[np.float32],
    errors: NDArray[np.float32],
    misses: NDArray[np.float32],
    lowest: float,
    highest: float,
    mantissa_bits: int,
    min_exponent: int,
    threads: int,
) -> None: ...
def search_vectors(body: str, /, *arguments: object) -> None: ...
def quantize_rows(
    body: str,
    values: NDArray[np.float32] | NDArray[np.uint16],
    importance: NDArray[np.float32] | None,
    scales: NDArray[np.float32],
    codes: NDArray[np.uint8],
    sums: NDArray[np.float64],
    *,
    lowest: float,
    highest: float,
    code_offset: int,
    is_signed: bool,
    dropped_bits: int,
    smallest_scale: float,
    least_start: float,
    most_start: float,
    rounds: list[list[float]],
    norm: float,
    threads: int,
) -> bool: ...
def quantize_term_rows(
    body: str,
    values: NDArray[np.float32] | NDArray[np.uint16],
    importance: NDArray[np.float32] | None,
    terms: NDArray[np.float32],
    codes: NDArray[np.uint8],
    sums: NDArray[np.float64],
    *,
    lowest: float,
    highest: float,
    code_offset: int,
    most_multiplier: float,
    least_peak: float,
    most_peak: float,
    stretches: list[float],
    shifts: list[float],
    factors: list[float],
    nudges: list[float],
    norm: float,
    threads: int,
) -> bool: ...
def add_column_squares(values: NDArray[np.float32] | NDArray[np.uint16], squares: NDArray[np.float32]) -> None: ...
def count_high_halves(words: NDArray[np.uint32], counts: NDArray[np.int64]) -> None: ...
def probe(body: str, kind: Probe, rounds: int) -> float: ...
