"""Planning under a budget: finding or making the measurements, and allocating by them."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.devices import device_failures, torch_threads
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.budget.allocate import Allocation, Allocator
from ptq_cli.budget.sensitivity import Measurements, Sensitivity
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources, Workload
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.resume import digest, fingerprint

if TYPE_CHECKING:
    from ptq_cli.data.samples import Dataset

# Sensitivities settle on far less data than Hessians do.
_MOST_TOKENS = 16_384
_MOST_OTHER_SAMPLES = 64


@dataclass
class Budgeting:
    source: Checkpoint
    code: ModelCode
    backend: Backend
    threads: int
    activation_bytes: int
    max_memory: int | None
    progress: Progress
    generated: "Dataset | None" = None
    """The text that `--calib self` has written, which calibration then need not write again."""

    def plan(self, recipe: Recipe, shard_bytes: int, world: ProcessGroup) -> Plan:
        allocation = world.first_given(self._allocate(recipe, shard_bytes) if world.is_leader else None)
        assert allocation is not None
        plan = make_plan(self.source, allocation.recipe, self.code)
        return replace(plan, budget=allocation.record.model_dump(mode="json"), notes=allocation.notes + plan.notes)

    def _allocate(self, recipe: Recipe, shard_bytes: int) -> Allocation:
        allocator = Allocator(recipe, self.source, self.code, shard_bytes)
        named = recipe.budget and recipe.budget.sensitivity
        measured = self._measurements(allocator.plan, Path(named).expanduser() if named else None)
        return allocator.allocate(measured, best_cpu_backend(1, lambda _: None), self.threads, self.progress)

    def _measurements(self, plan: Plan, named: Path | None) -> dict[str, Sensitivity]:
        source, saved = digest(fingerprint(self.source)), None
        if named and (named.exists() or not plan.recipe.has_data):
            if not named.exists():
                raise InputError(f"{named} does not exist. Give --calib, and ptq will measure and write it.")
            saved = Measurements.read(named)
            if saved.source != source or not (plan.recipe.has_data or saved.cover(plan)):
                raise InputError(f"{named} was measured on another model, or on fewer layers. Name another file.")
        if not plan.recipe.has_data:
            return saved.layers if saved else {}

        from ptq_cli.budget.measure import measure
        from ptq_cli.calibration.run import Calibrator
        from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of

        calibrator = Calibrator(plan, self.code, self.backend.device, SINGLE_PROCESS)
        data = digest([calibrator.describe(calibrator.dataset), calibrator.tokens])
        path = named or cache_folder() / f"sensitivity-{digest([source, data])[:24]}.bin"
        with contextlib.suppress(InputError):
            saved = saved or Measurements.read(path)
        if saved and saved.data == data and saved.cover(plan):
            self.progress.warn(f"Reusing the sensitivities in {path}.")
            return saved.layers
        if saved and named:
            raise InputError(
                f"{named} was measured on other data, or on fewer layers. Delete it, or name another file."
            )

        tokens, itemsize = min(calibrator.tokens, _MOST_TOKENS), calibrator.dtype.itemsize
        load = Workload(self.backend.device, 1, self.activation_bytes, tokens=tokens, itemsize=itemsize, measures=True)
        needs = Resources.of(plan, 0, load, self.max_memory)
        with torch_threads(self.threads), device_failures(), np.errstate(all="ignore"):
            dataset = calibrator.dataset or calibrator.generate(self.progress)
            self.generated = None if calibrator.dataset else dataset
            samples, tokens = dataset.samples, sum(sample.tokens for sample in dataset.samples)
            step = -(-tokens // _MOST_TOKENS) if tokens else -(-len(samples) // _MOST_OTHER_SAMPLES)
            stream = StreamedModel(plan.source, self.code, weights_of(plan.source))
            stream.prepare(self.backend.device, compute_dtype(plan.source, self.backend.device))
            batches = replace(dataset, samples=samples[::step]).batches()
            layers = measure(stream, plan.layers, batches, needs.activation_bytes, self.progress)
        try:
            Measurements(source, data, layers).save(path)
            self.progress.warn(f"The sensitivities are kept in {path}, for other budgets.")
        except OSError as error:
            self.progress.warn(f"Cannot keep the sensitivities in {path}: {error.strerror}.")
        return layers
