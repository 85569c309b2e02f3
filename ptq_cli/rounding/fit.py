"""From the Hessian and cross term of an input to a least-squares weight correction and the factored Hessian.

Held-back samples choose one damping for both, and how much of the correction to take.
docs/rounding.md has the mathematics.
"""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.formats.schemes import SCHEMES, Scheme
from ptq_cli.rounding.batches import times
from ptq_cli.rounding.feedback import FactoredHessian
from ptq_cli.rounding.methods import RoundingKeys

_DAMPINGS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_MOST_WITHOUT_CORRECTION = 1.0
_WITHOUT_HELD_BACK = (0.3, 1.0)
_RETRIES = 3
_TRIAL_COLUMNS, _TRIAL_ROWS, _NOISE_ROWS = 768, 96, 64
# Held-back samples are of the same kind as the others, and real inputs less so. The margin leans towards damping.
_AS_GOOD = 0.05
_MOST_STEP, _BEYOND_CHANCE, _ITERATIONS = 1.5, 2, 3
# The squared error of rounding to n bits is about this much of the squared weights, over 4^n.
_ROUNDING_NOISE = 2.8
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
    is_of_inputs: bool = False
    """Whether `cross_term` is instead X'(X0 - X), for the original inputs X0. Times the weights, that is X'D."""

    def of_rows(self, weight: Tensor, rows: slice) -> "NormalEquations":
        """X'D for just those rows, in memory of its own, with the same Hessian."""
        if (term := self.cross_term) is None:
            return self
        return NormalEquations(
            self.hessian, times(term, weight[rows].T) if self.is_of_inputs else term[:, rows].clone()
        )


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
    step: float | None = None
    """The factor that the correction has, where held-back samples chose it."""


def fit(
    weight: Tensor,
    main: NormalEquations,
    held_back: NormalEquations | None,
    keys: RoundingKeys,
    world: ProcessGroup = SINGLE_PROCESS,
    scheme: Scheme = SCHEMES["w4a16"],
) -> Fit:
    """Damps and solves for `weight` [rows, columns], which is to be rounded to that `scheme`.

    Overwrites the statistics: a wide layer has no room for two.
    """
    limits, (damping, ridge_damping) = _LARGEST_CORRECTION * weight.norm(dim=1), _WITHOUT_HELD_BACK
    rows = slice(None, None, -(-len(weight) // _TRIAL_ROWS))
    trial, check = (each and each.of_rows(weight, rows) for each in (main, held_back))
    if trial and check and "auto" in (keys.damping, keys.correction_damping):
        noise = _ROUNDING_NOISE / 4**scheme.element.bits * weight[rows].square().mean(dim=1).sum()
        damping = ridge_damping = _choose_damping(trial, check, limits[rows], noise, world) or damping
    damping = damping if keys.damping == "auto" else keys.damping
    ridge_damping = ridge_damping if keys.correction_damping == "auto" else keys.correction_damping
    hessian = main.hessian if held_back is None else main.hessian.add_(held_back.hessian)
    size = hessian.diagonal().mean()
    diagonal, correction, step, factored = hessian.div_(size).diagonal().clone(), None, None, None
    if corrected := [each for each in (main, held_back) if each and each.cross_term is not None]:
        factored, used = _factorize(hessian, diagonal, ridge_damping, scheme)
        if factored and trial and check and len(corrected) == 2 and keys.correction_damping == "auto":
            assert trial.cross_term is not None and check.cross_term is not None
            check = NormalEquations(check.hessian.div_(size), check.cross_term / size)
            step = _held_back_step(factored, used, trial.cross_term / size, check, limits[rows])
        if factored and step != 0:
            correction = _solution(factored, corrected, weight).div_(size)
            correction = correction if correction.sum().isfinite() else None
        factored, ridge_damping = factored if ridge_damping == damping else None, used
    if factored is None:
        factored, used = _factorize(hessian, diagonal, damping, scheme)
    if factored is None:
        return Fit(fallback=f"nearest rounding: the Hessian does not factorize at a damping of {used:g}")
    fallback = None if used == damping else f"damping raised from {damping:g} to {used:g}, for the Hessian to factorize"
    if correction is None:
        return Fit(None, factored, used, None, fallback)
    # The step was judged on a correction that had been shrunk, and may take it past the limit again.
    is_shrunk = _shrink(correction, limits) | _shrink(correction.mul_(step or 1), limits)
    return Fit(correction, factored, used, ridge_damping, fallback, is_shrunk, step)


def _solution(factored: FactoredHessian, parts: list[NormalEquations], weight: Tensor) -> Tensor:
    """The inverse Hessian times the `parts`' X'D, in the order of products that takes least work."""
    total = reduce(Tensor.add_, (each.cross_term for each in parts if each.cross_term is not None))
    if not parts[0].is_of_inputs:
        return factored.inverse_times(total)
    if len(weight) > len(total):
        return times(factored.inverse_times(total), weight.T)
    return factored.inverse_times(times(total, weight.T))


def _shrink(correction: Tensor, limits: Tensor) -> Tensor:
    """Scales each row's correction down to its limit, in place, and says which were. A pruned row stays zero."""
    sizes = correction.norm(dim=0)
    is_beyond: Tensor = sizes > limits
    correction.mul_(torch.where(is_beyond, limits / sizes, 1))
    return is_beyond & (limits > 0)


def _factorize(
    hessian: Tensor, diagonal: Tensor, damping: float, scheme: Scheme
) -> tuple[FactoredHessian | None, float]:
    for attempt in range(1 + _RETRIES):
        damping = max(10 * damping, _DAMPINGS[0]) if attempt else damping
        hessian.diagonal().copy_(diagonal)
        if factored := FactoredHessian.of(hessian, damping, run_length=scheme.run_length):
            break
    return factored, damping


def _held_back_step(
    factored: FactoredHessian, damping: float, cross_term: Tensor, held_back: NormalEquations, limits: Tensor
) -> float:
    """The best factor for the correction, or 0. `factored` has all samples, and `cross_term` all but the held-back."""
    share = held_back.hessian.diagonal().mean()
    change = factored.inverse_times(cross_term / (1 - share))
    # This converges on the solution without the held-back samples, which would flatter a fit that has seen them.
    for _ in range(_ITERATIONS):
        change = factored.inverse_times(cross_term + times(held_back.hessian, change) + damping * share * change)
    return round(float(_step_and_cost(change, held_back, limits)[0]), 2)


def _step_and_cost(change: Tensor, held_back: NormalEquations, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The best factor for a `change`, and what the `held_back` samples' squared error then gains or loses."""
    _shrink(change, limits)
    assert held_back.cross_term is not None
    curvature, slope = (times(held_back.hessian, change) * change).sum(), (terms := held_back.cross_term * change).sum()
    # Terms of random sign would add up to about their norm.
    step = (slope / curvature).nan_to_num(0, 0, 0).clamp(0, _MOST_STEP) * (slope > _BEYOND_CHANCE * terms.norm())
    return step, step * (step * curvature - 2 * slope)


def _choose_damping(
    main: NormalEquations, held_back: NormalEquations, limits: Tensor, noise: Tensor, world: ProcessGroup
) -> float | None:
    """The damping with which rounding and the correction together do best on `held_back`. None if none factorizes.

    It is tried on some columns. The rounding errors of the equations' rows have variances that add up to `noise`.
    """
    diagonal, device = main.hessian.diagonal(), main.hessian.device
    count = min(len(diagonal), _TRIAL_COLUMNS)
    columns = diagonal.argsort(descending=True, stable=True)[
        torch.arange(count, device=device) * len(diagonal) // count
    ]
    # Fewer columns learn less noise from the same samples, so less damping does as much for them.
    unit = float(diagonal.mean()) * (count / len(diagonal)) ** 0.5
    main, held_back = (
        NormalEquations(
            each.hessian[columns[:, None], columns], None if each.cross_term is None else each.cross_term[columns]
        )
        for each in (main, held_back)
    )
    corrects = main.cross_term is not None and held_back.cross_term is not None
    # The same made-up rounding errors meet each damping, which compares them more finely than real ones would.
    made_up = torch.randn(count, _NOISE_ROWS, generator=torch.Generator().manual_seed(0)).to(device)
    dampings, costs = [each for each in _DAMPINGS if each <= _MOST_WITHOUT_CORRECTION or corrects], {}
    for damping in dampings[world.shard(len(dampings))]:
        if factored := FactoredHessian.of(main.hessian.clone(), damping * unit):
            errors = factored.carry(made_up)
            rounding = total = (times(held_back.hessian, errors) * errors).sum() * noise / _NOISE_ROWS
            if corrects and main.cross_term is not None:
                total = total + _step_and_cost(factored.inverse_times(main.cross_term), held_back, limits)[1]
            costs[damping] = torch.stack([total, rounding]).tolist()
    costs = {
        damping: [cost, rounded]
        for damping, (cost, rounded) in world.merge_dicts(costs).items()
        if math.isfinite(cost) and (damping <= _MOST_WITHOUT_CORRECTION or cost < rounded)
    }
    lowest, rounded = min(costs.values(), default=(0, 0))
    return max((damping for damping, (cost, _) in costs.items() if cost <= lowest + _AS_GOOD * rounded), default=None)
