"""The sweep for any format: it asks the element to quantize one run of columns after another.

A scalar grid has runs of one column, and the back ends' own sweep does the same for it far faster.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.quantized import Scales


def sweep_runs(
    anchors: Tensor,
    slopes: Tensor,
    couplings: Tensor,
    hessian_of: Callable[[slice], Tensor],
    steps: Scales,
    element: ElementFormat,
) -> tuple[Tensor, Tensor]:
    """The levels of `anchors` [columns, rows], and their errors. With C the `couplings`, a run r aims at

    anchors[r] + inverse(C[r, r]) (slopes[r] + C[r, earlier] errors[earlier])
    """
    levels, errors = torch.empty_like(anchors), torch.empty_like(anchors)
    for start in range(0, len(anchors), element.run_length):
        own = steps.take(run := slice(start, start + element.run_length))
        moves = torch.linalg.solve(couplings[run, run], slopes[run] + couplings[run, :start] @ errors[:start])
        levels[run] = element.quantize_run(anchors[run] + moves, own.values, own.zero_points, hessian_of(run))
        errors[run] = anchors[run] - levels[run] * own.values
    return levels, errors
