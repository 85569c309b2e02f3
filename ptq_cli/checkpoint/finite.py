"""Refusing NaN and infinite weights."""

import numpy as np

from ptq_cli.base.dtypes import LIMITS
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.header import StoredTensor


def read_finite(tensor: StoredTensor, rows: slice | None = None) -> np.ndarray:
    values = tensor.read(rows)
    require_finite(tensor, values)
    return values


def require_finite(tensor: StoredTensor, values: np.ndarray) -> None:
    """Raise if `values`, some or all of `tensor`, hold a NaN or an infinity."""
    if tensor.dtype not in LIMITS or not values.size:
        return
    # The bits of floats of one sign order like integers, and integer maxima vectorize for every dtype.
    width = values.dtype.itemsize
    sign = 1 << (8 * width - 1)
    largest = max(int(values.view(f"i{width}").max()), int(values.view(f"u{width}").max()) - sign)
    infinity = LIMITS[tensor.dtype].infinity_bits
    is_mask = "mask" in tensor.name.rpartition(".")[2]  # attention masks hold -inf on purpose
    if largest > infinity or (largest == infinity and not is_mask):
        raise InputError(
            f"{tensor.name!r} in {tensor.path} holds {'NaN' if largest > infinity else 'Inf'} values. "
            "The checkpoint is broken; export it again."
        )
