"""Strategies that are a statistic of a block's values. The definitions follow Brevitas's."""

import math
from fractions import Fraction
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ptq_cli.base.arrays import Array, kth_smallest, like, namespace, row_ranges, row_sums
from ptq_cli.formats.quantized import joined
from ptq_cli.scales.blocks import Blocks, Choice, Norm

Percentile = Annotated[float, Field(gt=0, le=100)]

_FITTED_KS = np.geomspace(1.5, 10, 23, dtype=np.float32)


def minmax(blocks: Blocks) -> Choice:
    """The range from the lowest value to the highest."""
    return blocks.low, blocks.high


def absmax(blocks: Blocks) -> Choice:
    """The largest magnitude."""
    return blocks.peak


def signed_absmax(blocks: Blocks) -> Choice:
    """The largest magnitude, with the sign that puts it on the grid's longer, negative end."""
    xp = namespace(blocks.values)
    return -xp.take_along_axis(blocks.values, xp.argmax(abs(blocks.values), axis=1, keepdims=True), axis=1)


def negative_min(blocks: Blocks) -> Choice:
    """The lowest value sets the range, or its low end if there is a zero point."""
    return _from_below(blocks, blocks.low)


def percentile(blocks: Blocks, *, percentile: Percentile = 99.9) -> Choice:
    """A percentile of the magnitudes."""
    rank = _upper_rank(percentile, blocks.width)
    return blocks.peak if rank == blocks.width else kth_smallest(abs(blocks.values), rank)


def percentile_interval(blocks: Blocks, *, low: Percentile = 0.1, high: Percentile = 99.9) -> Choice:
    """The range between two percentiles of the signed values."""
    return _lower_percentile(blocks, low), kth_smallest(blocks.values, _upper_rank(high, blocks.width)).clip(0)


def negative_percentile(blocks: Blocks, *, percentile: Percentile = 0.1) -> Choice:
    """Like negative_min, with a low percentile of the signed values."""
    return _from_below(blocks, _lower_percentile(blocks, percentile))


def mean_abs(blocks: Blocks) -> Choice:
    """The mean magnitude."""
    return row_sums(_relative(blocks)) / blocks.width * blocks.peak


def channel_max_mean(blocks: Blocks) -> Choice:
    """The mean of the channels' largest magnitudes."""
    return row_sums(_channel_peaks(blocks)) / blocks.channels * blocks.peak


def channel_max_l2(blocks: Blocks) -> Choice:
    """The root mean square of the channels' largest magnitudes."""
    return (row_sums(_channel_peaks(blocks) ** 2) / blocks.channels) ** 0.5 * blocks.peak


def l1_norm(blocks: Blocks) -> Choice:
    """The sum of the magnitudes."""
    return row_sums(abs(blocks.values))


def l2_norm(blocks: Blocks) -> Choice:
    """The root of the sum of squares."""
    return row_sums(_relative(blocks) ** 2) ** 0.5 * blocks.peak


def sigma(blocks: Blocks, *, k: Annotated[float, Field(ge=0)] | Literal["fitted"] = 3.0, norm: Norm = 3.0) -> Choice:
    """The magnitudes' mean plus k standard deviations. `k: fitted` picks each block's k by its error."""
    magnitudes = _relative(blocks)
    mean = row_sums(magnitudes) / blocks.width
    magnitudes -= mean
    deviation = (row_sums(magnitudes * magnitudes) / max(blocks.width - 1, 1)) ** 0.5
    if k != "fitted":
        return (mean + k * deviation) * blocks.peak
    grid, start = blocks.grid, blocks.min_max()
    scales, low = blocks.unrounded((mean + like(_FITTED_KS, mean) * deviation) * blocks.peak)
    scales = grid.store(namespace(mean).copysign(scales, start.values), "nearest")
    return blocks.best(joined([start, grid.starting_at(low, scales)], axis=1), norm)


def _relative(blocks: Blocks) -> Array:
    """Magnitudes as shares of their block's peak, whose sums and squares neither overflow nor vanish."""
    return abs(blocks.values) / blocks.peak.clip(2.0**-126)


def _channel_peaks(blocks: Blocks) -> Array:
    channels = _relative(blocks).reshape(-1, blocks.width // blocks.channels)
    return row_ranges(channels)[1].reshape(-1, blocks.channels)


def _from_below(blocks: Blocks, low: Array) -> Choice:
    return (low, blocks.high) if blocks.grid.is_asymmetric else abs(low)


# Ranks are worked out in fractions: in floating point, 7% of 100 comes to more than 7.
def _upper_rank(percent: float, count: int) -> int:
    return max(1, math.floor(Fraction(str(percent)) * count / 100 + Fraction(1, 2)))


def _lower_percentile(blocks: Blocks, percent: float) -> Array:
    return kth_smallest(blocks.values, math.ceil(Fraction(str(percent)) * blocks.width / 100)).clip(None, 0)
