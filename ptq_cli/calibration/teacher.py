"""The teacher pass: the original model runs forward and backward once, and tells what an error costs in the end.

It gives the output Hessians of layers, the moments of the embeddings and the head, and a budget's sensitivities.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.errors import InputError
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.calibration.sensitivity import UNREACHED, Sensitivity
from ptq_cli.calibration.statistics.fisher import FisherSums, table_sensitivity
from ptq_cli.calibration.statistics.gradients import GradientMoments, OutputCosts
from ptq_cli.calibration.statistics.tables import TableStatistics, table_observers
from ptq_cli.checkpoint.edited import EditedCheckpoint, Rescale
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.graph import TOKEN_TABLES
from ptq_cli.models.outputs import error_probe, has_classes, kl_probe
from ptq_cli.models.spill import Allowance, Scratch
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.plan.plan import Layer
from ptq_cli.release.manifest import EndLossName
from ptq_cli.replay.backward import BackwardReplay, GradientObserver, Observers
from ptq_cli.rounding.slabs import output_tiles

# What the output Hessians may take of a GPU, as a share of the activations' budget.
_COSTS_BESIDE_ACTIVATIONS = 1 / 3
# Sensitivities settle on far less data than Hessians do.
_TOKENS_FOR_SENSITIVITIES = 16_384


@dataclass(frozen=True)
class Teacher:
    """What the pass has learnt. Nothing changes it, so runs may share it. Its large parts wait on disk."""

    name: EndLossName | None = None
    costs: Mapping[str, OutputCosts] = field(default_factory=dict)
    """By `Layer.cost_key`."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """The fallback to record for each layer that has no costs, though it was meant to."""
    tables: Mapping[str, TableStatistics | str] = field(default_factory=dict)
    """The moments of the embeddings and the head, or why there are none."""
    last_projections: Container[str] = ()
    """The experts' layers whose outputs add up to the mixture's, and so share its Hessian."""
    sensitivities: Mapping[str, Sensitivity] = field(default_factory=dict)

    def squared_norms(self, layers: Iterable[Layer], batch: Batch) -> Tensor | None:
        """The squared gradient at each position of a batch, over layers that share an input."""
        keys = dict.fromkeys(each.cost_key for each in layers)
        stored = (self.costs[key].squared_norms.get(batch.number) for key in keys if key in self.costs)
        parts = [each.load() for each in stored if each]
        return sum(parts[1:], parts[0]) if len({part.shape for part in parts}) == 1 else None

    def output_hessians(self, layer: Layer, source: EditedCheckpoint) -> list[Tensor]:
        """The tiles of a layer's output Hessian, for its rows as any smoothing since has scaled them."""
        has_its_outputs = layer.cost_key == layer.name or layer.name in self.last_projections
        if layer.cost_key not in self.costs or not has_its_outputs:
            return []
        hessians = [each.load() for each in self.costs[layer.cost_key].hessians]
        for edit in source.edits.get(layer.name, ()):
            if isinstance(edit, Rescale) and edit.axis == layer.output_axis:
                factors = to_torch(edit.factors).to(hessians[0].device)
                for tile, hessian in zip(output_tiles(len(factors)), hessians, strict=True):
                    hessian.div_(factors[tile]).div_(factors[tile, None])
        return hessians


def run_teacher(
    data: CalibrationData,
    source: EditedCheckpoint,
    batches: Sequence[Batch],
    worker: Worker,
    *,
    costs_of: Sequence[Layer] = (),
    sensitivities_of: Sequence[Layer] = (),
) -> Teacher:
    """Runs this worker's `batches` through `source`, which is not yet smoothed. All workers must call it.

    A pass that fails is a fallback for the costs, and InputError for sensitivities, which have none.
    """
    if not (costs_of or sensitivities_of):
        return Teacher()
    checkpoint, device, world = data.plan.source, worker.backend.device, worker.world
    weights = replace(weights_of(checkpoint), read=lambda name: to_torch(source.read(name)))
    stream = StreamedModel(checkpoint, data.code, weights)
    stream.prepare(device, compute_dtype(checkpoint, device))
    stream.multiply_in_integers(may_be_coarse=True)
    step = -(-data.replayed_tokens // _TOKENS_FOR_SENSITIVITIES)
    sampled = [each for each in batches if each.number % step == 0]
    replay = BackwardReplay(stream, batches if costs_of else sampled, worker.activation_bytes, world)
    costs = _Costs(replay, costs_of, worker)
    fisher = _Sensitivities(replay, sensitivities_of, {each.number for each in sampled})

    def output_gradient(output: Any) -> tuple[Tensor, Tensor]:
        # A budget predicts KL wherever there is one. A confident classifier's would leave its end loss little to go by.
        is_kl = data.is_language_model or (not costs_of and has_classes(output))
        # Seeded by the batch, so that it does not matter which worker has it.
        outputs, gradient = (kl_probe if is_kl else error_probe)(
            output, torch.Generator().manual_seed(replay.batch.number)
        )
        if (counted := replay.batch.predicts_text) is not None:
            gradient.mul_(counted.to(gradient.device)[..., None])
        fisher.count(outputs.shape[:-1].numel() if counted is None else int(counted.sum()))
        return outputs, gradient

    observers, ends = _together(costs.observers, fisher.observers), _together(costs.ends, fisher.ends)
    for block in replay.backpropagate(worker.progress, "Running the original model", output_gradient, observers, ends):
        costs.conclude(block)
        fisher.conclude(block)
    return replace(costs.total("kl" if data.is_language_model else "outputs"), sensitivities=fisher.total())


class _Costs:
    """Gathers the output Hessians of `layers`, and the moments of the embeddings and the head."""

    def __init__(self, replay: BackwardReplay, layers: Sequence[Layer], worker: Worker) -> None:
        self._replay, self._stream = replay, replay.streams[0]
        in_blocks, tables = _apart_from_tables(layers)
        self._modules, self._heights, self._last_projections = _costed_modules(self._stream, in_blocks)
        self._scratch = Scratch(Allowance(int(_COSTS_BESIDE_ACTIVATIONS * worker.activation_bytes)))
        self._moments: dict[nn.Module, GradientMoments] = {}
        self._found: dict[str, OutputCosts | str] = {}
        self._tables, self.ends = table_observers(self._stream, tables)
        self.observers = {module: partial(self._observe, module) for module in self._heights}

    def conclude(self, block: nn.Module) -> None:
        failure, world, inside = self._replay.failure, self._replay.world, set(block.modules())
        for name in (name for name, module in self._modules.items() if module in inside):
            self._found[name] = failure or self._moments_of(self._modules[name]).costs(world)
        self._moments.clear()

    def total(self, loss: EndLossName) -> Teacher:
        failure = self._replay.failure
        found = dict.fromkeys(self._modules, failure) | self._found
        costs = {name: each for name, each in found.items() if isinstance(each, OutputCosts)}
        failures = {name: f"no end loss: {each.rstrip('.')}" for name, each in found.items() if isinstance(each, str)}
        tables = {name: failure or each.total(self._replay.world) for name, each in self._tables.items()}
        return Teacher(loss, costs, failures, tables, self._last_projections)

    def _moments_of(self, module: nn.Module) -> GradientMoments:
        if module not in self._moments:
            self._moments[module] = GradientMoments(self._heights[module], self._stream.device, self._scratch)
        return self._moments[module]

    def _observe(self, module: nn.Module, inputs: Tensor, gradients: Tensor) -> None:
        if gradients.shape[-1] == self._heights[module]:
            self._moments_of(module).add(self._replay.batch.number, gradients)


class _Sensitivities:
    """Gathers those of `layers`, on the batches with those `numbers`."""

    def __init__(self, replay: BackwardReplay, layers: Sequence[Layer], numbers: Container[int]) -> None:
        self._replay, self._numbers, self._predictions, stream = replay, numbers, 0, replay.streams[0]
        in_blocks, tables = _apart_from_tables(layers)
        self._found = dict.fromkeys((each.name for each in layers), UNREACHED)
        self._modules = stream.modules_of({each.name: each.role.module for each in in_blocks})
        self._sums = FisherSums({each.name: each for each in in_blocks}, stream.device)
        self._tables, ends = table_observers(stream, tables)
        self.observers = {
            each: partial(self._see, partial(self._sums.add, name)) for name, each in self._modules.items()
        }
        self.ends = {module: partial(self._see, observer) for module, observer in ends.items()}

    def count(self, predictions: int) -> None:
        self._predictions += predictions * (self._replay.batch.number in self._numbers)

    def conclude(self, block: nn.Module) -> None:
        if self._found and self._replay.failure:
            raise InputError(self._replay.failure)
        inside = set(block.modules())
        if names := [name for name, module in self._modules.items() if module in inside]:
            self._found |= self._sums.sensitivities(names, self._all_predictions(), self._replay.world)

    def total(self) -> dict[str, Sensitivity]:
        tables = {name: each.total(self._replay.world) for name, each in self._tables.items()}
        return self._found | {name: table_sensitivity(each, self._all_predictions()) for name, each in tables.items()}

    def _all_predictions(self) -> int:
        return sum(self._replay.world.all_gather(self._predictions))

    def _see(self, observer: GradientObserver, inputs: Tensor, gradients: Tensor) -> None:
        if self._replay.batch.number in self._numbers:
            observer(inputs, gradients)


def _apart_from_tables(layers: Sequence[Layer]) -> tuple[list[Layer], list[Layer]]:
    tables = [each for each in layers if each.role.kind in TOKEN_TABLES]
    return [each for each in layers if each.role.kind not in TOKEN_TABLES], tables


def _together(first: Observers, second: Observers) -> Observers:
    def both(module: nn.Module, inputs: Tensor, gradients: Tensor) -> None:
        first[module](inputs, gradients)
        second[module](inputs, gradients)

    return {**first, **second} | {module: partial(both, module) for module in first if module in second}


def _costed_modules(
    stream: StreamedModel, layers: Sequence[Layer]
) -> tuple[dict[str, nn.Module], dict[nn.Module, int], set[str]]:
    """The modules whose outputs have costs, by key; their widths; and the experts' last projections.

    The two models send a token to different experts, so those take the costs of their mixture's output.
    """
    modules, heights, lasts, mixtures = {}, {}, set(), mixtures_in(stream.model)
    for layer in layers:
        if (module := stream.module(layer.role.module)) is None:
            continue
        if layer.cost_key == layer.name:
            modules[layer.name], heights[module] = module, layer.shape[0]
        elif found := mixtures.get(module):
            mixture, number = found
            last = mixture.projection(number, -1)
            modules[layer.cost_key], heights[mixture] = mixture, len(last.get_parameter("weight"))
            lasts |= {layer.name} if module is last and mixture.is_linear else set()
    return modules, heights, lasts
