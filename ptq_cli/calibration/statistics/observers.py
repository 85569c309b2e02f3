"""Statistics of activations. Each merges with one that saw the batches after its own, as if it had seen them all.

`update` takes float32 values as [samples, positions, channels].
"""

import copy
import math
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ptq_cli.base.arrays import to_numpy
from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.kernel import _native


class Observer(Protocol):
    def update(self, values: Tensor) -> None: ...

    def merge(self, later: Self) -> None: ...


class Range:
    """The lowest and highest value of each channel."""

    def __init__(self) -> None:
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)

    def update(self, values: Tensor) -> None:
        self._include(values.amin(dim=(0, 1)), values.amax(dim=(0, 1)))

    def merge(self, later: "Range") -> None:
        self._include(later.low, later.high)

    def _include(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)

    @property
    def peaks(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


class MovingAverage:
    """The moving average of each sample's lowest and highest value, from the first on. With no momentum, the mean."""

    def __init__(self, momentum: float | None) -> None:
        self.momentum, self.count = momentum, 0
        self.first, self.ends = np.zeros(2), np.zeros(2)

    def update(self, values: Tensor) -> None:
        for ends in to_numpy(torch.stack([values.amin(dim=(1, 2)), values.amax(dim=(1, 2))], dim=1).double()):
            self._append(ends, ends, 1)

    def merge(self, later: "MovingAverage") -> None:
        if later.count:
            self._append(later.first, later.ends, later.count)

    def _append(self, first: np.ndarray, ends: np.ndarray, count: int) -> None:
        if not self.count:
            self.first, self.ends = first, ends
        elif self.momentum is None:
            self.ends = self.ends + (ends - self.ends) * count / (self.count + count)
        else:
            # The later average started from its own first value, where it should have started from ours.
            self.ends = ends + (1 - self.momentum) ** count * (self.ends - first)
        self.count += count


class Histogram:
    """Counts by a float's leading 16 bits: 128 bins an octave, for each sign, down to 2^-32 of the largest value.

    The bins do not depend on the data, so merging is exact in any order.
    """

    _BINS = 32 * 128

    def __init__(self) -> None:
        self._first = 0
        self._counts = np.zeros((2, self._BINS), np.int64)  # the first bin also holds everything below it

    def update(self, values: Tensor) -> None:
        # Any order will do, and a convolution's input is a permuted view.
        flat = values.permute(*np.argsort(values.stride())[::-1].tolist()).reshape(-1)
        if flat.is_cpu:
            counts = np.zeros(1 << 16, np.int64)
            _native.count_high_halves(flat.contiguous().numpy().view(np.uint32), counts)
        else:
            counts = to_numpy(torch.bincount((flat.view(torch.int32) >> 16) & 0xFFFF, minlength=1 << 16))
        self._add(0, counts.reshape(2, -1))

    def merge(self, later: "Histogram") -> None:
        self._add(later._first, later._counts)

    def _add(self, first: int, counts: np.ndarray) -> None:
        full = np.zeros((2, 1 << 15), np.int64)
        full[:, first : first + counts.shape[1]] = counts
        full[:, self._first : self._first + self._BINS] += self._counts
        self._first = max(0, int(np.flatnonzero(full.any(axis=0)).max(initial=0)) + 1 - self._BINS)
        self._counts = full[:, self._first : self._first + self._BINS].copy()
        self._counts[:, 0] += full[:, : self._first].sum(axis=1)

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges [n + 1] and counts [n], in rising order of value."""
        upper = (np.arange(self._first + 1, self._first + self._BINS + 1, dtype=np.uint32) << 16).view(np.float32)
        edges = np.concatenate([-upper[::-1], [0], upper]).astype(np.float64)
        return edges, np.concatenate([self._counts[1, ::-1], self._counts[0]])


class SecondMoment:
    """The mean square of each channel."""

    def __init__(self) -> None:
        self.count, self.total = 0, torch.tensor(0.0, dtype=torch.float64)

    def update(self, values: Tensor) -> None:
        self.count += values.shape[0] * values.shape[1]
        self.total = self.total + values.square().sum(dim=(0, 1)).double()

    def merge(self, later: "SecondMoment") -> None:
        self.count, self.total = self.count + later.count, self.total + later.total

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


class Hessian:
    """The mean outer product of the inputs: the Hessian of a linear layer's squared error, up to a factor."""

    def __init__(self) -> None:
        self.count = 0
        self._sum: ProductSum | None = None

    def update(self, values: Tensor) -> None:
        rows = values.flatten(0, 1)
        self._sum = self._sum or ProductSum(rows.shape[1], rows.shape[1], rows.device, is_symmetric=True)
        self._sum.add(Terms.of(rows))
        self.count += len(rows)

    def merge(self, later: "Hessian") -> None:
        if self._sum and later._sum:
            self._sum.packed += later._sum.packed
        self.count, self._sum = self.count + later.count, self._sum or copy.deepcopy(later._sum)

    @property
    def mean(self) -> Tensor:
        """The Hessian, as a new float32 matrix that the caller may overwrite."""
        assert self._sum is not None
        return self._sum.total().div_(self.count)


class Rows:
    """A sample of the input: at most `count` evenly spaced positions of each batch."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._parts: list[Tensor] = []

    def update(self, values: Tensor) -> None:
        rows = values.flatten(0, 1)
        # An odd stride does not keep landing on the same position of each sample.
        stride = -(-len(rows) // self._count) | 1
        self._parts.append(rows[stride // 2 :: stride].clone())

    def merge(self, later: "Rows") -> None:
        self._parts += later._parts

    @property
    def rows(self) -> Tensor:
        return torch.cat(self._parts)
