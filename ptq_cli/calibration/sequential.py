"""Quantizing layers in the order in which they run, each on the inputs that the quantized ones before it give."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.calibration.data import FITTING_USES
from ptq_cli.calibration.dataflow import Dataflow, Residuals, trace_dataflow
from ptq_cli.calibration.end_loss import EndLoss
from ptq_cli.calibration.experts import Mixture, Routed, Share, observe_expert
from ptq_cli.calibration.original import OUTPUT, Originals, record_original, take_residual, tap_residuals
from ptq_cli.calibration.stage import Solution, Stage
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales, converted
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.graph import is_expert
from ptq_cli.models.matrices import is_one_product
from ptq_cli.models.spill import return_freed_memory
from ptq_cli.observers.inputs import input_stats, is_starved, observers_of, starved_stats
from ptq_cli.observers.recorder import InputRecorder, ObserverSet, merged
from ptq_cli.plan.plan import Layer, Plan, Unit
from ptq_cli.release.results import InputStats
from ptq_cli.release.simulate import quantize_input, quantize_input_straight_through
from ptq_cli.release.values import Read, written_input_scale
from ptq_cli.replay.replay import Replay, current_pass
from ptq_cli.replay.taps import channel_axis, hooked, tap_input
from ptq_cli.replay.walk import Stop, Walk
from ptq_cli.rounding.feedback import panels
from ptq_cli.rounding.slabs import Problem, batch_size, solve_together
from ptq_cli.scales.choose import choose_together

# Where no whole sample is held back, this share of the positions is.
_HELD_BACK_POSITIONS = 0.25
# After a smaller layer, faulting the pages in again costs more than they are worth.
_WORTH_TRIMMING = 1 << 20

_Posed = tuple[Stage, list[Problem]]


class BlockSolver:
    """Quantizes blocks of the replay's first stream in place. A second stream, if there is one, is the original."""

    def __init__(
        self,
        plan: Plan,
        replay: Replay,
        recorder: InputRecorder,
        modules: dict[str, nn.Module],
        end_loss: EndLoss,
        backend: Backend,
    ) -> None:
        self._end_loss = end_loss
        self._replay, self._recorder, self._modules, self.backend = replay, recorder, modules, backend
        self._stream, self._layers, self._will_tune = replay.streams[0], plan.by_name, plan.recipe.tuning is not None
        self._units = {layer.name: unit for unit in plan.units for layer in unit}
        self._residuals: Residuals = {}
        self._solved: dict[str, InputStats] = {}
        self._due: set[str] = set()
        self._starved: dict[str, ObserverSet | None] = {}
        self._shared_scales: dict[str, Scales] = {}
        self._mixtures: dict[nn.Module, dict[int, list[str]]] = {}
        """The names of each separated expert's layers."""
        homes = mixtures_in(self._stream.model)
        for name, (mixture, number) in ((name, homes[each]) for name, each in modules.items() if each in homes):
            self._mixtures.setdefault(mixture, {}).setdefault(number, []).append(name)
        self.left_out: dict[str, str] = {}
        """The layers that error feedback cannot take, each with the reason."""

    def adopt(self, names: Iterable[str], read: Read) -> None:
        """Makes the stream compute with the layers that an earlier run has written, whose tensors `read` gives."""
        stream = self._stream
        streamed = {each for block in stream.blocks if stream.is_streamed(block) for each in block.modules()}
        for name in names:
            layer = self._layers[name]
            self._mark_solved(layer, InputStats(static_scale=written_input_scale(layer, read)))
        self._recorder.ignored.update(self._solved)
        stream.reload(name for name in self._solved if self._modules[name] not in streamed)

    def attached(self) -> contextlib.ExitStack:
        """Hooks the input of every layer. Hooks that were added later would miss the passes that already wait there."""
        layers = (tap_input(module, partial(self._before_layer, name)) for name, module in self._modules.items())
        mixtures = (each.register_forward_pre_hook(self._before_mixture, with_kwargs=True) for each in self._mixtures)
        return hooked(itertools.chain(layers, mixtures))

    def solve(self, block: nn.Module, source: EditedCheckpoint) -> Iterator[list[Solution]]:
        """Yields the block's layers stage by stage, each already in the model.

        Where tuning follows, the real passes stay before the block, whose weights will change.
        """
        inside, replay = set(block.modules()), self._replay
        modules = {name: module for name, module in self._modules.items() if module in inside}
        waiting = replay.waiting(self._stream, FITTING_USES)
        names = {name for name in modules if name not in self._solved and name not in self.left_out}
        if not names or not any(replay.world.all_gather(bool(waiting))):
            return
        mixtures = {self._stream.path(each): each for each in self._mixtures if each in inside}
        by_output = {path + OUTPUT: each for path, each in mixtures.items()}
        traced = [trace_dataflow(call, modules, by_output) for call in replay.calls(block, replay.sample(block, 1))]
        dataflow = replay.world.first_given(traced[0] if traced else None) or Dataflow()
        self.left_out |= {name: "it is not one matrix product" for name in names if not is_one_product(modules[name])}
        self.left_out |= dict.fromkeys(names & dataflow.repeated, "it runs more than once in a pass")
        due = names - self.left_out.keys()
        # The two models route a token to different experts, so only their mixture has an original to aim at.
        experts = {name for name in due if is_expert(name)}
        corrected = {name for name in due - experts if self._layers[name].settings.rounding.method.corrects}
        self._residuals = {name: each for name, each in dataflow.residuals.items() if name in {*corrected, *by_output}}
        firsts = [name for name in sorted(corrected) if self._stage_of(name, dataflow.siblings, due)[0].name == name]
        originals: Originals = {}
        for stream in replay.streams[1:]:
            paths = {name: self._layers[name].role.module for name in firsts}
            watched = stream.modules_of(paths | {path + end: path for path in mixtures for end in ("", OUTPUT)})
            originals = record_original(replay, FITTING_USES, watched, self._residuals)
            if not self._will_tune:
                stream.release()

        self._due, self._starved, walks = due, {}, []
        self._recorder.ignored |= due
        with hooked(tap_residuals(block, self._residuals)), contextlib.ExitStack() as closing:
            for each in waiting:
                assert each.call is not None
                # A block whose parts the model calls one by one cannot be run aside.
                is_whole = each.call.module is block
                # Running a block again for each of its experts would take too long.
                is_kept = not is_whole or replay.reserve(int(dataflow.growth * each.call.nbytes)) or bool(experts)
                is_real = not is_whole or (is_kept and not self._will_tune)
                walks.append(Walk(replay, each, self._due.__contains__, is_real=is_real, is_kept=is_kept))
                closing.callback(walks[-1].close)
            while self._due and (name := _next_layer(walks, replay.world, not experts.isdisjoint(self._due))):
                if mixture := next((each for each in self._mixtures if self._first_due(each) == name), None):
                    yield from self._solve_mixture(mixture, name, walks, originals, source)
                    continue
                stage = self._observe_stage(name, dataflow, walks, originals)
                yield self._solve_stages([self._pose(*stage, source)]) if stage else []
                del stage
                if self._layers[name].tensor.size > _WORTH_TRIMMING:
                    return_freed_memory()
            self._starved |= dict.fromkeys(name for name in self._due if is_starved(name, None))
            for name in sorted(self._starved, key=natural_order):
                stats = {name: starved_stats(self._layers[name], self._starved[name], self._solved)}
                alone = Stage([self._layers[name]], self._modules, False, self._end_loss, replay.world)
                yield self._solve_stages([self._pose(alone, stats, source)])
        self._recorder.ignored -= self._due
        self._due = set()

    def _stage_of(self, name: str, siblings: Mapping[str, list[str]], due: set[str]) -> list[Layer]:
        """The layers that are given the same input as `name`, and can share its Hessian."""

        def needs(layer: Layer) -> object:
            module, settings = self._modules[layer.name], layer.settings
            reading = layer.shape[1] if "linear" in layer.role.kind else module
            return settings.rounding, layer.scheme.activations, settings.activations, layer.scale_dtype, reading

        layers = [self._layers[other] for other in siblings.get(name, [name]) if other in due]
        return [layer for layer in layers if needs(layer) == needs(self._layers[name])]

    def _observe_stage(
        self, name: str, dataflow: Dataflow, walks: list[Walk], originals: Originals
    ) -> tuple[Stage, dict[str, InputStats]] | None:
        """Gathers the statistics of the input at which the batches wait. None if there is too little of it."""
        layers = self._stage_of(name, dataflow.siblings, self._due)
        first, axis = self._layers[name], channel_axis(self._modules[name])
        observed = ObserverSet(name, observers={key: make() for key, make in observers_of(first).items()})
        stage = Stage(layers, self._modules, name in self._residuals, self._end_loss, self._replay.world)
        held_back_share = self._held_back_shares(walks)

        def stops() -> Iterator[tuple[Walk, Stop]]:
            for walk in walks:
                if (stop := walk.stop()) and stop.layer == name:
                    yield walk, stop
                del stop
                walk.rest()

        def add(walk: Walk, stop: Stop, static: Scales | None) -> None:
            scheme, original = first.scheme.activations, originals.get(walk.batch.number, {}).pop(name, None)
            inputs = stop.inputs if scheme is None else quantize_input(scheme, static, axis, stop.inputs)
            stage.add(walk.batch, stop, inputs, original, held_back_share(walk.batch))

        for walk, stop in stops():
            observed.update(stop.inputs.movedim(axis, -1), walk.batch.size)
            if not first.is_static:
                add(walk, stop, None)
        observed = merged(self._replay.world.all_gather(observed))
        if (is_short := is_starved(name, observed)) or not observed.is_live:
            self._due -= {layer.name for layer in layers}
            self._starved |= {layer.name: observed for layer in layers if is_short}
            return None
        stats = {layer.name: input_stats(layer, observed) for layer in layers}
        for walk, stop in stops() if first.is_static else ():
            add(walk, stop, stats[name].static_scale)
        return stage, stats

    def _held_back_shares(self, walks: list[Walk]) -> Callable[[Batch], float]:
        has_whole_ones = any(self._replay.world.all_gather(any(walk.batch.use == "held back" for walk in walks)))
        return lambda batch: float(batch.use == "held back") if has_whole_ones else _HELD_BACK_POSITIONS

    def _solve_mixture(
        self, experts: Any, name: str, walks: list[Walk], originals: Originals, source: EditedCheckpoint
    ) -> Iterator[list[Solution]]:
        """Yields the stages of all the `experts` at which the batches wait. `name` is the first of their layers."""
        path, world, batches = self._stream.path(experts), self._replay.world, []
        for walk in walks:
            if (stop := walk.stop()) and stop.module is experts:
                (inputs, chosen, weights), own = stop.args, originals.get(walk.batch.number, {})
                costs = self._end_loss.squared_norms([self._layers[name]], walk.batch)
                wanted = own.pop(path + OUTPUT, None)
                if wanted is not None and stop.residual is not None and stop.residual.numel() == wanted.numel():
                    wanted = wanted.to(inputs.device) - stop.residual.reshape(wanted.shape)
                elif path + OUTPUT in self._residuals:
                    wanted = None
                batches.append(Routed(walk.batch, inputs, chosen, weights, costs, own.pop(path, None), wanted))
        mixture, held_back_share = Mixture(experts, batches, world), self._held_back_shares(walks)
        del batches
        sizes = [sum(self._layers[each].tensor.size for each in names) for names in self._mixtures[experts].values()]
        numbers = sorted(self._mixtures[experts])
        for batch in panels(len(numbers), max(2 * batch_size(torch.device(self.backend.device)) // max(sizes), 1)):
            shares = {number: list(mixture.shares(number)) for number in numbers[batch]}
            for is_last in (False, True):
                posed = [
                    self._pose(*observed, source)
                    for number, own in shares.items()
                    for observed in self._observe_expert(experts, number, own, is_last, held_back_share)
                ]
                yield self._solve_stages(posed)
                del posed
            if max(sizes) > _WORTH_TRIMMING:
                return_freed_memory()

    def _observe_expert(
        self, experts: Any, number: int, shares: list[Share], is_last: bool, held_back_share: Callable[[Batch], float]
    ) -> Iterator[tuple[Stage, dict[str, InputStats]]]:
        """Yields the stages of an expert's last projection, or else of its others, unless their inputs are all zero."""
        last, world = experts.projection(number, -1), self._replay.world
        names = [each for each in self._mixtures[experts][number] if (self._modules[each] is last) == is_last]
        has_residual = is_last and self._stream.path(experts) + OUTPUT in self._residuals
        shares = [each.activated(experts, number) for each in shares] if is_last else shares
        while names := [each for each in names if each in self._due]:
            layers = self._stage_of(names[0], {names[0]: names}, self._due)
            self._due -= {layer.name for layer in layers}
            stage = Stage(layers, self._modules, has_residual, self._end_loss, world)
            if stats := observe_expert(stage, shares, held_back_share, world):
                yield stage, stats
            else:
                self._starved |= dict.fromkeys(layer.name for layer in layers)

    def _pose(self, stage: Stage, stats: dict[str, InputStats], source: EditedCheckpoint) -> _Posed:
        units, fixed = {}, {}
        for layer in stage.layers:
            unit = self._units[layer.name]
            if not all(each.name in stats for each in unit):
                fixed[layer.name], unit = self._scales_from_weights(unit, source)[layer.name], (layer,)
            units[unit[0].name] = unit
        return stage, stage.pose(list(units.values()), fixed, stats, source, self.backend)

    def _solve_stages(self, posed: list[_Posed]) -> list[Solution]:
        solved = iter(solve_together([each for _, problems in posed for each in problems], self._replay.world))
        solutions = [each for stage, _ in posed for each in stage.solutions(solved, self._will_tune)]
        for solution in solutions:
            solution.install()
            self._mark_solved(solution.layer, solution.inputs)
        return solutions

    def _scales_from_weights(self, unit: Unit, source: EditedCheckpoint) -> dict[str, Scales]:
        """Scales by layer, for a unit that spans stages. They are chosen once, before any of its layers is solved."""
        if unit[0].name not in self._shared_scales:
            weights = [source.matrix(layer.name, layer.output_axis, self.backend) for layer in unit]
            found, _ = choose_together(weights, unit[0].settings, unit[0].scale_dtype, self.backend)
            for layer, scales in zip(unit, found, strict=True):
                self._shared_scales[layer.name] = converted(scales, to_torch)
        return self._shared_scales

    def _mark_solved(self, layer: Layer, stats: InputStats) -> None:
        self._solved[layer.name] = replace(stats, importance=None)
        self._due.discard(layer.name)

    def _first_due(self, mixture: nn.Module) -> str | None:
        return next((name for names in self._mixtures[mixture].values() for name in names if name in self._due), None)

    def _before_mixture(self, mixture: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        residual = take_residual(self._stream.path(mixture) + OUTPUT, self._residuals)
        if (name := self._first_due(mixture)) and (running := current_pass()) and self._stream.resident:
            given = inspect.signature(mixture.forward).bind(*args, **kwargs).args
            running.pause(Stop(self._stream.resident, mixture, given, {}, name, residual))

    def _before_layer(self, name: str, inputs: Tensor) -> Tensor:
        residual = take_residual(name, self._residuals)
        if name in self._due and inputs.numel() and (running := current_pass()) and self._stream.resident:
            running.pause(Stop(self._stream.resident, self._modules[name], (inputs,), {}, name, residual))
        if name not in self._solved or (scheme := self._layers[name].scheme.activations) is None:
            return inputs
        static, axis = self._solved[name].static_scale, channel_axis(self._modules[name])
        return quantize_input_straight_through(scheme, static, axis, inputs)


def _next_layer(walks: list[Walk], world: ProcessGroup, has_experts: bool) -> str | None:
    """The layer at which the first batch waits, or since batches skip experts, the lowest expert at which any does."""
    stops = (stop.layer for walk in walks if (stop := walk.stop()))
    own = list(dict.fromkeys(stops if has_experts else itertools.islice(stops, 1)))
    names = [name for each in world.all_gather(own) for name in each]
    return min(filter(is_expert, names), key=natural_order, default=names[0] if names else None)
