"""Searching both levels of a GGUF block's scales: its fp16 factors, and each group's multipliers.

Every candidate is a value that the block can hold, so nothing is rounded after it has been scored.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace, row_ranges
from ptq_cli.formats.block_types import BlockType, CodebookType
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.scale_formats import FloatScales
from ptq_cli.scales.blocks import Blocks, least_positions

_FP16 = FloatScales("F16")
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)
# How far the factors are moved once the multipliers are chosen, in steps at the end of the grid.
_NUDGES = np.array([0, -0.03, 0.03, -0.06, 0.06, -0.1, 0.1, -0.15], np.float32)


@dataclass(frozen=True, eq=False)
class Trials:
    """What to try around a group's scale and offset."""

    stretches: np.ndarray
    """Multiples of the scale, as [C]."""
    shifts: np.ndarray
    """For each of those, how many steps the middle of the grid moves."""
    factors: tuple[float, ...]
    """Multiples of the block's factors that just reach its largest group."""


_NEAREST = Trials(np.ones(1, np.float32), np.zeros(1, np.float32), (1.0, 1.02, 1.04, 1.06))
_MIN_MAX = replace(_NEAREST, factors=(1.0,))


def searched_terms(groups: Blocks, kind: BlockType, *, norm: float, candidates: int) -> Array:
    """The terms [blocks, kinds, 1 + groups] with the least sum of |error|^norm, searched from min-max on."""
    trials = trials_for(kind, candidates, groups.is_measured)
    xp, scales = namespace(groups.low), groups.grid.covering(groups.low, groups.high)
    terms, errors = _best_terms(groups, kind, scales, -groups.low, trials, norm)
    # Where one group dwarfs another, its peak is most of the error, and the search may have stepped past it.
    least, most = row_ranges(abs(scales).reshape(-1, kind.groups))
    if kind.groups > 1 and xp.any(is_peaked := 2 * kind.multipliers[1] * least < most):
        plain, own_errors = _best_terms(groups, kind, scales, -groups.low, _MIN_MAX, norm)
        terms = xp.where((is_peaked & (own_errors < errors))[:, None, None], plain, terms)
    return terms


def nearest_terms(groups: Blocks, kind: BlockType, chosen: Scales) -> Array:
    """The terms that come nearest to the scales [B, 1] that a strategy has `chosen`."""
    offsets = chosen.zero_points if chosen.zero_points is None else chosen.zero_points - kind.element.lowest
    offsets = None if offsets is None else offsets * chosen.values
    return _best_terms(groups, kind, chosen.values, offsets, _NEAREST, 2)[0]


def rounded_factors(factors: Array) -> Array:
    """The nearest fp16 values. None is zero, so that one can divide by them."""
    return namespace(factors).copysign(_FP16.round(abs(factors), "nearest"), factors)


def scale_multipliers(ratios: Array, kind: BlockType) -> Array:
    """The nearest multipliers of a scale. None is zero, since codes are found by dividing by the scale."""
    xp, (lowest, highest) = namespace(ratios), kind.multipliers
    if isinstance(kind, CodebookType):
        return (2 * xp.floor(ratios / 2) + 1).clip(lowest, highest)
    if lowest >= 0:
        return xp.round(ratios).clip(1, highest)
    return xp.copysign(xp.round(abs(ratios)).clip(1, highest), ratios)


def offset_multipliers(ratios: Array, kind: BlockType) -> Array:
    return namespace(ratios).round(ratios).clip(*kind.multipliers)


def _best_terms(
    groups: Blocks, kind: BlockType, scales: Array, offsets: Array, trials: Trials, norm: float
) -> tuple[Array, Array]:
    """The terms of each block, and its error."""
    xp, middle = namespace(scales), groups.grid.steps / 2
    stretched = scales * like(trials.stretches, scales)

    def offsets_for(candidates: Array, below: Array = middle) -> Array:
        """Those that have `below` steps under the middle of each group's range, but for the trials' shifts."""
        return candidates * (like(trials.shifts, scales) + below) + (offsets - scales * middle)

    if kind.groups == 1:
        factors = [own := rounded_factors(stretched), rounded_factors(offsets_for(own))]
        picks = least_positions(errors := _errors(groups, factors, norm))
        chosen = xp.stack([each.reshape(-1)[picks] for each in factors], axis=1)
        return xp.stack([chosen, xp.ones_like(chosen)], axis=2), errors.reshape(-1)[picks]
    peaks = [xp.max(abs(each).reshape(-1, kind.groups), axis=1) for each in (scales, offsets)[: kind.kinds]]
    found, totals = [], []
    for multiple in trials.factors:
        factors = [rounded_factors(each[:, None] * (multiple / kind.multipliers[1])) for each in peaks]
        by_group = [xp.broadcast_to(each, (len(each), kind.groups)).reshape(-1, 1) for each in factors]
        multipliers = [scale_multipliers(stretched / by_group[0], kind)]
        products = [multipliers[0] * by_group[0]]
        if kind.has_offsets:
            # Beside a far larger group, even the least multiplier is too coarse, and only the first codes are of use.
            below = xp.where(2 * scales < by_group[0], xp.round(scales * middle / by_group[0]), middle)
            multipliers.append(offset_multipliers(offsets_for(products[0], below) / by_group[1], kind))
            products.append(multipliers[1] * by_group[1])
        picks = least_positions(_errors(groups, products, norm))
        multipliers = [each.reshape(-1)[picks].reshape(-1, kind.groups) for each in multipliers]
        factors, total = _nudged(groups, kind, factors, multipliers, norm)
        found.append(xp.stack([xp.concat(pair, axis=1) for pair in zip(factors, multipliers, strict=True)], axis=1))
        totals.append(total)
    picks = least_positions(errors := xp.stack(totals, axis=1))
    return xp.stack(found, axis=1).reshape(-1, *found[0].shape[1:])[picks], errors.reshape(-1)[picks]


def _nudged(
    groups: Blocks, kind: BlockType, factors: list[Array], multipliers: list[Array], norm: float
) -> tuple[list[Array], Array]:
    """The best factors [blocks, 1] near these for the multipliers [blocks, groups], and each block's error."""
    nudges = like(nudges_for(kind), factors[0])
    tried = [rounded_factors(each * nudges) for each in factors]
    products = [(f[:, None] * m[:, :, None]).reshape(-1, len(_NUDGES)) for f, m in zip(tried, multipliers, strict=True)]
    errors = _errors(groups, products, norm).reshape(*multipliers[0].shape, -1)
    picks = least_positions(totals := namespace(errors).sum(errors, axis=1))
    return [each.reshape(-1)[picks][:, None] for each in tried], totals.reshape(-1)[picks]


def _errors(groups: Blocks, products: list[Array], norm: float) -> Array:
    zero_points = products[1] / products[0] + groups.grid.element.lowest if products[1:] else None
    return groups.errors(Scales(products[0], zero_points), norm)


def nudges_for(kind: BlockType) -> np.ndarray:
    """The multiples of a block's factors to try once its multipliers are chosen."""
    return np.asarray(1 + _NUDGES / np.float32(2 ** (kind.element.bits - 1)))


@cache
def trials_for(kind: BlockType, candidates: int, is_measured: bool) -> Trials:
    """With measured importance it looks further and closer: a peak in an unimportant column is cheap to clip."""
    if candidates == 1:
        return _NEAREST
    count, width = candidates * (2 if is_measured else 1), 1.5 if is_measured else 1.0
    steps = 2**kind.element.bits - 1
    if kind.has_offsets:
        # A spiral that fills a Gaussian evenly, in how many steps the grid grows and how many it moves.
        turns = np.arange(count - 1)
        radii = width * min(1, steps / 5) * np.sqrt(-2 * np.log(1 - (turns + 0.5) / len(turns)))
        growths, shifts = (
            0.6 * radii * np.cos(turns * _GOLDEN_ANGLE) - 0.3,
            0.25 * radii * np.sin(turns * _GOLDEN_ANGLE),
        )
        stretches, shifts, factors = np.append(1, (1 + growths / steps).clip(0.25)), np.append(0, shifts), (1.03, 1.0)
    else:
        # Among few weights some larger scale often fits by luck. A short grid is worth trying the other way round too.
        count = max(count * kind.group // 32, 2)
        stretches = np.linspace(1 - 1.8 * width**1.5 / steps, 1.2 + 0.8 / steps, count // (1 + (steps < 16)))
        stretches = np.append(stretches, -(stretches + 1 / steps)) if steps < 16 else stretches
        shifts, factors = np.zeros_like(stretches), (1.14, 1.07)
    return Trials(stretches.astype(np.float32), shifts.astype(np.float32), factors[: 1 + is_measured])
