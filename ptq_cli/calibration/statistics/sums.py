"""Sums of matrix products that do not depend on the order of their terms.

Rounding with feedback is chaotic: a last bit of a Hessian flips a code, and every later layer is then rounded afresh.
So each batch's product is rounded to float32, and added in float64, whose 29 spare bits all but always hold the
sum exactly, however the batches are divided among workers.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from ptq_cli.base.devices import narrow_products
from ptq_cli.kernel.products import LEAST_SIDE, IntegerProducts, Packed, fastest_products
from ptq_cli.rounding.feedback import panels

# The sides of tiles: the most for any, and for those on the diagonal, of which half is wasted.
_TILES_ON_CPU, _TILES_ON_GPU = (1536, 192), (8192, 1536)

_Tile = tuple[slice, slice]


@dataclass(frozen=True)
class Terms:
    """One side of a product: rows for positions, each times its factor, in the type that is fastest to multiply."""

    values: Tensor | Packed
    factors: Tensor | None
    dtype: torch.dtype
    products: IntegerProducts | None

    @classmethod
    def of(
        cls,
        rows: Tensor,
        factors: Tensor | None = None,
        dtype: torch.dtype | None = None,
        *,
        may_be_coarse: bool = False,
    ) -> "Terms":
        """`factors` are float32, [positions, 1]. The terms need be no finer than `dtype`, by default that of `rows`.

        Coarse ones have an error of a hundredth, which adds far less to a Hessian's diagonal than any damping does.
        """
        dtype = dtype or rows.dtype
        suits = rows.is_cpu and rows.shape[1] >= LEAST_SIDE
        products = fastest_products(dtype, may_be_coarse=may_be_coarse) if suits else None
        return cls(rows, factors, dtype, products).alike(rows)

    def alike(self, rows: Tensor) -> "Terms":
        """The other side, for the same positions."""
        if self.products:
            values: Tensor | Packed = self.products.pack(rows.T, self.factors)
        else:
            # Products that were rounded to bf16 would make a Hessian indefinite. Its factors lose nothing by narrowing.
            values = (rows if self.factors is None else rows * self.factors).to(self.dtype).float()
        return Terms(values, self.factors, self.dtype, self.products)


class ProductSum:
    """A float64 sum of products left' right. A symmetric one keeps its lower triangle, in about half the memory."""

    def __init__(self, height: int, width: int, device: torch.device, is_symmetric: bool = False) -> None:
        self._shape, self._is_symmetric = (height, width), is_symmetric
        most, leaf = _TILES_ON_CPU if device.type == "cpu" else _TILES_ON_GPU
        areas = _lower_triangle(0, height, leaf) if is_symmetric else [(slice(0, height), slice(0, width))]
        cuts = ([panels(side.stop, most, side.start) for side in area] for area in areas)
        self._tiles = [tile for sides in cuts for tile in product(*sides)]
        self._sizes = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in self._tiles]
        self.packed = torch.zeros(sum(self._sizes), dtype=torch.float64, device=device)
        """The tiles, end to end. Two sums of one shape merge by adding these."""

    def add(self, left: Terms, right: Terms | None = None) -> None:
        """Adds left' right, or to a symmetric sum left' left."""
        first, second = left.values, (right or left).values
        with narrow_products(self.packed.device) if left.dtype == torch.bfloat16 else contextlib.nullcontext():
            for rows, columns, values in self._views():
                if isinstance(first, Tensor) and isinstance(second, Tensor):
                    values.add_(first[:, rows].T @ second[:, columns])
                else:
                    assert left.products and isinstance(first, Packed) and isinstance(second, Packed)
                    left.products.add_window(values, first, second, rows.start, columns.start)

    def total(self) -> Tensor:
        """The sum, as a new float32 matrix."""
        total = self.packed.new_empty(self._shape, dtype=torch.float32)
        for rows, columns, values in self._views():
            total[rows, columns] = values
            if self._is_symmetric:
                total[columns, rows] = values.tril() + values.tril(-1).T if rows == columns else values.T
        return total

    def _views(self) -> Iterator[tuple[slice, slice, Tensor]]:
        for (rows, columns), values in zip(self._tiles, self.packed.split(self._sizes), strict=True):
            yield rows, columns, values.view(rows.stop - rows.start, -1)


def _lower_triangle(start: int, stop: int, leaf: int) -> list[_Tile]:
    """Tiles that cover a square's lower triangle: the quarter below the diagonal, and so on within the two on it."""
    if stop - start <= leaf:
        return [(slice(start, stop), slice(start, stop))]
    half = start + (stop - start) // 32 * 16
    below = slice(half, stop), slice(start, half)
    return [below, *_lower_triangle(start, half, leaf), *_lower_triangle(half, stop, leaf)]
