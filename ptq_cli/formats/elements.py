"""The formats that one quantized number can take."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class IntFormat:
    """Signed integers. The narrow range gives up the lowest code to be symmetric around zero."""

    bits: int
    narrow: bool = False

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def highest(self) -> float:
        return float((1 << (self.bits - 1)) - 1)

    @property
    def lowest(self) -> float:
        return -self.highest if self.narrow else -self.highest - 1


@dataclass(frozen=True)
class FloatFormat:
    """Small floats with a sign bit and subnormals. Rounding saturates, so no code is NaN or infinite."""

    exponent_bits: int
    mantissa_bits: int
    highest: float

    @property
    def name(self) -> str:
        return f"e{self.exponent_bits}m{self.mantissa_bits}"

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def lowest(self) -> float:
        return -self.highest

    @property
    def last_step(self) -> float:
        """The distance between the two highest values."""
        return 2.0 ** (math.floor(math.log2(self.highest)) - self.mantissa_bits)

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number; below it the spacing stays constant."""
        return 2 - (1 << (self.exponent_bits - 1))


ElementFormat = IntFormat | FloatFormat

E4M3 = FloatFormat(exponent_bits=4, mantissa_bits=3, highest=448.0)
E5M2 = FloatFormat(exponent_bits=5, mantissa_bits=2, highest=57344.0)
E2M1 = FloatFormat(exponent_bits=2, mantissa_bits=1, highest=6.0)

_ALL: list[ElementFormat] = [*map(IntFormat, range(2, 9)), E4M3, E5M2, E2M1]
ELEMENTS = {element.name: element for element in _ALL}
FP8_DTYPES = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
