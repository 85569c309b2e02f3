"""Tensors that an adapter has changed, computed as they are read."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np

from ptq_cli.base.dtypes import narrow_keeping_nan, widen
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import ExpertMatrix

_BAND = 1 << 18
# A layer's experts all read the same four factors, in which their columns are interleaved.
_read_factor = lru_cache(maxsize=4)(StoredTensor.read)


@dataclass(frozen=True)
class WeightedSum(StoredTensor):
    """The sum of factor * tensor over `terms`. With one term, that tensor under another name and dtype."""

    terms: tuple[tuple[float, StoredTensor], ...]

    def read_flat(self, start: int, count: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            total = reduce(np.add, (factor * widen(tensor.read_flat(start, count)) for factor, tensor in self.terms))
            return narrow_keeping_nan(total, self.dtype)

    def release_flat(self, start: int, count: int) -> None:
        for _, tensor in self.terms:
            tensor.release_flat(start, count)


@dataclass(frozen=True)
class Merged(StoredTensor):
    """W + scaling * B A (LoRA, Hu et al. 2021). DoRA (Liu et al. 2024) gives each output the norm in `magnitude`.

    Whole bands of rows are computed, in float64, so that no value depends on how the tensor is sliced.
    """

    base: StoredTensor
    lora_a: StoredTensor
    lora_b: StoredTensor
    scaling: float
    magnitude: StoredTensor | None
    is_transposed: bool
    """The weight is [inputs, outputs], as in an embedding or GPT-2's Conv1D."""

    def read_flat(self, start: int, count: int) -> np.ndarray:
        pieces, band_size = [np.empty(0, np.float32)], self._band_rows * self._width
        right = self._right_factor()
        with np.errstate(all="ignore"):
            for band in range(start // band_size, -(-(start + count) // band_size)):
                first = band * self._band_rows
                rows = self._band(first, right)
                if self.magnitude and self.is_transposed:
                    rows *= self._column_gains
                elif self.magnitude:
                    rows *= (widen(self.magnitude.read_flat(first, len(rows))) / np.linalg.norm(rows, axis=1))[:, None]
                pieces.append(rows.astype(np.float32).ravel())
            return narrow_keeping_nan(np.concatenate(pieces)[start % band_size :][:count], self.dtype)

    def release_flat(self, start: int, count: int) -> None:
        self.base.release_flat(start, count)

    @property
    def _width(self) -> int:
        return self.size // self.shape[0]

    @property
    def _band_rows(self) -> int:
        return max(1, _BAND // self._width)

    def _right_factor(self) -> np.ndarray:
        """The right factor of the low-rank update, times the scaling, as [rank, width]."""
        factor = widen(self.lora_b.read()).T if self.is_transposed else widen(self.lora_a.read())
        return self.scaling * factor.reshape(-1, self._width).astype(np.float64)

    def _band(self, first: int, right: np.ndarray) -> np.ndarray:
        height, rank = self.shape[0], len(right)
        rows = slice(first, min(first + self._band_rows, height))
        if self.is_transposed:
            left = np.stack([self.lora_a.read_flat(k * height + first, rows.stop - first) for k in range(rank)], axis=1)
        else:
            left = self.lora_b.read(rows).reshape(-1, rank)
        merged: np.ndarray = widen(left).astype(np.float64) @ right
        merged += widen(self.base.read(rows)).reshape(merged.shape)
        return merged

    @cached_property
    def _column_gains(self) -> np.ndarray:
        assert self.magnitude is not None
        right, firsts = self._right_factor(), range(0, self.shape[0], self._band_rows)
        energy = sum(np.square(self._band(first, right)).sum(axis=0) for first in firsts)
        gains: np.ndarray = widen(self.magnitude.read()).ravel() / np.sqrt(energy)
        return gains


@dataclass(frozen=True)
class _Factor(StoredTensor):
    whole: StoredTensor
    rows: range
    columns: range

    def read_flat(self, start: int, count: int) -> np.ndarray:
        rows, columns = (slice(each.start, each.stop, each.step) for each in (self.rows, self.columns))
        return _read_factor(self.whole)[rows, columns].flat[start : start + count]


def expert_factors(
    lora_a: StoredTensor, lora_b: StoredTensor, expert: int, experts: int, outputs: range
) -> tuple[StoredTensor, StoredTensor]:
    """One expert's A, and its B for `outputs`, from the two in which peft holds those of all `experts`."""

    def part(whole: StoredTensor, rows: range, columns: range) -> StoredTensor:
        return _Factor(whole.dtype, (len(rows), len(columns)), whole.name, whole.path, -1, whole, rows, columns)

    rank = lora_a.shape[0] // experts
    return (
        part(lora_a, range(expert * rank, (expert + 1) * rank), range(lora_a.shape[1])),
        part(lora_b, outputs, range(expert, rank * experts, experts)),
    )


@dataclass(frozen=True)
class MergedStack(Merged):
    """A 3-D tensor of experts, each with its own update."""

    def read_flat(self, start: int, count: int) -> np.ndarray:
        size, pieces = self.size // self.shape[0], [self.base.read_flat(start, 0)] if count == 0 else []
        for expert in range(start // size, -(-(start + count) // size)):
            first, last = max(start - expert * size, 0), min(start + count - expert * size, size)
            pieces.append(self._expert(expert).read_flat(first, last - first))
        return np.concatenate(pieces)

    def _expert(self, index: int) -> Merged:
        experts, height, width = self.shape
        slot = (self.dtype, (height, width), self.name, self.path, -1)
        base = ExpertMatrix(*slot, self.base, index, 0, False, (height, width))
        factors = expert_factors(self.lora_a, self.lora_b, index, experts, range(self.lora_b.shape[0]))
        return Merged(*slot, base, *factors, self.scaling, None, self.is_transposed)
