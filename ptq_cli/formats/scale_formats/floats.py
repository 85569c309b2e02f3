"""Scales stored as floats of the model's dtype: any such float, or only powers of two or whole numbers."""

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.base.dtypes import LIMITS, narrow, widen
from ptq_cli.formats.elements.minifloat import binade
from ptq_cli.formats.packing import Slot
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE, Direction, Read, ScaleFormat, round_to_whole


class _StoredAsFloats(ScaleFormat):
    name = "float"
    config_keys = {}  # noqa: RUF012 - a ClassVar of the base

    def slots(self, blocks: tuple[int, ...]) -> dict[str, Slot]:
        return {"_scale": Slot(self.dtype, blocks)}

    def store(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        return {"_scale": narrow(scales, self.dtype)}

    def restore(self, read: Read, blocks: tuple[int, int]) -> tuple[np.ndarray, None]:
        return widen(read("_scale")), None


class FloatScales(_StoredAsFloats):
    recipe_name = "float"

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        xp, limits = namespace(magnitudes), LIMITS[self.dtype]
        smallest = max(limits.smallest, SMALLEST_SCALE)
        scales = magnitudes.clip(smallest, limits.largest)
        # Looking first would make a GPU wait for the host.
        if smallest < limits.smallest_normal and (str(scales.device) != "cpu" or scales.min() < limits.smallest_normal):
            subnormal = round_to_whole(scales / smallest, direction) * smallest
            scales = xp.where(scales < limits.smallest_normal, subnormal, scales)
        return self.round_normal(scales, direction)

    def round_normal(self, scales: Array, direction: Direction) -> Array:
        """Rounds, in place, scales of either sign within the dtype's normal range."""
        dropped = (1 << (23 - LIMITS[self.dtype].mantissa_bits)) - 1
        bits = scales.view(namespace(scales).int32)
        bits += {"floor": 0, "nearest": dropped // 2, "ceiling": dropped}[direction]
        bits &= ~dropped
        return scales

    def round_in_place(self, scales: Array, lowest: float, highest: float) -> Array | None:
        is_normal = LIMITS[self.dtype].smallest_normal < lowest and highest < LIMITS[self.dtype].largest
        return self.round_normal(scales, "nearest") if is_normal else None


class IntegerScales(_StoredAsFloats):
    recipe_name = "integer"

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return FloatScales(self.dtype).round(round_to_whole(magnitudes, direction).clip(1), direction)


class PowerOfTwoScales(_StoredAsFloats):
    recipe_name = "power_of_two"

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        limits = LIMITS[self.dtype]
        # Nearest is by the logarithm.
        stretch = {"floor": 1.0, "nearest": 2**0.5, "ceiling": 2 - 2.0**-23}[direction]
        lowest, highest = max(limits.smallest, SMALLEST_SCALE), 2.0**limits.max_exponent
        return binade(magnitudes.clip(lowest, highest) * stretch)

    def neighbours(self, scales: Array) -> Array:
        return self.round(scales * like(np.array([1, 0.5, 0.25, 2], np.float32), scales), "floor")
