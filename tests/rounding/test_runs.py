"""The solver asks a format for a run of columns, so it also serves a vector codebook that it has never heard of."""

import itertools
from dataclasses import dataclass, replace

import torch
from support import randn

from ptq_cli import Recipe
from ptq_cli.formats.elements import IntFormat
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.feedback import round_with_feedback, spread_over
from ptq_cli.rounding.fit import NormalEquations, fit
from ptq_cli.rounding.runs import sweep_runs
from ptq_cli.rounding.solve import round_plainly, solve

NATIVE = CpuBackend(cpu_bodies()[0])
INPUTS = randn(500, 64) @ (torch.eye(64) + randn(64, 6, seed=1) @ randn(6, 64, seed=2) / 2)
TARGET, SCALES = randn(64, 40, seed=3), Scales(torch.full((40, 2), 0.5))
SCALAR = settings_for(resolve(Recipe(method="realign", scheme="w3a16", group_size=32)))
PAIRS = torch.tensor([pair for pair in itertools.product(range(-4, 4), repeat=2) if sum(pair) % 2 == 0]).float()


@dataclass(frozen=True)
class EvenPairs(IntFormat):
    run_length = 2

    def quantize_run(self, values, scales, zero_points, hessian):
        errors = values - PAIRS[:, :, None] * scales
        return PAIRS[(hessian @ errors * errors).sum(dim=1).argmin(dim=0)].T


VECTOR = replace(SCALAR, scheme=replace(SCALAR.scheme, element=EvenPairs(3)))


def factored(element):
    equations = NormalEquations(INPUTS.T @ INPUTS, None)
    return fit(
        TARGET.T, equations, None, SCALAR.rounding.model_copy(update={"damping": 0.01}), element=element
    ).factored


def test_runs_of_one_column_give_the_codes_of_the_native_sweep():
    metric = factored(SCALAR.scheme.element)
    native, _ = round_with_feedback(TARGET, SCALES, SCALAR.scheme, metric, NATIVE)
    steps = spread_over(TARGET, SCALES, SCALAR.scheme).take(metric.order)
    terms = TARGET[metric.order], torch.zeros_like(TARGET), metric.feedback, metric.hessian_of_run
    assert torch.equal(sweep_runs(*terms, steps, SCALAR.scheme.element)[0], native.levels[metric.order])


def test_each_vector_is_the_best_once_the_later_columns_have_made_up_for_it():
    metric = factored(VECTOR.scheme.element)
    rounded, _ = round_with_feedback(TARGET, SCALES, VECTOR.scheme, metric, NATIVE)
    assert torch.equal(metric.order[::2] + 1, metric.order[1::2]) and not (metric.order[::2] % 2).any()
    for stop in range(2, 65, 2):
        done = metric.order[:stop]
        reduced = metric.hessian.double().inverse()[done][:, done].inverse()
        levels = rounded.levels[done].repeat(len(PAIRS), 1, 1)
        levels[:, -2:] = PAIRS[:, :, None]
        errors = (TARGET[done] - 0.5 * levels).double()
        assert torch.equal(PAIRS[(reduced @ errors * errors).sum(dim=1).argmin(dim=0)].T, rounded.levels[done[-2:]])


def test_feedback_and_descent_each_gain_and_keep_to_the_codebook():
    metric = factored(VECTOR.scheme.element)
    results = [
        round_plainly(TARGET, SCALES, VECTOR),
        round_with_feedback(TARGET, SCALES, VECTOR.scheme, metric, NATIVE)[0],
        solve(TARGET, metric, VECTOR, "F32", NATIVE, fixed=SCALES)[0],
    ]
    plain, fed, refined = (float(metric.costs(TARGET - each.restored()).sum()) for each in results)
    assert refined < fed < plain / 2
    assert not any((each.levels.view(32, 2, 40).sum(dim=1) % 2).any() for each in results)
