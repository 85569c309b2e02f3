"""Adding up, batch by batch, the statistics that a fit needs."""

from typing import Literal

from torch import Tensor

from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.observers.sums import ProductSum
from ptq_cli.rounding.fit import NormalEquations

_Sum = Literal["hessian", "drift", "pull", "reach"]
"""X'X; X'(X0 - X); that times the transposed weights; and X'Y, for wanted outputs Y."""


class Moments:
    """For layers with one input and the stacked `weight`. Inputs are float32, as [positions, columns]."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._sums: dict[_Sum, ProductSum] = {}

    def add(self, inputs: Tensor, originals: Tensor | None = None) -> None:
        """The layers should answer `inputs` as they answered `originals` in the original model."""
        self._sum("hessian").add(inputs, inputs)
        if originals is None:
            return
        rows, columns = self._weight.shape
        if 2 * rows <= columns:  # less work, and a smaller sum
            self._sum("pull").add(inputs, (originals - inputs) @ self._weight.T)
        else:
            self._sum("drift").add(inputs, originals - inputs)

    def add_with_residual(self, inputs: Tensor, residual: Tensor, wanted: Tensor | None) -> None:
        """The layer's output, without its bias, plus `residual` should come to `wanted`."""
        if wanted is None:
            wanted = residual.addmm(inputs, self._weight.T)
        # The next norm divides by this, and a few huge tokens would otherwise own the Hessian.
        power = wanted.square().mean(dim=1, keepdim=True)
        shares = power.clamp(min=max(float(power.median()) / 100, 1e-30)).rsqrt()
        inputs = inputs * shares
        self._sum("hessian").add(inputs, inputs)
        self._sum("reach").add(inputs, (wanted - residual).mul_(shares))

    def statistics(self, world: ProcessGroup = SINGLE_PROCESS) -> NormalEquations | None:
        """Over the whole team's batches, if there were any. They take the place of the sums."""
        names = world.merge_dicts(dict.fromkeys(self._sums))

        def taken(name: _Sum) -> Tensor | None:
            if name not in names:
                return None
            world.all_reduce(self._sum(name).packed)
            return self._sums.pop(name).total()

        # The largest goes last, when the others have shrunk.
        drift, cross_term, reach, hessian = taken("drift"), taken("pull"), taken("reach"), taken("hessian")
        if hessian is None:
            return None
        if reach is not None:
            return NormalEquations(hessian, reach.addmm_(hessian, self._weight.T, alpha=-1))
        return NormalEquations(hessian, cross_term if drift is None else drift @ self._weight.T)

    def _sum(self, name: _Sum) -> ProductSum:
        if name not in self._sums:
            rows, columns = self._weight.shape
            width = columns if name in ("hessian", "drift") else rows
            self._sums[name] = ProductSum(columns, width, self._weight.device, is_symmetric=name == "hessian")
        return self._sums[name]
