"""A matrix that is solved in slabs, against the same matrix solved whole."""

import pytest
import torch
from support import randn

from ptq_cli import Recipe
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.feedback import FactoredHessian
from ptq_cli.rounding.slabs import Problem, solve_together
from ptq_cli.rounding.solve import solve

NATIVE = CpuBackend(cpu_bodies()[0])
INPUTS = randn(500, 128) + randn(500, 4, seed=1) @ randn(4, 128, seed=2)
METRIC = FactoredHessian.of(INPUTS.T @ INPUTS / 2500, 0.01)
# Later rows are larger, so a slab that chose an outer scale of its own would differ.
TARGET = randn(128, 1100, seed=3) * torch.linspace(0.1, 2, 1100)


@pytest.mark.parametrize(
    ("keys", "slabs"),
    [
        ({"scheme": "w3a16", "group_size": 32, "asymmetric": True}, 3),
        ({"scheme": "nvfp4a16"}, 3),
        ({"scheme": "fp8-block"}, 3),
        ({"scheme": "w4a16", "granularity": "tensor"}, 1),
    ],
    ids=["zero points", "an outer scale", "tiles", "one scale"],
)
def test_slabs_join_to_the_whole(keys, slabs):
    settings = settings_for(resolve(Recipe(method="gptq", **keys)))
    problem = Problem(TARGET, settings, "F32", METRIC, None, None, NATIVE)
    ((found, fallback),), (expected, _) = (
        solve_together([problem], SINGLE_PROCESS),
        solve(TARGET, METRIC, settings, "F32", NATIVE),
    )
    assert (len(problem.slabs), fallback) == (slabs, None)
    torch.testing.assert_close(vars(found.scales), vars(expected.scales))
    assert (found.levels == expected.levels).float().mean() > 0.99  # a product's last bit may depend on its shape


def test_fallbacks_are_counted_over_all_slabs():
    settings = settings_for(resolve(Recipe(scales={"strategy": "negative_min"})))
    target = TARGET.clone()
    target[:, ::100] = target[:, ::100].abs()
    ((_, fallback),) = solve_together([Problem(target, settings, "F32", None, None, None, NATIVE)], SINGLE_PROCESS)
    assert fallback.startswith("min-max in 11 blocks")


@pytest.mark.parametrize("couples_rows", [False, True])
@pytest.mark.parametrize(
    "keys", [{"scheme": "w4a16", "group_size": 32, "asymmetric": True}, {"scheme": "Q4_K"}], ids=str
)
def test_experts_are_solved_in_one_batch_as_they_would_be_alone(monkeypatch, keys, couples_rows):
    settings, problems = settings_for(resolve(Recipe(method="realign", **keys))), []
    for expert in range(3):
        inputs = randn(600, 512, seed=expert) * randn(512, seed=expert + 5).exp()
        inputs += randn(600, 4, seed=1) @ randn(4, 512, seed=expert + 9)
        factored = FactoredHessian.of(inputs.T @ inputs / inputs.square().sum(dim=0).mean(), 0.1)
        for seed in (20 + expert, 30 + expert):
            gradients = randn(60, 24, seed=seed)
            outputs = [gradients.T @ gradients] if couples_rows else None
            problems.append(Problem(randn(512, 24, seed=seed), settings, "F32", factored, None, None, NATIVE, outputs))
    alone = [solve_together([each], SINGLE_PROCESS)[0][0] for each in problems]
    sweep, shapes = CpuBackend._sweep, set()
    monkeypatch.setattr(CpuBackend, "_sweep", lambda *given: shapes.add(len(given[1].feedback)) or sweep(*given))
    for (found, _), expected in zip(solve_together(problems, SINGLE_PROCESS), alone, strict=True):
        assert (found.levels.round() == expected.levels.round()).float().mean() > 0.9  # a near tie changes its row
    assert shapes == {3}
