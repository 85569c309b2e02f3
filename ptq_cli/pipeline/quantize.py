"""The whole job: source, plan, execution, gates."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import default_threads, device_failures
from ptq_cli.base.errors import CheckError, InputError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES, format_size
from ptq_cli.checkpoint.companions import companion_files
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES
from ptq_cli.distributed.process_group import SINGLE_PROCESS, CheckedProgress, ProcessGroup
from ptq_cli.kernel.choose import choose_backend, on_threads
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.usage import loading_lines
from ptq_cli.pipeline.execute import Execution
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources, Workload
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import Staging, check_destination
from ptq_cli.release.resume import fingerprint, identity
from ptq_cli.release.shared_folder import staged_together
from ptq_cli.report.documents import plan_document, release_document

# Beyond a few Python threads the interpreter's lock is the limit, so further threads go to the kernel.
_MOST_AT_ONCE = 4
_GPU_AT_ONCE = 3
_OWN_TO_A_WORKER: dict[str, Any] = {"budget": {"sensitivity"}, "calibration": {"data"}, "gates": True}


def quantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    *,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    max_shard_size: int = DEFAULT_SHARD_BYTES,
    activation_memory: int = DEFAULT_ACTIVATION_BYTES,
    max_memory: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    _world: ProcessGroup = SINGLE_PROCESS,
    _workers: int = 1,
) -> dict[str, Any]:
    """Write a quantized copy of `source`, and return the document that `ptq quantize --json` prints.

    `source` is a .safetensors file, a shard index, a model folder or a Hugging Face id. `recipe` is a
    Recipe, a YAML file or a preset's name. `model_factory` is a function that builds the module, or
    "file.py:name". Sizes are in bytes. If the recipe's gates fail, it raises CheckError and writes no `output`.
    """
    world, progress = _world, CheckedProgress(progress or Progress(), _world)
    # A dry run plans for workers that it does not start.
    workers, local_workers = max(world.size, _workers), max(world.local_size, _workers)
    threads = max(1, default_threads() // local_workers) if threads is None else threads
    if threads < 1 or max_shard_size < 1:
        raise InputError("The number of threads and the shard size must be at least 1.")
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    fallbacks: list[str] = []
    backend = choose_backend(_own_device(device, world), threads, fallbacks.append, world.local_rank)
    world.use_device(backend.device)
    # Only the leader is heard, and any worker's GPU may be the one that falls back.
    for fallback in world.merge_dicts(dict.fromkeys(fallbacks)):
        progress.warn(fallback)
    code = ModelCode.of(model_factory, trust_remote_code)
    checkpoint, generated = open_source(source), None
    plan = None if recipe.budget else make_plan(checkpoint, recipe, code)
    label = plan.recipe.scheme if plan else _budget_label(recipe)
    folder = Path(f"{checkpoint.name}-{label}") if output is None else Path(output).expanduser()
    if world.is_leader:
        check_destination(folder, checkpoint, force)
    if recipe.gates and world.is_leader:
        from ptq_cli.verification.gates import check_gate_data

        check_gate_data(recipe.gates, checkpoint, code)
    # Before any exchange that only some members would make.
    world.require_same(lambda: {"the recipe": recipe.budget and recipe.model_dump(exclude=_OWN_TO_A_WORKER)})
    if plan is None:
        from ptq_cli.budget.run import Budgeting

        named = recipe.budget and recipe.budget.sensitivity
        if named and Path(named).expanduser().resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{named} is inside the output folder, which must stay empty. Keep it elsewhere.")
        budgeting = Budgeting(checkpoint, code, backend, threads, activation_memory, max_memory, progress)
        plan, generated = budgeting.plan(recipe, max_shard_size, world), budgeting.generated
    # On a GPU, one thread reads or writes while another computes.
    at_once = max(count for count in range(1, _MOST_AT_ONCE + 1) if threads % count == 0)
    load = Workload(
        backend.device, at_once if backend.device == "cpu" else _GPU_AT_ONCE, activation_memory, workers > 1
    )
    calibrator = data = None
    if plan.recipe.has_data:
        from ptq_cli.calibration.run import Calibrator

        calibrator = Calibrator(plan, code, backend.device, world, generated)
        data = calibrator.describe(calibrator.dataset)
        load = replace(load, tokens=calibrator.tokens // workers, itemsize=calibrator.dtype.itemsize)
    world.require_same(
        lambda: (
            identity(plan, code, fingerprint(plan.source), data, max_shard_size)
            | {
                "the kind of device": backend.device.partition(":")[0],
                "the output": folder.resolve().name,
                "--dry-run": dry_run,
            }
        )
    )
    companions = companion_files(plan.source)
    needs = Resources.of(plan, sum((plan.source.folder / path).stat().st_size for path in companions), load, max_memory)
    shortfall = needs.shortfall(Staging.towards(folder).folder, local_workers)
    if dry_run:
        document = plan_document(plan, folder, data)
        return document | {"needs": asdict(needs), "notes": plan.notes + ([shortfall] if shortfall else [])}
    if shortfall:
        raise MachineError(shortfall)
    backend = on_threads(backend, threads // needs.units_at_once)
    execution = Execution(
        plan,
        code,
        calibrator,
        companions,
        backend,
        threads,
        max_shard_size,
        needs.activation_bytes,
        progress,
        world,
        needs.overflows_cache(plan),
    )
    del calibrator
    # Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages.
    np.empty(30_000_000, np.uint8)
    pool = ThreadPoolExecutor(needs.units_at_once)
    with staged_together(folder, plan.source, force, world) as work, device_failures():
        try:
            manifest = execution.run(work, pool)
        finally:
            pool.shutdown(cancel_futures=True)
        if manifest is None:
            return {}
        document = {"output": str(folder), "backend": backend.name, **release_document(manifest, plan.source.config)}
        document["load_with"] = loading_lines(work.new, str(folder), trusts_remote=code.trusts_remote)
        if plan.recipe.gates:
            document["verification"] = _verified(plan, source, work, folder, execution)
    return document


def _budget_label(recipe: Recipe) -> str:
    assert recipe.budget is not None
    if recipe.budget.fit:
        return format_size(recipe.budget.fit).replace(" ", "")
    return f"{recipe.budget.bits_per_weight or 0:g}bpw"


def _own_device(device: str, world: ProcessGroup) -> str:
    if world.local_size > 1 and device.startswith("cuda:"):
        raise InputError(f"Workers cannot share {device}. With --device cuda, each takes a GPU of its own.")
    return device


def _verified(
    plan: Plan, source: str | os.PathLike[str], work: Staging, folder: Path, job: Execution
) -> dict[str, Any]:
    from ptq_cli.verification.run import verify

    gates = plan.recipe.gates
    assert gates is not None
    try:
        document = verify(
            work.new,
            against=source if gates.needs_data else None,
            target=None if plan.recipe.target in ("auto", "ptq") else plan.recipe.target,
            gates=gates.given(),
            model_factory=job.code.factory,
            trust_remote_code=job.code.trusts_remote,
            device=job.backend.device,
            threads=job.threads,
            activation_memory=job.activation_bytes,
            progress=job.progress,
        )
    except CheckError as error:
        kept = f" Nothing was put at {folder}. The result is kept in {work.new}, and a run with other gates reuses it."
        raise CheckError(f"{error}{kept}", error.document | {"kept_in": str(work.new)}) from None
    return document | {"path": str(folder)}
