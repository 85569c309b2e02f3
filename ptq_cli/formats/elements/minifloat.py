"""Small floats with a sign bit and subnormals. A code is the bit pattern, and none that we write is NaN or infinite."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptq_cli.base.arrays import Array, lookup, namespace
from ptq_cli.formats.elements.base import ElementFormat


@dataclass(frozen=True, kw_only=True)
class FloatFormat(ElementFormat):
    mantissa_bits: int
    largest: float
    config_type: str | None = "float"
    # A float grid repeats every octave, so one octave holds nearly every distinct choice.
    search_span: tuple[float, float] | None = (0.92, 1.84)
    word_dtype = "U8"

    @property
    def name(self) -> str:
        return f"e{self.bits - 1 - self.mantissa_bits}m{self.mantissa_bits}"

    @property
    def byte_dtype(self) -> str:
        return f"F8_{self.name.upper()}"

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number; below it the spacing stays constant."""
        return 2 - (1 << (self.bits - 2 - self.mantissa_bits))

    @cached_property
    def levels(self) -> np.ndarray:
        exponent, mantissa = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + self.min_exponent)
        magnitudes[magnitudes > self.largest] = np.nan
        return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)

    def nearest(self, values: Array) -> Array:
        rounded = values.clip(self.lowest, self.highest)
        step = self.spacing(rounded)
        rounded /= step
        namespace(values).round(rounded, out=rounded)
        rounded *= step
        return rounded

    def encode(self, levels: Array) -> Array:
        return lookup(self._codes, self._leading_bits(levels))

    def spacing(self, levels: Array) -> Array:
        step = binade(levels).clip(2.0**self.min_exponent, self.highest)
        step *= 2.0**-self.mantissa_bits
        return step

    def kernel_fields(self) -> tuple[float, float, int, int]:
        return self.lowest, self.highest, self.mantissa_bits, self.min_exponent

    def can_be_stored(self, packed: bool) -> bool:
        return packed == (self.bits < 8)

    def _leading_bits(self, levels: Array) -> Array:
        """The sign, exponent and first mantissa bits of float32s, which identify a level."""
        dropped = 23 - self.mantissa_bits
        return (levels.view(namespace(levels).int32) >> dropped) & ((1 << (32 - dropped)) - 1)

    @cached_property
    def _codes(self) -> np.ndarray:
        """The code of each level, indexed by its leading bits."""
        codes = np.flatnonzero(np.isfinite(self.levels))
        table = np.zeros(1 << (9 + self.mantissa_bits), np.uint8)
        table[self._leading_bits(self.levels[codes])] = codes
        return table


def binade(values: Array) -> Array:
    """The largest power of two that is no greater than each float32's magnitude: its exponent bits alone."""
    xp = namespace(values)
    return (values.view(xp.int32) & 0x7F800000).view(xp.float32)


E4M3 = FloatFormat(8, mantissa_bits=3, largest=448)
E5M2 = FloatFormat(8, mantissa_bits=2, largest=57344, config_type=None)
E2M1 = FloatFormat(4, mantissa_bits=1, largest=6, search_span=(0.75, 1.6))
