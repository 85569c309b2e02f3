"""Cutting a matrix into blocks and asking a strategy for their scales."""

from collections.abc import Iterator
from dataclasses import replace

from ptq_cli.arrays import Array, as_float32, namespace
from ptq_cli.formats.quantized import Scales, joined, row_slices, slice_size
from ptq_cli.formats.schemes import Scheme
from ptq_cli.kernel.backend import Backend
from ptq_cli.recipe.treatment import Treatment
from ptq_cli.scales.blocks import Blocks
from ptq_cli.scales.grid import Grid
from ptq_cli.scales.storable import FloatScales, Fp8Scales, PowerOfTwoScales, Storable


def choose_scales(matrix: Array, treatment: Treatment, scale_dtype: str, backend: Backend) -> Scales:
    """Scales [blocks down, blocks across] for an [outputs, inputs] matrix of any float dtype."""
    scheme = treatment.scheme
    storable, outer = _storable(matrix, scheme, scale_dtype, backend)
    grid = Grid(scheme.element, storable, scheme.zero_points, scheme.signed_scales)
    height, width = scheme.block.size(matrix.shape)
    bands = []
    for rows in row_slices(matrix.shape, slice_size(matrix), height):
        for band in _even_parts(as_float32(matrix[rows]), height, axis=0):
            regions = _even_parts(band, width, axis=1)
            bands.append(joined([_choose(part, height, width, treatment, grid, backend) for part in regions], 1))
    return replace(joined(bands, axis=0), outer=outer)


def _choose(region: Array, height: int, width: int, treatment: Treatment, grid: Grid, backend: Backend) -> Scales:
    height, width = min(height, region.shape[0]), min(width, region.shape[1])
    down, across = region.shape[0] // height, region.shape[1] // width
    values = region.reshape(down, height, across, width).swapaxes(1, 2).reshape(down * across, -1)
    choice = treatment.strategy(Blocks.of(values, grid, backend))
    scales = choice if isinstance(choice, Scales) else grid.fit(*choice)
    return scales.map(lambda array: array.reshape(down, across))


def _even_parts(matrix: Array, size: int, axis: int) -> Iterator[Array]:
    """The whole blocks along an axis, then the partial one at the edge."""
    length = matrix.shape[axis]
    whole = length - length % size
    for span in (slice(0, whole), slice(whole, length)):
        if span.stop > span.start:
            yield matrix[:, span] if axis else matrix[span]


def _storable(matrix: Array, scheme: Scheme, dtype: str, backend: Backend) -> tuple[Storable, Array | None]:
    if scheme.scale_storage == "e8m0":
        return PowerOfTwoScales(), None
    if scheme.scale_storage == "fp8":
        xp = namespace(matrix)
        slices = row_slices(matrix.shape, slice_size(matrix))
        peak = max(float(xp.max(xp.abs(as_float32(matrix[rows])))) for rows in slices)
        divisor = backend.place(Fp8Scales.divisor_for(peak / scheme.element.highest))
        return Fp8Scales(divisor), divisor
    return FloatScales(dtype), None
