"""What a rounded layer adds to the end loss, from a few of its inputs and the Hessian of its outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.kernel.products import LEAST_SIDE, integer_products

_POSITIONS_PER_BATCH = 24


class LossEstimate:
    """With g a position's gradient, G their Hessian and d its output's error, that is the mean of |g|^2 d'Gd / 2."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._positions = 0

    def add(self, inputs: Tensor, squared_norms: Mapping[str, Tensor]) -> None:
        """Keeps some of a batch's `inputs`, more often where the layers' gradients are large."""
        norms = {name: each.flatten().cpu().double() for name, each in squared_norms.items()}
        sizes = torch.linalg.vector_norm(inputs, dim=1, dtype=torch.float32).cpu()
        chances = torch.stack(list(norms.values())).sum(dim=0).sqrt() * sizes
        self._positions += len(inputs)
        if 0 < (total := chances.sum()) < torch.inf:
            marks = (torch.arange(_POSITIONS_PER_BATCH) + 0.5) * total / _POSITIONS_PER_BATCH
            picks = torch.searchsorted(chances.cumsum(0), marks)
            weights = {name: (x[picks] * total / chances[picks] / len(picks)) for name, x in norms.items()}
            self._batches.append((inputs[picks.to(inputs.device)], weights))

    def loss(self, name: str, errors: Tensor, output_hessians: Sequence[Tensor], world: ProcessGroup) -> float | None:
        """For weight `errors` [columns, rows]. All workers must call it."""
        parts = []
        if self._batches and output_hessians:
            to_outputs, hessians = _product_with(errors), list(map(_product_with, output_hessians))
            for inputs, weights in self._batches:
                tiles = to_outputs(inputs.float()).split([len(each) for each in output_hessians], dim=1)
                costs = sum((hessian(x) * x).sum(dim=1) for x, hessian in zip(tiles, hessians, strict=True))
                parts.append(float(torch.as_tensor(costs).cpu().double() @ weights[name]))
        sums, counts = zip(*world.all_gather((parts, self._positions)), strict=True)
        total = math.fsum(part for each in sums for part in each) / (2 * errors.shape[1] * sum(counts) or 1)
        return float(f"{total:.3g}") if any(sums) and math.isfinite(total) else None


def _product_with(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """For many products with a few rows each, for which a float product would arrange `matrix` again and again."""
    if matrix.is_cpu and min(matrix.shape) >= LEAST_SIDE and (products := integer_products()):
        return partial(products.linear, weight=products.pack(matrix.T))
    return partial(torch.mm, mat2=matrix)
