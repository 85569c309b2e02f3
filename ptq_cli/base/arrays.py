"""One body of numeric code for NumPy arrays (on the CPU) and torch tensors (on a GPU).

Importing torch takes longer than quantizing a small model, so the CPU path never does.
Code reaches both through the array API standard; what the standard lacks is here.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ptq_cli.base.dtypes import DTYPES, widen

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Any

_RECORDS = {dtype.names[0]: dtype for dtype in DTYPES.values() if dtype.names}


def namespace(array: Array) -> Any:
    """The array API namespace that `array` belongs to."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    import array_api_compat.torch

    return array_api_compat.torch


def as_float32(array: Array) -> Array:
    return widen(array) if isinstance(array, np.ndarray) else array.float()


def contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def row_ranges(matrix: Array) -> tuple[Array, Array]:
    """The lowest and highest value of each row."""
    if not isinstance(matrix, np.ndarray):
        return matrix.amin(dim=1), matrix.amax(dim=1)
    # Both ways are at least twice as fast on short rows as NumPy's reduction along them.
    if matrix.shape[1] <= 32:
        columns = np.ascontiguousarray(matrix.T)
        return columns.min(axis=0), columns.max(axis=0)
    flat, starts = matrix.ravel(), np.arange(0, matrix.size, matrix.shape[1])
    return np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)


def kth_smallest(matrix: Array, rank: int) -> Array:
    """Each row's `rank`-th smallest value, as [rows, 1]. The minimum has rank 1."""
    if not isinstance(matrix, np.ndarray):
        return matrix.kthvalue(rank, dim=1, keepdim=True).values
    if rank in (1, matrix.shape[1]):
        return row_ranges(matrix)[rank > 1][:, None]
    return np.partition(matrix, rank - 1, axis=1)[:, rank - 1, None]


def sorted_rows(matrix: Array) -> Array:
    return np.sort(matrix, axis=1) if isinstance(matrix, np.ndarray) else matrix.sort(dim=1).values


def row_sums(matrix: Array) -> Array:
    """The sum of each row, as [rows, 1]. On short rows, einsum is several times as fast as NumPy's sum."""
    if isinstance(matrix, np.ndarray) and matrix.shape[1] <= 4096:
        return np.einsum("ij->i", matrix)[:, None]
    return matrix.sum(1)[:, None]


def like(constant: np.ndarray, other: Array) -> Array:
    """`constant` in the library and on the device of `other`."""
    return constant if namespace(other) is np else to_torch(constant).to(other.device)


def lookup(table: np.ndarray, indices: Array) -> Array:
    if isinstance(indices, np.ndarray):
        return table.take(indices)
    return like(table, indices)[indices.int()]


def to_torch(array: Array) -> "torch.Tensor":
    """A torch tensor that shares memory with `array` wherever torch allows it."""
    import torch

    if isinstance(array, torch.Tensor):
        return array
    if not array.flags.writeable:
        array = array.copy()
    if names := array.dtype.names:
        return torch.from_numpy(array.view(array.dtype[0])).view(getattr(torch, names[0]))
    return torch.from_numpy(array)


def to_numpy(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    import torch

    name = str(array.dtype).removeprefix("torch.")
    on_host = array.detach().cpu()
    if (record := _RECORDS.get(name)) is not None:
        return np.asarray(on_host.view(getattr(torch, record[0].name)).numpy().view(record))
    return np.asarray(on_host.numpy())
