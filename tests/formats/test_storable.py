"""Rounding scales to what a dtype can hold, against its list of values from ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from ptq_cli.formats.scale_formats.floats import FloatScales, PowerOfTwoScales


def positive_values(dtype):
    values = np.arange(1, 1 << 15, dtype=np.uint16).view(dtype).astype(np.float32)
    return values[np.isfinite(values) & (values >= 2.0**-126)]


@pytest.mark.parametrize(("name", "dtype"), [("F16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_each_direction_picks_the_right_neighbour(name, dtype):
    values, rounder = positive_values(dtype), FloatScales(name)
    below, above = values[:-1], values[1:]
    for share, nearest in ((0.25, below), (0.75, above)):
        between = below + np.float32(share) * (above - below)
        for direction, expected in (("floor", below), ("nearest", nearest), ("ceiling", above)):
            np.testing.assert_array_equal(rounder.round(between, direction), expected)
            np.testing.assert_array_equal(rounder.round(values, direction), values)
    assert rounder.round(np.float32([0, np.inf]), "ceiling").tolist() == [values[0], values[-1]]


def test_powers_of_two():
    scales = np.float32([0, 0.25, 0.2501, 0.36, 0.4999, np.inf])
    expected = {"floor": [0.25] * 4, "nearest": [0.25, 0.25, 0.5, 0.5], "ceiling": [0.25, 0.5, 0.5, 0.5]}
    for direction, powers in expected.items():
        assert PowerOfTwoScales().round(scales, direction).tolist() == [2.0**-126, *powers, 2.0**127]
