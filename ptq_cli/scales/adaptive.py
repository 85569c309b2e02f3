"""Searching double-quantized scales, after ExLlamaV2's adaptive quantizer."""

from dataclasses import replace
from typing import cast

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.formats.quantized import Scales, joined, row_slices, slice_size
from ptq_cli.formats.scale_formats import CodedScales, FloatScales
from ptq_cli.scales.blocks import Blocks, Candidates, Factor, Norm, least


def adaptive(
    blocks: Blocks, *, norm: Norm = 3.5, points: Candidates = 49, lowest: Factor = 0.75, highest: Factor = 1.2
) -> Scales:
    """Searches a shrink factor for each group's maximum scale, then each channel's code under it."""
    xp, coded = namespace(blocks.low), cast(CodedScales, blocks.grid.storable)  # the registry requires them
    unit = float(coded.outer.max())  # the same for every slice, so that their errors add up
    factors = like(np.linspace(lowest, highest, points, dtype=np.float32), blocks.low)
    maxima = coded.outer[:, None] * factors
    totals = sum(_errors_per_group(part, coded, maxima, norm, unit) for part in _in_slices(blocks, len(coded.outer)))
    shrunk = replace(coded, outer=least(Scales(maxima), totals).values[:, 0])

    # The unshrunk maximum competes too, so that the result is never worse than min-max.
    (plain, plain_errors), (found, errors) = (_best_codes(blocks, each, norm, unit) for each in (coded, shrunk))
    wins = errors < plain_errors
    per_block = xp.tile(wins, (len(blocks.low) // len(wins),))
    both = joined([plain, found], axis=1)
    chosen = both.map(lambda array: xp.where(per_block[:, None], array[:, 1:], array[:, :1]))
    return replace(chosen, outer=xp.where(wins, shrunk.outer, coded.outer))


def _in_slices(blocks: Blocks, groups: int) -> list[Blocks]:
    """Whole channels at a time, few enough for their candidates to stay in cache."""
    slices = row_slices(blocks.values.shape, slice_size(blocks.values), groups)
    return [replace(blocks, values=blocks.values[s], low=blocks.low[s], high=blocks.high[s]) for s in slices]


def _errors_per_group(blocks: Blocks, coded: CodedScales, maxima: Array, norm: float, unit: float) -> Array:
    """The error [groups, factors] of each of `maxima`, with every channel's code held at its nearest."""
    xp, grid = namespace(maxima), blocks.grid
    wanted = grid.covering(blocks.low, blocks.high)
    shares = coded.codes(abs(wanted)) / (1 << coded.bits)
    scales = xp.copysign(shares * shares, wanted).reshape(-1, len(maxima), 1) * maxima
    stored = replace(grid, storable=FloatScales(coded.dtype)).store(scales.reshape(len(wanted), -1), "nearest")
    errors = blocks.errors(grid.centred(blocks.low, blocks.high, stored), norm, unit)
    return errors.reshape(-1, *maxima.shape).sum(0)


def _best_codes(blocks: Blocks, coded: CodedScales, norm: float, unit: float) -> tuple[Scales, Array]:
    """Each block's best scale under `coded`, and the total error of each group."""
    xp, grid, groups = namespace(coded.outer), replace(blocks.grid, storable=coded), len(coded.outer)
    chosen, totals = [], xp.zeros_like(coded.outer)
    for part in _in_slices(replace(blocks, grid=grid), groups):
        start = part.min_max()
        candidates = grid.centred(part.low, part.high, grid.neighbours(start.values))
        candidates = joined([start, candidates], axis=1) if grid.is_asymmetric else candidates
        errors = part.errors(candidates, norm, unit)
        chosen.append(least(candidates, errors))
        totals += least(Scales(errors), errors).values.reshape(-1, groups).sum(0)
    return joined(chosen, axis=0), totals
