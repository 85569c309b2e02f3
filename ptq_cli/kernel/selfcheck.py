"""A small comparison of two kernel back ends, quick enough to run at first use."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.elements import E2M1, E4M3, E5M2, ElementFormat, IntFormat
from ptq_cli.kernel.backend import Backend

# One norm for each way of taking the power.
NORMS = (0.5, 1.0, 1.5, 2.0, 2.4, 2.5, 3.0, 3.5, 4.0, 0.7)

_ELEMENTS = (IntFormat(4), IntFormat(8, narrow=True), E4M3, E5M2, E2M1)
# Many candidates go across the lanes and a single one does not. Both layouts end in a partial vector.
_WIDTHS_AND_CANDIDATES = ((37, 47), (277, 1))
_BLOCKS = 3
_UNIT = 0.3
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Case:
    values: np.ndarray
    scales: np.ndarray
    element: ElementFormat
    zero_points: np.ndarray | None
    importance: np.ndarray | None
    norm: float

    def run(self, backend: Backend) -> np.ndarray:
        errors = backend.quantize_error(
            backend.place(self.values),
            backend.place(self.scales),
            self.element,
            zero_points=None if self.zero_points is None else backend.place(self.zero_points),
            importance=None if self.importance is None else backend.place(self.importance),
            norm=self.norm,
            unit=_UNIT,
        )
        return to_numpy(errors)

    def __str__(self) -> str:
        extras = "" if self.zero_points is None else ", zero points"
        extras += "" if self.importance is None else ", importance"
        return f"{self.element.name}, p = {self.norm:g}, scales {list(self.scales.shape)}{extras}"


def mismatch(backend: Backend, oracle: Backend) -> str | None:
    """A sentence on the first case where `backend` disagrees with `oracle`, or None when they agree."""
    cases = list(_cases())
    found = [case.run(backend) for case in cases]
    expected = [case.run(oracle) for case in cases]
    # One comparison for all cases, since comparing takes longer than running them.
    if _agree(np.hstack(found), np.hstack(expected)).all():
        return _sweep_mismatch(backend, oracle)
    case, got, wanted = next(row for row in zip(cases, found, expected, strict=True) if _differs(*row[1:]))
    wrong = ~_agree(got, wanted)
    return f"{backend.name} gives {got[wrong][0]:g} where {oracle.name} gives {wanted[wrong][0]:g} ({case})."


def _sweep_mismatch(backend: Backend, oracle: Backend) -> str | None:
    # Small multiples of powers of two keep every sum exact, so that no order of summing breaks a tie another way.
    values, anchors, exponents, zero_points = np.random.default_rng(0).integers(-2, 3, (4, 4, 67)).astype(np.float32)
    arrays = (values * 1.25, anchors, values[:, :4] / 2, 2**exponents * np.sign(anchors + 0.5), zero_points)
    for element, is_asymmetric in ((IntFormat(4), False), (IntFormat(3), True), (E2M1, False)):
        results = []
        for each in (backend, oracle):
            x, anchored, feedback, scales, offsets = map(each.place, arrays)
            outputs = each.sweep(x, anchored, feedback, scales, element, zero_points=offsets if is_asymmetric else None)
            results.append([to_numpy(output) for output in outputs])
        if not np.array_equal(results[0], results[1]):
            return f"{backend.name} and {oracle.name} sweep a panel of {element.name} to different codes."
    return None


def _agree(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.asarray(np.isclose(found, expected, rtol=_TOLERANCE, atol=0.0, equal_nan=True))


def _differs(found: np.ndarray, expected: np.ndarray) -> bool:
    return not _agree(found, expected).all()


def _cases() -> Iterator[_Case]:
    generator = np.random.default_rng(0)

    def uniform(*shape: int) -> np.ndarray:
        return generator.random(shape, dtype=np.float32)

    grids = [(element, False) for element in _ELEMENTS] + [(IntFormat(3), True)]
    for layout, (width, candidates) in enumerate(_WIDTHS_AND_CANDIDATES):
        values = 2 * uniform(_BLOCKS, width) - 1
        values[0, 0], values[-1, -1] = 0.0, np.nan
        ranges = 0.6 + uniform(_BLOCKS, candidates)
        ranges[1] *= -1
        zero_points, importance = 2 * uniform(_BLOCKS, candidates) - 1, uniform(2, width)
        for turn, (element, is_asymmetric) in enumerate(grids):
            scales = ranges / element.highest
            offsets = zero_points if is_asymmetric else None
            # Every element meets every norm once; layouts and importance take turns.
            for step, norm in enumerate(NORMS, start=turn):
                if step % 2 == layout:
                    yield _Case(values, scales, element, offsets, importance if step % 4 < 2 else None, norm)
