"""One backward pass through the original model, to learn what each position and output of a layer costs in the end."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.checkpoint.edits import Rescale
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.graph import TOKEN_TABLES
from ptq_cli.models.outputs import error_probe, kl_probe
from ptq_cli.models.spill import Allowance, Scratch
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.observers.gradients import GradientMoments, OutputCosts
from ptq_cli.observers.tables import TableMoments, table_observers
from ptq_cli.plan.plan import Layer
from ptq_cli.release.manifest import EndLossName
from ptq_cli.replay.backward import BackwardReplay
from ptq_cli.rounding.slabs import output_tiles

# What the output Hessians may take of a GPU, as a share of the activations' budget.
_COSTS_BESIDE_ACTIVATIONS = 1 / 3


@dataclass(frozen=True)
class EndLoss:
    name: EndLossName | None = None
    costs: Mapping[str, OutputCosts] = field(default_factory=dict)
    """By `Layer.cost_key`."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """The fallback to record for each layer that has no costs, though it was meant to."""
    blocks: Mapping[str, OutputCosts] = field(default_factory=dict)
    """Where tuning follows, the costs of each block's output, by its path."""
    tables: Mapping[str, TableMoments | str] = field(default_factory=dict)
    """This worker's moments of the embeddings and the head, or why there are none."""
    last_projections: Container[str] = ()
    """The experts' layers whose outputs add up to the mixture's, and so share its Hessian."""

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


def measure_end_loss(
    data: CalibrationData, source: EditedCheckpoint, layers: Sequence[Layer], batches: Sequence[Batch], worker: Worker
) -> EndLoss:
    """The costs of `layers`, from this worker's `batches` and the other workers'. `source` is not yet smoothed."""
    if not layers:
        return EndLoss()
    tables = [each for each in layers if each.role.kind in TOKEN_TABLES]
    layers = [each for each in layers if each.role.kind not in TOKEN_TABLES]
    checkpoint, device, world = data.plan.source, worker.backend.device, worker.world
    weights = replace(weights_of(checkpoint), read=lambda name: to_torch(source.read(name)))
    stream = StreamedModel(checkpoint, data.code, weights)
    stream.prepare(device, compute_dtype(checkpoint, device))
    modules, heights, last_projections = _costed_modules(stream, layers)
    replay = BackwardReplay(stream, batches, worker.activation_bytes, world)
    scratch = Scratch(Allowance(int(_COSTS_BESIDE_ACTIVATIONS * worker.activation_bytes)))
    tuned = [each for each in stream.blocks if each not in heights] if data.plan.recipe.tuning else []
    moments: dict[nn.Module, GradientMoments] = {}

    def moments_of(module: nn.Module) -> GradientMoments:
        if module not in moments:
            moments[module] = GradientMoments(heights[module], device, scratch)
        return moments[module]

    def observe(module: nn.Module, inputs: Tensor, gradients: Tensor) -> None:
        if gradients.shape[-1] == heights.setdefault(module, gradients.shape[-1]):
            moments_of(module).add(replay.batch.number, gradients)

    def output_gradient(output: Any) -> tuple[Tensor, Tensor]:
        # Seeded by the batch, so that it does not matter which worker has it.
        generator = torch.Generator().manual_seed(replay.batch.number)
        return (kl_probe if data.is_language_model else error_probe)(output, generator)

    found: dict[str, OutputCosts | str] = {}
    blocks: dict[str, OutputCosts] = {}
    observers = {module: partial(observe, module) for module in (*heights, *tuned)}
    table_moments, ends = table_observers(stream, tables)
    for block in replay.backpropagate(worker.progress, "Learning the end loss", output_gradient, observers, ends):
        inside = set(block.modules())
        for name in (name for name, module in modules.items() if module in inside):
            found[name] = replay.failure or moments_of(modules[name]).costs(world)
        if block in tuned and not replay.failure and (height := world.first_given(heights.get(block))):
            heights[block] = height
            if isinstance(own := moments_of(block).costs(world), OutputCosts):
                blocks[stream.path(block)] = own
        moments.clear()
    found |= dict.fromkeys(modules.keys() - found.keys(), replay.failure) if replay.failure else {}
    costs = {name: each for name, each in found.items() if isinstance(each, OutputCosts)}
    failures = {name: f"no end loss: {each.rstrip('.')}" for name, each in found.items() if isinstance(each, str)}
    by_table = {name: replay.failure or each for name, each in table_moments.items()}
    return EndLoss("kl" if data.is_language_model else "outputs", costs, failures, blocks, by_table, last_projections)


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
