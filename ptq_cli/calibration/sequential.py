"""Quantizing layers in the order in which they run, each on the inputs that the quantized ones before it give."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ptq_cli.calibration.data import FITTING_USES
from ptq_cli.calibration.dataflow import Dataflow, Residuals, trace_dataflow
from ptq_cli.calibration.mixture_solver import MixtureSolver
from ptq_cli.calibration.original import (
    OUTPUT,
    KeptBlock,
    KeptOriginals,
    Originals,
    Records,
    record_original,
    take_residual,
    tap_residuals,
)
from ptq_cli.calibration.stage import Solution
from ptq_cli.calibration.stage_solver import Observed, StageSolver, trim_after
from ptq_cli.calibration.statistics.inputs import input_stats, is_starved, observers_of
from ptq_cli.calibration.statistics.recorder import InputRecorder, ObserverSet, merged
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales
from ptq_cli.models.experts import mixtures_in
from ptq_cli.models.graph import is_expert
from ptq_cli.models.matrices import is_one_product
from ptq_cli.plan.plan import Layer
from ptq_cli.release.results import InputStats
from ptq_cli.release.simulate import quantize_input
from ptq_cli.release.values import Read, written_input_scale
from ptq_cli.replay.replay import Replay, current_pass
from ptq_cli.replay.taps import channel_axis, hooked, tap_input
from ptq_cli.replay.walk import Stop, Walk

# Where no whole sample is held back, this share of the positions is.
_HELD_BACK_POSITIONS = 0.25


class BlockSolver:
    """Quantizes blocks of the replay's first stream in place. A second stream, if there is one, is the original."""

    def __init__(
        self, stages: StageSolver, replay: Replay, recorder: InputRecorder, kept: KeptOriginals | None
    ) -> None:
        """With `kept`, it stores the original's activations there, or where it has no second stream, reads them."""
        self._kept = kept
        self.stages, self._replay, self._recorder, self._stream = stages, replay, recorder, replay.streams[0]
        self._layers, self._modules = stages.layers, stages.modules
        self._residuals: Residuals = {}
        self._mixtures: dict[nn.Module, MixtureSolver] = {}
        homes = mixtures_in(self._stream.model)
        for name, (experts, number) in ((name, homes[each]) for name, each in self._modules.items() if each in homes):
            mixture = self._mixtures.setdefault(experts, MixtureSolver(stages, experts, self._stream.path(experts)))
            mixture.names.setdefault(number, []).append(name)
        self.left_out: dict[str, str] = {}
        """The layers that error feedback cannot take, each with the reason."""

    def adopt(self, names: Iterable[str], read: Read) -> None:
        """Makes the stream compute with the layers that an earlier run has written, whose tensors `read` gives."""
        stream = self._stream
        streamed = {each for block in stream.blocks if stream.is_streamed(block) for each in block.modules()}
        for name in names:
            self.stages.mark_solved(name, InputStats(static_scale=written_input_scale(self._layers[name], read)))
        self._recorder.ignored.update(self.stages.solved)
        stream.reload(name for name in self.stages.solved if self._modules[name] not in streamed)

    def attached(self) -> contextlib.ExitStack:
        """Hooks the input of every layer. Hooks that were added later would miss the passes that already wait there."""
        layers = (tap_input(module, partial(self._before_layer, name)) for name, module in self._modules.items())
        mixtures = (each.register_forward_pre_hook(self._before_mixture, with_kwargs=True) for each in self._mixtures)
        return hooked(itertools.chain(layers, mixtures))

    def solve(self, block: nn.Module, source: EditedCheckpoint) -> Iterator[list[Solution]]:
        """Yields the block's layers stage by stage, each already in the model."""
        inside, replay, stages = set(block.modules()), self._replay, self.stages
        modules = {name: module for name, module in self._modules.items() if module in inside}
        waiting = replay.waiting(self._stream, FITTING_USES)
        names = {name for name in modules if name not in stages.solved and name not in self.left_out}
        if not names or not any(replay.world.all_gather(bool(waiting))):
            return
        mixtures = {self._stream.path(each): each for each in self._mixtures if each in inside}
        by_output, key = {path + OUTPUT: path for path in mixtures}, tuple(sorted(names))
        known = self._kept.blocks.get(key) if self._kept and self._kept.is_whole else None
        dataflow = known.dataflow if known else self._traced(modules.keys(), by_output)
        self.left_out |= {name: "it is not one matrix product" for name in names if not is_one_product(modules[name])}
        self.left_out |= dict.fromkeys(names & dataflow.repeated, "it runs more than once in a pass")
        stages.due = due = names - self.left_out.keys()
        # The two models route a token to different experts, so only their mixture has an original to aim at.
        experts = {name for name in due if is_expert(name)}
        corrected = {name for name in due - experts if self._layers[name].settings.rounding.method.corrects}
        self._residuals = {name: each for name, each in dataflow.residuals.items() if name in {*corrected, *by_output}}
        firsts = (name for name in corrected if self._sharing(name, dataflow)[0].name == name)
        watched = {name: self._watched_as(name, corrected, dataflow) for name in firsts}
        ends = {path: path for path in mixtures} | by_output
        paths = {name: self._layers[name].role.module for name in sorted(watched.values())} | ends
        records = known.records if known else self._run_original(key, paths, dataflow)
        originals = Originals(records, watched | {name: name for name in ends})
        del records

        walks = []
        self._recorder.ignored |= due
        with hooked(tap_residuals(block, self._residuals)):
            for each in waiting:
                assert each.call is not None
                # Each expert reads all batches again.
                is_kept = replay.reserve(int(dataflow.growth * each.call.nbytes)) or bool(experts)
                walks.append(Walk(replay, each, stages.due.__contains__, is_kept=is_kept))
            while stages.due and (name := _next_layer(walks, replay.world, not experts.isdisjoint(stages.due))):
                if mixture := next((each for each in self._mixtures.values() if each.first_due == name), None):
                    yield from mixture.solve(walks, originals, self._residuals, self._held_back_shares(walks), source)
                    continue
                stage = self._observe_stage(name, dataflow, walks, originals)
                yield stages.solve([stage], source) if stage else []
                del stage
                trim_after(self._layers[name].tensor.size)
            yield from stages.solve_starved(source)
        self._recorder.ignored -= stages.due
        stages.due = set()

    def _traced(self, names: Iterable[str], mixtures: Mapping[str, str]) -> Dataflow:
        """The wiring of the present block, in the original if that runs: what is found then holds for any scheme."""
        replay, stream = self._replay, self._replay.streams[-1]
        block = stream.resident
        assert block is not None
        modules = stream.modules_of({name: self._layers[name].role.module for name in names})
        calls = replay.calls(block, replay.sample(block, 1))
        traced = [trace_dataflow(call, modules, stream.modules_of(mixtures)) for call in calls]
        return replay.world.first_given(traced[0] if traced else None) or Dataflow()

    def _watched_as(self, name: str, corrected: Container[str], dataflow: Dataflow) -> str:
        """One name for all layers with the same input, whichever of them share a stage."""
        return min((each for each in dataflow.siblings.get(name, ()) if each in corrected), default=name)

    def _run_original(self, key: tuple[str, ...], paths: Mapping[str, str], dataflow: Dataflow) -> Records:
        if len(self._replay.streams) == 1:
            return {}
        stream, kept = self._replay.streams[1], self._kept
        scratch = kept.scratch if kept else None
        records = record_original(self._replay, stream.modules_of(paths), self._residuals, scratch)
        stream.release()
        if kept:
            kept.blocks[key] = KeptBlock(dataflow, records)
        return records

    def _sharing(self, name: str, dataflow: Dataflow) -> list[Layer]:
        return self.stages.sharing(name, dataflow.siblings.get(name, [name]))

    def _observe_stage(self, name: str, dataflow: Dataflow, walks: list[Walk], originals: Originals) -> Observed | None:
        """Gathers the statistics of the input at which the batches wait. None if there is too little of it."""
        layers = self._sharing(name, dataflow)
        first, axis = self._layers[name], channel_axis(self._modules[name])
        observed = ObserverSet(name, observers={key: make() for key, make in observers_of(first).items()})
        stage = self.stages.stage(layers, name in self._residuals)
        held_back_share = self._held_back_shares(walks)

        def stops() -> Iterator[tuple[Walk, Stop]]:
            for walk in walks:
                if (stop := walk.stop()) and stop.layer == name:
                    yield walk, stop
                del stop
                walk.rest()

        def add(walk: Walk, stop: Stop, static: Scales | None) -> None:
            scheme, original = first.scheme.activations, originals.take(walk.batch.number, name)
            inputs = stop.inputs if scheme is None else quantize_input(scheme, static, axis, stop.inputs)
            stage.add(walk.batch, stop, inputs, original, held_back_share(walk.batch))

        for walk, stop in stops():
            observed.update(stop.inputs.movedim(axis, -1), walk.batch.size)
            if not first.is_static:
                add(walk, stop, None)
        observed = merged(self._replay.world.all_gather(observed))
        if (is_short := is_starved(name, observed)) or not observed.is_live:
            self.stages.due -= {layer.name for layer in layers}
            self.stages.starved |= {layer.name: observed for layer in layers if is_short}
            return None
        stats = {layer.name: input_stats(layer, observed) for layer in layers}
        for walk, stop in stops() if first.is_static else ():
            add(walk, stop, stats[name].static_scale)
        return stage, stats

    def _held_back_shares(self, walks: list[Walk]) -> Callable[[Batch], float]:
        has_whole_ones = any(self._replay.world.all_gather(any(walk.batch.use == "held back" for walk in walks)))
        return lambda batch: float(batch.use == "held back") if has_whole_ones else _HELD_BACK_POSITIONS

    def _before_mixture(self, mixture: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        residual = take_residual(self._stream.path(mixture) + OUTPUT, self._residuals)
        if (name := self._mixtures[mixture].first_due) and (running := current_pass()) and self._stream.resident:
            given = inspect.signature(mixture.forward).bind(*args, **kwargs).args
            running.pause(Stop(self._stream.resident, mixture, given, {}, name, residual))

    def _before_layer(self, name: str, inputs: Tensor) -> Tensor:
        residual = take_residual(name, self._residuals)
        if name in self.stages.due and inputs.numel() and (running := current_pass()) and self._stream.resident:
            running.pause(Stop(self._stream.resident, self._modules[name], (inputs,), {}, name, residual))
        if name not in self.stages.solved or (scheme := self._layers[name].scheme.activations) is None:
            return inputs
        static, axis = self.stages.solved[name].static_scale, channel_axis(self._modules[name])
        return quantize_input(scheme, static, axis, inputs)


def _next_layer(walks: list[Walk], world: ProcessGroup, has_experts: bool) -> str | None:
    """The layer at which the first batch waits, or since batches skip experts, the lowest expert at which any does."""
    stops = (stop.layer for walk in walks if (stop := walk.stop()))
    own = list(dict.fromkeys(stops if has_experts else itertools.islice(stops, 1)))
    names = [name for each in world.all_gather(own) for name in each]
    return min(filter(is_expert, names), key=natural_order, default=names[0] if names else None)
