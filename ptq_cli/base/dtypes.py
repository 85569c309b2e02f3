"""The dtypes of the safetensors format, in NumPy.

Those that NumPy lacks are records of one integer, named as torch names the dtype. ml_dtypes would supply
real ones, but importing it takes about a second.
"""

from dataclasses import dataclass

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", "i2")])

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype([("float8_e4m3fn", "u1")]),
    "F8_E5M2": np.dtype([("float8_e5m2", "u1")]),
    "F8_E4M3FNUZ": np.dtype([("float8_e4m3fnuz", "u1")]),
    "F8_E5M2FNUZ": np.dtype([("float8_e5m2fnuz", "u1")]),
    "F8_E8M0": np.dtype([("float8_e8m0fnu", "u1")]),
    "C64": np.dtype(np.complex64),
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Limits:
    mantissa_bits: int
    max_exponent: int

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @property
    def infinity_bits(self) -> int:
        return (2 * self.max_exponent + 1) << self.mantissa_bits


LIMITS = {"F32": Limits(23, 127), "F16": Limits(10, 15), "BF16": Limits(7, 127)}
WEIGHT_DTYPES = tuple(LIMITS)


def widen(values: np.ndarray) -> np.ndarray:
    """`values` as float32, without a copy if they already are."""
    if values.dtype != BFLOAT16:
        return values.astype(np.float32, copy=False)
    bits = values.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """Finite float32 `values` rounded to `dtype`, one of WEIGHT_DTYPES. Ties go to even."""
    if dtype != "BF16":
        return values.astype(DTYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    return np.asarray((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16, np.uint16).view(BFLOAT16)


def narrow_keeping_nan(values: np.ndarray, dtype: str) -> np.ndarray:
    """`narrow` for float32 `values` that may hold NaN, which it overwrites."""
    values[np.isnan(values)] = np.nan  # a NaN with other bits could round to a number
    return narrow(values, dtype)
