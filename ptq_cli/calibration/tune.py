"""Gradient descent on one block's codes and scales, towards the original block's outputs."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ptq_cli.calibration.data import TUNING_USES
from ptq_cli.calibration.original import OUTPUT, record_original
from ptq_cli.calibration.stage import Solution
from ptq_cli.calibration.statistics.gradients import OutputCosts, token_weights
from ptq_cli.models.spill import Stored
from ptq_cli.recipe.model import TuningKeys
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import TuningRecord
from ptq_cli.replay.replay import Pass, Replay
from ptq_cli.rounding.solve import may_move_scales
from ptq_cli.rounding.tunable import Tunable
from ptq_cli.scales.choose import grid_of

# How far a parameter whose gradient never changed sign would get, in steps of the grid.
_CODE_TRAVEL = 0.3
_SCALE_TRAVEL = 0.15
_CHECKS = 3
_DIVERGED = 2.0


@dataclass(frozen=True)
class _Example:
    """A batch that waits before the block, and the original block's output for it."""

    waiting: Pass
    wanted: Tensor
    output_hessians: list[Tensor]
    squared_norms: Stored | None

    def loss(self, found: Tensor) -> Tensor:
        """The mean squared error of the positions, each relative to its size, and weighed by any end loss."""
        wanted = self.wanted.to(found.device)
        axes = tuple(range(1, wanted.ndim)) if wanted.ndim > 3 else (-1,)
        power = wanted.square().mean(dim=axes)
        power, errors = power.clamp(min=max(float(power.median()) / 100, 1e-30)), found - wanted
        if self.squared_norms is None or wanted.ndim > 3:
            return (errors.square().mean(dim=axes) / power).mean()
        tiles = errors.split([len(hessian) for hessian in self.output_hessians], dim=-1)
        costs = [tile @ hessian * tile for tile, hessian in zip(tiles, self.output_hessians, strict=True)]
        weights = token_weights(self.squared_norms.load().view_as(power) * power) / power
        return (torch.cat(costs, dim=-1).mean(dim=-1) * weights).mean()


def tune_block(
    replay: Replay, solutions: list[Solution], keys: TuningKeys, costs: OutputCosts | None
) -> tuple[list[Solution], TuningRecord | None]:
    """Installs and returns the state that did best on the samples kept for checking, which may be the first."""
    world, (training, checking) = replay.world, (_examples(replay, use, costs) for use in TUNING_USES)
    if not all(any(world.all_gather(bool(examples))) for examples in (training, checking)):
        return solutions, None

    def check() -> float:
        losses = (float(each.loss(replay.block_output(each.waiting))) * each.waiting.batch.size for each in checking)
        return sum(world.all_gather(sum(losses))) / size

    size = sum(world.all_gather(sum(each.waiting.batch.size for each in checking)))
    best, best_step, has_diverged = solutions, 0, False
    lowest = before = check()
    for step, state in _descend(solutions, training, keys, replay) if 0 < before < math.inf else ():
        if has_diverged := not (loss := check()) < _DIVERGED * before:
            break
        if loss < lowest:
            best, best_step, lowest = state, step, loss
    for solution in best:
        solution.install()
    before, lowest = (figure(loss) if math.isfinite(loss) else 0.0 for loss in (before, lowest))
    return best, TuningRecord(before=before, after=lowest, best_step=best_step, diverged=has_diverged)


def _descend(
    solutions: list[Solution], examples: list[_Example], keys: TuningKeys, replay: Replay
) -> Iterator[tuple[int, list[Solution]]]:
    """Yields a few of the states that it passes through, installed. Workers take the steps that one would."""
    tunables = [_tunable(solution) for solution in solutions]
    weights = [solution.module.get_parameter("weight") for solution in solutions]
    rate = 2 * keys.learning_rate / keys.steps  # it falls to zero in a straight line
    groups = [
        {"params": [each.code_offsets for each in tunables], "lr": rate * _CODE_TRAVEL},
        {"params": [each.log_scales for each in tunables], "lr": rate * _SCALE_TRAVEL},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-30, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / keys.steps)
    shuffler = random.Random(0)
    own = {example.waiting.batch.number: example for example in examples}
    numbers = replay.world.sorted_union(own)
    order = itertools.chain.from_iterable(shuffler.sample(numbers, len(numbers)) for _ in itertools.count())
    for step, number in zip(range(1, keys.steps + 1), order, strict=False):
        gradients: Iterable[Tensor] = map(torch.zeros_like, weights)
        if example := own.get(number):
            gradients = replay.block_gradients(example.waiting, example.loss, weights)
        for tunable, solution, gradient in zip(tunables, solutions, gradients, strict=True):
            replay.world.all_reduce(gradient := gradient.contiguous())
            tunable.take_gradient(gradient.movedim(solution.layer.output_axis, 0).flatten(1).T)
        optimizer.step()
        schedule.step()
        for tunable in tunables:
            tunable.update()
        state = [replace(each, rounded=tunable.current) for each, tunable in zip(solutions, tunables, strict=True)]
        for solution in state:
            solution.install()
        if step * _CHECKS // keys.steps > (step - 1) * _CHECKS // keys.steps:
            yield step, state


def _tunable(solution: Solution) -> Tunable:
    layer, rounded = solution.layer, solution.rounded
    moves = solution.has_own_scales and may_move_scales(layer.settings)
    assert solution.offsets is not None
    grid = grid_of(layer.settings, layer.scale_dtype, rounded.scales.outer) if moves else None
    return Tunable(rounded, solution.offsets, grid)


def _examples(replay: Replay, use: str, costs: OutputCosts | None) -> list[_Example]:
    hessians, norms = ([each.load() for each in costs.hessians], costs.squared_norms) if costs else ([], {})
    stream, original = replay.streams
    records = record_original(replay, [use], {OUTPUT: original.resident} if original.resident else {}, {})
    return [
        _Example(each, wanted, hessians, norms.get(each.batch.number))
        for each in replay.waiting(stream, [use])
        if each.call and each.call.module is stream.resident
        if (wanted := records.get(each.batch.number, {}).get(OUTPUT)) is not None and wanted.is_floating_point()
    ]
