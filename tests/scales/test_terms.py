"""Both levels of GGUF's scales: the search, and the solver's refit."""

import numpy as np
import pytest
import torch
from support import randn

from ptq_cli import Recipe
from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.layout import weight_layout
from ptq_cli.formats.quantized import converted
from ptq_cli.kernel.cpu import CpuBackend
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.feedback import FactoredHessian
from ptq_cli.rounding.refit_terms import refit_terms
from ptq_cli.rounding.solve import solve
from ptq_cli.scales.choose import choose_scales

PORTABLE = CpuBackend("portable")
WEIGHTS = (0.02 * randn(24, 512) * randn(24, 512, seed=1).mul(0.3).exp()).numpy()
SCALAR = [name for name in BLOCK_TYPES if name not in CODEBOOKS]
each_type = pytest.mark.parametrize("name", SCALAR)


def settings_of(name, **keys):
    return settings_for(resolve(Recipe(scheme=name, **keys)))


def as_stored(weights, scales, scheme, levels=None):
    """The values that come back from the bytes of a file."""
    quantized, _ = round_to_nearest(weights, converted(scales, to_numpy), scheme, 65504, levels)
    layout = weight_layout(scheme, weights.shape, "F16", True)
    return layout.restore(lambda _: layout.store_codes(quantized)).dequantize("F32")


@np.errstate(all="ignore")
def errors(weights, settings, backend=PORTABLE, importance=None):
    placed = None if importance is None else backend.place(importance)
    scales, _ = choose_scales(backend.place(weights), settings, "F16", backend, placed)
    return (as_stored(weights, scales, settings.scheme) - weights).astype(np.float64) ** 2


@each_type
def test_the_search_beats_min_max_alike_in_numpy_and_torch(name):
    searched = settings_of(name, scales={"strategy": "mse", "norm": 2})
    found = errors(WEIGHTS, searched).sum()
    assert found < 0.95 * errors(WEIGHTS, settings_of(name, method="minmax")).sum()
    assert errors(WEIGHTS, searched, TorchBackend()).sum() == pytest.approx(found, rel=1e-3)


@each_type
def test_importance_moves_error_to_the_columns_that_matter_less(name):
    settings, importance = settings_of(name, scales={"norm": 2}), randn(512).mul(1.5).exp().numpy()
    assert (errors(WEIGHTS, settings, importance=importance) @ importance).sum() < 0.9 * (
        errors(WEIGHTS, settings) @ importance
    ).sum()


@each_type
@pytest.mark.parametrize("method", ["mse", "minmax"])
def test_awkward_rows(name, method):
    weights = WEIGHTS[:6].copy()
    weights[0], weights[1], weights[2, :256], weights[3] = 0, 0.25, 0, np.abs(weights[3])
    weights[4] *= 1e4
    weights[5, ::64] *= 100
    found = errors(weights, settings_of(name, method=method)).mean(axis=1)
    assert found[0] < 1e-13
    assert (found[1:] < 0.2 * (weights[1:].astype(np.float64) ** 2).mean(axis=1)).all()


@pytest.mark.parametrize("name", [name for name in SCALAR if not BLOCK_TYPES[name].has_plain_scales])
def test_a_refit_lowers_each_rows_cost_and_can_be_stored(name):
    inputs = randn(2000, 512) + randn(2000, 40, seed=2) @ randn(40, 512, seed=3) / 4
    factored, target = FactoredHessian.of(inputs.T @ inputs / 2000, 0.01), torch.from_numpy(WEIGHTS).T.contiguous()
    settings = settings_of(name, rounding={"kind": "gptq"})
    before, _ = solve(target, factored, settings, "F16", PORTABLE)
    after = refit_terms(target, before, factored.hessian)
    old, new = (factored.costs(target - each.restored()) for each in (before, after))
    assert (new <= old * 1.0001).all() and new.sum() < 0.999 * old.sum()
    stored = as_stored(WEIGHTS, after.scales, settings.scheme, after.levels.T.numpy())
    np.testing.assert_allclose(stored, after.restored().T, atol=1e-7)
