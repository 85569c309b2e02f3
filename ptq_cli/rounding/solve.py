"""Scales and codes for one matrix, by the cost of their errors in the layer's output."""

from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.arrays import Array, to_torch
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.recipe.treatment import Treatment
from ptq_cli.rounding.feedback import Metric, Rounded, round_with_feedback, spread_over
from ptq_cli.rounding.refine import descend, refit_scales
from ptq_cli.scales.choose import choose_scales, grid_of
from ptq_cli.scales.grid import Grid

# A column's importance lies between its whole input (0) and what feedback leaves of that (1). Rows differ in which
# serves them best.
_BLENDS = (0.5, 1.0, 0.0)


def solve(
    target: Tensor,
    metric: Metric,
    treatment: Treatment,
    dtype: str,
    backend: Backend,
    fixed: Scales | None = None,
    outer: Array | None = None,
) -> tuple[Rounded, int]:
    """`target` is transposed. No row costs more than it would with nearest rounding.

    Also gives the number of blocks whose scale fell back to min-max.
    """
    scheme, refinements = treatment.scheme, treatment.rounding.refinements or 0
    starts: list[tuple[Scales, int]] = [] if fixed is None else [(fixed, 0)]
    for blend in _BLENDS[: 0 if starts else len(_BLENDS) if refinements else 1]:
        importance = metric.pivots**blend * metric.hessian.diagonal() ** (1 - blend)
        scales, fallen = search_scales(target, treatment, dtype, backend, importance / importance.mean(), outer)
        if not any(torch.equal(scales.values, earlier.values) for earlier, _ in starts):
            starts.append((scales, fallen))
    best = round_plainly(target, starts[0][0], treatment)
    lowest = metric.costs(target - best.restored())
    for scales, _ in starts:
        rounded, costs = round_with_feedback(target, scales, scheme, metric, backend)
        better = costs < lowest if _can_mix_rows(best, rounded) else (costs.sum() < lowest.sum()).expand(len(costs))
        best, lowest = _mixed(best, rounded, better), torch.where(better, costs, lowest)
        del rounded
    for _ in range(refinements):
        best = descend(target, best, metric.hessian, backend)
        if fixed is None and may_move_scales(treatment):
            best = refit_scales(target, best, metric.hessian, grid_of(treatment, dtype, best.scales.outer))
    return best, starts[0][1]


def may_move_scales(treatment: Treatment) -> bool:
    """Moving scales would undo a recipe's `rescale` and `shift`."""
    return treatment.scheme.block.rows == 1 and not treatment.shaping.is_affine


def search_scales(
    target: Tensor,
    treatment: Treatment,
    dtype: str,
    backend: Backend,
    importance: Tensor | None,
    outer: Array | None = None,
) -> tuple[Scales, int]:
    """`choose_scales`, from and to torch tensors."""

    def placed(tensor: Tensor) -> object:
        return backend.place(tensor.numpy()) if tensor.is_cpu else tensor

    weights = None if importance is None else placed(importance)
    scales, fallen = choose_scales(placed(target.T.contiguous()), treatment, dtype, backend, weights, outer)
    return replace(scales.map(to_torch), outer=None if scales.outer is None else to_torch(scales.outer)), fallen


def round_plainly(target: Tensor, scales: Scales, treatment: Treatment) -> Rounded:
    scheme = treatment.scheme
    return Rounded(scheme, Grid(scheme.element).levels(target, spread_over(target, scales, scheme)), scales)


def _can_mix_rows(first: Rounded, second: Rounded) -> bool:
    outers = first.scales.outer, second.scales.outer
    has_own_scales = first.scheme.block.rows == 1 and (outers[0] is None or torch.equal(*outers))  # type: ignore[arg-type]
    return has_own_scales or first.scales is second.scales


def _mixed(first: Rounded, second: Rounded, takes_second: Tensor) -> Rounded:
    if takes_second.all():
        return second
    ours, theirs = first.scales, second.scales
    if ours is not theirs and takes_second.any():
        rows = takes_second[:, None]
        offsets = None if ours.zero_points is None else torch.where(rows, theirs.zero_points, ours.zero_points)  # type: ignore[arg-type]
        ours = Scales(torch.where(rows, theirs.values, ours.values), offsets, ours.outer)
    return Rounded(first.scheme, torch.where(takes_second, second.levels, first.levels), ours)
