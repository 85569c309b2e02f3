"""What every body of the kernels offers, and the argument checks that they share."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, get_args

import numpy as np

from ptq_cli.base.arrays import Array, namespace, to_torch
from ptq_cli.formats.elements import Codebook, ElementFormat
from ptq_cli.formats.elements.codebook import Signs

_WIDEST_GROUP, _MOST_TAILS, _MOST_VECTORS = 32, 256, 4096


class ErrorInputs(NamedTuple):
    """The tensors of `Backend.quantize_error`, in the order of the native bodies."""

    values: Array
    scales: Array
    zero_points: Array | None
    importance: Array | None


class SweepInputs(NamedTuple):
    """The tensors of `Backend.sweep`, in the order of the native bodies."""

    values: Array
    anchors: Array
    scales: Array
    zero_points: Array | None
    feedback: Array


class Swept(NamedTuple):
    """What `Backend.sweep` gives, in the order of the native bodies."""

    levels: Array
    errors: Array
    misses: Array


class VectorInputs(NamedTuple):
    """The tensors of `Backend.search_vectors`, in the order of the native bodies."""

    values: Array
    scales: Array
    couplings: Array


class Found(NamedTuple):
    """What `Backend.search_vectors` gives, in the order of the native bodies."""

    levels: Array
    scales: Array
    costs: Array


def codebook_fields(codebook: Codebook) -> tuple[int, ...]:
    """The numbers of `Codebook` in kernels/vector_job.h."""
    entries = len(codebook.vectors) // codebook.books
    return codebook.books, entries, codebook.length, len(codebook.tails), get_args(Signs).index(codebook.signs)


class Backend(ABC):
    """Its kernels raise ValueError for arguments that do not fit, before a body sees them."""

    name: str
    device: str

    def place(self, array: np.ndarray) -> Array:
        """`array` in the library and on the device that this back end computes with."""
        return to_torch(array).to(self.device)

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
        self._check(inputs := ErrorInputs(values, scales, zero_points, importance), element)
        blocks, width = values.shape
        if scales.shape[0] != blocks:
            raise ValueError(f"scales must have one row for each of {blocks} blocks, not {scales.shape[0]}.")
        if importance is not None and (importance.shape[1] != width or (blocks and not importance.shape[0])):
            raise ValueError(f"importance must be one or more rows of {width}, not {list(importance.shape)}.")
        for name, number in (("norm", norm), ("unit", unit)):
            if not 0 < number < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {number}.")
        return self._quantize_error(inputs, element, norm, unit)

    def sweep(
        self,
        values: Array,
        anchors: Array,
        feedback: Array,
        scales: Array,
        element: ElementFormat,
        *,
        zero_points: Array | None = None,
    ) -> Swept:
        """Rounds a matrix's columns in turn, each after it has taken its share of the earlier ones' errors.

            x_j = values_j + sum over i < j of feedback[j, i] * errors_i
            levels_j = nearest(x_j / s_j + z_j) - z_j
            errors_j = anchors_j - levels_j * s_j
            misses_j = x_j - levels_j * s_j

        All tensors are finite float32, and [columns, rows] except for `feedback`. That is [matrices, columns, columns]
        for matrices side by side, each with an equal run of the rows, or just square for one.
        """
        feedback = feedback[None] if feedback.ndim == 2 else feedback
        self._check(inputs := SweepInputs(values, anchors, scales, zero_points, feedback), element)
        _check_shapes(values.shape, anchors=anchors, scales=scales)
        _check_shapes((len(feedback), len(values), len(values)), feedback=feedback)
        if not len(feedback) or values.shape[1] % len(feedback):
            raise ValueError(f"feedback has {len(feedback)} matrices, which do not divide {values.shape[1]} rows.")
        return self._sweep(inputs, element)

    def search_vectors(self, values: Array, scales: Array, couplings: Array, codebook: Codebook) -> Found:
        """Rounds each group of each row to a codebook's vectors, under the best of its candidate `scales`.

        With C the group's couplings, each run r of columns in turn takes the vector q_r that costs least:

            x_r = values_r + C[r, earlier] (values_earlier - s q_earlier)
            cost_r = (x_r - s q_r)' C[r, r] (x_r - s q_r)

        Signs that the vectors lack are those of x. For an even count, the one with the least |x_j| C[j, j] is turned.
        `values` is [groups, width, rows], `scales` [groups, candidates, rows] and positive, and `couplings`
        [matrices, groups, width, width], for matrices side by side. The scales and costs found are [groups, rows].
        """
        self._check_tensors(
            inputs := VectorInputs(values, scales, couplings), {"values": 3, "scales": 3, "couplings": 4}
        )
        groups, width, rows = values.shape
        _check_shapes((groups, scales.shape[1], rows), scales=scales)
        _check_shapes((len(couplings), groups, width, width), couplings=couplings)
        if not all((*values.shape, *scales.shape, len(couplings))) or rows % len(couplings):
            raise ValueError(f"No tensor may be empty, and the {len(couplings)} matrices must divide {rows} rows.")
        if width % 8 or width > _WIDEST_GROUP:
            raise ValueError(f"A group must be a multiple of 8 columns, up to {_WIDEST_GROUP}, and not {width}.")
        if codebook.length not in (4, 8) or len(codebook.tails) > _MOST_TAILS or len(codebook.vectors) > _MOST_VECTORS:
            raise ValueError(f"The kernels cannot search a codebook of {list(codebook.vectors.shape)}.")
        return self._search_vectors(inputs, codebook)

    @abstractmethod
    def _search_vectors(self, inputs: VectorInputs, codebook: Codebook) -> Found: ...

    @abstractmethod
    def _quantize_error(self, inputs: ErrorInputs, element: ElementFormat, norm: float, unit: float) -> Array: ...

    @abstractmethod
    def _sweep(self, inputs: SweepInputs, element: ElementFormat) -> Swept: ...

    def _check(self, inputs: ErrorInputs | SweepInputs, element: ElementFormat) -> None:
        element.kernel_fields()  # the torch body refuses too, so that a format works on every device or on none
        self._check_tensors(inputs, {"feedback": 3})
        if inputs.zero_points is not None and not element.evenly_spaced:
            raise ValueError(f"zero_points need an integer element, not {element.name}.")
        _check_shapes(inputs.scales.shape, zero_points=inputs.zero_points)

    def _check_tensors(self, inputs: ErrorInputs | SweepInputs | VectorInputs, ranks: dict[str, int]) -> None:
        for name, tensor in inputs._asdict().items():
            if tensor is not None and (tensor.dtype != namespace(tensor).float32 or tensor.ndim != ranks.get(name, 2)):
                raise ValueError(f"{name} must be a float32 matrix, not {tensor.dtype} {list(tensor.shape)}.")
            if tensor is not None and str(tensor.device) != self.device:
                raise ValueError(f"{name} must be on {self.device}, not on {tensor.device}.")


def _check_shapes(shape: tuple[int, ...], **tensors: Array | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(tensor.shape)}.")
