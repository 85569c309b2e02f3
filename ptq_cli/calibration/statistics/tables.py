"""What an error in the embeddings or the head costs in the end loss, from one backward pass.

An error e in a token's embedding costs e'Ge each time that the token is read, where G sums the products of the
gradients at the embeddings. In its row of the head it costs e'He in proportion to the token's probability, where H is
the Hessian of the head's input. A token is read about as often as it is predicted, so a tied table's Hessian is G + H.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.plan.plan import Layer
from ptq_cli.replay.backward import GradientObserver
from ptq_cli.rounding.feedback import FactoredHessian

# Of the mean diagonal. The mean of the head's input can be nearly all of that, so damping goes by a typical pivot.
_LEAST_DAMPING, _DAMPING_WHEN_SHORT = 1e-4, 0.3
_POSITIONS_PER_COLUMN = 2


@dataclass(frozen=True)
class TableStatistics:
    hessian: Tensor
    rows: Tensor
    """Each token's share of the Hessian's trace."""
    positions: float

    def factored(self, damping: float | None = None, run_length: int = 1) -> tuple[FactoredHessian, float] | None:
        """The Hessian with a mean diagonal of 1, and its damping. None if it is unusable."""
        if not 0 < (size := float(self.hessian.diagonal().mean())) < torch.inf:
            return None
        hessian = self.hessian / size
        if damping is None:
            share = len(hessian) / self.positions
            trial = FactoredHessian.of(hessian.clone(), _LEAST_DAMPING) if share < 1 / _POSITIONS_PER_COLUMN else None
            damping = _LEAST_DAMPING + float(trial.pivots.median()) * (0.1 + share) if trial else _DAMPING_WHEN_SHORT
        factored = FactoredHessian.of(hessian, damping, run_length=run_length)
        return None if factored is None else (factored, damping)


class TableMoments:
    def __init__(self, shape: tuple[int, int], device: str) -> None:
        self._sum = ProductSum(shape[1], shape[1], torch.device(device), is_symmetric=True)
        self._rows = torch.zeros(shape[0], dtype=torch.float64, device=device)
        self._positions = torch.zeros((), dtype=torch.float64, device=device)

    def add_lookups(self, gain: float, tokens: Tensor, gradients: Tensor) -> None:
        """Takes the gradients at the embeddings of `tokens`, which are `gain` times the table's rows."""
        rows = gradients.reshape(tokens.numel(), -1).float() * gain
        self._rows.index_add_(0, tokens.flatten(), rows.square().sum(dim=1).double())
        self._add(rows)

    def add_products(self, inputs: Tensor, gradients: Tensor) -> None:
        """Takes the head's inputs, and the gradients at its outputs."""
        inputs, squares = inputs.flatten(0, -2).float(), gradients.flatten(0, -2).float().square()
        self._rows += inputs.square().sum(dim=1) @ squares
        self._add(inputs * squares.sum(dim=1, keepdim=True).sqrt())

    def total(self, world: ProcessGroup) -> "TableStatistics":
        """The sums of all workers' batches. All must call it, once."""
        for each in (self._sum.packed, self._rows, self._positions):
            world.all_reduce(each)
        return TableStatistics(self._sum.total(), self._rows, float(self._positions))

    def _add(self, rows: Tensor) -> None:
        """A few positions would own the sum, so each counts by its norm and not its square. The trace stays."""
        norms = rows.norm(dim=1, keepdim=True)
        rows = rows * (norms.square().sum() / (norms.sum() * norms).clamp(min=1e-30)).sqrt().where(norms > 0, 0)
        self._sum.add(Terms.of(rows))
        self._positions += len(rows)


def table_observers(
    stream: StreamedModel, tables: Sequence[Layer]
) -> tuple[dict[str, TableMoments], dict[nn.Module, GradientObserver]]:
    """Empty moments for each of the `tables`, and the observers that fill them. `stream` is prepared, with its head."""
    moments = {each.name: TableMoments(each.shape, stream.device) for each in tables}
    observers: dict[nn.Module, GradientObserver] = {}
    for module in stream.model.modules() if tables else ():
        if own := moments.get(stream.source_of(module, "weight") or ""):
            gain: Any = getattr(module, "embed_scale", 1)
            is_lookup = isinstance(module, nn.Embedding)
            observers[module] = partial(own.add_lookups, float(gain)) if is_lookup else own.add_products
    return moments, observers
