"""Jobs under a budget. One teacher pass serves the choice of schemes, the rounding, and every size that is tried."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.devices import device_failures, torch_threads
from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.budget.allocate import Allocator
from ptq_cli.calibration.sensitivity import Measurements, Sensitivity, sampled_key
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.pipeline.job import Job, fit_job
from ptq_cli.release.keys import digest, model_key


@dataclass(frozen=True)
class Budgeted:
    draft: Job
    """The job with one scheme everywhere. It has the data, and any teacher pass."""
    allocator: Allocator
    sensitivities: Mapping[str, Sensitivity]
    losses: list[np.ndarray]

    @classmethod
    def of(cls, draft: Job, allocator: Allocator) -> "Budgeted":
        """Finds or measures the sensitivities. All workers must call it."""
        worker, named = draft.worker, allocator.budget.sensitivity
        file = Path(named).expanduser() if named else None
        if file and file.resolve().is_relative_to(draft.output.resolve()):
            raise InputError(f"{file} is inside the output folder, which must stay empty. Keep it elsewhere.")
        found = worker.world.broadcast(_stored(draft, file) if worker.world.is_leader else None)
        if found is None and draft.request.delivery.dry_run and not file:
            found = {}
        elif found is None:
            draft, found = _measured(draft)
            if worker.world.is_leader:
                _store(draft, file, found)
        losses = allocator.losses(found, worker.threads, worker.progress) if worker.world.is_leader else []
        return cls(draft, allocator, found, worker.world.broadcast(losses))

    def job(self, bits_per_weight: float | None = None) -> Job:
        """The job for the recipe's budget, or for another size."""
        draft, world = self.draft, self.draft.worker.world
        allocator = self.allocator.at(bits_per_weight) if bits_per_weight else self.allocator
        chosen = world.broadcast(allocator.allocate(self.losses, self.sensitivities) if world.is_leader else None)
        assert chosen is not None
        if draft.data and not self.sensitivities:
            note = "The run will choose each layer's scheme by measuring it. This plan goes by the weights' error."
            chosen = replace(chosen, notes=[note, *chosen.notes[1:]])
        return fit_job(draft.request, allocator.plan_of(chosen), draft.output, draft.worker, draft)

    def curve(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Rising bits per weight that the recipe can reach, and with sensitivities the KL predicted for each."""
        bits, losses = self.allocator.curve(self.losses)
        return bits, losses if self.sensitivities else None


def _stored(draft: Job, named: Path | None) -> Mapping[str, Sensitivity] | None:
    """The sensitivities in the `named` file or the cache, or None if they have to be measured."""
    plan, data, progress = draft.plan, draft.data, draft.worker.progress
    if named is None:
        with contextlib.suppress(InputError):
            return _reused(draft, _cache_file(draft), Measurements.read(_cache_file(draft))) if data else {}
        return None
    if not named.exists():
        if data is None:
            raise InputError(f"{named} does not exist. Give --calib, and ptq will measure and write it.")
        return None
    saved = Measurements.read(named)
    if saved.source == sampled_key(plan.source) and saved.cover(plan):
        progress.warn(f"{named} knows its model only by a sample of the weights. Delete it if they have changed.")
        return saved.layers
    if saved.source != model_key(plan.source, draft.request.code) or not saved.cover(plan):
        raise InputError(f"{named} was measured on another model, or on fewer layers. Name another file.")
    if data and saved.data != data.given_key:
        raise InputError(f"{named} was measured on other data. Delete it, or name another file.")
    return _reused(draft, named, saved) if data else saved.layers


def _reused(draft: Job, path: Path, saved: Measurements) -> Mapping[str, Sensitivity]:
    draft.worker.progress.tell(f"Reusing the sensitivities in {path}.")
    return saved.layers


def _cache_file(draft: Job) -> Path:
    plan, data = draft.plan, draft.data
    assert data is not None
    key = [model_key(plan.source, draft.request.code), data.key, data.batching, data.arithmetic, sorted(plan.by_name)]
    return cache_folder() / f"sensitivity-{digest(key)[:24]}.bin"


def _store(draft: Job, named: Path | None, layers: Mapping[str, Sensitivity]) -> None:
    assert draft.data is not None
    path, progress = named or _cache_file(draft), draft.worker.progress
    try:
        Measurements(model_key(draft.plan.source, draft.request.code), draft.data.given_key, layers).save(path)
        progress.tell(f"The sensitivities are kept in {path}, for other budgets.")
    except OSError as error:
        progress.warn(f"Cannot keep the sensitivities in {path}: {error.strerror}.")


def _measured(draft: Job) -> tuple[Job, Mapping[str, Sensitivity]]:
    """Runs the teacher pass. The job keeps it if rounding will want the same one, and no earlier size has left that."""
    from ptq_cli.calibration.teacher import run_teacher
    from ptq_cli.pipeline.sharing import known_teacher

    plan, data, worker = draft.plan, draft.data, draft.worker
    assert data is not None
    is_shared = data.is_language_model and not (
        plan.rotations or draft.request.delivery.dry_run or known_teacher(draft)
    )
    # The result's size is not known yet.
    needs = replace(
        draft.resources, disk_bytes=0, temporary_disk_bytes=draft.resources.temporary_disk_bytes * is_shared
    )
    if shortfall := replace(draft, resources=needs).shortfall():
        raise MachineError(shortfall)
    with torch_threads(worker.threads), device_failures(), np.errstate(all="ignore"):
        batches = data.own_batches(data.shared_samples(worker).dataset, worker.world)
        source, costed = EditedCheckpoint(plan.source.tensors), plan.costed_layers if is_shared else []
        teacher = run_teacher(data, source, batches, worker, costs_of=costed, sensitivities_of=plan.calibrated_layers)
    return replace(draft, teacher=teacher if is_shared else None), teacher.sensitivities
