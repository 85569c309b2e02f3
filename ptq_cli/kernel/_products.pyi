from typing import Any

import numpy as np
from numpy.typing import NDArray

MIXED: int
PANEL: int
QUERIES: int

def attend(body: str, *arguments: NDArray[np.float32] | float) -> None: ...
def attend_back(body: str, *arguments: NDArray[np.float32] | float) -> None: ...
def decode(body: str, *arguments: NDArray[Any] | float) -> None: ...
def multiply_floats(body: str, *arguments: NDArray[np.float32] | int) -> None: ...
def substitute(body: str, *arguments: NDArray[np.float32] | int) -> None: ...
def pack(
    body: str,
    lines: NDArray[Any],
    factors: NDArray[np.float32] | None,
    codes: NDArray[Any],
    scales: NDArray[np.float32],
    threads: int,
) -> None: ...
def multiply(
    body: str,
    left: NDArray[Any],
    left_scales: NDArray[np.float32],
    right: NDArray[Any],
    right_scales: NDArray[np.float32],
    out: NDArray[Any],
    first_row: int,
    first_column: int,
    is_lower: bool,
    threads: int,
) -> None: ...
