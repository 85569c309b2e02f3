"""The native CPU bodies of the kernels, and the choice among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import Array, like, to_numpy
from ptq_cli.base.dtypes import BFLOAT16, widen
from ptq_cli.formats.elements import Codebook, ElementFormat
from ptq_cli.kernel import _native
from ptq_cli.kernel.backend import Backend, ErrorInputs, Found, SweepInputs, Swept, VectorInputs, codebook_fields
from ptq_cli.kernel.selfcheck import mismatch

_PORTABLE = "portable"
_PANEL = 64


def cpu_bodies() -> list[str]:
    """The bodies that this processor can run, best first."""
    return _native.bodies()


@dataclass(frozen=True)
class CpuBackend(Backend):
    """One native body, for NumPy or torch arrays. A call releases the GIL, and several threads may call at once."""

    name: str
    threads: int = 1
    device = "cpu"

    def __post_init__(self) -> None:
        if self.name not in cpu_bodies():
            raise ValueError(f"This processor runs the bodies {cpu_bodies()}, not {self.name!r}.")
        if self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {self.threads}.")

    def place(self, array: np.ndarray) -> Array:
        return array

    def _quantize_error(self, inputs: ErrorInputs, element: ElementFormat, norm: float, unit: float) -> Array:
        errors, arrays = np.empty(inputs.scales.shape, np.float32), ErrorInputs(*map(_dense, inputs))
        _native.quantize_error(self.name, *arrays, errors, *element.kernel_fields(), norm, unit, self.threads)
        return like(errors, inputs.values)

    def _sweep(self, inputs: SweepInputs, element: ElementFormat) -> Swept:
        """The native body takes panels, and the array library's matrix product passes errors on between them."""
        values, anchors, scales, zero_points = map(_dense, inputs[:4])
        reached, swept = np.array(values), np.empty((3, *inputs.values.shape), np.float32)
        feedback, native_feedback = inputs.feedback, to_numpy(inputs.feedback)

        def by_matrix(array: np.ndarray) -> Array:
            return like(array, feedback).reshape(len(array), len(feedback), -1).swapaxes(0, 1)

        for start in range(0, len(reached) if reached.size else 0, _PANEL):
            # The largest power of two in `start`: each pair of panels meets once, in products that are square.
            if size := _PANEL * (start // _PANEL & -(start // _PANEL)):
                earlier, later = slice(start - size, start), slice(start, start + size)
                passed = by_matrix(reached[later])
                passed += feedback[:, later, earlier] @ by_matrix(swept[1, earlier])
            panel = slice(start, start + _PANEL)
            arrays = [None if each is None else each[panel] for each in (reached, anchors, scales, zero_points)]
            given: SweepInputs = SweepInputs._make([*arrays, _dense(native_feedback[:, panel, panel])])
            levels, errors, misses = swept[:, panel]
            _native.sweep(self.name, *given, levels, errors, misses, *element.kernel_fields(), self.threads)
        return Swept(*(like(each, inputs.values) for each in swept))

    def _search_vectors(self, inputs: VectorInputs, codebook: Codebook) -> Found:
        shape, tables = inputs.values.shape, (codebook.vectors, codebook.tails, codebook.links)
        found = np.empty(shape, np.float32), *np.empty((2, shape[0], shape[2]), np.float32)
        _native.search_vectors(
            self.name, *map(_dense, inputs), *found, *tables, *codebook_fields(codebook), self.threads
        )
        return Found(*(like(each, inputs.values) for each in found))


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


def native_rows(rows: np.ndarray) -> np.ndarray:
    """Weights as the passes over rows take them: float32, or the bits of bfloat16."""
    return np.ascontiguousarray(rows.view(np.uint16) if rows.dtype == BFLOAT16 else widen(rows))


def _dense(tensor: Array | None) -> Array | None:
    return None if tensor is None else np.ascontiguousarray(to_numpy(tensor))
