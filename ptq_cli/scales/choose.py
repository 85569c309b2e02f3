"""Cutting a matrix into blocks, asking a strategy about them, and turning its answer into stored scales."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import methodcaller

import numpy as np

from ptq_cli.base.arrays import Array, as_float32, namespace
from ptq_cli.base.dtypes import LIMITS
from ptq_cli.formats.quantized import Scales, joined, row_slices, slice_size
from ptq_cli.formats.rows import stacked
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE
from ptq_cli.formats.schemes import Scheme
from ptq_cli.kernel.backend import Backend
from ptq_cli.scales.blocks import Blocks, Choice
from ptq_cli.scales.grid import Grid, Shaping
from ptq_cli.scales.registry import Strategy
from ptq_cli.scales.terms import nearest_terms, searched_terms


@dataclass(frozen=True)
class ScaleSettings:
    """What is stored for a matrix, and how its scales are chosen."""

    scheme: Scheme
    strategy: Strategy
    shaping: Shaping


def choose_scales(
    matrix: Array,
    settings: ScaleSettings,
    dtype: str,
    backend: Backend,
    importance: Array | None = None,
    outer: Array | None = None,
    is_guess: bool = False,
) -> tuple[Scales, int]:
    """Scales [blocks down, blocks across] for an [outputs, inputs] matrix, and how many fell back to min-max.

    `importance` weighs the error in each column, and comes from data unless it `is_guess`. `outer` is given for rows
    that are part of a larger matrix.
    """
    scheme, strategy = settings.scheme, settings.strategy
    outer = outer_scales(matrix, settings, dtype, backend) if outer is None else outer
    grid = grid_of(settings, dtype, outer)
    size = matrix.shape[0] * matrix.shape[1] if strategy.sees_whole_tensor else slice_size(matrix)
    width = scheme.block.size(matrix.shape)[1]
    weights = [None, None] if importance is None else list(_even_parts(importance[None], width, axis=1))
    bands, minmax_fallbacks = [], 0
    for band in _bands(matrix, scheme.block.size(matrix.shape), size):
        parts = []
        for (values, down, channels), columns in zip(band, weights, strict=False):
            weighing = None if columns is None else _importance_rows(columns, values.shape[1], channels)
            blocks = replace(Blocks.of(values, grid, backend, weighing, channels), is_guess=is_guess)
            scales, unusable = (_in_terms if scheme.has_terms else _as_chosen)(blocks, settings, down)
            parts.append(scales)
            minmax_fallbacks += unusable
            outer = outer if scales.outer is None else scales.outer
        bands.append(joined(parts, axis=1))
    return replace(joined(bands, axis=0), outer=None if scheme.has_terms else outer), minmax_fallbacks


def _as_chosen(blocks: Blocks, settings: ScaleSettings, rows: int) -> tuple[Scales, int]:
    scales, unusable = finish(blocks, settings.strategy(blocks))
    return scales.map(methodcaller("reshape", rows, -1)), unusable


def _in_terms(blocks: Blocks, settings: ScaleSettings, rows: int) -> tuple[Scales, int]:
    """`_as_chosen` for a GGUF type with terms. mse searches them itself, and any other strategy says where they aim."""
    kind, strategy, unusable = settings.scheme.block_type, settings.strategy, 0
    assert kind is not None
    if strategy.name == "mse" and not settings.shaping.is_affine:
        terms = searched_terms(blocks, kind, **strategy.options)
    else:
        chosen, unusable = finish(blocks, strategy(blocks))
        terms = nearest_terms(blocks, kind, chosen)
    return Scales.of_terms(terms.reshape(rows, -1, *terms.shape[1:]), kind.element), unusable


@np.errstate(all="ignore")
def choose_together(
    matrices: list[Array],
    settings: ScaleSettings,
    dtype: str,
    backend: Backend,
    importance: Array | None = None,
    is_guess: bool = False,
) -> tuple[list[Scales], str | None]:
    """Searches matrices that a runtime fuses as one. Gives the scales of each, and any fallback that was taken."""
    scales, minmax_fallbacks = choose_scales(stacked(matrices), settings, dtype, backend, importance, is_guess=is_guess)
    heights = [matrix.shape[0] for matrix in matrices]
    return split_scales(scales, heights, settings.scheme), describe_fallback(minmax_fallbacks, settings)


def split_scales(scales: Scales, heights: list[int], scheme: Scheme) -> list[Scales]:
    """The scales of each of several stacked matrices. A per-tensor scale goes to all of them."""
    bounds = pairwise(accumulate(heights, initial=0))
    return [scales.take(slice(*rows)) if len(heights) > 1 and scheme.block.rows else scales for rows in bounds]


def describe_fallback(blocks: int, settings: ScaleSettings) -> str | None:
    return f"min-max in {blocks} blocks, where {settings.strategy.name} gave no usable range" if blocks else None


def finish(blocks: Blocks, choice: Choice) -> tuple[Scales, int]:
    """Shaped, storable scales, and the number of blocks whose answer had to be replaced by min-max."""
    xp, grid = namespace(blocks.low), blocks.grid
    if isinstance(choice, Scales):
        if grid.shaping.is_affine:
            choice = replace(choice, values=grid.store(grid.shaping.affine(choice.values), grid.direction))
        return choice, 0
    scales, low = (grid.covering(*choice), choice[0]) if isinstance(choice, tuple) else blocks.unrounded(choice)
    unusable = ~(xp.isfinite(scales) & (scales != 0)) & (blocks.peak >= SMALLEST_SCALE * 2**16)
    replaced = unusable | xp.isnan(scales)
    if xp.any(replaced):
        scales = xp.where(replaced, grid.covering(blocks.low, blocks.high), scales)
        low = xp.where(replaced, blocks.low, low)
    stored = grid.store(grid.shaping.affine(scales), grid.direction)
    return grid.starting_at(low, stored), int(xp.count_nonzero(unusable))


def _importance_rows(importance: Array, size: int, channels: int) -> Array:
    """The columns' importance as one row for each block across, repeated for each channel that a block spans."""
    return namespace(importance).tile(importance.reshape(-1, size // channels), (1, channels))


def _bands(matrix: Array, block: tuple[int, int], size: int) -> Iterator[list[tuple[Array, int, int]]]:
    """Runs of rows, each as its regions of equal blocks: (values [B, n], blocks down, rows in a block)."""
    for rows in row_slices(matrix.shape, size, block[0]):
        for band in _even_parts(as_float32(matrix[rows]), block[0], axis=0):
            regions = []
            for region in _even_parts(band, block[1], axis=1):
                height, width = min(block[0], region.shape[0]), min(block[1], region.shape[1])
                tiles = region.reshape(-1, height, region.shape[1] // width, width).swapaxes(1, 2)
                regions.append((tiles.reshape(-1, height * width), len(tiles), height))
            yield regions


def _even_parts(matrix: Array, size: int, axis: int) -> Iterator[Array]:
    """The whole blocks along an axis, then the partial one at the edge."""
    length = matrix.shape[axis]
    whole = length - length % size
    for span in (slice(0, whole), slice(whole, length)):
        if span.stop > span.start:
            yield matrix[:, span] if axis else matrix[span]


def grid_of(settings: ScaleSettings, dtype: str, outer: Array | None) -> Grid:
    """The grid of a matrix whose scales have this dtype and outer level."""
    scheme, shaping = settings.scheme, settings.shaping
    # A target may have had the recipe's scales expanded to floats, which still take only the recipe's values.
    scale_format = scheme.scale_format if scheme.scale_format.is_microscaling else shaping.scale_format
    storable = replace(scale_format, dtype=dtype, outer=outer)
    return Grid(scheme.element, storable, scheme.zero_points, scheme.signed_scales, shaping, dtype)


def outer_scales(matrix: Array, settings: ScaleSettings, dtype: str, backend: Backend) -> Array | None:
    """The outer level of a matrix's scales, or None if they have one level."""
    scheme, shaping, grid = settings.scheme, settings.shaping, grid_of(settings, dtype, None)
    if not grid.storable.is_two_level:
        return None
    xp, maxima = namespace(matrix[0:1]), []
    for ((values, down, _),) in _bands(matrix, scheme.block.size(matrix.shape), slice_size(matrix)):
        blocks = Blocks.of(values, grid, backend)
        maxima.append(xp.max(abs(grid.covering(blocks.low, blocks.high)).reshape(down, -1), axis=0))
    largest = shaping.affine(xp.max(xp.stack(maxima), axis=0)).clip(shaping.minimum, LIMITS["F32"].largest)
    return grid.storable.outer_for(largest)
