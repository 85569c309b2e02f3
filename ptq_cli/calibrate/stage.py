"""Solving the layers that share an input, from the batches that wait before them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ptq_cli.calibrate.moments import Moments
from ptq_cli.calibrate.patches import matrix_of, rows_of
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.walk import Stop
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.manifest import RoundingRecord
from ptq_cli.rounding.feedback import Rounded
from ptq_cli.rounding.fit import Fit, fit
from ptq_cli.rounding.refine import slack
from ptq_cli.rounding.slabs import Problem, solve_together
from ptq_cli.team.base import Team


@dataclass(frozen=True)
class Solution:
    layer: Layer
    module: nn.Module
    weight: Tensor
    """As it was, [outputs, inputs]."""
    rounded: Rounded
    record: RoundingRecord
    fallback: str | None
    has_own_scales: bool
    slack: Tensor | None
    """Only where tuning follows."""


class Stage:
    """Its layers have the same keys for rounding and for activations."""

    def __init__(self, layers: list[Layer], modules: Mapping[str, nn.Module], has_residual: bool, team: Team) -> None:
        self._team = team
        self.layers, self._modules, self._has_residual = layers, modules, has_residual
        self._keys = layers[0].treatment.rounding
        self._weight = torch.cat([matrix_of(modules[layer.name]) for layer in layers])
        self._main, self._held_back = Moments(self._weight), Moments(self._weight)

    def add(self, stop: Stop, inputs: Tensor, original: Tensor | None, is_held_back: bool) -> None:
        """`inputs` are the stop's as the layers really get them. `original` is from `record_original`."""
        if self._keys.kind == "nearest":
            return
        moments, rows = self._held_back if is_held_back else self._main, rows_of(inputs, stop.module)
        original = None if original is None else original.to(rows.device)
        if not self._has_residual:
            is_paired = original is not None and original.shape == inputs.shape
            moments.add(rows, rows_of(original, stop.module) if original is not None and is_paired else None)
        elif stop.residual is not None and stop.residual.shape[:-1] == inputs.shape[:-1]:
            is_paired = original is not None and original.shape == stop.residual.shape
            wanted = rows_of(original, stop.module) if original is not None and is_paired else None
            moments.add_with_residual(rows, rows_of(stop.residual, stop.module), wanted)
        else:
            moments.add_with_residual(rows, rows.new_zeros(len(rows), len(self._weight)), None)

    def solve(
        self,
        units: list[Unit],
        fixed: Mapping[str, Scales],
        importance: Tensor | None,
        backend: Backend,
        with_slack: bool,
    ) -> Iterator[Solution]:
        """`units` divide the layers. Those with `fixed` scales stand alone."""
        fitted = self._fit()
        record = RoundingRecord(
            kind=self._keys.kind if fitted.metric else "nearest",
            damping=fitted.damping,
            correction_damping=fitted.correction_damping,
            residual=self._has_residual and fitted.correction is not None,
        )
        target = self._weight.T
        if fitted.correction is not None:
            target = fitted.correction.mul_(self._weight.any(dim=1)).add_(target)  # a pruned row stays zero
        heights = [layer.shape[0] for layer in self.layers]
        names = [layer.name for layer in self.layers]
        targets = dict(zip(names, target.split(heights, dim=1), strict=True))
        weights = dict(zip(names, self._weight.split(heights), strict=True))

        def problem(unit: Unit) -> Problem:
            first, parts = unit[0], [targets[layer.name] for layer in unit]
            stacked = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            scales = fixed.get(first.name)
            return Problem(stacked, first.treatment, first.scale_dtype, fitted.metric, scales, importance, backend)

        for unit, (rounded, fallback) in zip(units, solve_together(list(map(problem, units)), self._team), strict=True):
            fallback = "; ".join(filter(None, (fallback, fitted.fallback))) or None
            start = 0
            for layer in unit:
                rows = slice(start, start := start + layer.shape[0])
                scales = rounded.scales.take(rows) if len(unit) > 1 and layer.scheme.block.rows else rounded.scales
                own = replace(rounded, levels=rounded.levels[:, rows].contiguous(), scales=scales)
                module, weight = self._modules[layer.name], weights[layer.name]
                hessian = fitted.metric.hessian if fitted.metric else None
                loose = slack(targets[layer.name], own, hessian) if with_slack else None
                yield Solution(layer, module, weight, own, record, fallback, layer.name not in fixed, loose)

    def _fit(self) -> Fit:
        parts = [found for moments in (self._main, self._held_back) if (found := moments.statistics(self._team))]
        del self._main, self._held_back
        if not parts:
            return Fit(None, None, None, None, None)
        return fit(parts[0], parts[1] if len(parts) > 1 else None, self._keys, self._team)
