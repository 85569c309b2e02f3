"""Planning under a budget: finding or making the measurements, and allocating by them."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.errors import InputError
from ptq_cli.budget.allocate import Allocator
from ptq_cli.budget.sensitivity import Measurements, Sensitivity, sampled_key
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.distributed.worker import Worker
from ptq_cli.kernel.cpu import best_cpu_backend
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.keys import digest, model_key

if TYPE_CHECKING:
    from ptq_cli.ggml.form import GgufForm


def plan_within_budget(
    source: Checkpoint,
    recipe: Recipe,
    code: ModelCode,
    worker: Worker,
    output: Path,
    shard_bytes: int,
    form: "GgufForm | None" = None,
) -> Plan:
    """The plan with a scheme chosen for each layer. `form` is as `make_plan` takes it."""
    if (named := _named_file(recipe)) and named.resolve().is_relative_to(output.resolve()):
        raise InputError(f"{named} is inside the output folder, which must stay empty. Keep it elsewhere.")
    own = None
    if worker.world.is_leader:
        allocator = Allocator(recipe, source, code, shard_bytes, form)
        form = allocator.plan.form
        measured = _sensitivities(allocator.plan, code, worker, named)
        own = allocator.allocate(measured, best_cpu_backend(1, lambda _: None), worker.threads, worker.progress)
    allocation = worker.world.broadcast(own)
    assert allocation is not None
    plan, record = make_plan(source, allocation.recipe, code, form=form), allocation.record.model_dump(mode="json")
    return replace(plan, budget=record, notes=allocation.notes + plan.notes)


def predicted_curve(
    source: Checkpoint, recipe: Recipe, code: ModelCode, worker: Worker, shard_bytes: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Rising bits per weight that the recipe can reach, and if there are measurements, the KL predicted for each."""
    curve = None
    if worker.world.is_leader:
        allocator = Allocator(recipe, source, code, shard_bytes)
        measured = _sensitivities(allocator.plan, code, worker, _named_file(recipe))
        bits, losses = allocator.curve(measured, best_cpu_backend(1, lambda _: None), worker.threads, worker.progress)
        curve = bits, losses if measured else None
    shared = worker.world.broadcast(curve)
    assert shared is not None
    return shared


def _named_file(recipe: Recipe) -> Path | None:
    return Path(recipe.budget.sensitivity).expanduser() if recipe.budget and recipe.budget.sensitivity else None


def _sensitivities(plan: Plan, code: ModelCode, worker: Worker, named: Path | None) -> dict[str, Sensitivity]:
    """Reads sensitivities from `named` or the cache, or measures and saves them."""
    if not (named or plan.recipe.has_data):
        return {}
    saved, progress, source = None, worker.progress, model_key(plan.source, code)
    if named and (named.exists() or not plan.recipe.has_data):
        if not named.exists():
            raise InputError(f"{named} does not exist. Give --calib, and ptq will measure and write it.")
        saved = Measurements.read(named)
        if saved.source == sampled_key(plan.source) and saved.cover(plan):
            progress.warn(f"{named} knows its model only by a sample of the weights. Delete it if they have changed.")
            return saved.layers
        if saved.source != source or not (plan.recipe.has_data or saved.cover(plan)):
            raise InputError(f"{named} was measured on another model, or on fewer layers. Name another file.")
        if not plan.recipe.has_data:
            return saved.layers

    from ptq_cli.budget.measure import measure_on
    from ptq_cli.calibration.data import CalibrationData

    data = CalibrationData.read(plan, code, worker, is_for_rounding=False)
    samples = data.key
    key = digest([source, samples, data.arithmetic, sorted(plan.by_name)])
    path = named or cache_folder() / f"sensitivity-{key[:24]}.bin"
    with contextlib.suppress(InputError):
        saved = saved or Measurements.read(path)
    if saved and saved.data == samples and saved.cover(plan):
        progress.warn(f"Reusing the sensitivities in {path}.")
        return saved.layers
    if saved and named:
        raise InputError(f"{named} was measured on other data, or on fewer layers. Delete it, or name another file.")
    layers = measure_on(data, worker)
    try:
        Measurements(source, samples, layers).save(path)
        progress.warn(f"The sensitivities are kept in {path}, for other budgets.")
    except OSError as error:
        progress.warn(f"Cannot keep the sensitivities in {path}: {error.strerror}.")
    return layers
