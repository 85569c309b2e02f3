"""Error feedback from group to group, so that a group's scale is chosen for its weights as feedback has left them.

It is QuIP#'s block LDLQ (Tseng et al., 2024). Matrices are transposed, as in feedback.py.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq_cli.formats.schemes import Scheme
from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.batches import by_matrix, for_rows, in_order, side_by_side
from ptq_cli.rounding.feedback import FactoredHessian, Rounded
from ptq_cli.scales.codebooks import block_factors, scales_of, search_groups


def sweep_groups(
    ordered: Tensor, factored: FactoredHessian, width: int, restored: Callable[[int, Tensor], Tensor]
) -> None:
    """Asks for each group of `ordered` in turn. `restored(number, ideal)` gives its rounded weights, near `ideal`."""
    feedback, corners = factored.feedback.view(-1, len(ordered), len(ordered)), _corners(factored, width)
    inverses = torch.linalg.solve_triangular(corners, _identity(corners), upper=False, unitriangular=True)
    anchors = by_matrix(ordered, len(feedback))
    carried, errors = anchors.new_zeros(anchors.shape), anchors.new_empty(anchors.shape)
    for number, start in enumerate(range(0, len(ordered), width)):
        # The largest power of two in `number`: each pair of groups meets once, in products that are square.
        if size := width * (number & -number):
            earlier, later = slice(start - size, start), slice(start, start + size)
            carried[:, later] += feedback[:, later, earlier] @ errors[:, earlier]
        own = slice(start, start + width)
        ideal = side_by_side(torch.baddbmm(anchors[:, own], inverses[:, number], carried[:, own]))
        torch.sub(anchors[:, own], by_matrix(restored(number, ideal), len(feedback)), out=errors[:, own])


def round_to_vectors(target: Tensor, scheme: Scheme, factored: FactoredHessian, backend: Backend) -> Rounded:
    """Rounds `target` to a codebook type. The order of `factored` must keep each group together."""
    kind, rows = scheme.codebook_type, target.shape[1]
    assert kind is not None
    width, couplings = kind.group, _couplings(factored, kind.group, kind.element.codebook.length)
    order = factored.order[..., ::width] // width
    factors = block_factors(
        target.view(-1, width, rows), for_rows(factored.pivots, rows).unflatten(0, (-1, width)), kind
    )
    importance = for_rows(factored.pivots.gather(-1, factored.order), rows).unflatten(0, (-1, 1, width))
    steps, levels, multipliers = in_order(factors, order), [], []

    def restored(number: int, ideal: Tensor) -> Tensor:
        found = search_groups(
            (ideal / steps[number])[None], importance[number], couplings[:, number, None], kind, backend
        )
        levels.append(found.levels[0])
        multipliers.append(found.scales)
        return torch.as_tensor(found.levels[0] * (found.scales * steps[number]))

    sweep_groups(in_order(target, factored.order), factored, width, restored)
    scales = scales_of(factors, in_order(torch.cat(multipliers), order.argsort()), kind)
    return Rounded(scheme, in_order(torch.cat(levels), factored.order.argsort()), scales)


def _corners(factored: FactoredHessian, width: int) -> Tensor:
    """The feedback within each group, as [matrices, groups, width, width]."""
    count = factored.feedback.shape[-1] // width
    return factored.feedback.view(-1, count, width, count, width).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


def _couplings(factored: FactoredHessian, width: int, length: int) -> Tensor:
    """What `Backend.search_vectors` takes for runs of that `length`: their Hessians, and the feedback between them."""
    corners, runs = _corners(factored, width), torch.arange(width, device=factored.order.device) // length
    within, pivots = corners * (runs[:, None] == runs), factored.pivots.gather(-1, factored.order)
    between = torch.linalg.solve_triangular(within, corners - within, upper=False, unitriangular=True)
    return torch.as_tensor(within.mT @ (pivots.view(len(corners), -1, width, 1) * within) + between)


def _identity(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], device=matrices.device)
