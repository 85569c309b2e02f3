"""Improving codes and scales in turn. No step raises a row's cost. Matrices are transposed, as in feedback.py."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad

from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.batches import for_rows, times
from ptq_cli.rounding.feedback import Rounded, panels, spread_over
from ptq_cli.scales.grid import Grid

# A CPU saves products by taking this many columns at a time. A GPU saves launches by taking all.
_SPAN_ON_CPU = 256
# On real layers, two gain as much as going group by group does.
_CONJUGATE_STEPS = 2


def descend(target: Tensor, rounded: Rounded, hessian: Tensor, backend: Backend, grid: Grid | None = None) -> Rounded:
    """Coordinate descent: each code in turn becomes the best one, given all the others.

    With a `grid` to store them on, the scales are refitted too, from the same products where their groups allow it.
    """
    scheme, scales = rounded.scheme, rounded.scales.values.clone()
    steps, width = spread_over(target, rounded.scales, scheme), min(scheme.block.columns or len(target), len(target))
    levels, current = torch.empty_like(target), rounded.levels * steps.values
    errors, size = target - current, _SPAN_ON_CPU if target.is_cpu else len(target)
    refits_on_the_way = target.is_cpu and width <= size
    for span in panels(len(target), size // width * width if width <= size < len(target) else size):
        within, own, slopes = hessian[..., span, span], steps.take(span), times(hessian[..., span, :], errors)
        levels[span], changes = _descend_span(current[span], slopes, within, own, scheme.element, backend)
        errors[span] += changes
        if grid and refits_on_the_way:
            slopes += times(within, changes)
            errors[span] += _refit_groups(levels[span], scales, span.start // width, width, within, slopes, grid)
    if grid and not refits_on_the_way:
        slopes = times(hessian, errors)
        if target.is_cpu:
            _refit_groups(levels, scales, 0, width, hessian, slopes, grid)
        else:
            scales = refit_together(levels, scales, width, hessian, slopes, grid)
    return Rounded(scheme, levels, replace(rounded.scales, values=scales) if grid else rounded.scales)


def _descend_span(
    current: Tensor, slopes: Tensor, hessian: Tensor, steps: Scales, element: ElementFormat, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The new levels of some columns, and the changes in their errors. `slopes` are H times all errors so far."""
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    best, shares = current.addcdiv(slopes, for_rows(diagonal, current.shape[1])), hessian / diagonal[..., None]
    return backend.sweep(best, current, shares, steps.values, element, zero_points=steps.zero_points)[:2]


def refit_together(levels: Tensor, scales: Tensor, width: int, hessian: Tensor, slopes: Tensor, grid: Grid) -> Tensor:
    """Least squares for all of each row's `scales` at once, by conjugate gradients. `slopes` are H times the errors.

    It takes more products than going group by group, and as few launches at any size.
    """
    groups = torch.arange(len(levels), device=levels.device) // width

    def by_group(values: Tensor) -> Tensor:
        whole = pad(values, (0, 0, 0, spare)) if (spare := -len(values) % width) else values
        return whole.reshape(-1, width, len(scales)).sum(dim=1)

    def curvature_times(moves: Tensor) -> Tensor:
        return by_group(times(hessian, moves.index_select(0, groups).mul_(levels)).mul_(levels))

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        return (above / below).nan_to_num_(0, 0, 0)

    # Sums of squares would underflow for tiny weights, so each row's are taken in units of its largest scale.
    unit = scales.abs().amax(dim=1)
    diagonal = by_group(levels.square() * for_rows(hessian.diagonal(dim1=-2, dim2=-1), len(scales)))
    left = gradient = by_group(levels * slopes) / unit
    moves = direction = torch.zeros_like(left)
    size = torch.zeros_like(unit)
    for _ in range(_CONJUGATE_STEPS):
        alone = ratio(left, diagonal)
        size, before = vecdot(left, alone, dim=0), size
        direction = alone.addcmul_(direction, ratio(size, before))
        curved = curvature_times(direction)
        step = ratio(size, vecdot(direction, curved, dim=0))
        moves, left = moves.addcmul(direction, step), left.addcmul(curved, step, value=-1)
    ideal = scales + (moves * unit).T
    new = grid.store(ideal.reshape(-1, 1), "nearest").view(scales.shape)
    new = torch.where((new - ideal).abs() < (scales - ideal).abs(), new, scales)
    moves = (new - scales).T / unit
    gains = vecdot(moves, 2 * gradient - curvature_times(moves), dim=0)
    return torch.where(gains[:, None] > 0, new, scales)


def _refit_groups(
    levels: Tensor, scales: Tensor, first: int, width: int, hessian: Tensor, slopes: Tensor, grid: Grid
) -> Tensor:
    """Least squares for the `scales` of groups from `first` on, in place. Returns the change in the errors.

    They go one at a time, so that later groups see the earlier ones as stored.
    """
    changes, groups = torch.empty_like(levels), torch.arange(scales.shape[1], device=scales.device)
    for group, span in enumerate(panels(len(levels), width), start=first):
        own, old = levels[span], scales[:, group]
        products = times(hessian[..., span.start :, span], own)
        ideal = old + (vecdot(slopes[span], own, dim=0) / vecdot(products[: len(own)], own, dim=0)).nan_to_num(0, 0, 0)
        new = grid.for_rows(groups[group : group + 1]).store(ideal[:, None], "nearest")[:, 0]
        new = torch.where((new - ideal).abs() < (old - ideal).abs(), new, old)
        torch.mul(own, shrinkage := old - new, out=changes[span])
        slopes[span.start :].addcmul_(products, shrinkage)
        scales[:, group] = new
    return changes
