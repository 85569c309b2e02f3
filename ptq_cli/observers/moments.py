"""Accumulating the Hessian and the cross term of a layer's input, batch by batch."""

from typing import Literal

from torch import Tensor

from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.observers.sums import ProductSum
from ptq_cli.rounding.fit import NormalEquations

_Sum = Literal["hessian", "input_error", "cross_term", "target"]
"""X'X; X'(X0 - X), for the original model's inputs X0; that times W'; and X'Y, for target outputs Y."""


class Moments:
    """Sums for layers that share an input, with their stacked `weight`. Inputs are float32, [positions, columns]."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._sums: dict[_Sum, ProductSum] = {}

    def add(self, inputs: Tensor, originals: Tensor | None = None) -> None:
        """Adds a batch. On `inputs`, the layers are to give what they gave on `originals` in the original model."""
        self._sum("hessian").add(inputs, inputs)
        if originals is None:
            return
        rows, columns = self._weight.shape
        if 2 * rows <= columns:  # less work, and a smaller sum
            self._sum("cross_term").add(inputs, (originals - inputs) @ self._weight.T)
        else:
            self._sum("input_error").add(inputs, originals - inputs)

    def add_with_residual(self, inputs: Tensor, residual: Tensor, wanted: Tensor | None) -> None:
        """Adds a batch in which the layer's output, without its bias, plus `residual` is to come to `wanted`."""
        if wanted is None:
            wanted = residual.addmm(inputs, self._weight.T)
        # The next norm divides by this, and a few huge tokens would otherwise own the Hessian.
        power = wanted.square().mean(dim=1, keepdim=True)
        inverse_rms = power.clamp(min=max(float(power.median()) / 100, 1e-30)).rsqrt()
        inputs = inputs * inverse_rms
        self._sum("hessian").add(inputs, inputs)
        self._sum("target").add(inputs, (wanted - residual).mul_(inverse_rms))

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
        if target is not None:
            return NormalEquations(hessian, target.addmm_(hessian, self._weight.T, alpha=-1))
        return NormalEquations(hessian, cross_term if input_error is None else input_error @ self._weight.T)

    def _sum(self, name: _Sum) -> ProductSum:
        if name not in self._sums:
            rows, columns = self._weight.shape
            width = columns if name in ("hessian", "input_error") else rows
            self._sums[name] = ProductSum(columns, width, self._weight.device, is_symmetric=name == "hessian")
        return self._sums[name]
