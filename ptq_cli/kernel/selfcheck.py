"""A small comparison of two kernel back ends, quick enough to run at first use."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.elements import E2M1, E4M3, E5M2, IQ4, Codebook, IntFormat
from ptq_cli.kernel.backend import Backend

# One norm for each way of taking the power.
NORMS = (0.5, 1.0, 1.5, 2.0, 2.4, 2.5, 3.0, 3.5, 4.0, 0.7)

_ELEMENTS = (IntFormat(4), IntFormat(8, narrow=True), E4M3, E5M2, E2M1, IQ4)
# Many candidates go across the lanes and a single one does not. Both layouts end in a partial vector.
_WIDTHS_AND_CANDIDATES = ((37, 47), (277, 1))
_BLOCKS = 3
_UNIT = 0.3
_TOLERANCE = 1e-3


def mismatch(backend: Backend, oracle: Backend) -> str | None:
    """A sentence on the first case where `backend` disagrees with `oracle`, or None when they agree."""
    cases = list(_cases())
    found, expected = (
        [to_numpy(each.quantize_error(**_placed(case, each), unit=_UNIT)) for case in cases]
        for each in (backend, oracle)
    )
    # One comparison for all cases, since comparing takes longer than running them.
    if not _wrong(np.hstack(found), np.hstack(expected)).any():
        return _sweep_mismatch(backend, oracle) or _vector_mismatch(backend, oracle)
    case, got, wanted = next(row for row in zip(cases, found, expected, strict=True) if _wrong(*row[1:]).any())
    wrong = _wrong(got, wanted)
    extras = "".join(f", {key.replace('_', ' ')}" for key in ("zero_points", "importance") if case[key] is not None)
    label = f"{case['element'].name}, p = {case['norm']:g}, scales {list(case['scales'].shape)}{extras}"
    return f"{backend.name} gives {got[wrong][0]:g} where {oracle.name} gives {wanted[wrong][0]:g} ({label})."


def _placed(arguments: dict[str, Any], backend: Backend) -> dict[str, Any]:
    return {key: backend.place(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()}


def _sweep_mismatch(backend: Backend, oracle: Backend) -> str | None:
    # Small multiples of powers of two keep every sum exact, so that no order of summing breaks a tie another way.
    values, anchors, exponents, zero_points = np.random.default_rng(0).integers(-2, 3, (4, 35, 70)).astype(np.float32)
    scales = 2**exponents * np.sign(anchors + 0.5)
    # Two matrices, each wider than a GPU's panel. Only the first columns pass errors on, or the bits would add up.
    feedback = np.stack([values[:, :35], values[:, 35:]]) / 2 * (np.arange(35) < 3)
    panel = {"values": values * 1.25, "anchors": anchors, "feedback": feedback, "scales": scales}
    for element, offsets in ((IntFormat(4), None), (IntFormat(3), zero_points), (E2M1, None), (IQ4, None)):
        case = panel | {"element": element, "zero_points": offsets}
        found, expected = (list(map(to_numpy, each.sweep(**_placed(case, each)))) for each in (backend, oracle))
        if not np.array_equal(found, expected):
            return f"{backend.name} and {oracle.name} sweep a panel of {element.name} to different codes."
    return None


def _vector_mismatch(backend: Backend, oracle: Backend) -> str | None:
    numbers = np.random.default_rng(0).integers(-9, 10, (2, 16, 22)).astype(np.float32)
    # As above, every sum is exact.
    couplings = (2 * np.eye(16) + np.eye(16, k=1) / 2 + np.eye(16, k=-1) / 2) * np.reshape(
        [1, 1, 0.5, 0.25], (2, 2, 1, 1)
    )
    case: dict[str, Any] = {
        "values": numbers + 0.5,
        "scales": 2 ** (numbers[:, :2] % 3),
        "couplings": couplings.astype(np.float32),
    }
    for length in (4, 8):
        case["codebook"] = Codebook.of(1 + numbers.reshape(2, -1, length) % 3, "even")
        found, expected = (map(to_numpy, each.search_vectors(**_placed(case, each))) for each in (backend, oracle))
        if not all(map(np.array_equal, found, expected)):
            return f"{backend.name} and {oracle.name} round a group to different vectors of {length}."
    return None


def _wrong(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return ~np.asarray(np.isclose(found, expected, rtol=_TOLERANCE, atol=0.0, equal_nan=True))


def _cases() -> Iterator[dict[str, Any]]:
    """The keyword arguments of each call of `quantize_error`."""
    generator = np.random.default_rng(0)
    for layout, (width, candidates) in enumerate(_WIDTHS_AND_CANDIDATES):
        values = 2 * generator.random((_BLOCKS, width), np.float32) - 1
        values[0, 0], values[-1, -1] = 0.0, np.nan
        ranges = 0.6 + generator.random((_BLOCKS, candidates), np.float32)
        ranges[1] *= -1
        zero_points = 2 * generator.random((_BLOCKS, candidates), np.float32) - 1
        importance = generator.random((2, width), np.float32)
        grids = [(element, None) for element in _ELEMENTS] + [(IntFormat(3), zero_points)]
        for turn, (element, offsets) in enumerate(grids):
            case = {"values": values, "scales": ranges / element.highest, "element": element, "zero_points": offsets}
            # Every element meets every norm once; layouts and importance take turns.
            for step, norm in enumerate(NORMS, start=turn):
                if step % 2 == layout:
                    yield case | {"importance": importance if step % 4 < 2 else None, "norm": norm}
