"""A checkpoint after the transforms so far. Their edits are values, applied whenever a tensor is read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ptq_cli.base.arrays import Array, like
from ptq_cli.base.dtypes import widen
from ptq_cli.checkpoint.header import StoredTensor, read_finite
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import row_slices
from ptq_cli.formats.rows import SLICE, LazyRows
from ptq_cli.kernel.backend import Backend


@dataclass(frozen=True)
class Rescale:
    """Computes (values + offset) * factors - offset along `axis`. Gemma's norms have an offset of 1."""

    axis: int
    factors: np.ndarray
    offset: float = 0.0

    def apply(self, values: Array) -> Array:
        factors = like(self.factors, values).reshape([-1 if axis == self.axis else 1 for axis in range(values.ndim)])
        return (values + self.offset) * factors - self.offset if self.offset else values * factors


@dataclass(frozen=True)
class Fill:
    value: float
    axis: int = 0

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.full_like(values, self.value)


@dataclass(frozen=True)
class Rotate:
    """Flips signs, then multiplies by the Kronecker product of orthogonal `factors`.

    It acts on each run of `len(signs)` entries along `axis`, from `start` on.
    """

    axis: int
    signs: np.ndarray
    factors: tuple[np.ndarray, ...]
    start: int = 0

    def apply(self, values: np.ndarray) -> np.ndarray:
        rotated = values.copy()
        part = np.moveaxis(rotated, self.axis, -1)[..., self.start :]
        runs = part.reshape(-1, len(self.signs)) * self.signs
        for factor in self.factors:
            # Each product acts on the last axis, which then becomes the first; after all, the order is as it was.
            runs = (runs.reshape(-1, len(factor)) @ factor).reshape(len(runs), -1, len(factor)).swapaxes(1, 2)
        part[...] = runs.reshape(part.shape)
        return rotated


Edit = Rescale | Fill | Rotate
"""Each makes a new array of float32 values. It varies along its `axis`, so the tensor may be sliced along any other."""


@dataclass(frozen=True)
class EditedCheckpoint:
    """Applies each tensor's edits as it is read. An edited tensor comes as float32, and any other as it is stored."""

    tensors: Mapping[str, StoredTensor]
    edits: Mapping[str, tuple[Edit, ...]] = field(default_factory=dict)

    def with_edits(self, later: Iterable[tuple[str, Edit]]) -> "EditedCheckpoint":
        edits = dict(self.edits)
        for name, edit in later:
            edits[name] = (*edits.get(name, ()), edit)
        return EditedCheckpoint(self.tensors, edits)

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        values = read_finite(self.tensors[name], rows)
        for edit in self.edits.get(name, ()):
            values = edit.apply(widen(values))
        return values

    def is_sliced(self, name: str) -> bool:
        """Whether the tensor is large, and some of its rows can be read without the rest."""
        tensor = self.tensors[name]
        return tensor.size > SLICE and tensor.is_row_major and all(edit.axis > 0 for edit in self.edits.get(name, ()))

    def slices(self, name: str) -> Iterator[np.ndarray]:
        """Yields the whole tensor, a run of rows at a time if it is large."""
        tensor = self.tensors[name]
        runs = row_slices((tensor.shape[0], tensor.size // tensor.shape[0]), SLICE) if self.is_sliced(name) else [None]
        return (self.read(name, rows) for rows in runs)

    def matrix(self, name: str, output_axis: int, backend: Backend) -> Array:
        """A layer's weight as [outputs, inputs] on the back end's device. On a CPU, a large one is read on demand."""

        def read(rows: slice | None = None) -> Array:
            return backend.place(as_matrix(self.read(name, rows), output_axis))

        tensor = self.tensors[name]
        if backend.device == "cpu" and output_axis == 0 and self.is_sliced(name):
            return LazyRows((tensor.shape[0], tensor.size // tensor.shape[0]), backend.device, read)
        return read()
