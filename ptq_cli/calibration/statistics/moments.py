"""Accumulating the Hessian and the cross term of a layer's input, batch by batch."""

from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor

from ptq_cli.calibration.statistics.gradients import token_weights
from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.kernel.floats import float_product
from ptq_cli.rounding.fit import NormalEquations

_Sum = Literal["hessian", "input_error", "cross_term", "target"]
"""X'X; X'(X0 - X), for the original model's inputs X0; X'D, for the amount D by which the outputs miss; and X'T, for
the outputs T that are wanted."""


class Moments:
    """Sums for layers that share an input, with their stacked `weight`. Inputs are [positions, columns].

    `costs` are the squared gradients of the end loss at the layers' outputs, as [positions, 1].
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype = torch.float32, *, may_be_coarse: bool = False) -> None:
        """The factors of products may be rounded to `dtype`, or if they `may_be_coarse`, to bytes."""
        self._weight, self._dtype, self._may_be_coarse = weight, dtype, may_be_coarse
        self._sums: dict[_Sum, ProductSum] = {}

    def add(self, inputs: Tensor, originals: Tensor | None = None, costs: Tensor | None = None) -> None:
        """Adds a batch. On `inputs`, the layers are to give what they gave on `originals` in the original model."""
        self.add_weighed(inputs, None if costs is None else token_weights(costs).sqrt(), originals)

    def add_weighed(
        self, inputs: Tensor, factors: Tensor | None, originals: Tensor | None, wanted: Tensor | None = None
    ) -> None:
        """`add`, with a factor for each position's errors. The `wanted` outputs may take the place of `originals`."""
        rows, columns = self._weight.shape
        if wanted is not None:
            self._add(inputs, factors, cross_term=wanted - self._outputs(inputs))
        elif originals is None:
            self._add(inputs, factors)
        elif 2 * rows <= columns:  # less work, and a smaller sum
            self._add(inputs, factors, cross_term=self._outputs(originals - inputs))
        else:
            self._add(inputs, factors, input_error=originals - inputs)

    def add_with_residual(
        self, inputs: Tensor, residual: Tensor, wanted: Tensor | None, costs: Tensor | None = None
    ) -> None:
        """Adds a batch in which the layer's output, without its bias, plus `residual` is to come to `wanted`."""
        wanted = residual.float() + self._outputs(inputs) if wanted is None else wanted
        # The next norm divides by this, and a few huge tokens would otherwise own the Hessian.
        power = torch.linalg.vector_norm(wanted, dim=1, keepdim=True).square_() / wanted.shape[1]
        power = power.clamp(min=max(float(power.median()) / 100, 1e-30))
        factors = power.rsqrt() if costs is None else (token_weights(costs * power) / power).sqrt()
        self._add(inputs, factors, target=wanted - residual)

    def _outputs(self, inputs: Tensor) -> Tensor:
        return inputs.to(self._dtype) @ self._narrow_weight.T

    @cached_property
    def _narrow_weight(self) -> Tensor:
        return self._weight.to(self._dtype)

    def _add(self, inputs: Tensor, factors: Tensor | None, **errors: Tensor) -> None:
        self._sum("hessian").add(terms := Terms.of(inputs, factors, self._dtype, may_be_coarse=self._may_be_coarse))
        for name, values in errors.items():
            self._sum(cast(_Sum, name)).add(terms, terms.alike(values))

    def statistics(self, world: ProcessGroup = SINGLE_PROCESS) -> NormalEquations | None:
        """The sums over all workers' batches, or None if there were none. It frees them, so call it only once."""
        names = world.merge_dicts(dict.fromkeys(self._sums))

        def taken(name: _Sum) -> Tensor | None:
            if name not in names:
                return None
            world.all_reduce(self._sum(name).packed)
            return self._sums.pop(name).total()

        # The largest goes last, when the others have shrunk.
        input_error, cross_term, target = taken("input_error"), taken("cross_term"), taken("target")
        if (hessian := taken("hessian")) is None:
            return None
        if target is not None:  # X'D = X'T - X'XW', so no position's output has to be computed
            cross_term = target.sub_(float_product(hessian, self._weight.T))
        return NormalEquations(hessian, cross_term if input_error is None else input_error, input_error is not None)

    def _sum(self, name: _Sum) -> ProductSum:
        if name not in self._sums:
            rows, columns = self._weight.shape
            width = columns if name in ("hessian", "input_error") else rows
            self._sums[name] = ProductSum(columns, width, self._weight.device, is_symmetric=name == "hessian")
        return self._sums[name]
