"""The multiple-choice knapsack problem, handed to HiGHS."""

from collections.abc import Sequence
from itertools import pairwise

import highspy
import numpy as np

_GAP = 1e-4
# A limit on nodes, unlike one on time, gives the same answer in every run.
_MOST_NODES = 20_000


def cheapest_choice(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], room: int) -> list[int]:
    """An index into each set's options, for the least loss within `room`. The first of each, its smallest, must fit."""
    kept = [np.flatnonzero(loss < np.minimum.accumulate(np.append(np.inf, loss[:-1]))) for loss in losses]
    extras = np.concatenate([(size - size[0])[useful] for size, useful in zip(sizes, kept, strict=True)])
    costs = np.concatenate([loss[useful] for loss, useful in zip(losses, kept, strict=True)])
    spare, ends = room - sum(int(size[0]) for size in sizes), np.cumsum([0, *map(len, kept)])
    unit = max(int(np.gcd.reduce(extras)), 1)
    columns, ones = np.arange(len(costs), dtype=np.int32), np.ones(len(costs))

    solver = highspy.Highs()
    for option, value in {"output_flag": False, "mip_rel_gap": _GAP, "mip_max_nodes": _MOST_NODES}.items():
        solver.setOptionValue(option, value)
    solver.addVars(len(costs), 0 * ones, ones)
    solver.changeColsIntegrality(len(costs), columns, ones.astype(np.uint8))
    # Losses span many powers of ten, and the solver's tolerances are absolute.
    typical = float(np.median(costs[costs > 0])) if costs.any() else 1.0
    solver.changeColsCost(len(costs), columns, (1000 * costs / typical).clip(0, 1e12))
    for start, stop in pairwise(ends):
        solver.addRow(1, 1, stop - start, columns[start:stop], ones[start:stop])
    solver.addRow(0, spare // unit, len(costs), columns, extras / unit)
    solver.run()
    if not solver.getSolution().value_valid:
        raise AssertionError(f"HiGHS ended with {solver.getModelStatus()}")
    picks = np.split(np.array(solver.getSolution().col_value), ends[1:-1])
    return [int(useful[pick.argmax()]) for useful, pick in zip(kept, picks, strict=True)]
