"""The scales of the MX formats: a power of two, stored as its exponent in one byte."""

import math

import numpy as np

from ptq_cli.base.arrays import Array, namespace
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.elements.minifloat import binade
from ptq_cli.formats.packing import Slot
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE, Direction, Read
from ptq_cli.formats.scale_formats.floats import PowerOfTwoScales

_BIAS = 127
_ROUNDS_UP_FROM = 1.75  # where a block's peak, in FP4's one mantissa bit, rounds to the next power of two


class E8m0Scales(PowerOfTwoScales):
    name = "e8m0"
    description = ", power-of-two scales"
    config_keys = {"scale_dtype": "torch.uint8"}  # noqa: RUF012 - a ClassVar of the base
    is_microscaling = True

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return PowerOfTwoScales("F32").round(magnitudes, direction)  # its range, whatever the model's dtype

    def slots(self, blocks: tuple[int, ...]) -> dict[str, Slot]:
        return {"_scale": Slot("U8", blocks)}

    def store(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        return {"_scale": np.asarray(np.frexp(scales)[1] - 1 + _BIAS, np.uint8)}

    def restore(self, read: Read, blocks: tuple[int, int]) -> tuple[np.ndarray, None]:
        return np.ldexp(np.float32(1), read("_scale").astype(np.int32) - _BIAS), None

    def dynamic(self, peaks: Array, element: ElementFormat) -> Array:
        power = binade(peaks)
        power = namespace(peaks).where(peaks >= _ROUNDS_UP_FROM * power, 2 * power, power)
        return (power / 2 ** math.floor(math.log2(element.highest))).clip(SMALLEST_SCALE)
