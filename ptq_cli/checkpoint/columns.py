"""A matrix whose columns a runtime wants in another order. They move before rounding, since neighbours share scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor

Runs = tuple[int, ...]
"""An order of columns, in runs of equal length: for each place, the number of the source's run that goes there."""


def columns_of(runs: Sequence[int], width: int) -> np.ndarray:
    """The source's column for each place."""
    return np.arange(width).reshape(len(runs), -1)[list(runs)].ravel()


@dataclass(frozen=True)
class MovedColumns(StoredTensor):
    original: StoredTensor
    runs: Runs

    @property
    def is_row_major(self) -> bool:
        return self.original.is_row_major

    def read_flat(self, start: int, count: int) -> np.ndarray:
        width = self.shape[1]
        rows = self.original.read(slice(start // width, -(-(start + count) // width)))
        return rows.take(columns_of(self.runs, width), axis=1).ravel()[start % width :][:count]

    def release_flat(self, start: int, count: int) -> None:
        self.original.release_flat(start, count)


def runs_of(tensor: StoredTensor) -> Runs | None:
    return tensor.runs if isinstance(tensor, MovedColumns) else None


def in_own_order(tensor: StoredTensor) -> StoredTensor:
    return tensor.original if isinstance(tensor, MovedColumns) else tensor


def with_columns_moved(checkpoint: Checkpoint, orders: Mapping[str, Runs]) -> Checkpoint:
    """An order that does not fit its tensor, as a damaged manifest's may not, is passed over."""
    moved = {
        name: MovedColumns(each.dtype, each.shape, name, each.path, each.offset, each, orders[name])
        for name, each in checkpoint.tensors.items()
        if name in orders and len(each.shape) == 2 and each.shape[1] % len(orders[name]) == 0
    }
    return replace(checkpoint, tensors=checkpoint.tensors | moved)
