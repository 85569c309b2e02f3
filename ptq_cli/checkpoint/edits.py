"""The changes that a transform makes to one tensor, kept as values and applied whenever the tensor is read."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ptq_cli.base.arrays import Array, like


class Edit(Protocol):
    @property
    def axis(self) -> int:
        """The axis along which the edit varies. The tensor may be sliced along any other."""
        ...

    def apply(self, values: Array) -> Array:
        """Returns the edited float32 `values` as a new array."""
        ...


@dataclass(frozen=True)
class Rescale:
    """Computes (values + offset) * factors - offset along `axis`. Gemma's norms have an offset of 1."""

    axis: int
    factors: np.ndarray
    offset: float = 0.0

    def apply(self, values: Array) -> Array:
        factors = like(self.factors, values).reshape([-1 if axis == self.axis else 1 for axis in range(values.ndim)])
        return (values + self.offset) * factors - self.offset if self.offset else values * factors


@dataclass(frozen=True)
class Fill:
    value: float
    axis: int = 0

    def apply(self, values: np.ndarray) -> np.ndarray:
        return np.full_like(values, self.value)


@dataclass(frozen=True)
class Rotate:
    """Flips signs, then multiplies by the Kronecker product of orthogonal `factors`.

    It acts on each run of `len(signs)` entries along `axis`, from `start` on.
    """

    axis: int
    signs: np.ndarray
    factors: tuple[np.ndarray, ...]
    start: int = 0

    def apply(self, values: np.ndarray) -> np.ndarray:
        rotated = values.copy()
        part = np.moveaxis(rotated, self.axis, -1)[..., self.start :]
        runs = part.reshape(-1, len(self.signs)) * self.signs
        for factor in self.factors:
            # Each product acts on the last axis, which then becomes the first; after all, the order is as it was.
            runs = (runs.reshape(-1, len(factor)) @ factor).reshape(len(runs), -1, len(factor)).swapaxes(1, 2)
        part[...] = runs.reshape(part.shape)
        return rotated
