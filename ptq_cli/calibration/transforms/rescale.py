"""Dividing an input's channels by factors, and multiplying the weights' columns by them.

`smooth` (SmoothQuant: Xiao et al., 2023) evens out the activations' peaks. `equalize` (AWQ: Lin et al., 2023) gives
the columns with large inputs more of the weights' precision.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.dtypes import LIMITS, narrow, widen
from ptq_cli.calibration.statistics.inputs import is_starved
from ptq_cli.calibration.statistics.observers import Hessian, Rows, SecondMoment
from ptq_cli.calibration.statistics.recorder import InputRecorder, ObserverFactories, ObserverSet
from ptq_cli.calibration.transforms.experts import call_of_expert, consumers_of, expert_layers
from ptq_cli.calibration.transforms.folds import Fold, Prober
from ptq_cli.formats.activations import simulate
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.scale_formats import Fp8Scales
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.graph import is_expert
from ptq_cli.models.matrices import matrix_of
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.recipe.model import Transform
from ptq_cli.release.manifest import TransformRecord
from ptq_cli.release.results import Rescaling
from ptq_cli.replay.replay import Call, Replay
from ptq_cli.rounding.feedback import FactoredHessian
from ptq_cli.scales.grid import Grid

_STRENGTHS = {"smooth": (0.3, 0.45, 0.6, 0.75, 0.9), "equalize": (0.1, 0.2, 0.3, 0.4, 0.5, 0.65)}
_ROWS = 384
# Channels' sizes settle on far fewer samples than a Hessian does.
_MOST_BATCHES = 8
# Of all the experts' layers that share an input.
_JUDGING_LAYERS = 16
_WIDEST_RATIO = 1000.0
_DAMPING = 0.1


def rescalings_of(block: nn.Module, step: Transform, plan: Plan, replay: Replay) -> Iterator[Rescaling]:
    """Yields the rescaling of each input in `block` that gains from one. Apply each before asking for the next."""
    stream, world, inside = replay.streams[0], replay.world, set(block.modules())
    linears = {each.name: each.role.module for each in plan.layers if "linear" in each.role.kind}
    modules = {name: module for name, module in stream.modules_of(linears).items() if module in inside}
    if not modules:
        return
    search, numbers = _Search(plan, stream, step), replay.sample(block, _MOST_BATCHES)
    mixtures, homes = expert_layers(block, modules), mixtures_in(block)
    # An expert's input is a selection of tokens, which no module makes. The input of the whole mixture is rescaled.
    own = {n: m for n, m in modules.items() if not is_expert(n) or (m in homes and n in mixtures[homes[m][0]].lasts)}
    shared: dict[str, Any] = {each.firsts[0]: mixture for mixture, each in mixtures.items() if each.firsts}
    recorders = [InputRecorder(lambda: replay.batch.size) for _ in range(2)]
    with contextlib.ExitStack() as hooks:
        for recorder, watched in zip(recorders, (own, shared), strict=True):
            wanted = {name: (m, search.observers(plan.by_name[name], len(numbers))) for name, m in watched.items()}
            hooks.enter_context(recorder.attached(wanted))
        for call in replay.calls(block, numbers):
            call.run_on_copy()
    for recorder in recorders:
        recorder.merge_workers(world)

    def inputs(call: Call) -> Iterator[tuple[Call, list[nn.Module], list[str], ObserverSet]]:
        """For each input: a call in which to try folds, its consumers, the layers that judge it, and its observers."""
        for name, observed in recorders[1].inputs.items():
            firsts = mixtures[mixture := shared[name]].firsts
            yield call, consumers_of(mixture, call), firsts[:: -(-len(firsts) // _JUDGING_LAYERS) | 1], observed
        for observed in dict.fromkeys(recorders[0].inputs.values()):
            consumers = [modules[name] for name in observed.layers]
            if consumers[0] not in homes:
                yield call, consumers, observed.layers, observed
            elif not is_starved(observed.name, observed):
                yield call_of_expert(*homes[consumers[0]]), consumers, observed.layers, observed

    found: list[Rescaling] = []
    for call in replay.calls(block, numbers[:1]) if world.is_leader else ():
        for trial, consumers, judges, observed in inputs(call):
            fold = Prober(trial, stream.model).find(consumers)
            if fold and search.is_editable(fold) and (rescaling := search.best(fold, judges, observed)):
                found.append(rescaling)
                yield rescaling
    yield from world.broadcast(found)[len(found) :]


@dataclass(frozen=True)
class _Search:
    """Tries a few strengths for one input, and keeps the one with the least output error."""

    plan: Plan
    stream: StreamedModel
    step: Transform

    def observers(self, layer: Layer, batches: int) -> ObserverFactories:
        has_feedback = self.step.kind == "equalize" and layer.uses_hessian
        rows = partial(Rows, _ROWS // max(batches, 1))
        return {Rows: rows, SecondMoment: SecondMoment, **({Hessian: Hessian} if has_feedback else {})}

    def is_editable(self, fold: Fold) -> bool:
        """Whether the fold's tensors are in the source, and serve no other module."""
        edits = fold.edits(np.ones(len(fold.rows), np.float32))
        names = [self.stream.source_of(module, name) for module, name, _ in edits]
        uses = list(self.stream.sources.values())
        return all(name and uses.count(name) == 1 and self.plan.source.tensors[name].dtype in LIMITS for name in names)

    def best(self, fold: Fold, judges: list[str], observed: ObserverSet) -> Rescaling | None:
        """The rescaling with the least error in the layers `judges`, or None if that is to change nothing."""
        layers, pivots = [self.plan.by_name[name] for name in judges], _pivots(observed)
        weights = list(
            map(matrix_of, self.stream.modules_of({each.name: each.role.module for each in layers}).values())
        )
        candidates = self._factors(fold, torch.cat(weights), observed, pivots)
        options: dict[float | None, np.ndarray] = {key: self._storable(fold, each) for key, each in candidates}
        if self.step.strength == "auto":
            options = {None: np.ones(len(fold.rows), np.float32)} | options
        rows = observed.get(Rows, Rows).rows

        def error(strength: float | None) -> float:
            factors, total = torch.from_numpy(options[strength]).to(rows.device), 0.0
            for weight, layer in zip(weights, layers, strict=True):
                misses = _rounded(weight * factors, layer) / factors - weight
                costs = (rows @ misses.T).square().sum() / len(rows) if pivots is None else misses.square() @ pivots
                total += float(costs.sum())
                if layer.scheme.activations:
                    inputs = _rounded_inputs(rows / factors, observed.range.peaks / factors, layer) * factors
                    total += float(((inputs - rows) @ weight.T).square().sum()) / len(rows)
            return total

        if (best := min(options, key=error) if len(options) > 1 else next(iter(options))) is None:
            return None
        producer, *consumers = (
            self.stream.source_of(each, "weight") or "" for each in (fold.producer, *fold.consumers)
        )
        return Rescaling(
            TransformRecord(kind=self.step.kind, strength=best, producer=producer, layers=consumers),
            [(self.stream.source_of(module, name) or "", edit) for module, name, edit in fold.edits(options[best])],
        )

    def _factors(
        self, fold: Fold, stacked: Tensor, observed: ObserverSet, pivots: Tensor | None
    ) -> Iterator[tuple[float, np.ndarray]]:
        """Yields each strength (alpha) to try, with its factor for each input channel of the `stacked` weights."""
        if self.step.kind == "smooth":
            sizes = observed.range.peaks, stacked.abs().amax(dim=0)
        else:
            squares = observed.get(SecondMoment, SecondMoment).mean.float() if pivots is None else pivots
            shapes = stacked / stacked.norm(dim=1, keepdim=True).clamp(min=1e-30)
            sizes = squares.sqrt(), shapes.norm(dim=0)
        inputs, columns = (np.log(_pooled(to_numpy(size), fold.rows)) for size in sizes)
        for alpha in _STRENGTHS[self.step.kind] if self.step.strength == "auto" else (self.step.strength,):
            log = alpha * inputs - (1 - alpha if self.step.kind == "smooth" else alpha) * columns
            yield alpha, np.exp(log - np.median(log)).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO).astype(np.float32)

    def _storable(self, fold: Fold, factors: np.ndarray) -> np.ndarray:
        """Moves the factors so that a norm's new weight is exact in its dtype, and no weight overflows it."""
        weight = to_numpy(fold.producer.get_parameter("weight"))
        dtype = self.plan.source.tensors[self.stream.source_of(fold.producer, "weight") or ""].dtype
        largest = max(float(parameter.abs().max()) for parameter in fold.producer.parameters(recurse=False))
        factors = factors.clip(4 * (largest + fold.offset) / LIMITS[dtype].largest, None)
        if weight.ndim != 1:
            return factors
        before = weight + np.float32(fold.offset)
        after = widen(narrow(before / factors - np.float32(fold.offset), dtype)) + np.float32(fold.offset)
        return np.where(before * after > 0, before / np.where(after == 0, 1, after), np.float32(1))


def _pooled(peaks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each channel, the largest of `peaks` among the channels that come from the same row of the producer."""
    largest = np.zeros(rows.max() + 1, np.float32)
    np.maximum.at(largest, rows, peaks)
    return np.asarray(largest[rows].clip(max(float(peaks.max()), 1e-30) * 1e-5))


def _pivots(observed: ObserverSet) -> Tensor | None:
    """The Hessian's LDL pivots, each column's cost under error feedback, or None if no Hessian was observed."""
    if Hessian not in observed.observers:
        return None
    hessian = observed.get(Hessian, Hessian).mean
    size = hessian.diagonal().mean()
    return factored.pivots * size if (factored := FactoredHessian.of(hessian.div_(size), _DAMPING)) else None


def _rounded(weight: Tensor, layer: Layer) -> Tensor:
    """`weight` fake-quantized by min-max with float scales, which ranks the strengths as the real search would."""
    scheme = layer.scheme
    values = weight.reshape((-1, scheme.block.columns or weight.shape[1]) if scheme.block.rows == 1 else (1, -1))
    grid = Grid(scheme.element, zero_points=scheme.zero_points, signed=scheme.signed_scales)
    scales = grid.fit(values.amin(dim=1, keepdim=True).clamp(max=0), values.amax(dim=1, keepdim=True).clamp(min=0))
    rounded: Tensor = grid.levels(values, scales) * scales.values
    return rounded.reshape(weight.shape)


def _rounded_inputs(rows: Tensor, peaks: Tensor, layer: Layer) -> Tensor:
    if (scheme := layer.scheme.activations) is None:
        return rows
    scale = (peaks.max() / scheme.element.highest).clamp(min=2.0**-126)
    return simulate(rows, scheme, Scales(scale, outer=float(Fp8Scales.divisor_for(float(scale))[0])))
