"""What the solver would ask of a GPU, counted on tensors with no values; and its results with TF32's products."""

import pytest
import torch
from launches import Counting, CountingBackend, shapes_only
from support import randn
from torch.utils._python_dispatch import TorchDispatchMode

from ptq_cli import Recipe
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.feedback import FactoredHessian, round_with_feedback
from ptq_cli.rounding.refine import descend
from ptq_cli.rounding.solve import solve
from ptq_cli.scales.choose import grid_of

SETTINGS = settings_for(resolve(Recipe(method="realign", scheme="w4a16", group_size=128)))


def counts(columns, experts):
    (target, scales, factored), counting = shapes_only(columns, 1024, experts), Counting()
    with counting:
        rounded, _ = round_with_feedback(target, scales, SETTINGS.scheme, factored, CountingBackend(counting))
        descend(target, rounded, factored.hessian, CountingBackend(counting))
    return counting


def test_launches_of_the_sweep_and_the_descent_stop_growing_with_size():
    wide, wider, few, many = counts(8192, 1), counts(28672, 1), counts(2048, 2), counts(2048, 16)
    assert wide.launches == wider.launches < 130 and few.launches == many.launches < 70
    assert [(each.sweeps, each.syncs) for each in (wider, many)] == [(32, 0), (8, 0)]


def test_so_do_those_of_refitting_scales():
    def launches(columns):
        (target, scales, factored), counting = shapes_only(columns, 1024, 1), Counting()
        rounded, _ = round_with_feedback(target, scales, SETTINGS.scheme, factored, CountingBackend(counting))
        with counting:
            descend(target, rounded, factored.hessian, CountingBackend(counting), grid_of(SETTINGS, "BF16", None))
        return counting.launches

    assert launches(8192) == launches(28672) < 160


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_refitting_scales_never_waits_for_the_host(dtype):
    (target, scales, factored), counting = shapes_only(512, 1024, 1), Counting()
    rounded, _ = round_with_feedback(target, scales, SETTINGS.scheme, factored, CountingBackend(counting))
    with counting:
        descend(target, rounded, factored.hessian, CountingBackend(counting), grid_of(SETTINGS, dtype, None))
        assert counting.syncs == 0
        float(target.sum())
    assert counting.syncs == 1


class Tf32(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = [(each.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for each in args]
        return operation(*args, **kwargs or {})


def test_products_in_tf32_leave_the_cost_as_it_is():
    inputs = randn(3000, 512) + randn(3000, 8, seed=1) @ randn(8, 512, seed=2)
    inputs[:, :4] *= 100
    factored, target = FactoredHessian.of(inputs.T @ inputs / inputs.square().sum(dim=0).mean(), 0.01), randn(512, 256)
    exact, _ = solve(target, factored, SETTINGS, "BF16", CpuBackend(cpu_bodies()[0]))
    with Tf32():
        coarse, _ = solve(target, factored, SETTINGS, "BF16", CpuBackend(cpu_bodies()[0]))
    assert not torch.equal(exact.levels, coarse.levels)
    costs = [float(factored.costs(target - each.restored()).sum()) for each in (exact, coarse)]
    assert costs[1] == pytest.approx(costs[0], rel=0.005)
