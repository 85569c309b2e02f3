"""From the Hessian and cross term of an input to a least-squares weight correction and the factored Hessian.

Both are regularized by damping, which is chosen on held-back samples. docs/rounding.md has the mathematics.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.rounding.feedback import FactoredHessian
from ptq_cli.rounding.methods import RoundingKeys

_DAMPINGS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_MOST_FOR_ROUNDING = 1.0
_WITHOUT_HELD_BACK = (0.3, 1.0)
_RETRIES = 3
_TRIAL_ROWS = 192
_NOISE_ROWS = 64
# Held-back samples are of the same kind as the others, and real inputs less so. Both margins lean towards damping.
_AS_GOOD = 1.03
_CORRECTION_MARGIN = 1.5
# Of a row's norm. A residual stream's error can dwarf all that a layer adds to it. Weights that swell to cancel it
# are rounded more coarsely, and are wrong for any input unlike the samples.
_LARGEST_CORRECTION = 1 / 3


@dataclass(frozen=True)
class NormalEquations:
    """Sums over positions, for inputs X and the amount D by which the float layer misses its wanted outputs."""

    hessian: Tensor
    """X'X"""
    cross_term: Tensor | None
    """X'D, as [columns, rows]"""


@dataclass(frozen=True)
class Fit:
    correction: Tensor | None = None
    """What to add to the transposed weights."""
    factored: FactoredHessian | None = None
    damping: float | None = None
    correction_damping: float | None = None
    fallback: str | None = None
    is_shrunk: Tensor | None = None
    """For each row, whether its correction was cut back to the limit."""


def fit(
    weight: Tensor,
    main: NormalEquations,
    held_back: NormalEquations | None,
    keys: RoundingKeys,
    world: ProcessGroup = SINGLE_PROCESS,
) -> Fit:
    """Damps and solves for `weight` [rows, columns]. Overwrites the statistics: a wide layer has no room for two."""
    limits = _LARGEST_CORRECTION * weight.norm(dim=1)
    damping, correction_damping = _WITHOUT_HELD_BACK if held_back is None else _choose(main, held_back, limits, world)
    damping = damping if keys.damping == "auto" else keys.damping
    correction_damping = correction_damping if keys.correction_damping == "auto" else keys.correction_damping
    hessian, cross_term = main.hessian, main.cross_term
    if held_back is not None:
        hessian += held_back.hessian
        if held_back.cross_term is not None:
            cross_term = held_back.cross_term if cross_term is None else cross_term.add_(held_back.cross_term)
    size = hessian.diagonal().mean()
    diagonal, correction = hessian.div_(size).diagonal().clone(), None
    if cross_term is not None and correction_damping < math.inf:
        ridge, correction_damping = _factorize(hessian, diagonal, correction_damping)
        correction = None if ridge is None else ridge.inverse_times(cross_term.div_(size))
        correction = correction if correction is not None and correction.sum().isfinite() else None
        del ridge
    factored, used = _factorize(hessian, diagonal, damping)
    if factored is None:
        return Fit(fallback=f"nearest rounding: the Hessian does not factorize at a damping of {used:g}")
    fallback = None if used == damping else f"damping raised from {damping:g} to {used:g}, for the Hessian to factorize"
    if correction is None:
        return Fit(None, factored, used, None, fallback)
    is_shrunk = _shrink(correction, limits)
    return Fit(correction, factored, used, correction_damping, fallback, is_shrunk)


def _shrink(correction: Tensor, limits: Tensor) -> Tensor:
    """Scales each row's correction down to its limit, in place, and says which were. A pruned row stays zero."""
    sizes = correction.norm(dim=0)
    is_beyond: Tensor = sizes > limits
    correction.mul_(torch.where(is_beyond, limits / sizes, 1))
    return is_beyond & (limits > 0)


def _factorize(hessian: Tensor, diagonal: Tensor, damping: float) -> tuple[FactoredHessian | None, float]:
    for attempt in range(1 + _RETRIES):
        damping = max(10 * damping, _DAMPINGS[0]) if attempt else damping
        hessian.diagonal().copy_(diagonal)
        if factored := FactoredHessian.of(hessian, damping):
            break
    return factored, damping


def _choose(
    main: NormalEquations, held_back: NormalEquations, limits: Tensor, world: ProcessGroup
) -> tuple[float, float]:
    """The dampings for rounding and for the correction that do best on `held_back`. Infinity means no correction."""
    rows = slice(None, None, 1 if main.cross_term is None else -(-main.cross_term.shape[1] // _TRIAL_ROWS))
    # The same made-up rounding errors meet each damping, which compares them more finely than real ones would.
    noise = torch.randn(len(main.hessian), _NOISE_ROWS, generator=torch.Generator().manual_seed(0))
    rounding, correcting, diagonal = {}, {math.inf: 0.0}, main.hessian.diagonal().clone()
    dampings = [each for each in _DAMPINGS if each <= _MOST_FOR_ROUNDING or main.cross_term is not None]
    for damping in dampings[world.shard(len(dampings))]:
        factored = FactoredHessian.of(main.hessian, damping * float(diagonal.mean()))
        main.hessian.diagonal().copy_(diagonal)
        if factored and damping <= _MOST_FOR_ROUNDING:
            errors = factored.carry(noise.to(main.hessian.device))
            rounding[damping] = float((held_back.hessian @ errors * errors).sum())
        if factored and main.cross_term is not None and held_back.cross_term is not None:
            change = factored.inverse_times(main.cross_term[:, rows])
            _shrink(change, limits[rows])
            costs = (held_back.hessian @ change - 2 * held_back.cross_term[:, rows]) * change
            correcting[damping] = float(costs.sum())
        del factored
    rounding, correcting = world.merge_dicts(rounding), world.merge_dicts(correcting)
    good = [damping for damping, cost in rounding.items() if cost <= _AS_GOOD * min(rounding.values())]
    if not good:
        return _WITHOUT_HELD_BACK
    return max(good), round(_CORRECTION_MARGIN * min(correcting, key=correcting.__getitem__), 6)
