"""Grid and Fibonacci searches over multiples of a block's range, for any norm or registered loss."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.base.errors import InputError, suggest
from ptq_cli.formats.quantized import Scales, joined
from ptq_cli.scales.blocks import Blocks, Candidates, Factor, Norm, least

# From the original values [B, n] and the quantized ones to one loss per block, [B, 1].
LOSSES: dict[str, Callable[[Array, Array], Array]] = {}

Score = Callable[[Scales], Array]
Place = Callable[[Array], Scales]
# Given the error of factors [B, C], and the span and budget, a line search returns each block's best factor.
LineSearch = Callable[[Callable[[Array], Array], Array, Array, int], Array]


def _registered(name: str) -> str:
    if name not in LOSSES:
        advice = suggest(name, LOSSES) if LOSSES else "Register one in a --plugin file."
        raise InputError(f"There is no loss {name!r}. {advice}")
    return name


LossName = Annotated[str, AfterValidator(_registered)]


def grid(
    blocks: Blocks,
    *,
    points: Candidates = 20,
    lowest: Factor | None = None,
    highest: Factor = 1.0,
    bipolar: bool = False,
    norm: Norm = 2.0,
    loss: LossName | None = None,
) -> Scales:
    """The best of evenly spaced multiples of the largest magnitude, from highest / points to highest."""
    return _search(blocks, _on_a_grid, (lowest, highest), points, bipolar, _scorer(blocks, norm, loss))


def fibonacci(
    blocks: Blocks,
    *,
    points: Annotated[int, Field(ge=1, le=100)] = 20,
    lowest: Factor | None = None,
    highest: Factor = 1.0,
    bipolar: bool = False,
    norm: Norm = 2.0,
    loss: LossName | None = None,
) -> Scales:
    """Narrows the same span as grid step by step, which assumes that the error has one minimum."""
    return _search(blocks, _by_fibonacci, (lowest, highest), points, bipolar, _scorer(blocks, norm, loss))


def _search(
    blocks: Blocks, line_search: LineSearch, span: tuple[float | None, float], points: int, bipolar: bool, score: Score
) -> Scales:
    xp, grid = namespace(blocks.low), blocks.grid
    left, right = (xp.full_like(blocks.low, end) for end in (span[0] or span[1] / points, span[1]))

    def best_of(place: Place, budget: int) -> Scales:
        return place(line_search(lambda factors: score(place(factors)), left, right, budget))

    def scaling(whole: Array) -> Place:
        return lambda factors: grid.starting_at(blocks.low, grid.store(whole * factors, "nearest"))

    if grid.is_asymmetric:
        # The scale first, with the low end where it is, and then the low end.
        found = [best_of(scaling(grid.covering(blocks.low, blocks.high)), points)]
        step = found[0].values
        found.append(best_of(lambda f: grid.starting_at(blocks.low * f, xp.broadcast_to(step, f.shape)), points))
    else:
        signs = (1, -1) if bipolar else (1,)
        found = [best_of(scaling(sign * grid.reaching(blocks.peak)), max(1, points // len(signs))) for sign in signs]
    finalists = joined([*found, blocks.min_max()], axis=1)
    return least(finalists, score(finalists))


def _on_a_grid(errors_of: Callable[[Array], Array], left: Array, right: Array, points: int) -> Array:
    shares = np.linspace(0, 1, points, dtype=np.float32) if points > 1 else np.ones(1, np.float32)
    factors = left + (right - left) * like(shares, left)
    return least(Scales(factors), errors_of(factors)).values


def _by_fibonacci(errors_of: Callable[[Array], Array], left: Array, right: Array, points: int) -> Array:
    if points == 1:
        return right
    xp, numbers = namespace(left), [0, 1]
    while len(numbers) <= points:
        numbers.append(numbers[-1] + numbers[-2])
    inset = (right - left) * (numbers[points - 2] / numbers[points])
    for step in range(2, points + 1):
        length = right - left
        inner = xp.minimum(left + inset, right - inset), xp.maximum(left + inset, right - inset)
        probes = xp.concat(inner, axis=1)
        errors = errors_of(probes)
        lower, upper = errors[:, :1], errors[:, 1:]
        left, right = xp.where(lower >= upper, inner[0], left), xp.where(lower <= upper, inner[1], right)
        inset = xp.where(lower == upper, right - left, length) * (numbers[points - step] / numbers[points - step + 2])
    return least(Scales(probes), errors).values


def _scorer(blocks: Blocks, norm: float, loss: str | None) -> Score:
    if loss is None:
        return lambda candidates: blocks.errors(candidates, norm)

    def one(candidates: Scales, column: int) -> Array:
        scales = candidates.map(lambda array: array[:, column, None])
        return LOSSES[loss](blocks.values, blocks.grid.levels(blocks.values, scales) * scales.values)

    xp = namespace(blocks.values)
    return lambda candidates: xp.concat([one(candidates, i) for i in range(candidates.values.shape[1])], axis=1)
