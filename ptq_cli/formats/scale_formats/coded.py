"""Double-quantized scales, as in ExLlamaV2: maximum * (code / 2^bits)^2 for codes from 1 to 2^bits."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ptq_cli.base.arrays import Array, namespace
from ptq_cli.formats.packing import Slot, pack_columns, packed_columns_slot, unpack_columns
from ptq_cli.formats.scale_formats.base import Direction, Read, ScaleFormat, codes_around, directed
from ptq_cli.formats.scale_formats.floats import FloatScales


@dataclass(frozen=True)
class CodedScales(ScaleFormat):
    """`outer` has the maximum of each column of blocks, and blocks come row by row, as [B, C].

    A scale is rounded to `dtype`. It is stored as its code less one, under a sign bit if scales are signed.
    """

    bits: int = 4
    name = recipe_name = "coded"
    is_two_level = needs_all_rows = True

    def can_be_stored(self, block_rows: int | None) -> bool:
        return self.bits > 0 and block_rows == 1

    def outer_for(self, largest: Array) -> Array:
        return FloatScales(self.dtype).round(largest, "ceiling")

    def for_blocks(self, indices: Array) -> Self:
        return replace(self, outer=self.outer[indices % len(self.outer)])

    def codes(self, magnitudes: Array) -> Array:
        """The nearest code to each magnitude, as a float."""
        xp = namespace(magnitudes)
        shares = magnitudes.reshape(-1, len(self.outer), magnitudes.shape[1]) / self.outer[:, None]
        return xp.round((1 << self.bits) * xp.sqrt(shares)).clip(1, 1 << self.bits).reshape(magnitudes.shape)

    def values(self, codes: Array) -> Array:
        shares = codes.clip(1, 1 << self.bits).reshape(-1, len(self.outer), codes.shape[1]) / (1 << self.bits)
        return FloatScales(self.dtype).round(self.outer[:, None] * (shares * shares), "nearest").reshape(codes.shape)

    def round(self, magnitudes: Array, direction: Direction) -> Array:
        return self.values(directed(self.codes(magnitudes), self.values, magnitudes, direction))

    def neighbours(self, scales: Array) -> Array:
        reach = max(1, (1 << self.bits) // 16)
        return self.values(codes_around(self.codes(scales), 5 * reach, 2 * reach))

    def slots(self, blocks: tuple[int, ...]) -> dict[str, Slot]:
        codes = packed_columns_slot(blocks, self.bits + self.signed)
        return {"_scale_packed": codes, "_scale_max": Slot("F32", blocks[1:])}

    def store(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        columns = zip(self._table(), np.abs(scales).T, strict=True)
        codes = np.stack([np.searchsorted(table, column) for table, column in columns], axis=1)
        codes = (codes | ((scales < 0).astype(np.uint8) << self.bits)).astype(np.uint8)
        if not np.array_equal(self._decode(codes), scales):
            raise AssertionError("a scale has no code")
        return {"_scale_packed": pack_columns(codes, self.bits + self.signed), "_scale_max": self.outer}

    def restore(self, read: Read, blocks: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        maxima, codes = read("_scale_max"), unpack_columns(read("_scale_packed"), self.bits + self.signed, blocks[0])
        return replace(self, outer=maxima)._decode(codes), maxima

    def _table(self) -> np.ndarray:
        """Every magnitude of each column, as [columns, 2^bits]."""
        codes = np.arange(1, 1 + (1 << self.bits), dtype=np.float32)
        return np.asarray(self.values(np.tile(codes, (len(self.outer), 1))))

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        signs, indices = np.divmod(stored.astype(np.int32), 1 << self.bits)
        magnitudes = self._table()[np.arange(len(self.outer)), indices]
        return np.where(signs, -magnitudes, magnitudes)
