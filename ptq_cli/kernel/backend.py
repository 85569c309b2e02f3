"""What every body of the kernels offers, and the argument checks that they share."""

import math
from typing import Protocol

import numpy as np

from ptq_cli.base.arrays import Array, namespace
from ptq_cli.formats.elements import ElementFormat

MOST_SWEEP_COLUMNS = 128


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def place(self, array: np.ndarray) -> Array:
        """`array` in the library and on the device that this back end computes with."""
        ...

    def quantize_error(
        self,
        values: Array,
        scales: Array,
        element: ElementFormat,
        *,
        zero_points: Array | None = None,
        importance: Array | None = None,
        norm: float = 2.0,
        unit: float = 1.0,
    ) -> Array:
        """The error [B, C] of quantizing each of B blocks with each of its C candidate scales.

            sum_i importance_i * |(w_i - s * (nearest(w_i / s + z) - z)) / unit| ** norm

        All tensors are float32. `values` is [B, n]. `scales` is [B, C], finite, of either sign and at least
        2^-127 in magnitude. `zero_points` is [B, C], for integer elements only. `importance` is [R, n], and
        block b uses row b % R. `unit` keeps high powers of small errors from underflowing. A NaN weight
        makes every error of its block NaN.
        """
        ...

    def sweep(
        self,
        values: Array,
        anchors: Array,
        feedback: Array,
        scales: Array,
        element: ElementFormat,
        *,
        zero_points: Array | None = None,
    ) -> tuple[Array, Array]:
        """Rounds a panel's columns in turn, each after it has taken its share of the earlier ones' errors.

            x_j = values_j + sum over i < j of feedback[j, i] * errors_i
            levels_j = nearest(x_j / s_j + z_j) - z_j
            errors_j = anchors_j - levels_j * s_j

        Returns the levels and the errors. All tensors are finite float32, and [columns, rows] except for
        `feedback`, which is square. There are at most MOST_SWEEP_COLUMNS columns.
        """
        ...


def check_arguments(
    device: str,
    values: Array,
    scales: Array,
    element: ElementFormat,
    zero_points: Array | None,
    importance: Array | None,
    norm: float,
    unit: float,
) -> None:
    """Raises ValueError unless the arguments fit `Backend.quantize_error`. Reads no tensor's contents."""
    _check_matrices(device, values=values, scales=scales, zero_points=zero_points, importance=importance)
    blocks, width = values.shape
    if scales.shape[0] != blocks:
        raise ValueError(f"scales must have one row for each of {blocks} blocks, not {scales.shape[0]}.")
    _check_zero_points(zero_points, scales, element)
    if importance is not None and (importance.shape[1] != width or (blocks and not importance.shape[0])):
        raise ValueError(f"importance must be one or more rows of {width}, not {list(importance.shape)}.")
    for name, number in (("norm", norm), ("unit", unit)):
        if not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {number}.")


def check_sweep(
    device: str,
    values: Array,
    anchors: Array,
    feedback: Array,
    scales: Array,
    element: ElementFormat,
    zero_points: Array | None,
) -> None:
    """The same for `Backend.sweep`."""
    _check_matrices(device, values=values, anchors=anchors, feedback=feedback, scales=scales, zero_points=zero_points)
    if (columns := len(values)) > MOST_SWEEP_COLUMNS:
        raise ValueError(f"values must have at most {MOST_SWEEP_COLUMNS} columns, not {columns}.")
    shapes = {"anchors": (anchors, values.shape), "scales": (scales, values.shape)}
    for name, (tensor, shape) in (shapes | {"feedback": (feedback, (columns, columns))}).items():
        if tensor.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(tensor.shape)}.")
    _check_zero_points(zero_points, scales, element)


def _check_matrices(device: str, **tensors: Array | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dtype != namespace(tensor).float32 or tensor.ndim != 2:
            raise ValueError(f"{name} must be a float32 matrix, not {tensor.dtype} {list(tensor.shape)}.")
        if str(tensor.device) != device:
            raise ValueError(f"{name} must be on {device}, not on {tensor.device}.")


def _check_zero_points(zero_points: Array | None, scales: Array, element: ElementFormat) -> None:
    element.kernel_fields()
    if zero_points is None:
        return
    if not element.evenly_spaced:
        raise ValueError(f"zero_points need an integer element, not {element.name}.")
    if zero_points.shape != scales.shape:
        raise ValueError(f"zero_points must be {list(scales.shape)}, not {list(zero_points.shape)}.")
