"""Scales and codes for one matrix, by the cost of their errors in the layer's output."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ptq_cli.base.arrays import Array, to_torch
from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.quantized import Scales, converted, joined
from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.feedback import FactoredHessian, Rounded, round_with_feedback, spread_over
from ptq_cli.rounding.groups import round_to_vectors
from ptq_cli.rounding.methods import WeightSettings
from ptq_cli.rounding.refine import descend
from ptq_cli.rounding.refit_terms import refit_terms, undo_shrinkage
from ptq_cli.scales.choose import choose_scales, grid_of
from ptq_cli.scales.one_pass import OnePass

# A column's importance lies between its whole input (0) and what feedback leaves of that (1). Rows differ in which
# serves them best.
_BLENDS = (0.5, 1.0, 0.0)


def solve(
    target: Tensor,
    factored: FactoredHessian,
    settings: WeightSettings,
    dtype: str,
    backend: Backend,
    fixed: Scales | None = None,
    outer: Array | None = None,
    matrices: int = 1,
) -> tuple[Rounded, list[int]]:
    """Scales and codes of `target` [columns, rows]. On a scalar grid, no row's proxy loss is above nearest rounding's.

    Also gives the number of blocks whose scale fell back to min-max, for each of the `matrices` side by side.
    """
    scheme, refinements = settings.scheme, settings.rounding.refinements or 0
    if scheme.codebook_type:
        best = round_to_vectors(target, scheme, factored, backend)
        if refinements:
            best = undo_shrinkage(target, refit_terms(target, best, factored.hessian), factored.hessian)
        return best, [0] * matrices
    search = partial(search_scales, settings=settings, dtype=dtype, backend=backend, outer=outer)
    starts: list[tuple[Scales, list[int]]] = [] if fixed is None else [(fixed, [0])]
    for blend in _BLENDS[: 0 if starts else len(_BLENDS) if refinements >= len(_BLENDS) else 1]:
        importance = factored.pivots**blend * factored.hessian.diagonal(dim1=-2, dim2=-1) ** (1 - blend)
        importance = (importance / importance.mean(dim=-1, keepdim=True)).view(-1, len(target))
        scales, minmax_fallbacks = _search_side_by_side(target, matrices, importance, search)
        if not any(torch.equal(scales.values, earlier.values) for earlier, _ in starts):
            starts.append((scales, minmax_fallbacks))
    best = round_plainly(target, starts[0][0], settings)
    lowest = factored.costs(target - best.restored())
    for scales, _ in starts:
        rounded, costs = round_with_feedback(target, scales, scheme, factored, backend)
        if _can_mix_rows(best, rounded):
            best, lowest = _mixed(best, rounded, costs < lowest), torch.fmin(costs, lowest)
        elif costs.sum() < lowest.sum():
            best, lowest = rounded, costs
        del rounded
    grid = grid_of(settings, dtype, best.scales.outer) if fixed is None and may_move_scales(settings) else None
    for turn in range(refinements):
        best = descend(target, best, factored.hessian, backend, grid)
        # A refit after the last of several descents would gain under 1%, for a fifth of the time.
        if scheme.has_terms and not settings.shaping.is_affine and turn < max(refinements - 1, 1):
            best = refit_terms(target, best, factored.hessian)
    return best, starts[0][1]


def _search_side_by_side(
    target: Tensor, matrices: int, importance: Tensor, search: Callable[..., tuple[Scales, int]]
) -> tuple[Scales, list[int]]:
    """The scales of `matrices`, and each one's fallbacks. Those that share a row of `importance` share a search."""

    def in_parts(count: int) -> list[tuple[Scales, int]]:
        parts = enumerate(target.chunk(count, dim=1))
        return [search(own, importance=importance[index * len(importance) // count]) for index, own in parts]

    found, minmax_fallbacks = in_parts(len(importance)), [0] * matrices
    if any(count for _, count in found):
        minmax_fallbacks = [count for _, count in (found if len(found) == matrices else in_parts(matrices))]
    return replace(joined([each for each, _ in found], axis=0), outer=found[0][0].outer), minmax_fallbacks


def may_move_scales(settings: WeightSettings) -> bool:
    """Whether scales may move one by one: each must belong to one row, and no `rescale` or `shift` may be undone."""
    return settings.scheme.block.rows == 1 and not (settings.shaping.is_affine or settings.scheme.has_terms)


def search_scales(
    target: Tensor,
    settings: WeightSettings,
    dtype: str,
    backend: Backend,
    importance: Tensor | None,
    outer: Array | None = None,
) -> tuple[Scales, int]:
    """`choose_scales` for a torch `target` [columns, rows]: its scales, and how many fell back to min-max."""
    weights = None if importance is None else placed(importance, backend)
    matrix = placed(target.T, backend)
    one_pass = OnePass.of(settings, dtype, len(target), backend, weights) if settings.scheme.has_terms else None
    if one_pass and (found := one_pass.quantize(matrix, LIMITS["F32"].largest)):
        return converted(found[0].scales, to_torch), 0
    scales, minmax_fallbacks = choose_scales(matrix, settings, dtype, backend, weights, outer)
    return converted(scales, to_torch), minmax_fallbacks


def placed(tensor: Tensor, backend: Backend) -> Array:
    """A contiguous copy or view in the array library of the back end."""
    return backend.place(tensor.contiguous().numpy()) if tensor.is_cpu else tensor.contiguous()


def round_plainly(target: Tensor, scales: Scales, settings: WeightSettings) -> Rounded:
    """Rounds `target` [columns, rows] to nearest, with no error feedback."""
    steps = spread_over(target, scales, settings.scheme)
    return Rounded(settings.scheme, settings.scheme.element.multiples(target, steps.values, steps.zero_points), scales)


def _can_mix_rows(first: Rounded, second: Rounded) -> bool:
    if first.scales is second.scales:
        return True
    outers = first.scales.outer, second.scales.outer
    return first.scheme.block.rows == 1 and (outers[0] is None or torch.equal(*outers))  # type: ignore[arg-type]


def _mixed(first: Rounded, second: Rounded, takes_second: Tensor) -> Rounded:
    ours, theirs = first.scales, second.scales
    if ours is not theirs:
        picks = torch.arange(len(takes_second), device=takes_second.device) + len(takes_second) * takes_second
        ours = replace(joined([ours, theirs], axis=0), outer=ours.outer).take(picks)
    return Rounded(first.scheme, torch.where(takes_second, second.levels, first.levels), ours)
