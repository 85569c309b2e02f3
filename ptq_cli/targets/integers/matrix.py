"""A matrix of unsigned codes with a scale and a zero point for each group, as both ONNX Runtime and MLX take one."""

from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.base.devices import default_threads
from ptq_cli.base.dtypes import widen
from ptq_cli.base.errors import InputError
from ptq_cli.formats.packing import pack
from ptq_cli.formats.quantized import Quantized, row_slices, spread
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.model import Recipe
from ptq_cli.recipe.settings import settings_for
from ptq_cli.scales.choose import choose_scales

_ROUNDED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Integers:
    """weight = (code - zero point) * scale, as [outputs, inputs]. Scales and zero points are [outputs, groups]."""

    codes: np.ndarray
    bits: int
    group: int
    scales: np.ndarray
    zero_points: np.ndarray

    @classmethod
    def of(cls, quantized: Quantized, widths: tuple[int, ...], group: int | None) -> "Integers":
        """The same weights, in the first of the bit `widths` that holds them, and in groups that divide their own."""
        scheme, shape = quantized.scheme, quantized.codes.shape
        bits, (height, own) = next(each for each in widths if each >= scheme.element.bits), scheme.block.size(shape)
        places = np.ix_(np.arange(shape[0]) // height, np.arange(0, shape[1], group or shape[1]) // own)
        scales, zero_points, middle = quantized.scales.values[places], quantized.scales.zero_points, 1 << (bits - 1)
        centred = np.full_like(scales, middle) + (0 if zero_points is None else zero_points[places])
        return cls(
            quantized.codes + np.uint8(middle - scheme.element.byte_offset), bits, group or shape[1], scales, centred
        )

    @property
    def is_symmetric(self) -> bool:
        return bool((self.zero_points == 1 << (self.bits - 1)).all())

    def regrouped(self, group: int) -> "Integers":
        """The same weights in smaller groups."""
        across = np.arange(0, self.codes.shape[1], group) // self.group
        return replace(self, group=group, scales=self.scales[:, across], zero_points=self.zero_points[:, across])

    def packed(self) -> np.ndarray:
        """The codes of whole groups end to end, lowest bits first, as bytes."""
        padded = np.pad(self.codes, ((0, 0), (0, -self.codes.shape[1] % self.group)))
        return np.asarray(pack(padded, self.bits, word_bytes=1))

    def values(self) -> np.ndarray:
        single = self.regrouped(1)
        return np.asarray((self.codes - single.zero_points) * single.scales)


def embedding_bits(embeddings: str, to: str) -> int | None:
    """What `--embeddings` asks for. None is float."""
    if embeddings not in (choices := {"int8": 8, "int4": 4, "float": None}):
        raise InputError(f"--to {to} takes --embeddings int8, int4 or float, not {embeddings}.")
    return choices[embeddings]


def rounded_table(table: np.ndarray, bits: int, group: int | None, scale_dtype: str) -> Integers:
    """Rounds an embedding by the method mse, with a scale for each `group`, or for each row.

    With a `scale_dtype` of U8, each scale is a whole multiple of a 255th of the largest.
    """
    settings, table = settings_for(resolve(Recipe(scheme=f"w{bits}a16", group_size=group))), widen(table)
    scheme, codes = settings.scheme, np.empty(table.shape, np.uint8)
    backend = best_cpu_backend(default_threads(), lambda _: None)
    scales, _ = choose_scales(table, settings, "BF16" if scale_dtype == "U8" else scale_dtype, backend)
    if scale_dtype == "U8":
        unit = scales.values.max() / np.float32(255)
        scales = replace(scales, values=np.ceil(scales.values / unit).clip(1, 255) * unit)
    for rows in row_slices(table.shape, _ROUNDED_AT_ONCE):
        steps, _ = spread(scales, scheme, table.shape, rows)
        levels = scheme.element.multiples(table[rows].reshape(*steps.shape[:2], -1), steps, None)
        codes[rows] = scheme.element.encode(levels).reshape(len(levels), -1)
    return Integers.of(Quantized(scheme, codes, scales), (bits,), group)
