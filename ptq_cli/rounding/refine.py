"""Improving codes and scales in turn. No step raises a row's cost. Matrices are transposed, as in feedback.py."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.feedback import Rounded, panels, spread_over
from ptq_cli.scales.grid import Grid


def descend(target: Tensor, rounded: Rounded, hessian: Tensor, backend: Backend) -> Rounded:
    """Coordinate descent: each code in turn becomes the best one, given all the others."""
    steps, current = spread_over(target, rounded.scales, rounded.scheme), rounded.restored()
    levels, errors = torch.empty_like(target), target - current
    for panel in panels(len(target)):
        shares, own = hessian[panel] / hessian.diagonal()[panel, None], steps.take(panel)
        best = torch.addmm(current[panel], shares, errors)
        levels[panel], moves = backend.sweep(
            best, current[panel], shares[:, panel], own.values, rounded.scheme.element, zero_points=own.zero_points
        )
        errors[panel] += moves
    return replace(rounded, levels=levels)


def offsets(target: Tensor, rounded: Rounded, hessian: Tensor | None, output_hessians: Sequence[Tensor] = ()) -> Tensor:
    """How far from its level each weight would best lie, given all the others, in units of its scale."""
    errors = target - rounded.restored()
    tiles = errors.split([len(each) for each in output_hessians] or errors.shape[1], dim=1)
    for tile, coupling in zip(tiles, output_hessians, strict=False):
        tile.copy_(tile @ coupling / coupling.diagonal())
    moves = errors if hessian is None else hessian @ errors / hessian.diagonal()[:, None]
    steps: Tensor = spread_over(target, rounded.scales, rounded.scheme).values
    return moves / steps


def refit_scales(target: Tensor, rounded: Rounded, hessian: Tensor, grid: Grid) -> Rounded:
    """Least squares for each row's scales, a group at a time, so that later groups see the earlier ones as stored."""
    scales, errors = rounded.scales.values.clone(), target - rounded.restored()
    width = rounded.scheme.block.columns or len(target)
    for group in range(scales.shape[1]):
        span = slice(group * width, (group + 1) * width)
        levels, old = rounded.levels[span], scales[:, group]
        slope = (hessian[span] @ errors).mul_(levels).sum(dim=0)
        curvature = (hessian[span, span] @ levels).mul_(levels).sum(dim=0)
        ideal = old + (slope / curvature).nan_to_num(0, 0, 0)
        new = grid.for_rows(torch.tensor([group])).store(ideal[:, None], "nearest")[:, 0]
        new = torch.where((new - ideal).abs() < (old - ideal).abs(), new, old)
        errors[span].addcmul_(levels, old - new)
        scales[:, group] = new
    return replace(rounded, scales=replace(rounded.scales, values=scales))
