"""`nearest` against outside oracles, over every code and every tie."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ptq_cli.formats.elements import E2M1, E4M3, E5M2, IntFormat

FLOATS = [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2), (E2M1, ml_dtypes.float4_e2m1fn)]
each_float = pytest.mark.parametrize(("element", "dtype"), FLOATS, ids=["e4m3", "e5m2", "e2m1"])


def finite_values(element, dtype):
    values = np.arange(1 << element.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def codes_ties_and_neighbours(grid):
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return points[(grid[0] <= points) & (points <= grid[-1])]


def rounded(points, element):
    return element.nearest(torch.tensor(points, dtype=torch.float32)).numpy()


@each_float
def test_float_limits_match_ml_dtypes(element, dtype):
    info = ml_dtypes.finfo(dtype)
    assert (element.lowest, element.highest) == (float(info.min), float(info.max))
    assert 2.0**element.min_exponent == float(info.smallest_normal)


@each_float
def test_floats_round_like_ml_dtypes(element, dtype):
    points = codes_ties_and_neighbours(finite_values(element, dtype))
    np.testing.assert_array_equal(rounded(points, element), points.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_round_like_rint(bits, narrow):
    grid = np.arange(-(2 ** (bits - 1)) + narrow, 2 ** (bits - 1), dtype=np.float32)
    element = IntFormat(bits, narrow)
    assert (element.lowest, element.highest) == (grid[0], grid[-1])
    points = codes_ties_and_neighbours(grid)
    np.testing.assert_array_equal(rounded(points, element), np.rint(points))


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, IntFormat(2), IntFormat(8, narrow=True)], ids=str)
def test_overflow_saturates_and_nan_stays(element):
    for limit in (element.lowest, element.highest):
        beyond = limit * np.array([1.0001, 1.04, 1.1, 1.5, 2, 1e30, np.inf])
        np.testing.assert_array_equal(rounded(beyond, element), limit)
    assert np.isnan(rounded([np.nan], element)).all()


@pytest.mark.parametrize("element", [E4M3, IntFormat(4)], ids=str)
def test_the_input_is_left_alone(element):
    values = torch.tensor([0.3, -1000.0])
    element.nearest(values)
    assert torch.equal(values, torch.tensor([0.3, -1000.0]))
