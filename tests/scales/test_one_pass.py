"""The native pass over rows, against the search and the rounding that it stands in for."""

import numpy as np
import pytest
from support import randn

from ptq_cli import Recipe
from ptq_cli.base.dtypes import LIMITS, narrow, widen
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.scales.choose import choose_scales
from ptq_cli.scales.one_pass import OnePass

RECIPES = [
    {"scheme": "w4a16", "group_size": 64},
    {"scheme": "w3a16", "group_size": 21, "scales": {"signed": False, "norm": 2.4}},
    {"scheme": "w8a16"},
    {"scheme": "w5a16", "group_size": 32, "scales": {"narrow": True, "candidates": 1}},
]


def one_pass(keys, dtype, body):
    settings = settings_for(resolve(Recipe(**keys)))
    return settings, OnePass.of(settings, dtype, 2688, CpuBackend(body, 2))


@pytest.mark.parametrize("body", cpu_bodies())
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("keys", RECIPES, ids=str)
def test_it_gives_the_scales_codes_and_errors_of_the_two_steps(keys, dtype, body):
    weights = (randn(24, 2688) ** 3).numpy()
    weights[1], weights[2, :672], weights[3] = 0, 0, np.abs(weights[3])
    (settings, native), rows = one_pass(keys, dtype, body), narrow(weights, dtype)
    found, errors = native.quantize(rows, LIMITS[dtype].largest)
    scales, _ = choose_scales(rows, settings, dtype, CpuBackend(body))
    assert np.mean(abs(found.scales.values) == abs(scales.values)) > 0.999  # a last bit may break a tie
    assert np.array_equal(widen(narrow(found.scales.values, dtype)), found.scales.values)
    expected, its_errors = round_to_nearest(rows, found.scales, settings.scheme, LIMITS[dtype].largest)
    assert np.array_equal(found.codes, expected.codes) and errors.clipped == its_errors.clipped
    np.testing.assert_allclose([errors.signal, errors.noise], [its_errors.signal, its_errors.noise], rtol=1e-4)


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf, 1e-30, 3e38])
def test_it_leaves_rows_at_the_ends_of_the_floats_to_the_two_steps(odd):
    rows = randn(3, 2688).numpy()
    rows[2, -64:] = odd
    assert one_pass(RECIPES[0], "F32", "portable")[1].quantize(rows, LIMITS["F32"].largest) is None
