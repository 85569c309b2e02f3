"""The calibration pass: the samples go through the model block by block, and each block is transformed and solved."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.base.devices import torch_threads
from ptq_cli.base.errors import InputError, listing
from ptq_cli.calibration.data import TUNING_USES, CalibrationData, needs_float32, unobserved_error
from ptq_cli.calibration.kept_tables import KeptTables
from ptq_cli.calibration.original import KeptOriginals
from ptq_cli.calibration.sequential import BlockSolver
from ptq_cli.calibration.stage_solver import StageSolver
from ptq_cli.calibration.statistics.inputs import input_stats, is_starved, observers_of, starved_stats
from ptq_cli.calibration.statistics.outputs import OutputRanges
from ptq_cli.calibration.statistics.ranges import static_scales
from ptq_cli.calibration.statistics.recorder import InputRecorder
from ptq_cli.calibration.tables import quantize_embedding_or_head
from ptq_cli.calibration.teacher import Teacher, run_teacher
from ptq_cli.calibration.transforms.rescale import rescalings_of
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.static import KV_CACHE, store_static
from ptq_cli.kernel.choose import on_threads
from ptq_cli.models.streamed import StreamedModel, weights_of
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import ActivationKeys
from ptq_cli.release.manifest import CacheRecord
from ptq_cli.release.results import Calibrated, InputStats, QuantizedLayer, Rescaling, SolvedBlock
from ptq_cli.release.values import Read, float_weight, written_weight
from ptq_cli.replay.replay import Replay, is_in_real_pass
from ptq_cli.replay.taps import hooked


class Calibration:
    """Holds the model as it stands: the source under the transforms so far, with the solved layers in place."""

    def __init__(
        self,
        plan: Plan,
        data: CalibrationData,
        source: EditedCheckpoint,
        resumed: Sequence[SolvedBlock],
        read_written: Read,
    ) -> None:
        """`resumed` are the blocks of an earlier run. `read_written` gives a tensor of any block that was yielded."""
        self._plan, self._data, self._read_written = plan, data, read_written
        self._rescalings = [each for block in resumed for each in block.rescalings]
        self._unscaled = source
        self._source = source.with_edits(edit for each in self._rescalings for edit in each.edits)
        self._solved = {name for block in resumed for name in block.names}
        self._visited = {block.path for block in resumed}

    def run(
        self,
        worker: Worker,
        teacher: Teacher | None = None,
        kept: KeptOriginals | None = None,
        tables: KeptTables | None = None,
    ) -> Generator[SolvedBlock, None, Calibrated]:
        """Yields each block, if the plan rounds with error feedback. Returns what the remaining layers need.

        It runs the teacher pass, unless it is given the `teacher` of a plan with the same layers. It fills `kept`,
        unless an earlier run has, and then the original model does not run at all.
        """
        plan, world, progress = self._plan, worker.world, worker.progress
        with torch_threads(worker.threads), np.errstate(all="ignore"), contextlib.ExitStack() as hooks:
            samples = self._data.shared_samples(worker)
            dataset, batches = samples.dataset, self._data.own_batches(samples.dataset, world)
            due = [each for each in plan.costed_layers if each.name not in self._solved]
            teacher = teacher or run_teacher(self._data, self._unscaled, batches, worker, costs_of=due)
            for layer in (each for each in due if each.name in teacher.tables):
                moments = teacher.tables[layer.name]
                solve = partial(quantize_embedding_or_head, layer, moments, teacher.name, self._unscaled, worker)
                yield tables.rounded(layer, solve) if tables else solve()
                self._solved.add(layer.name)
            runs_original = plan.needs_original and not (kept and kept.is_whole)
            streams = self._streams(worker, dataset.samples[0].inputs, runs_original)
            replay = Replay(streams, batches, worker.activation_bytes, world)
            stream, recorder = replay.streams[0], InputRecorder(lambda: replay.batch.size, is_in_real_pass)
            modules = stream.modules_of({layer.name: layer.role.module for layer in plan.block_layers})
            observed = {name: (module, observers_of(plan.by_name[name])) for name, module in modules.items()}
            hooks.enter_context(recorder.attached(observed, stream.modules_of(plan.attentions)))
            outputs, static = (
                OutputRanges(is_in_real_pass),
                (m for n, m in modules.items() if plan.by_name[n].is_static),
            )
            hooks.enter_context(hooked(outputs.hooks(stream.model, static)))
            backend = on_threads(worker.backend, worker.threads)
            solver = BlockSolver(StageSolver(plan, modules, teacher, backend, world), replay, recorder, kept)
            if plan.is_sequential:
                solver.adopt(self._solved & modules.keys(), self._read_written)
                hooks.enter_context(solver.attached())
            reader = hooks.enter_context(ThreadPoolExecutor(1))
            for block in replay.blocks(progress, "Calibrating"):
                for following in stream.blocks[stream.blocks.index(block) + 1 :][:1]:
                    for name in stream.sources_in(following):
                        reader.submit(plan.source.tensors[name].read_ahead)
                rescalings = self._rescale(replay, block)
                if plan.is_sequential:
                    yield self._solve(replay, solver, block, rescalings)
        if kept:
            kept.is_whole = True
        recorder.merge_workers(world)
        notes = list(dataset.notes)
        if plan.rescalings and not self._rescalings:
            notes.append("Rescaling changed nothing: no input gained from it and had a module to fold it into.")
        inputs = self._remaining_inputs(recorder, modules.keys(), solver.left_out)
        record, transforms = samples.record, [r.record for r in self._rescalings]
        everyones = self._data.batches(dataset) if plan.recipe.distillation else []
        spare = [batch for batch in everyones if batch.use in TUNING_USES]
        cache, ranges = _cache_scales(plan, recorder), outputs.of_all_workers(world)
        return Calibrated(record, self._source, inputs, transforms, *cache, ranges, notes, spare)

    def _streams(self, worker: Worker, inputs: Iterable[str], with_original: bool) -> list[StreamedModel]:
        """The model that is being quantized, and then any original."""
        plan, paths = self._plan, [layer.role.module for layer in self._plan.block_layers]
        stream = StreamedModel(plan.source, self._data.code, replace(weights_of(plan.source), read=self._float_weight))
        if stream.is_whole:
            worker.progress.warn(
                "transformers reshapes this model's tensors on loading, so it is held in memory whole."
            )
        stream.prepare(worker.backend.device, self._data.dtype, paths, inputs)
        if not needs_float32(plan):
            stream.multiply_in_integers()
        if plan.is_sequential:
            stream.pause_at(filter(None, map(stream.module, paths)))
        streams = [stream, stream.twin()] if with_original else [stream]
        stream.weights = replace(stream.weights, read=self._current_weight)
        stream.reload(layer.name for layer in plan.tables)
        return streams

    def _float_weight(self, name: str) -> Tensor:
        return to_torch(float_weight(self._plan, self._source, name))

    def _current_weight(self, name: str) -> Tensor:
        if name not in self._solved:
            return self._float_weight(name)
        return to_torch(written_weight(self._plan.by_name[name], self._read_written))

    def _rescale(self, replay: Replay, block: nn.Module) -> list[Rescaling]:
        """Applies the recipe's smoothing and equalization to a block, the first time that it is reached."""
        path, applied = replay.streams[0].path(block), []
        for step in () if path in self._visited else self._plan.rescalings:
            for rescaling in rescalings_of(block, step, self._plan, replay):
                self._source = self._source.with_edits(rescaling.edits)
                for stream in replay.streams:
                    stream.reload(name for name, _ in rescaling.edits)
                applied.append(rescaling)
        self._visited.add(path)
        self._rescalings += applied
        return applied

    def _solve(self, replay: Replay, solver: BlockSolver, block: nn.Module, rescalings: list[Rescaling]) -> SolvedBlock:
        names: list[str] = []
        layers: list[QuantizedLayer] = []
        for stage in solver.solve(block, self._source):
            names += [each.layer.name for each in stage]
            own = replay.world.partition(stage, lambda each: each.layer.tensor.size)
            layers += [each.encoded(solver.stages.backend, each.layer.name in self._source.edits) for each in own]
            del own
            stage.clear()  # the float matrices go before the next stage is solved
        self._solved.update(names)
        return SolvedBlock(replay.streams[0].path(block), names, layers, rescalings)

    def _remaining_inputs(
        self, recorder: InputRecorder, with_module: Iterable[str], left_out: dict[str, str]
    ) -> dict[str, InputStats]:
        """The statistics of each layer that no block has solved, with the reason if it was meant to be."""
        live = {name: observed for name, observed in recorder.inputs.items() if observed.is_live}
        remaining = [layer for layer in self._plan.calibrated_layers if layer.name not in self._solved]
        starved = {name for name in with_module if is_starved(name, live.get(name))}
        others = [layer for layer in remaining if layer.name not in starved]
        if unseen := [layer.name for layer in others if layer.is_static and layer.name not in live]:
            cause = "saw no input, or only zeros: this data does not reach them, or the model never calls them"
            raise unobserved_error(unseen, cause)
        stats = {}
        for layer in others:
            if (name := layer.name) not in live:
                stats[name] = InputStats(fallback="nearest rounding, without importance: calibration gave it no input")
                continue
            reason = f"nearest rounding: {left_out.get(name, 'no sample for fitting reached it')}"
            stats[name] = replace(input_stats(layer, live[name]), fallback=reason if layer.uses_hessian else None)
        for layer in (layer for layer in remaining if layer.name in starved):
            stats[layer.name] = starved_stats(layer, recorder.inputs.get(layer.name), stats)
        return stats


def _cache_scales(plan: Plan, recorder: InputRecorder) -> tuple[dict[str, CacheRecord], dict[str, np.ndarray]]:
    """The min-max scales of each attention module's keys and values: their records, and the tensors to store."""
    if unseen := [name for name in plan.attentions if name not in recorder.caches]:
        raise InputError(f"{listing(unseen)} cached no keys and values, so kv_cache cannot be calibrated. Remove it.")
    tensors: dict[str, np.ndarray] = {}
    records, dtype, keys = {}, plan.cache_dtype, ActivationKeys(strategy="minmax")
    for name, path in plan.attentions.items():
        k, v = (static_scales(observed, KV_CACHE, keys, dtype) for observed in recorder.caches[name])
        tensors |= store_static(f"{name}.k", k, dtype) | store_static(f"{name}.v", v, dtype)
        record = {"module": path, "scale_dtype": dtype, "k_scale": k.values.item(), "v_scale": v.values.item()}
        records[name] = CacheRecord.model_validate(record)
    return records, tensors
