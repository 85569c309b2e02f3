"""Experts that were published in 4 bits, seen as the float weights that they stand for."""

from dataclasses import dataclass

import numpy as np

from ptq_cli.base.dtypes import WEIGHT_DTYPES, narrow_keeping_nan, widen
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import MANIFEST, Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.elements import E2M1
from ptq_cli.formats.packing import unpack

E8M0 = np.append(np.ldexp(np.float32(1), np.arange(255) - 127), np.float32("nan"))
_MX_GROUP, _CODES_IN_WORD = 32, 8


@dataclass(frozen=True)
class Decoded(StoredTensor):
    """A float view of a weight that the source holds as `codes`."""

    codes: StoredTensor
    scales: StoredTensor

    @property
    def source_format(self) -> str:
        return self.codes.dtype

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        """The source's tensors that it takes the place of."""
        return self.codes, self.scales

    def read_flat(self, start: int, count: int) -> np.ndarray:
        size = self.size // self.shape[0]
        first, last = start // size, -(-(start + count) // size)
        with np.errstate(all="ignore"):
            values = narrow_keeping_nan(np.ascontiguousarray(self._decoded(slice(first, last))), self.dtype)
        return values.reshape(-1)[start - first * size :][:count]

    def release_flat(self, start: int, count: int) -> None:
        self.codes.release_flat(start * self.codes.size // self.size, count * self.codes.size // self.size)

    def _decoded(self, rows: slice) -> np.ndarray:
        raise NotImplementedError


class Mxfp4Stack(Decoded):
    """GPT-OSS's [experts, inputs, outputs], from blocks [experts, outputs, groups, 16] and their exponents."""

    source_format = "MXFP4"

    def _decoded(self, rows: slice) -> np.ndarray:
        blocks, exponents = self.codes.read(rows), self.scales.read(rows)
        levels = E2M1.levels.take(unpack(blocks.reshape(-1, _MX_GROUP // 2), 4, _MX_GROUP))
        values: np.ndarray = levels * E8M0[exponents.reshape(-1, 1)]
        return values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2)


@dataclass(frozen=True)
class PackedInt4(Decoded):
    """A matrix of symmetric integers in compressed-tensors' layout, as Kimi's experts are."""

    stated_shape: StoredTensor
    source_format = "INT4"

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.scales, self.stated_shape

    def _decoded(self, rows: slice) -> np.ndarray:
        scales = widen(self.scales.read(rows))
        levels = unpack(self.codes.read(rows), 4, self.shape[1]).astype(np.float32) - 8
        values: np.ndarray = levels.reshape(*scales.shape, -1) * scales[:, :, None]
        return values


def packed_experts(checkpoint: Checkpoint, dtype: str) -> list[Decoded]:
    """A view of each such weight. None if other layers are packed too: that is a tool's result, and no original."""
    tensors = checkpoint.tensors
    packed = [name for name in tensors if name.endswith(("_proj_blocks", ".weight_packed"))]
    if any(".experts." not in f".{name}" for name in packed) or (checkpoint.folder / MANIFEST).exists():
        return []
    views = [(_mxfp4 if name.endswith("blocks") else _int4)(tensors[name], tensors, dtype) for name in packed]
    if taken := [view.name for view in views if view.name in tensors]:
        raise InputError(f"{checkpoint.name} holds {taken[0]} both packed and in float. Remove one of the two forms.")
    return views


def _mxfp4(blocks: StoredTensor, tensors: dict[str, StoredTensor], dtype: str) -> Decoded:
    name = blocks.name.removesuffix("_blocks")
    scales = tensors.get(f"{name}_scales")
    is_usual = scales and blocks.size and len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MX_GROUP // 2)
    if not (scales and is_usual and blocks.dtype == scales.dtype == "U8"):
        raise InputError(f"{blocks.name} is not MXFP4 with its exponents in {name}_scales. Give the float original.")
    experts, outputs, groups = scales.shape
    return Mxfp4Stack(dtype, (experts, groups * _MX_GROUP, outputs), name, blocks.path, -1, blocks, scales)


def _int4(words: StoredTensor, tensors: dict[str, StoredTensor], dtype: str) -> Decoded:
    name = words.name.removesuffix("_packed")
    scales, stated = tensors.get(f"{name}_scale"), tensors.get(f"{name}_shape")
    is_plain = not any(f"{name}_{extra}" in tensors for extra in ("zero_point", "g_idx", "global_scale"))
    if scales and stated and is_plain and stated.dtype in ("I32", "I64") and stated.shape == (2,):
        rows, columns = stated.read().tolist()
        has_codes = words.dtype == "I32" and words.size and words.shape == (rows, columns / _CODES_IN_WORD)
        has_scales = scales.dtype in WEIGHT_DTYPES and scales.size and scales.shape[:-1] == (rows,)
        if has_codes and has_scales and columns % scales.shape[1] == 0:
            return PackedInt4(dtype, (rows, columns), name, words.path, -1, words, scales, stated)
    raise InputError(
        f"{words.name} is already quantized, and not as symmetric int4 in groups, which ptq could read. "
        "Give the float original."
    )
