"""The solver's parts, against their textbook forms in float64."""

from dataclasses import replace

import pytest
import torch
from support import randn, relative_error
from torch import nn

from ptq_cli import Recipe
from ptq_cli.calibration.statistics.moments import Moments
from ptq_cli.calibration.statistics.observers import Hessian
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.models.matrices import matrix_of, rows_of
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.model import RoundingKeys
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.batches import times
from ptq_cli.rounding.feedback import FactoredHessian, round_with_feedback
from ptq_cli.rounding.fit import NormalEquations, fit
from ptq_cli.rounding.refine import descend, refit_together
from ptq_cli.rounding.solve import round_plainly, search_scales, solve
from ptq_cli.scales.choose import grid_of

NATIVE = CpuBackend(cpu_bodies()[0])
COLUMNS = 160


def correlated(count, seed=0):
    mixing = torch.eye(COLUMNS) + randn(COLUMNS, 12, seed=7) @ randn(12, COLUMNS, seed=8) / 4
    return randn(count, COLUMNS, seed=seed) @ mixing * randn(COLUMNS, seed=9).mul(0.5).exp()


INPUTS, TARGET = correlated(2000), randn(COLUMNS, 48, seed=1)
METRIC = FactoredHessian.of(INPUTS.T @ INPUTS / INPUTS.square().sum(dim=0).mean(), 0.01)


def settings(**keys):
    return settings_for(resolve(Recipe(**{"method": "realign", "scheme": "w3a16", "group_size": 32} | keys)))


def cost(rounded):
    errors = TARGET - rounded.restored()
    return (METRIC.hessian @ errors * errors).sum(dim=0)


@pytest.mark.parametrize("backend", [TorchBackend(), NATIVE], ids=lambda backend: backend.name)
def test_feedback_gives_the_codes_of_the_gptq_paper(backend):
    scales, _ = search_scales(TARGET, settings(), "F32", backend, None)
    order = METRIC.hessian.diagonal().argsort(descending=True)
    upper = torch.linalg.cholesky(METRIC.hessian.double()[order][:, order].inverse(), upper=True)
    weights, expected = TARGET.double()[order], torch.empty_like(TARGET)
    for turn, column in enumerate(order):
        step = scales.values[:, column // 32]
        expected[column] = (weights[turn] / step).round().clamp(-4, 3)
        weights[turn:] -= upper[turn, turn:, None] * (weights[turn] - expected[column] * step) / upper[turn, turn]
    rounded, costs = round_with_feedback(TARGET, scales, settings().scheme, METRIC, backend)
    torch.testing.assert_close(costs, cost(rounded), rtol=1e-3, atol=0)
    torch.testing.assert_close(METRIC.costs(TARGET - rounded.restored()), cost(rounded), rtol=1e-3, atol=0)
    assert (rounded.levels == expected).all(dim=0).float().mean() > 0.9  # a near tie changes the rest of its row
    torch.testing.assert_close(METRIC.pivots[order].double(), upper.diagonal() ** -2, rtol=1e-3, atol=0)


def test_descent_ends_where_no_single_code_can_improve():
    rounded = round_plainly(TARGET, search_scales(TARGET, settings(), "F32", NATIVE, None)[0], settings())
    for _ in range(40):
        rounded, before = descend(TARGET, rounded, METRIC.hessian, NATIVE), cost(rounded)
        assert (cost(rounded) <= before * 1.0001).all()
    steps = rounded.scales.values.T.repeat_interleave(32, dim=0)
    slopes = METRIC.hessian @ (TARGET - rounded.restored()) / (METRIC.hessian.diagonal()[:, None] * steps)
    assert torch.equal((rounded.levels + slopes).round().clamp(-4, 3), rounded.levels)


@pytest.mark.parametrize("span", [16, 64, 256], ids=["within a group", "of two groups", "of all"])
def test_refitting_converges_to_the_least_squares_scales(monkeypatch, span):
    monkeypatch.setattr("ptq_cli.rounding.refine._SPAN_ON_CPU", span)
    rounded, _ = solve(TARGET, METRIC, settings(method="gptq"), "F32", NATIVE)
    for _ in range(40):
        before, rounded = (
            cost(rounded),
            descend(TARGET, rounded, METRIC.hessian, NATIVE, grid_of(settings(), "F32", None)),
        )
        assert (cost(rounded) <= before * 1.0001).all()
    root = torch.linalg.cholesky(METRIC.hessian.double()).T
    design = root @ torch.block_diag(*rounded.levels[:, 0].double().view(-1, 32, 1))
    expected = torch.linalg.lstsq(design, root @ TARGET[:, :1].double()).solution
    assert relative_error(rounded.scales.values[0], expected[:, 0]) < 1e-4


def refitted_together(rounded, keys, dtype, hessian=METRIC.hessian, target=TARGET):
    slopes, grid = times(hessian, target - rounded.restored()), grid_of(settings(**keys), dtype, rounded.scales.outer)
    width = rounded.scheme.block.columns or COLUMNS
    values = refit_together(rounded.levels, rounded.scales.values, width, hessian, slopes, grid)
    return replace(rounded, scales=replace(rounded.scales, values=values))


@pytest.mark.parametrize("size", [1.0, 2.0**-70])
@pytest.mark.parametrize("hessian", [METRIC.hessian, METRIC.hessian.expand(2, -1, -1)], ids=["one", "side by side"])
@pytest.mark.parametrize(("steps", "share"), [(2, 0.7), (12, 0.999)])
def test_refitting_together_converges_to_least_squares(monkeypatch, hessian, size, steps, share):
    monkeypatch.setattr("ptq_cli.rounding.refine._CONJUGATE_STEPS", steps)
    keys = {"group_size": 16}
    rounded = round_plainly(TARGET, search_scales(TARGET, settings(**keys), "F32", NATIVE, None)[0], settings(**keys))
    root, least = torch.linalg.cholesky(METRIC.hessian.double()).T, 0
    for levels, target in zip(rounded.levels.T.double(), TARGET.T.double(), strict=True):
        design = root @ torch.block_diag(*levels.view(-1, 16, 1))
        least += (design @ torch.linalg.lstsq(design, root @ target).solution - root @ target).square().sum()
    small = replace(rounded, scales=rounded.scales.map(lambda each: each * size))
    found = refitted_together(small, keys, "F32", hessian, TARGET * size).scales.map(lambda each: each / size)
    before = cost(rounded).sum()
    assert share < (before - cost(replace(rounded, scales=found)).sum()) / (before - least) < 1.001


@pytest.mark.parametrize(
    "keys",
    [
        {"granularity": "channel", "group_size": None},
        {"group_size": None, "tile_size": (1, 24)},
        {"asymmetric": True},
        {"scales": {"strategy": "adaptive", "format": "coded"}},
        *({"scheme": name, "group_size": None} for name in ("nvfp4a16", "mxfp4a16")),
    ],
    ids=str,
)
def test_refitting_together_stores_its_scales_and_raises_no_cost(keys):
    rounded = round_plainly(TARGET, search_scales(TARGET, settings(**keys), "BF16", NATIVE, None)[0], settings(**keys))
    refitted = refitted_together(rounded, keys, "BF16")
    grid, values = grid_of(settings(**keys), "BF16", rounded.scales.outer), refitted.scales.values.reshape(-1, 1)
    assert torch.equal(grid.store(values, "nearest"), values)
    assert (cost(refitted) <= cost(rounded) * 1.0001).all()
    assert cost(refitted).sum() < cost(rounded).sum() or keys["scheme"] == "mxfp4a16"  # whose steps are too coarse


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"asymmetric": True},
        {"asymmetric": True, "scales": {"strategy": "hqq", "zero_point": "real"}},
        {"scales": {"strategy": "adaptive", "format": "coded"}},
        {"scales": {"strategy": "minmax", "format": "power_of_two"}},
        {"group_size": None, "tile_size": (5, 24)},
        *({"scheme": name, "group_size": None} for name in ("w8a8", "fp8", "fp8-e5m2", "nvfp4a16", "mxfp4a16")),
    ],
    ids=str,
)
def test_each_step_lowers_the_cost_in_every_format(keys):
    plain = round_plainly(TARGET, search_scales(TARGET, settings(**keys), "BF16", NATIVE, None)[0], settings(**keys))
    swept, refined = (
        solve(TARGET, METRIC, settings(**keys, rounding={"refinements": count}), "BF16", NATIVE)[0] for count in (0, 3)
    )
    assert cost(refined).sum() < cost(swept).sum() < 0.7 * cost(plain).sum()


def statistics(inputs, originals, target=TARGET):
    moments = Moments(target.T)
    moments.add(inputs, originals)
    return moments.statistics()


@pytest.mark.parametrize("rows", [48, 200])
def test_the_correction_is_the_ridge_solution(rows):
    originals, target = INPUTS + 0.1 * correlated(2000, seed=2), randn(COLUMNS, rows, seed=1)
    found = fit(target.T, statistics(INPUTS, originals, target), None, RoundingKeys(correction_damping=0.2)).correction
    gram = INPUTS.double().T @ INPUTS.double()
    ridge = gram + 0.2 * gram.diagonal().mean() * torch.eye(COLUMNS)
    assert relative_error(found, ridge.inverse() @ (INPUTS.T @ (originals - INPUTS) @ target).double()) < 1e-3


def test_held_back_samples_tell_a_real_drift_from_noise():
    def chosen(count, drift):
        parts = [correlated(count, seed) for seed in (3, 4)]
        return fit(TARGET.T, *(statistics(part, drift(part)) for part in parts), RoundingKeys())

    real = chosen(2000, lambda inputs: inputs * 1.1)
    assert real.correction_damping < 0.02
    assert relative_error(INPUTS @ real.correction, 0.1 * INPUTS @ TARGET) < 0.05
    noisy = chosen(2000, lambda inputs: inputs + randn(*inputs.shape, seed=int(inputs[0, 0].abs() * 1e4)))
    assert noisy.correction is None
    white = fit(TARGET.T, *(statistics(randn(300, COLUMNS, seed=seed), None) for seed in (3, 4)), RoundingKeys())
    assert white.damping > 10 * real.damping  # any correlation in those is chance


def test_a_correction_is_shrunk_only_in_the_rows_that_it_would_swell():
    weight, gram = TARGET.T[:3] * torch.tensor([[1], [1e-3], [0]]), torch.eye(COLUMNS)
    wanted = 0.1 * TARGET[:, :3]
    found = fit(weight, NormalEquations(gram, gram @ wanted), None, RoundingKeys(correction_damping=1e-6))
    assert found.is_shrunk.tolist() == [False, True, False]
    assert relative_error(found.correction[:, 0], wanted[:, 0]) < 0.01
    assert relative_error(found.correction[:, 1], weight[1] / 3) < 0.01
    assert not found.correction[:, 2].any()


def test_a_hessian_that_will_not_factorize_gets_more_damping_and_then_a_fallback():
    thin = INPUTS[:10]
    raised = fit(TARGET.T, NormalEquations(thin.T @ thin, None), None, RoundingKeys(damping=0))
    assert (raised.damping, raised.fallback.startswith("damping raised from 0 to 0.01")) == (0.01, True)
    broken = fit(torch.ones(2, 4), NormalEquations(torch.full((4, 4), torch.inf), None), None, RoundingKeys())
    assert (broken.factored, broken.fallback.startswith("nearest rounding")) == (None, True)


def test_the_factor_is_lapacks_and_a_late_failure_is_noticed():
    inputs = randn(600, 300)
    factored = FactoredHessian.of(hessian := inputs.T @ inputs, 1.0)
    backwards = factored.order.flip(0)
    lower = torch.linalg.cholesky(hessian.double()[backwards][:, backwards])
    assert relative_error(factored.feedback, (lower / lower.diagonal()).T.flip(0, 1)) < 1e-5
    assert relative_error(factored.pivots[backwards], lower.diagonal().square()) < 1e-5
    first, second = factored.order[:2]  # which are factorized last
    hessian[first, second] = hessian[second, first] = 2 * hessian[first, first]
    assert FactoredHessian.of(hessian, 0.0) is None


def test_the_hessian_takes_little_over_half_the_multiplications(monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr("ptq_cli.kernel.products.integer_products", lambda: None)
    rows, hessian = randn(64, 1531), Hessian()
    with FlopCounterMode(display=False) as counter:
        hessian.update(rows[None])
    assert 0.5 < counter.get_total_flops() / (2 * 64 * 1531**2) < 0.57
    assert relative_error(hessian.mean, rows.double().T @ rows.double() / 64) < 1e-6


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv1d(3, 4, 5, stride=2, padding=1, bias=False),
        nn.Conv2d(3, 4, (3, 2), dilation=(2, 1), padding="same", padding_mode="reflect", bias=False),
        nn.Conv3d(3, 4, 2, stride=(1, 2, 3), bias=False),
    ],
    ids=str,
)
def test_a_convolution_is_its_patches_times_its_matrix(module):
    inputs = randn(2, 3, *[9] * len(module.kernel_size))
    assert (
        relative_error(rows_of(inputs, module) @ matrix_of(module).T, module(inputs).movedim(1, -1).flatten(0, -2))
        < 1e-5
    )
