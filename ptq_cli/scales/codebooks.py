"""Scales for the types with a codebook. A group's scale is chosen together with its vectors, among a few near a guess.

Values are [groups, width, rows], as `Backend.search_vectors` takes them.
"""

from typing import NamedTuple

import numpy as np

from ptq_cli.base.arrays import Array, as_float32, contiguous, like, namespace
from ptq_cli.formats.block_types import CodebookType
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend, Found
from ptq_cli.scales.terms import rounded_factors

# In units of the factor. Nothing so far out has a level near it, and the costs of more could overflow.
_FARTHEST = 1e4


# The largest scale that a block can hold, over the guess for its largest group. Feedback makes weights larger.
_HEADROOM = 1.2


class _Search(NamedTuple):
    level: float
    """The level that a group's cubic mean usually takes under its best scale."""
    candidates: int


# Trying every multiplier lowers the error by a further 1%.
_SEARCHES = {
    "IQ1_S": _Search(0.9, 2),
    "IQ1_M": _Search(0.88, 3),
    "IQ2_XXS": _Search(3.25, 5),
    "IQ2_XS": _Search(3.2, 5),
    "IQ2_S": _Search(3.2, 5),
    "IQ3_XXS": _Search(7.8, 6),
    "IQ3_S": _Search(7.3, 6),
}


def guessed_scales(values: Array, importance: Array, kind: CodebookType) -> Array:
    """Each group's likely scale, as [groups, rows]. `importance` broadcasts over `values`."""
    xp, weights = namespace(values), importance**0.5
    means = xp.sum(abs(values) * values * values * weights, axis=1) / xp.sum(weights, axis=1)
    return means ** (1 / 3) / _SEARCHES[kind.name].level


def block_factors(values: Array, importance: Array, kind: CodebookType) -> Array:
    """The fp16 factor of each group's block, as [groups, rows]."""
    xp, guesses = namespace(values), guessed_scales(values, importance, kind)
    largest = xp.max(guesses.reshape(-1, kind.groups, values.shape[2]), axis=1)
    factors = rounded_factors(largest * (_HEADROOM / kind.multipliers[1]))
    return xp.repeat(factors, kind.groups, axis=0)


def search_groups(ratios: Array, importance: Array, couplings: Array, kind: CodebookType, backend: Backend) -> Found:
    """The levels and the multipliers for values that are given as `ratios` to their factors."""
    xp, count, ratios = namespace(ratios), _SEARCHES[kind.name].candidates, ratios.clip(-_FARTHEST, _FARTHEST)
    first = xp.round((guessed_scales(ratios, importance, kind) - count) / 2).clip(
        0, kind.multipliers[1] // 2 + 1 - count
    )
    multipliers = 2 * first[:, None] + like(np.arange(1, 2 * count, 2, dtype=np.float32)[:, None], ratios)
    return backend.search_vectors(ratios, multipliers, couplings, kind.element.codebook)


def scales_of(factors: Array, multipliers: Array, kind: CodebookType) -> Scales:
    """From the factor and the multiplier of each group, as [groups, rows]."""
    by_block = (each.T.reshape(each.shape[1], -1, 1, kind.groups) for each in (factors, multipliers))
    terms = namespace(factors).concat([next(by_block)[..., :1], next(by_block)], axis=3)
    return Scales.of_terms(contiguous(terms), kind.element)


def nearest_vectors(
    matrix: Array, importance: Array | None, kind: CodebookType, backend: Backend
) -> tuple[Scales, Array]:
    """The scales and levels for a `matrix` [rows, columns], with no error feedback."""
    xp, (rows, columns) = namespace(matrix), matrix.shape
    values = contiguous(as_float32(matrix).T).reshape(-1, kind.group, rows)
    importance = like(np.ones(columns, np.float32), values) if importance is None else importance
    importance = importance.reshape(-1, kind.group, 1)
    # Only a group's own ratios matter, and one that the data did not reach is rounded as if all columns were alike.
    importance = importance / xp.max(importance, axis=1, keepdims=True).clip(1e-30) + 1e-6
    couplings = (importance * like(np.eye(kind.group, dtype=np.float32), values))[None]
    factors = block_factors(values, importance, kind)
    found = search_groups(values / factors[:, None], importance, couplings, kind, backend)
    return scales_of(factors, found.scales, kind), contiguous(found.levels.reshape(columns, rows).T)
