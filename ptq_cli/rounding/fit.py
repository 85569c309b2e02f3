"""From statistics of an input to what its layers are rounded towards, and under which metric.

Both are regularized by damping, which samples that are held back choose. docs/rounding.md has the mathematics.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq_cli.recipe.model import RoundingKeys
from ptq_cli.rounding.feedback import Metric
from ptq_cli.team.base import SOLO, Team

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
class Statistics:
    """Sums over positions, for inputs X and the amount D by which the float layer misses its wanted outputs."""

    hessian: Tensor
    """X'X"""
    pull: Tensor | None
    """X'D, as [columns, rows]"""


@dataclass(frozen=True)
class Fit:
    correction: Tensor | None
    """What to add to the transposed weights."""
    metric: Metric | None
    damping: float | None
    correction_damping: float | None
    fallback: str | None
    is_shrunk: Tensor | None = None
    """For each row, whether its correction was cut back to the limit."""


def fit(weight: Tensor, main: Statistics, held_back: Statistics | None, keys: RoundingKeys, team: Team = SOLO) -> Fit:
    """`weight` is [rows, columns]. Overwrites the statistics, since a wide layer leaves no room for copies."""
    limits = _LARGEST_CORRECTION * weight.norm(dim=1)
    chosen = _WITHOUT_HELD_BACK if held_back is None else _choose(main, held_back, limits, team)
    damping, correction_damping = chosen
    damping = damping if keys.damping == "auto" else keys.damping
    correction_damping = correction_damping if keys.correction_damping == "auto" else keys.correction_damping
    hessian, pull = main.hessian, main.pull
    if held_back is not None:
        hessian += held_back.hessian
        pull = pull if held_back.pull is None else held_back.pull if pull is None else pull.add_(held_back.pull)
    size = hessian.diagonal().mean()
    diagonal, correction = hessian.div_(size).diagonal().clone(), None
    if pull is not None and correction_damping < math.inf:
        ridge, correction_damping = _factorize(hessian, diagonal, correction_damping)
        correction = None if ridge is None else ridge.inverse_times(pull.div_(size))
        correction = correction if correction is not None and correction.sum().isfinite() else None
        del ridge
    metric, used = _factorize(hessian, diagonal, damping)
    if metric is None:
        return Fit(None, None, None, None, f"nearest rounding: the Hessian does not factorize at a damping of {used:g}")
    fallback = None if used == damping else f"damping raised from {damping:g} to {used:g}, for the Hessian to factorize"
    if correction is None:
        return Fit(None, metric, used, None, fallback)
    is_shrunk = _shrink(correction, limits)
    return Fit(correction, metric, used, correction_damping, fallback, is_shrunk)


def _shrink(correction: Tensor, limits: Tensor) -> Tensor:
    """Scales each row's correction down to its limit, in place, and says which were. A pruned row stays zero."""
    sizes = correction.norm(dim=0)
    is_beyond: Tensor = sizes > limits
    correction.mul_(torch.where(is_beyond, limits / sizes, 1))
    return is_beyond & (limits > 0)


def _factorize(hessian: Tensor, diagonal: Tensor, damping: float) -> tuple[Metric | None, float]:
    for attempt in range(1 + _RETRIES):
        damping = max(10 * damping, _DAMPINGS[0]) if attempt else damping
        hessian.diagonal().copy_(diagonal)
        if metric := Metric.of(hessian, damping):
            break
    return metric, damping


def _choose(main: Statistics, held_back: Statistics, limits: Tensor, team: Team) -> tuple[float, float]:
    """The dampings of the rounding and of the correction. An infinite one stands for no correction."""
    rows = slice(None, None, 1 if main.pull is None else -(-main.pull.shape[1] // _TRIAL_ROWS))
    # The same made-up rounding errors meet each damping, which compares them more finely than real ones would.
    noise = torch.randn(len(main.hessian), _NOISE_ROWS, generator=torch.Generator().manual_seed(0))
    rounding, correcting, diagonal = {}, {math.inf: 0.0}, main.hessian.diagonal().clone()
    dampings = [each for each in _DAMPINGS if each <= _MOST_FOR_ROUNDING or main.pull is not None]
    for damping in dampings[team.span(len(dampings))]:
        metric = Metric.of(main.hessian, damping * float(diagonal.mean()))
        main.hessian.diagonal().copy_(diagonal)
        if metric and damping <= _MOST_FOR_ROUNDING:
            errors = metric.carry(noise.to(main.hessian.device))
            rounding[damping] = float((held_back.hessian @ errors * errors).sum())
        if metric and main.pull is not None and held_back.pull is not None:
            change = metric.inverse_times(main.pull[:, rows])
            _shrink(change, limits[rows])
            correcting[damping] = float(((held_back.hessian @ change - 2 * held_back.pull[:, rows]) * change).sum())
        del metric
    rounding, correcting = team.united(rounding), team.united(correcting)
    good = [damping for damping, cost in rounding.items() if cost <= _AS_GOOD * min(rounding.values())]
    if not good:
        return _WITHOUT_HELD_BACK
    return max(good), round(_CORRECTION_MARGIN * min(correcting, key=correcting.__getitem__), 6)
