"""NVFP4's scales: an E4M3 value for each block, over one float32 divisor for the tensor."""

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.formats.elements import E4M3, ElementFormat
from ptq_cli.formats.packing import Slot
from ptq_cli.formats.scale_formats.base import Direction, Read, ScaleFormat, codes_around, directed

_LAST_CODE = 0x7E


class Fp8Scales(ScaleFormat):
    name = "fp8"
    description = ", FP8 scales"
    config_keys = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}  # noqa: RUF012 - as in the base
    direction = "nearest"  # upwards would waste up to an eighth of a scale
    is_microscaling = is_two_level = has_global_scale = True

    @staticmethod
    def divisor_for(largest_scale: float) -> np.ndarray:
        return np.array([E4M3.highest / max(largest_scale, 2.0**-108)], np.float32)

    def outer_for(self, largest: Array) -> Array:
        return like(self.divisor_for(float(largest.max())), largest)

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return self._values(directed(self._codes(magnitudes), self._values, magnitudes, direction))

    def neighbours(self, scales: Array) -> Array:
        return self._values(codes_around(self._codes(scales), 7, 8))

    def slots(self, blocks: tuple[int, ...]) -> dict[str, Slot]:
        return {"_scale": Slot("F8_E4M3", blocks), "_global_scale": Slot("F32", (1,))}

    def store(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        return {"_scale": self._codes(scales).astype(np.uint8), "_global_scale": self.outer}

    def restore(self, read: Read, blocks: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        divisor = read("_global_scale")
        return E4M3.decode(read("_scale").view(np.uint8)) / divisor, divisor

    def dynamic(self, peaks: Array, element: ElementFormat) -> Array:
        if self.outer is None:
            return super().dynamic(peaks, element)
        stored = E4M3.nearest(peaks / ((element.highest - element.lowest) / 2) * self.outer)
        return namespace(peaks).where(stored == 0, 2.0**-E4M3.mantissa_bits, stored) / self.outer

    def _codes(self, magnitudes: Array) -> Array:
        xp = namespace(magnitudes)
        return xp.astype(E4M3.encode(E4M3.nearest(magnitudes * self.outer)), xp.int16)

    def _values(self, codes: Array) -> Array:
        return E4M3.decode(codes.clip(1, _LAST_CODE)) / self.outer
