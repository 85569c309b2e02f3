"""Error feedback across rows, for a loss that couples a layer's outputs, as in YAQA.

With G the Hessian of the loss in the outputs and H that of the input, an error E costs tr(E'GEH). Blocks of rows are
solved in turn under H, each for a target that makes up for the errors of the rows before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.formats.quantized import joined
from ptq_cli.kernel.floats import float_product
from ptq_cli.rounding.batches import by_matrix, side_by_side
from ptq_cli.rounding.feedback import FactoredHessian, Rounded, panels


def solve_rows_in_turn(
    target: Tensor, output_hessians: Sequence[Tensor], blocks: int, solve: Callable[[Tensor], tuple[Rounded, list[int]]]
) -> tuple[Rounded, list[int]]:
    """What `solve` gives for `target` [columns, rows], but for the whole loss. Each row must have its own scales.

    `target` has a matrix for each of the `output_hessians`, side by side, and they all take their turns together.
    """
    count, height = len(output_hessians), len(output_hessians[0])
    sizes = target.square().mean(dim=0).view(count, height)
    own_orders, feedbacks = zip(*map(_factors, output_hessians, sizes), strict=True)
    order = torch.stack(own_orders) + height * torch.arange(count, device=target.device)[:, None]
    feedback, ordered = torch.stack(feedbacks), by_matrix(target.index_select(1, order.flatten()), count)
    del feedbacks
    errors, parts, counts = ordered.new_empty(ordered.shape), [], []
    turns = list(panels(height, -(-height // blocks)))
    for rows in turns:
        carried = float_product(errors[:, :, : rows.start], feedback[:, rows, : rows.start].mT)
        shift = torch.linalg.solve_triangular(feedback[:, rows, rows].mT, carried, upper=True, left=False)
        part, minmax_fallbacks = solve(side_by_side(ordered[:, :, rows] + shift).contiguous())
        errors[:, :, rows] = ordered[:, :, rows] - by_matrix(part.restored(), count)
        parts.append(part)
        counts.append(minmax_fallbacks)
    del errors, ordered
    back = torch.cat([order[:, rows].flatten() for rows in turns]).argsort()
    scales = replace(joined([part.scales for part in parts], axis=0), outer=parts[0].scales.outer).take(back)
    levels = torch.cat([part.levels for part in parts], dim=1).index_select(1, back)
    return Rounded(parts[0].scheme, levels, scales), list(map(sum, zip(*counts, strict=True)))


def _factors(output_hessian: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the rows, and their feedback. There is none if the Hessian does not factorize."""
    # The rows whose errors cost most go first, while many are left to make up for them.
    if factored := FactoredHessian.of(output_hessian, 0, output_hessian.diagonal() * sizes):
        return factored.order, factored.feedback
    return torch.arange(len(sizes), device=sizes.device), torch.eye(len(sizes), device=sizes.device)
