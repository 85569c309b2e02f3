"""Measuring sensitivity: the diagonal of the Fisher information, as a product of a row's and a column's factor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.devices import device_failures, torch_threads
from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.budget.sensitivity import Sensitivity
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.graph import TOKEN_TABLES, expert_place
from ptq_cli.models.outputs import main_output
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.observers.recorder import InputRecorder
from ptq_cli.observers.statistics import Hessian
from ptq_cli.observers.tables import TableMoments, table_observers
from ptq_cli.plan.plan import Layer
from ptq_cli.plan.resources import Resources, Workload
from ptq_cli.replay.backward import BackwardReplay
from ptq_cli.replay.replay import Replay
from ptq_cli.rounding.feedback import FactoredHessian

# Sensitivities settle on far less data than Hessians do.
_MOST_TOKENS = 16_384
_MOST_OTHER_SAMPLES = 64
_DAMPING = 0.1
_EXPERTS_WITH_A_HESSIAN = 4
_UNREACHED = Sensitivity(*[np.zeros(0, np.float32)] * 3)


def measure_on(data: CalibrationData, worker: Worker) -> dict[str, Sensitivity]:
    """Measures the plan's layers on an even selection of the samples."""
    plan, device, tokens = data.plan, worker.backend.device, min(data.tokens, _MOST_TOKENS)
    load = Workload(device, 1, worker.activation_bytes, tokens=tokens, itemsize=data.dtype.itemsize, measures=True)
    activation_bytes = Resources.of(plan, 0, load, worker.max_memory).activation_bytes
    if shortfall := data.shortfall(worker):
        raise MachineError(shortfall)
    with torch_threads(worker.threads), device_failures(), np.errstate(all="ignore"):
        dataset = data.samples(worker.progress).dataset
        samples, tokens = dataset.samples, sum(sample.tokens for sample in dataset.samples)
        step = -(-tokens // _MOST_TOKENS) if tokens else -(-len(samples) // _MOST_OTHER_SAMPLES)
        stream = StreamedModel(plan.source, data.code, weights_of(plan.source))
        stream.prepare(device, compute_dtype(plan.source, device))
        batches = replace(dataset, samples=samples[::step]).batches()
        return measure(stream, plan.layers, batches, activation_bytes, worker.progress)


def measure(
    stream: StreamedModel, layers: list[Layer], batches: Sequence[Batch], activation_bytes: int, progress: Progress
) -> dict[str, Sensitivity]:
    """The sensitivity of each layer, from the gradients of `batches`. `stream` is prepared, with its head."""
    tables, layers = ([each for each in layers if (each.role.kind in TOKEN_TABLES) == kind] for kind in (True, False))
    modules = stream.modules_of({layer.name: layer.role.module for layer in layers})
    moments, ends = table_observers(stream, tables)
    replay, sums = Replay([stream], batches, activation_bytes), {layer.name: _Sums() for layer in layers}
    ratios = _pivot_ratios(replay, modules, progress)
    generator, predictions = torch.Generator().manual_seed(0), 0

    def output_gradient(output: Any) -> tuple[Tensor, Tensor]:
        nonlocal predictions
        values = main_output(output)
        predictions += values.shape[:-1].numel()
        return values, _sampled_gradient(values, hasattr(output, "logits") and values.shape[-1] > 1, generator)

    backward = BackwardReplay(stream, batches, activation_bytes)
    observers = {module: sums[name].add for name, module in modules.items()}
    for _ in backward.backpropagate(progress, "Measuring sensitivity", output_gradient, observers, ends):
        if backward.failure:
            raise InputError(backward.failure)
    found = {each.name: sums[each.name].concluded(each, predictions, ratios.get(each.name)) for each in layers}
    return found | {name: _of_table(each, predictions) for name, each in moments.items()}


def _of_table(moments: TableMoments, predictions: int) -> Sensitivity:
    if (found := moments.factored(SINGLE_PROCESS)) is None:
        return _UNREACHED
    diagonal = found[0].hessian.diagonal()
    parts = moments.rows / (2 * predictions), diagonal / diagonal.sum(), found[0].pivots / diagonal
    return Sensitivity(*(to_numpy(each.float()) for each in parts))


class _Sums:
    def __init__(self) -> None:
        self.rows, self.columns = (torch.zeros((), dtype=torch.float64) for _ in range(2))

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        """Takes a layer's input and the gradient of its output, with their channels last."""
        squares, gradient_squares = (each.reshape(-1, each.shape[-1]).float().square() for each in (inputs, gradients))
        if len(squares) != len(gradient_squares):  # a convolution with a stride
            squares, gradient_squares = squares.mean(dim=0, keepdim=True), gradient_squares.sum(dim=0, keepdim=True)
        self.rows = self.rows + (squares.sum(dim=1) @ gradient_squares).double()
        self.columns = self.columns + (gradient_squares.sum(dim=1) @ squares).double()

    def concluded(self, layer: Layer, predictions: int, ratios: np.ndarray | None) -> Sensitivity:
        if not 0 < (total := float(self.rows.sum())) < np.inf or self.rows.shape != layer.shape[:1]:
            return _UNREACHED
        columns, width = to_numpy(self.columns) / total, layer.shape[1]
        ratios = np.ones(len(columns)) if ratios is None else ratios
        if len(columns) != layer.tensor.shape[1 - layer.output_axis]:  # a grouped convolution
            columns, ratios = np.full(1, columns.mean()), np.ones(1)
        parts = to_numpy(self.rows) / (2 * predictions), *(x.repeat(width // len(x)) for x in (columns, ratios))
        return Sensitivity(*(each.astype(np.float32) for each in parts))


def _sampled_gradient(values: Tensor, has_classes: bool, generator: torch.Generator) -> Tensor:
    """The cross-entropy's gradient for classes drawn by the model's own probabilities, or else a random direction."""
    rows = values.detach().flatten(0, -2).float()
    if has_classes:
        directions = rows.softmax(dim=1)
        draws = torch.rand(len(rows), 1, generator=generator).to(rows.device)
        drawn = torch.searchsorted(directions.cumsum(dim=1), draws).clamp(max=rows.shape[1] - 1)
        directions.scatter_add_(1, drawn, -torch.ones_like(draws))
    else:
        directions = torch.randn(rows.shape, generator=generator).to(rows.device) / rows.norm(dim=1).mean()
    return directions.view(values.shape).to(values.dtype)


class _Directions(Hessian):
    """The Hessian of tokens that are scaled to one length, since a few huge ones would otherwise own it."""

    def update(self, values: Tensor) -> None:
        super().update(nn.functional.normalize(values, dim=-1))


def _pivot_ratios(replay: Replay, modules: dict[str, nn.Module], progress: Progress) -> dict[str, np.ndarray]:
    """For each layer, the share of each column's cost that error feedback leaves: its pivot over its diagonal."""
    ratios = {}
    recorder, places = InputRecorder(lambda: replay.batch.size), {name: expert_place(name) for name in modules}

    def conclude() -> None:
        for observed in dict.fromkeys(each for each in recorder.inputs.values() if each.is_live):
            hessian = observed.get(_Directions, _Directions).mean
            if factored := FactoredHessian.of(hessian.div_(hessian.diagonal().mean()), _DAMPING):
                ratios.update(dict.fromkeys(observed.layers, to_numpy(factored.pivots / hessian.diagonal())))
        recorder.inputs.clear()

    watched = [name for name, place in places.items() if not place or place.number < _EXPERTS_WITH_A_HESSIAN]
    with recorder.attached({name: (modules[name], {_Directions: _Directions}) for name in watched}):
        for _ in replay.blocks(progress, "Measuring correlations"):
            conclude()
    conclude()
    stand_ins = {(at.layer, at.leaf): ratios[name] for name in watched if name in ratios and (at := places[name])}
    for name, place in places.items():
        if place and (place.layer, place.leaf) in stand_ins:
            ratios.setdefault(name, stand_ins[place.layer, place.leaf])
    return ratios
