"""The native CPU bodies of the kernels, and the choice among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ptq_cli.base.arrays import Array, like, to_numpy
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.kernel import _native
from ptq_cli.kernel.backend import check_arguments, check_sweep
from ptq_cli.kernel.selfcheck import mismatch

_PORTABLE = "portable"


def cpu_bodies() -> list[str]:
    """The bodies that this processor can run, best first."""
    return _native.bodies()


@dataclass(frozen=True)
class CpuBackend:
    """One native body, for NumPy or torch arrays. A call releases the GIL, and several threads may call at once."""

    body: str
    threads: int = 1

    def __post_init__(self) -> None:
        if self.body not in cpu_bodies():
            raise ValueError(f"This processor runs the bodies {cpu_bodies()}, not {self.body!r}.")
        if self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {self.threads}.")

    @property
    def name(self) -> str:
        return self.body

    @property
    def device(self) -> str:
        return "cpu"

    def place(self, array: np.ndarray) -> Array:
        return array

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
        check_arguments(self.device, values, scales, element, zero_points, importance, norm, unit)
        errors = np.empty(scales.shape, np.float32)
        _native.quantize_error(
            self.body,
            _dense(values),
            _dense(scales),
            None if zero_points is None else _dense(zero_points),
            None if importance is None else _dense(importance),
            errors,
            *element.kernel_fields(),
            norm,
            unit,
            self.threads,
        )
        return like(errors, values)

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
        check_sweep(self.device, values, anchors, feedback, scales, element, zero_points)
        levels, errors = np.empty((2, *values.shape), np.float32)
        _native.sweep(
            self.body,
            _dense(values),
            _dense(anchors),
            _dense(scales),
            None if zero_points is None else _dense(zero_points),
            _dense(feedback),
            levels,
            errors,
            *element.kernel_fields(),
            self.threads,
        )
        return like(levels, values), like(errors, values)


def best_cpu_backend(threads: int, warn: Callable[[str], None]) -> CpuBackend:
    """The fastest body that agrees with the portable one."""
    for body in cpu_bodies():
        if body == _PORTABLE:
            break
        if (problem := _self_check(body)) is None:
            return CpuBackend(body, threads)
        warn(f"The {body} kernel failed its self-check, so a slower one is used: {problem}")
    return CpuBackend(_PORTABLE, threads)


@functools.cache
def _self_check(body: str) -> str | None:
    return mismatch(CpuBackend(body), CpuBackend(_PORTABLE))


def _dense(tensor: Array) -> NDArray[np.float32]:
    return np.ascontiguousarray(to_numpy(tensor))
