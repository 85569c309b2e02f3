"""Matrices of one shape that are solved together lie side by side, as [columns, rows of all].

What belongs to their inputs, such as a Hessian, then has a first axis with an entry for each. One matrix needs none.
"""

import torch
from torch import Tensor

from ptq_cli.kernel.floats import float_product


def times(factors: Tensor, values: Tensor) -> Tensor:
    """Each of `factors` [matrices, k, columns] times its own rows of `values`, as [k, rows]."""
    if factors.ndim == 2:
        return float_product(factors, values)
    return side_by_side(float_product(factors, by_matrix(values, len(factors))))


def for_rows(per_column: Tensor, rows: int) -> Tensor:
    """From [matrices, columns] to what broadcasts over [columns, rows]."""
    if per_column.ndim == 1:
        return per_column[:, None]
    return side_by_side(per_column[:, :, None].expand(-1, -1, rows // len(per_column)))


def in_order(values: Tensor, order: Tensor) -> Tensor:
    """`values` with each matrix's columns in its own `order`."""
    if order.ndim == 1:
        return values.index_select(0, order)
    places = order.T * len(order) + torch.arange(len(order), device=order.device)
    return values.reshape(order.numel(), -1).index_select(0, places.flatten()).view(values.shape)


def by_matrix(values: Tensor, matrices: int) -> Tensor:
    """A view as [matrices, columns, rows of one]."""
    return torch.unflatten(values, 1, (matrices, -1)).transpose(0, 1)


def side_by_side(values: Tensor) -> Tensor:
    """Undoes `by_matrix`."""
    return values.transpose(0, 1).flatten(1)
