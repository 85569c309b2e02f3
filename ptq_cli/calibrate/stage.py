"""Solving the layers that share an input, from the batches that wait before them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ptq_cli.arrays import Array
from ptq_cli.calibrate.moments import Moments
from ptq_cli.calibrate.patches import matrix_of, rows_of
from ptq_cli.formats.quantized import Scales, joined
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.walk import Stop
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.manifest import RoundingRecord
from ptq_cli.rounding.feedback import Metric, Rounded
from ptq_cli.rounding.fit import Fit, fit
from ptq_cli.rounding.refine import slack
from ptq_cli.rounding.solve import round_plainly, search_scales, solve
from ptq_cli.scales.choose import outer_scales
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
        for unit in units:
            parts = [targets[layer.name] for layer in unit]
            stacked = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            job = _Rounding(unit[0], fitted.metric, fixed.get(unit[0].name), importance, backend)
            rounded, fallback = job.together(stacked, self._team)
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
            del rounded, own

    def _fit(self) -> Fit:
        parts = [found for moments in (self._main, self._held_back) if (found := moments.statistics(self._team))]
        del self._main, self._held_back
        if not parts:
            return Fit(None, None, None, None, None)
        return fit(parts[0], parts[1] if len(parts) > 1 else None, self._keys, self._team)


@dataclass(frozen=True)
class _Rounding:
    layer: Layer
    metric: Metric | None
    fixed: Scales | None
    importance: Tensor | None
    backend: Backend

    def together(self, target: Tensor, team: Team) -> tuple[Rounded, str | None]:
        """Each member takes some rows, unless one search has to see them all."""
        layer, height = self.layer, self.layer.scheme.block.rows
        is_one_search = layer.treatment.strategy.sees_whole_tensor or layer.scheme.scale_storage == "coded"
        if team.size == 1 or height is None or self.fixed or is_one_search:
            return self._alone(target)
        matrix = target.T.numpy() if target.is_cpu else target.T
        outer = outer_scales(matrix, layer.treatment, layer.scale_dtype, self.backend)
        blocks = team.span(-(-target.shape[1] // height))
        rows, levels, own = slice(blocks.start * height, blocks.stop * height), target.new_zeros(target.shape), None
        if blocks.stop > blocks.start:
            part, fallback = self._alone(target[:, rows], outer)
            levels[:, rows], own = part.levels, (part.scales, fallback)
        team.add_up(levels)
        scales, fallbacks = zip(*filter(None, team.gather(own)), strict=True)
        whole = replace(joined(scales, axis=0), outer=scales[0].outer)
        return Rounded(layer.scheme, levels, whole), "; ".join(filter(None, fallbacks)) or None

    def _alone(self, target: Tensor, outer: Array | None = None) -> tuple[Rounded, str | None]:
        treatment, dtype, target = self.layer.treatment, self.layer.scale_dtype, target.contiguous()
        if self.metric:
            return solve(target, self.metric, treatment, dtype, self.backend, self.fixed, outer)
        if self.fixed:
            return round_plainly(target, self.fixed, treatment), None
        scales, fallback = search_scales(target, treatment, dtype, self.backend, self.importance, outer)
        return round_plainly(target, scales, treatment), fallback
