"""Fitting a scheme's grid of values over a range."""

from dataclasses import dataclass, replace

import numpy as np

from ptq_cli.base.arrays import Array, like, namespace
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.scale_formats import RECIPE_SCALES, Direction, FloatScales, RecipeName, ScaleFormat
from ptq_cli.formats.schemes import FLOAT_SCALES, ZeroPoints


@dataclass(frozen=True)
class Shaping:
    """The keys of a recipe's `scales` that act on whatever a strategy chooses."""

    format: RecipeName = "float"
    scale_bits: int = 4
    round: Direction | None = None
    minimum: float = 0.0
    rescale: float = 1.0
    shift: float = 0.0
    domain: str = "linear"

    @property
    def scale_format(self) -> ScaleFormat:
        """The values that the recipe restricts scales to, however they are stored."""
        return RECIPE_SCALES[self.format].with_bits(self.scale_bits)

    @property
    def is_affine(self) -> bool:
        return (self.rescale, self.shift) != (1, 0)

    def affine(self, scales: Array) -> Array:
        """The scales with `rescale` and `shift` applied to their magnitudes."""
        if not self.is_affine:
            return scales
        xp = namespace(scales)
        if self.domain == "log":
            return xp.copysign(2.0 ** (xp.log2(abs(scales)) * self.rescale + self.shift), scales)
        return xp.copysign((abs(scales) * self.rescale + self.shift).clip(0), scales)


@dataclass(frozen=True)
class Grid:
    element: ElementFormat
    storable: ScaleFormat = FLOAT_SCALES
    zero_points: ZeroPoints = "none"
    signed: bool = False
    shaping: Shaping = Shaping()
    zero_point_dtype: str = "F32"

    @property
    def is_asymmetric(self) -> bool:
        return self.zero_points != "none"

    @property
    def steps(self) -> float:
        """The width of the grid, in scales."""
        return self.element.highest - self.element.lowest

    @property
    def direction(self) -> Direction:
        return self.shaping.round or self.storable.direction

    def for_rows(self, rows: Array) -> "Grid":
        """The grid of just these blocks."""
        return replace(self, storable=self.storable.for_blocks(rows))

    def store(self, scales: Array, direction: Direction) -> Array:
        """The storable scales next to `scales`, with their signs where the scheme keeps those."""
        xp = namespace(scales)
        stored = self.storable.round(xp.abs(scales), direction)
        if self.shaping.minimum:
            stored = xp.maximum(stored, self.storable.round(xp.full_like(stored, self.shaping.minimum), "ceiling"))
        return xp.copysign(stored, scales) if self.signed else stored

    def multiples(self, scales: Array, factors: np.ndarray) -> Array:
        """The storable values [B, C] nearest to each of the scales [B, 1] times each of the factors."""
        products = scales * like(factors.astype(np.float32), scales)
        # The bounds are cheap to find before multiplying, and mostly spare three passes over the products.
        sizes, reach = abs(scales), abs(factors)
        bounds = float(sizes.min()) * reach.min(), float(sizes.max()) * reach.max()
        rounded = None if self.shaping.minimum else self.storable.round_in_place(products, *bounds)
        return self.store(products, "nearest") if rounded is None else rounded

    def neighbours(self, scales: Array) -> Array | None:
        """Where storable scales lie far apart, those near each of `scales`, itself first, in each sign allowed."""
        xp = namespace(scales)
        if (near := self.storable.neighbours(abs(scales))) is None:
            return None
        if self.signed:
            near = xp.concat([near * xp.sign(scales), near * -xp.sign(scales)], axis=1)
        return self.store(near, "nearest") if self.shaping.minimum else near

    def reaching(self, thresholds: Array) -> Array:
        """The scale that puts each threshold at the far end of a symmetric grid."""
        return thresholds / -self.element.lowest

    def covering(self, low: Array, high: Array) -> Array:
        """The scale of least magnitude that clips nothing in [low, high], before it is made storable."""
        xp = namespace(low)
        if self.is_asymmetric:
            return high / self.steps - low / self.steps  # high - low could overflow
        positive = xp.maximum(high / self.element.highest, low / self.element.lowest)
        if not self.signed:
            return positive
        negative = xp.minimum(low / self.element.highest, high / self.element.lowest)
        return xp.where(-negative < positive, negative, positive)

    def fit(self, low: Array, high: Array) -> Scales:
        """Storable scales for ranges that include zero."""
        return self.starting_at(low, self.store(self.covering(low, high), self.direction))

    def starting_at(self, low: Array, scales: Array) -> Scales:
        """`scales`, and where the scheme has zero points, those that put the first code at `low`."""
        if not self.is_asymmetric:
            return Scales(scales)
        return Scales(scales, self.store_zero_points(self.element.lowest - low / scales))

    def centred(self, low: Array, high: Array, scales: Array) -> Scales:
        """Like `starting_at`, with the grid in the middle of the range."""
        if not self.is_asymmetric:
            return Scales(scales)
        return self.starting_at(low / 2 + high / 2 - scales * (self.steps / 2), scales)

    def levels(self, values: Array, scales: Scales) -> Array:
        """The nearest multiples of `scales` [B, 1] that the grid holds."""
        return self.element.multiples(values, scales.values, scales.zero_points)

    def store_zero_points(self, zero_points: Array) -> Array:
        if self.zero_points == "real":
            bounded = zero_points.clip(self.element.lowest - 1, self.element.highest + 1)
            # Multiples of 2^-12 are never subnormal in a 16-bit float.
            coarse = namespace(bounded).round(bounded * 4096) / 4096
            return FloatScales(self.zero_point_dtype).round_normal(coarse, "nearest")
        return namespace(zero_points).round(zero_points.clip(self.element.lowest, self.element.highest))
