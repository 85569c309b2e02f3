"""The values that a stored scale can take. Everything here works on float32 magnitudes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ptq_cli.base.arrays import Array, like, lookup, namespace
from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.codes import encode, value_table
from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.nearest import binade, nearest

Direction = Literal["floor", "nearest", "ceiling"]
ScaleFormat = Literal["float", "power_of_two", "integer", "coded"]

# Below this a float32 is subnormal, and devices that flush those would see a scale of zero.
SMALLEST_SCALE = 2.0**-126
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
            scales = xp.where(scales < limits.smallest_normal, _whole(scales / smallest, direction) * smallest, scales)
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
        codes = self._codes(magnitudes)
        if direction != "nearest":
            xp, values = namespace(codes), self._values(codes)
            missed = values < magnitudes if direction == "ceiling" else values > magnitudes
            codes = xp.where(missed, codes + (1 if direction == "ceiling" else -1), codes)
        return self._values(codes)

    def neighbours(self, scales: Array) -> Array:
        return self._values(self._codes(scales) + _steps(7, 8, scales))

    def _codes(self, magnitudes: Array) -> Array:
        xp = namespace(magnitudes)
        return xp.astype(encode(nearest(magnitudes * self.divisor, E4M3), E4M3), xp.int16)

    def _values(self, codes: Array) -> Array:
        return lookup(value_table(E4M3), codes.clip(1, _E4M3_LAST_CODE)) / self.divisor


@dataclass(frozen=True)
class IntegerScales:
    dtype: str

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return FloatScales(self.dtype).round(_whole(magnitudes, direction).clip(1), direction)

    def neighbours(self, scales: Array) -> None:
        return None


@dataclass(frozen=True)
class CodedScales:
    """maximum * (code / 2^bits)^2 for codes from 1 to 2^bits, rounded to `dtype`, as in ExLlamaV2.

    There is one of the `maxima` for each column of blocks, and blocks come row by row, as [B, C].
    """

    maxima: Array
    bits: int
    dtype: str

    def codes(self, magnitudes: Array, direction: Direction) -> Array:
        xp = namespace(magnitudes)
        shares = magnitudes.reshape(-1, len(self.maxima), magnitudes.shape[1]) / self.maxima[:, None]
        codes = _whole((1 << self.bits) * xp.sqrt(shares), "nearest").clip(1, 1 << self.bits).reshape(magnitudes.shape)
        if direction == "nearest":
            return codes
        values = self.values(codes)
        missed = values < magnitudes if direction == "ceiling" else values > magnitudes
        return xp.where(missed, codes + (1 if direction == "ceiling" else -1), codes)

    def values(self, codes: Array) -> Array:
        shares = codes.clip(1, 1 << self.bits).reshape(-1, len(self.maxima), codes.shape[1]) / (1 << self.bits)
        return FloatScales(self.dtype).round(self.maxima[:, None] * (shares * shares), "nearest").reshape(codes.shape)

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return self.values(self.codes(magnitudes, direction))

    def neighbours(self, scales: Array) -> Array:
        reach = max(1, (1 << self.bits) // 16)
        return self.values(self.codes(scales, "nearest") + _steps(5 * reach, 2 * reach, scales))


def _whole(values: Array, direction: Direction) -> Array:
    xp = namespace(values)
    return {"floor": xp.floor, "nearest": xp.round, "ceiling": xp.ceil}[direction](values)


def _steps(down: int, up: int, beside: Array) -> Array:
    return like(np.array([0, *range(-down, 0), *range(1, up + 1)], np.int16), beside)
