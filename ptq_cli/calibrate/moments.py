"""Adding up, batch by batch, the statistics that a fit needs."""

import torch
from torch import Tensor

from ptq_cli.calibrate.observers import Hessian
from ptq_cli.rounding.fit import Statistics
from ptq_cli.team.base import SOLO, Team


class Moments:
    """For layers with one input and the stacked `weight`. Inputs are float32, as [positions, columns]."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._hessian = weight, Hessian()
        self._drift: Tensor | None = None  # X'(X0 - X)
        self._reach: Tensor | None = None  # X'Y, for wanted outputs Y

    def add(self, inputs: Tensor, originals: Tensor | None = None) -> None:
        """The layers should answer `inputs` as they answered `originals` in the original model."""
        self._hessian.update(inputs[None])
        if originals is not None:
            self._drift = _plus_product(self._drift, inputs, originals - inputs)

    def add_with_residual(self, inputs: Tensor, residual: Tensor, wanted: Tensor | None) -> None:
        """The layer's output, without its bias, plus `residual` should come to `wanted`."""
        if wanted is None:
            wanted = torch.addmm(residual, inputs, self._weight.T)
        # The next norm divides by this, and a few huge tokens would otherwise own the Hessian.
        power = wanted.square().mean(dim=1, keepdim=True)
        shares = power.clamp(min=max(float(power.median()) / 100, 1e-30)).rsqrt()
        inputs = inputs * shares
        self._hessian.update(inputs[None])
        self._reach = _plus_product(self._reach, inputs, (wanted - residual).mul_(shares))

    def statistics(self, team: Team = SOLO) -> Statistics | None:
        """Over the whole team's batches, if there were any. They take the place of the sums."""
        rows, columns = self._weight.shape

        def added_up(own: Tensor | None, width: int) -> Tensor | None:
            if not any(team.gather(own is not None)):
                return None
            team.add_up(total := self._weight.new_zeros(columns, width) if own is None else own)
            return total

        if (hessian := added_up(self._hessian.total if self._hessian.count else None, columns)) is None:
            return None
        reach, drift = added_up(self._reach, rows), added_up(self._drift, columns)
        if reach is not None:
            return Statistics(hessian, reach.addmm_(hessian, self._weight.T, alpha=-1))
        return Statistics(hessian, None if drift is None else drift @ self._weight.T)


def _plus_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left.T @ right if total is None else total.addmm_(left.T, right)
