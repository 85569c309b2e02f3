"""The 4-bit table of ggml's IQ4 types, whose levels lie closer together near zero."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptq_cli.base.arrays import Array, lookup, namespace
from ptq_cli.formats.elements.base import ElementFormat

# kvalues_iq4nl in ggml. kernels/rounding.h has them too.
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TABLE_RULE = -1


@dataclass(frozen=True)
class NonLinearFormat(ElementFormat):
    bits: int = 4
    search_span: tuple[float, float] | None = (0.86, 1.2)

    @property
    def name(self) -> str:
        return "iq4"

    @cached_property
    def levels(self) -> np.ndarray:
        return np.array(_LEVELS, np.float32)

    def nearest(self, values: Array) -> Array:
        return self._by_half_step(self.levels, values)

    def encode(self, levels: Array) -> Array:
        return self._by_half_step(np.arange(len(_LEVELS), dtype=np.uint8), levels)

    def kernel_fields(self) -> tuple[float, float, int, int]:
        return self.lowest, self.highest, _TABLE_RULE, 0

    @cached_property
    def _codes(self) -> np.ndarray:
        """The nearest code in each interval of a half, from the lowest level on. A tie goes up."""
        starts = np.arange(2 * _LEVELS[0], 2 * _LEVELS[-1] + 1)
        return np.searchsorted(self.levels[:-1] + self.levels[1:], starts, side="right")

    def _by_half_step(self, by_code: np.ndarray, values: Array) -> Array:
        xp = namespace(values)
        halves = xp.astype(xp.floor(2 * values.clip(self.lowest, self.highest)), xp.int16) - 2 * _LEVELS[0]
        return lookup(by_code[self._codes], halves.clip(0, len(self._codes) - 1))


IQ4 = NonLinearFormat()
