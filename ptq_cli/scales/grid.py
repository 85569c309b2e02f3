"""Fitting a scheme's grid of values over a range."""

from dataclasses import dataclass

import numpy as np

from ptq_cli.arrays import Array, like, namespace
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.schemes import ZeroPoints
from ptq_cli.scales.storable import Direction, FloatScales, Storable


@dataclass(frozen=True)
class Grid:
    element: ElementFormat
    storable: Storable = FloatScales("F32")  # noqa: RUF009 - frozen
    zero_points: ZeroPoints = "none"
    signed: bool = False

    @property
    def is_asymmetric(self) -> bool:
        return self.zero_points != "none"

    @property
    def steps(self) -> float:
        """The width of the grid, in scales."""
        return self.element.highest - self.element.lowest

    def store(self, scales: Array, direction: Direction) -> Array:
        """The storable scales next to `scales`, with their signs where the scheme keeps those."""
        xp = namespace(scales)
        stored = self.storable.round(xp.abs(scales), direction)
        return xp.copysign(stored, scales) if self.signed else stored

    def multiples(self, scales: Array, factors: np.ndarray) -> Array:
        """The storable values [B, C] nearest to each of the scales [B, 1] times each of the factors."""
        products = scales * like(factors.astype(np.float32), scales)
        # The bounds are cheap to find before multiplying, and mostly spare three passes over the products.
        sizes, reach = abs(scales), abs(factors)
        bounds = float(sizes.min()) * reach.min(), float(sizes.max()) * reach.max()
        if isinstance(self.storable, FloatScales) and self.storable.is_normal(*bounds):
            return self.storable.round_normal(products, "nearest")
        return self.store(products, "nearest")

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
        return self.starting_at(low, self.store(self.covering(low, high), "ceiling"))

    def starting_at(self, low: Array, scales: Array) -> Scales:
        """`scales`, and where the scheme has zero points, those that put the first code at `low`."""
        if not self.is_asymmetric:
            return Scales(scales)
        return Scales(scales, self.store_zero_points(self.element.lowest - low / scales))

    def store_zero_points(self, zero_points: Array) -> Array:
        return namespace(zero_points).round(zero_points.clip(self.element.lowest, self.element.highest))
