"""The values that a stored scale can take. Everything here works on float32 magnitudes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ptq_cli.arrays import Array, like, lookup, namespace
from ptq_cli.formats.codes import encode, value_table
from ptq_cli.formats.dtypes import LIMITS
from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.nearest import binade, nearest

Direction = Literal["floor", "nearest", "ceiling"]

# Below this a float32 is subnormal, and devices that flush those would see a scale of zero.
SMALLEST_SCALE = 2.0**-126
_E4M3_SMALLEST = 2.0**-9
_E4M3_LAST_CODE = 0x7E


class Storable(Protocol):
    def round(self, magnitudes: Array, direction: Direction) -> Array:
        """Storable scales, never zero or infinite."""
        ...

    def neighbours(self, scales: Array) -> Array | None:
        """For a coarse format, the storable values [B, C] around each of the scales [B, 1], itself first."""
        ...


@dataclass(frozen=True)
class FloatScales:
    dtype: str

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        xp = namespace(magnitudes)
        limits = LIMITS[self.dtype]
        smallest = max(limits.smallest, SMALLEST_SCALE)
        scales = magnitudes.clip(smallest, limits.largest)
        if smallest < limits.smallest_normal and float(xp.min(scales)) < limits.smallest_normal:
            whole = {"floor": xp.floor, "nearest": xp.round, "ceiling": xp.ceil}[direction]
            scales = xp.where(scales < limits.smallest_normal, whole(scales / smallest) * smallest, scales)
        return self.round_normal(scales, direction)

    def round_normal(self, scales: Array, direction: Direction) -> Array:
        """In place, for scales of either sign within the dtype's normal range."""
        dropped = (1 << (23 - LIMITS[self.dtype].mantissa_bits)) - 1
        bits = scales.view(namespace(scales).int32)
        bits += {"floor": 0, "nearest": dropped // 2, "ceiling": dropped}[direction]
        bits &= ~dropped
        return scales

    def is_normal(self, lowest: float, highest: float) -> bool:
        return LIMITS[self.dtype].smallest_normal < lowest and highest < LIMITS[self.dtype].largest

    def neighbours(self, scales: Array) -> None:
        return None


@dataclass(frozen=True)
class PowerOfTwoScales:
    """`dtype` holds them: E8M0 has the range of float32."""

    dtype: str = "F32"

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        limits = LIMITS[self.dtype]
        # Nearest is by the logarithm.
        stretch = {"floor": 1.0, "nearest": 2**0.5, "ceiling": 2 - 2.0**-23}[direction]
        lowest, highest = max(limits.smallest, SMALLEST_SCALE), 2.0**limits.max_exponent
        return binade(magnitudes.clip(lowest, highest) * stretch)

    def neighbours(self, scales: Array) -> Array:
        return self.round(scales * like(np.array([1, 0.5, 0.25, 2], np.float32), scales), "floor")


@dataclass(frozen=True)
class Fp8Scales:
    """E4M3 values that one float32 divides."""

    divisor: Array

    @staticmethod
    def divisor_for(largest_scale: float) -> np.ndarray:
        return np.array([E4M3.highest / max(largest_scale, 2.0**-108)], np.float32)

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        # Rounding up would waste up to an eighth of the range; the format's convention is nearest.
        return nearest((magnitudes * self.divisor).clip(_E4M3_SMALLEST), E4M3) / self.divisor

    def neighbours(self, scales: Array) -> Array:
        xp = namespace(scales)
        codes = xp.astype(encode(nearest(scales * self.divisor, E4M3), E4M3), xp.int16)
        steps = like(np.array([0, *range(-7, 0), *range(1, 9)], np.int16), scales)
        return lookup(value_table(E4M3), (codes + steps).clip(1, _E4M3_LAST_CODE)) / self.divisor
