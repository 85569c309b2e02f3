"""The calibration pass, from a plan to findings."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.calibration.sequential import FITTING_USES, BlockSolver
from ptq_cli.calibration.stage import Solution
from ptq_cli.calibration.tune import TUNING_USES, tune_block, tuning_notes
from ptq_cli.calibration.written import weights_so_far, write_solutions
from ptq_cli.checkpoint.shards import ShardWriter
from ptq_cli.data.generate import SELF, check_generation, generated_dataset
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset, Request
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.static import KV_CACHE, store_static
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.architecture import whole_model
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.observers.inputs import conclude_input, observers_of
from ptq_cli.observers.ranges import static_scales
from ptq_cli.observers.recorder import InputRecorder
from ptq_cli.observers.starved import conclude_starved, is_starved
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.recipe.model import ActivationKeys, CalibrationKeys
from ptq_cli.release.findings import Findings
from ptq_cli.release.journal import Journal
from ptq_cli.release.manifest import CacheRecord
from ptq_cli.release.resume import journaling_block
from ptq_cli.replay.replay import Replay, is_in_real_pass
from ptq_cli.transforms.rescale import Rescaler

_HOLD_BACK_EVERY = 8
_POSITIONS_IN_AN_IMAGE = 256
_POSITIONS_PER_COLUMN = 4


class Calibrator:
    """Making one reads the data and builds the model, so that bad input shows before the slow part."""

    def __init__(
        self, plan: Plan, code: ModelCode, device: str, world: ProcessGroup, generated: Dataset | None = None
    ) -> None:
        self._generated = generated
        self._plan, self._code, self._device, self._world = plan, code, device, world
        self._keys = keys = plan.recipe.calibration or CalibrationKeys()
        self._stream = StreamedModel(plan.source, code, weights_of(plan.source))
        self._reader = Reader(self._stream.model, plan.source.folder, code.trusts_remote)
        self._request = Request(keys.data or "", keys.samples, keys.seq_len, keys.seed, keys.column)
        self._rescalings = [step for step in plan.recipe.transforms if step.kind != "hadamard"]
        # Probing for folds, and tuning, look at smaller differences than bf16 can show.
        self.dtype = torch.float32 if self._rescalings or plan.recipe.tuning else compute_dtype(plan.source, device)
        if plan.attentions and not self._reader.is_causal:
            raise InputError("kv_cache needs a causal language model. Remove it from the recipe.")
        if missing := [layer.name for layer in plan.layers if layer.is_static and self._module(layer) is None]:
            raise InputError(_unseen(missing, "are no modules of their own in the model, so no hook sees their input"))
        self.dataset: Dataset | None = None
        if self._request.data == SELF:
            check_generation(self._request, self._reader, device, self.dtype)
        else:
            self.dataset = load_dataset(self._request, self._reader)
        count = len(self.dataset.samples) if self.dataset else keys.samples
        if plan.recipe.tuning and not {FITTING_USES[0], *TUNING_USES} <= set(_uses(count, plan)):
            raise InputError(
                f"{count} samples are too few to divide among rounding, tuning and checking. Give more, or use realign."
            )

    @property
    def tokens(self) -> int:
        """Roughly, for data that is no text."""
        if self.dataset is None:
            return self._keys.samples * self._reader.seq_len(self._keys.seq_len)
        return sum(sample.tokens or _POSITIONS_IN_AN_IMAGE for sample in self.dataset.samples)

    def describe(self, dataset: Dataset | None) -> dict[str, Any]:
        return {**(dataset.describe() if dataset else {"data": SELF}), "seed": self._keys.seed}

    def run(
        self,
        findings: Findings,
        writer: ShardWriter,
        journal: Journal,
        backend: Backend,
        activation_bytes: int,
        progress: Progress,
    ) -> None:
        """Adds to `findings`. In a sequential plan it also writes the layers that the data reaches."""
        plan, stream, world = self._plan, self._stream, self._world
        dataset = self.dataset or world.first_given(self.generate(progress) if world.is_leader else None)
        assert dataset is not None
        findings.record = self.describe(dataset)
        findings.notes += dataset.notes
        if stream.is_whole:
            progress.warn("transformers reshapes this model's tensors on loading, so it is held in memory whole.")
        stream.weights = weights_so_far(plan, findings, None)
        stream.prepare(self._device, self.dtype, [layer.role.module for layer in plan.layers])
        layers = {layer.name: (module, observers_of(layer)) for layer in plan.layers if (module := self._module(layer))}
        attentions = {name: module for name, path in plan.attentions.items() if (module := stream.module(path))}
        streams = [stream]
        if plan.is_sequential:
            stream.pause_at(module for module, _ in layers.values())
        if plan.recipe.tuning or any(layer.settings.rounding.kind == "realign" for layer in plan.layers):
            streams.append(stream.twin())
        stream.weights = weights_so_far(plan, findings, writer)
        batches = dataset.batches(self._keys.batch_size, _uses(len(dataset.samples), plan))
        replay = Replay(streams, _own_batches(batches, world), activation_bytes, world)
        recorder = InputRecorder(lambda: replay.batch.size, is_in_real_pass)
        rescalers = [Rescaler(plan, replay, step, findings) for step in self._rescalings]
        solver = BlockSolver(plan, replay, recorder, findings, backend) if plan.is_sequential else None

        resumed = {entry["block"] for entry in journal.entries if "block" in entry}
        if solver:
            solver.adopt_finished(writer)

        def on_block(block: nn.Module) -> None:
            path = stream.path(block)
            is_journaled = solver is not None and world.is_leader
            with journaling_block(path, plan, findings, writer, journal) if is_journaled else nullcontext():
                for rescale in () if path in resumed else rescalers:
                    rescale(block)
                stages: Iterable[list[Solution]] = solver.solve(block) if solver else ()
                if plan.recipe.tuning and (solutions := [each for stage in stages for each in stage]):
                    stages = [tune_block(replay, solutions, plan.recipe.tuning, findings)]
                for stage in stages:
                    write_solutions(stage, findings, writer, backend, world)
                    stage.clear()  # before the next is solved

        with recorder.watching(layers, attentions), solver.attached() if solver else nullcontext():
            replay.run(progress, "Calibrating", on_block)
        recorder.pool(world)
        if rescalers and all(record.kind == "hadamard" for record in findings.transforms):
            findings.notes.append(
                "Rescaling changed nothing: no input gained from it and had a module to fold it into."
            )
        findings.notes += _thin_data(plan, findings) + tuning_notes(findings) if solver else []
        self._conclude(recorder, findings)

    def _module(self, layer: Layer) -> nn.Module | None:
        return self._stream.module(layer.role.module)

    def generate(self, progress: Progress) -> Dataset:
        if self._generated:
            return self._generated
        source = self._plan.source
        model = whole_model(source, self._code, weights_of(source).state(), self.dtype).to(self._device)
        return generated_dataset(model, self._request, self._reader, progress)

    def _conclude(self, recorder: InputRecorder, findings: Findings) -> None:
        plan = self._plan
        live = {name: observed for name, observed in recorder.inputs.items() if observed.is_live}
        remaining = [layer for layer in plan.layers if layer.name not in findings.finished]
        starved = {
            each.name: each for each in remaining if self._module(each) and is_starved(each.name, live.get(each.name))
        }
        remaining = [layer for layer in remaining if layer.name not in starved]
        if unseen := [layer.name for layer in remaining if layer.is_static and layer.name not in live]:
            cause = "saw no input, or only zeros: this data does not reach them, or the model never calls them"
            raise InputError(_unseen(unseen, cause))
        for layer in remaining:
            if observed := live.get(layer.name):
                conclude_input(layer, observed, findings)
                if layer.settings.rounding.kind != "nearest":
                    findings.fallbacks.setdefault(layer.name, "nearest rounding: no sample for fitting reached it")
            else:
                findings.fallbacks[layer.name] = "nearest rounding, without importance: calibration gave it no input"
        for name, layer in starved.items():
            conclude_starved(layer, recorder.inputs.get(name), findings)
        if unseen := [name for name in plan.attentions if name not in recorder.caches]:
            raise InputError(
                f"{listing(unseen)} cached no keys and values, so kv_cache cannot be calibrated. Remove it."
            )
        for name, path in plan.attentions.items():
            dtype = plan.cache_dtype
            k, v = (
                static_scales(observed, KV_CACHE, ActivationKeys(strategy="minmax"), dtype)
                for observed in recorder.caches[name]
            )
            findings.scale_tensors |= store_static(f"{name}.k", k, dtype) | store_static(f"{name}.v", v, dtype)
            record_keys = {"module": path, "scale_dtype": dtype, "k_scale": k.values.item(), "v_scale": v.values.item()}
            findings.kv_cache[name] = CacheRecord.model_validate(record_keys)


def _unseen(names: list[str], cause: str) -> str:
    return f"{listing(names)} {cause}. A static scale needs one; use --ignore, other data or a dynamic scheme."


def _thin_data(plan: Plan, findings: Findings) -> list[str]:
    records = {name: outcome.record for name, outcome in findings.finished.items()}
    positions = {
        name: r.inputs.positions
        for name, r in records.items()
        if r.inputs and r.rounding and r.rounding.damping is not None
    }
    widths = {layer.name: layer.shape[1] for layer in plan.layers}
    if not (thin := [name for name, count in positions.items() if count < _POSITIONS_PER_COLUMN * widths[name]]):
        return []
    worst = min(thin, key=lambda name: positions[name] / widths[name])
    return [
        f"There is too little calibration data for {len(thin)} layers: {worst} has {widths[worst]:,} columns and saw "
        f"{positions[worst]:,} positions, where {_POSITIONS_PER_COLUMN * widths[worst]:,} or more are advised. "
        "Raise --samples or --seq-len."
    ]


def _own_batches(batches: list[Batch], world: ProcessGroup) -> list[Batch]:
    """An unbroken run of those for fitting, so that observers merge in their order, and one of those for tuning."""
    by_use = [[batch for batch in batches if batch.use in uses] for uses in (FITTING_USES, TUNING_USES)]
    return sorted(
        (batch for alike in by_use for batch in alike[world.shard(len(alike))]), key=lambda batch: batch.number
    )


def _uses(count: int, plan: Plan) -> list[str]:
    """What each sample is for. Every use draws evenly from all of the data."""
    if not plan.is_sequential:
        return ["fit"] * count
    share = plan.recipe.tuning.share if plan.recipe.tuning else 0
    is_for_tuning = [int((index + 1) * share) > int(index * share) for index in range(count)]
    uses = [""] * count
    for tunes, (main, spare) in enumerate((FITTING_USES, TUNING_USES)):
        members = [index for index in range(count) if is_for_tuning[index] == tunes]
        for rank, index in enumerate(members):
            uses[index] = spare if rank % _HOLD_BACK_EVERY == min(len(members), _HOLD_BACK_EVERY) // 2 > 0 else main
    return uses
