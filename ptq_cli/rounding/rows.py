"""Error feedback across rows, for a loss that couples a layer's outputs, as in YAQA.

With G the Hessian of the loss in the outputs and H that of the input, an error E costs tr(E'GEH). Blocks of rows are
solved in turn under H, each for a target that makes up for the errors of the rows before it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.formats.quantized import joined
from ptq_cli.rounding.feedback import FactoredHessian, Rounded, panels


def solve_rows_in_turn(
    target: Tensor, output_hessian: Tensor, blocks: int, solve: Callable[[Tensor], tuple[Rounded, int]]
) -> tuple[Rounded, int]:
    """What `solve` gives for `target` [columns, rows], but for the whole loss. Each row must have its own scales."""
    # The rows whose errors cost most go first, while many are left to make up for them.
    costs = output_hessian.diagonal() * target.square().mean(dim=0)
    if (factored := FactoredHessian.of(output_hessian, 0, costs)) is None:
        return solve(target)
    order, feedback, ordered = factored.order, factored.feedback, target[:, factored.order]
    errors, parts, fallen = torch.empty_like(ordered), [], 0
    for rows in panels(len(order), -(-len(order) // blocks)):
        carried = errors[:, : rows.start] @ feedback[rows, : rows.start].T
        shift = torch.linalg.solve_triangular(feedback[rows, rows].T, carried, upper=True, left=False)
        part, count = solve((ordered[:, rows] + shift).contiguous())
        errors[:, rows] = ordered[:, rows] - part.restored()
        parts.append(part)
        fallen += count
    back = order.argsort()
    scales = replace(joined([part.scales for part in parts], axis=0), outer=parts[0].scales.outer).take(back)
    return Rounded(parts[0].scheme, torch.cat([part.levels for part in parts], dim=1)[:, back], scales), fallen
