"""Signed integers of 2 to 8 bits. A code is the integer plus 2^(bits-1)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptq_cli.base.arrays import Array, namespace
from ptq_cli.formats.elements.base import ElementFormat


@dataclass(frozen=True)
class IntFormat(ElementFormat):
    config_type: str | None = "int"
    evenly_spaced = True
    byte_dtype = "I8"

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def byte_offset(self) -> int:
        return 1 << (self.bits - 1)

    @cached_property
    def levels(self) -> np.ndarray:
        return np.arange(-self.byte_offset, self.byte_offset, dtype=np.float32)

    def nearest(self, values: Array) -> Array:
        rounded = values.clip(self.lowest, self.highest)
        return namespace(values).round(rounded, out=rounded)

    def encode(self, levels: Array) -> Array:
        xp = namespace(levels)
        return xp.astype(levels, xp.int8).view(xp.uint8) + self.byte_offset

    def kernel_fields(self) -> tuple[float, float, int, int]:
        return self.lowest, self.highest, 0, 0
