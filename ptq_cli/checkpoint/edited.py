"""A checkpoint as it stands after the transforms so far."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ptq_cli.base.arrays import Array
from ptq_cli.base.dtypes import widen
from ptq_cli.checkpoint.edits import Edit
from ptq_cli.checkpoint.finite import read_finite
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import row_slices
from ptq_cli.formats.rows import SLICE, LazyRows
from ptq_cli.kernel.backend import Backend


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
