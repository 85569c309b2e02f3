"""Sums for a budget's sensitivities: the Fisher information's diagonal, as a row's factor times a column's."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.calibration.sensitivity import UNREACHED, Sensitivity
from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.calibration.statistics.tables import TableStatistics
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.plan import Layer
from ptq_cli.rounding.feedback import FactoredHessian

_DAMPING = 0.1
_EXPERTS_WITH_A_HESSIAN = 4


class FisherSums:
    """Each worker adds its own batches, and all of them ask for the same layers' `sensitivities`."""

    def __init__(self, layers: Mapping[str, Layer], device: str) -> None:
        self._layers, self._device = layers, torch.device(device)
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        self._hessians: dict[str, ProductSum] = {}
        # Fused layers share an input, and a few experts stand for the rest.
        firsts = {name: names[0] for names in fused_sets(layers) for name in names}
        self._input_of = {name: _stand_in(first) for name, first in firsts.items()}

    def add(self, name: str, inputs: Tensor, gradients: Tensor) -> None:
        """Takes a layer's input and the gradient of its output, with their channels last."""
        inputs, gradients = (each.reshape(-1, each.shape[-1]).float() for each in (inputs, gradients))
        if self._input_of[name] == name and inputs.shape[1] == _channels(self._layers[name]):
            # A few huge tokens would otherwise own the Hessian.
            directions = nn.functional.normalize(inputs, dim=-1)
            self._hessian(name).add(Terms.of(directions))
        squares, gradient_squares = inputs.square(), gradients.square()
        if len(squares) != len(gradient_squares):  # a convolution with a stride
            squares, gradient_squares = squares.mean(dim=0, keepdim=True), gradient_squares.sum(dim=0, keepdim=True)
        rows, columns = self._factors.get(name, (0, 0))
        self._factors[name] = (
            rows + (squares.sum(dim=1) @ gradient_squares).double(),
            columns + (gradient_squares.sum(dim=1) @ squares).double(),
        )

    def sensitivities(self, names: list[str], predictions: int, world: ProcessGroup) -> dict[str, Sensitivity]:
        """Those of one block's layers, whose sums it frees. The gradients were of a sum over so many `predictions`."""
        parts = world.all_gather(
            {name: [*map(to_numpy, self._factors.pop(name))] for name in names if name in self._factors}
        )
        ratios = {name: self._pivot_ratios(name, world) for name in names if self._input_of[name] == name}
        found = dict.fromkeys(names, UNREACHED)
        for name in (name for name in names if any(name in each for each in parts)):
            rows, columns = map(np.add.reduce, zip(*(each[name] for each in parts if name in each), strict=True))
            own = ratios.get(self._input_of[name])
            found[name] = _of_layer(self._layers[name], rows / (2 * predictions), columns, own)
        return found

    def _hessian(self, name: str) -> ProductSum:
        if name not in self._hessians:
            width = _channels(self._layers[name])
            self._hessians[name] = ProductSum(width, width, self._device, is_symmetric=True)
        return self._hessians[name]

    def _pivot_ratios(self, name: str, world: ProcessGroup) -> np.ndarray | None:
        world.all_reduce(self._hessian(name).packed)
        hessian = self._hessians.pop(name).total()
        factored = FactoredHessian.of(hessian.div_(hessian.diagonal().mean()), _DAMPING)
        return to_numpy(factored.pivots / hessian.diagonal()) if factored else None


def table_sensitivity(table: TableStatistics, predictions: int) -> Sensitivity:
    if (found := table.factored()) is None:
        return UNREACHED
    diagonal = found[0].hessian.diagonal()
    return _in_float32(
        map(to_numpy, (table.rows / (2 * predictions), diagonal / diagonal.sum(), found[0].pivots / diagonal))
    )


def _of_layer(layer: Layer, rows: np.ndarray, columns: np.ndarray, ratios: np.ndarray | None) -> Sensitivity:
    if not 0 < rows.sum() < np.inf or rows.shape != layer.shape[:1]:
        return UNREACHED
    columns = columns / columns.sum()
    if len(columns) != _channels(layer):  # a grouped convolution
        columns = np.full(1, columns.mean())
    ratios = np.ones(1) if ratios is None or len(ratios) != len(columns) else ratios
    return _in_float32([rows, *(each.repeat(layer.shape[1] // len(each)) for each in (columns, ratios))])


def _in_float32(parts: Iterable[np.ndarray]) -> Sensitivity:
    return Sensitivity(*(each.astype(np.float32) for each in parts))


def _channels(layer: Layer) -> int:
    return layer.tensor.shape[1 - layer.output_axis]


def _stand_in(name: str) -> str:
    """The layer itself, or for a later expert the same layer of one of the first."""
    if (place := expert_place(name)) is None:
        return name
    return name.replace(f"{place.layer}.{place.number}.", f"{place.layer}.{place.number % _EXPERTS_WITH_A_HESSIAN}.", 1)
