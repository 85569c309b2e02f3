"""The whole job: source, plan, work units, manifest."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli import __version__
from ptq_cli.calibrate.findings import Findings, Outcome
from ptq_cli.devices import all_threads, choose_backend, default_threads, device_failures
from ptq_cli.errors import InputError, listing
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.plan import Plan
from ptq_cli.progress import Progress
from ptq_cli.recipe.model import Recipe
from ptq_cli.release import records
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.manifest import FORMAT_VERSION, CalibrationRecord, FileRecord, Manifest, SourceRecord
from ptq_cli.report.documents import plan_document, release_document
from ptq_cli.sizes import DEFAULT_ACTIVATION_BYTES
from ptq_cli.source.checkpoint import CONFIG, MANIFEST, open_checkpoint
from ptq_cli.source.companions import companion_files
from ptq_cli.transforms.hadamard import add_rotations
from ptq_cli.unit import quantize_unit, write_kept
from ptq_cli.write.config import quantization_config
from ptq_cli.write.destination import check_destination, staged
from ptq_cli.write.files import copy_files, sha256
from ptq_cli.write.shards import DEFAULT_SHARD_BYTES, ShardWriter, write_json

# Beyond a few Python threads the interpreter's lock is the limit, so further threads go to the kernel.
_MOST_WORKERS = 4
_GPU_WORKERS = 3
_POOR_DB = 6.0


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
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write a quantized copy of `source`, and return the document that `ptq quantize --json` prints.

    `source` is a .safetensors file, a shard index, a model folder or a Hugging Face id. `recipe` is a
    Recipe, a YAML file or a preset's name. `model_factory` is a function that builds the module, or
    "file.py:name". Sizes are in bytes.
    """
    progress = progress or Progress()
    threads = default_threads() if threads is None else threads
    if threads < 1 or max_shard_size < 1:
        raise InputError("The number of threads and the shard size must be at least 1.")
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    workers = max(count for count in range(1, _MOST_WORKERS + 1) if threads % count == 0)
    backend = choose_backend(device, threads // workers, progress.warn)
    code = ModelCode.of(model_factory, trust_remote_code)
    plan = make_plan(open_checkpoint(source), recipe, code)
    folder = Path(f"{plan.source.name}-{plan.recipe.scheme}") if output is None else Path(output).expanduser()
    check_destination(folder, plan.source, force)
    calibrator = None
    if plan.recipe.has_data:
        from ptq_cli.calibrate.run import Calibrator

        calibrator = Calibrator(plan, code, backend.device)
    if dry_run:
        return plan_document(plan, folder, calibrator.describe(calibrator.dataset) if calibrator else None)
    companions = companion_files(plan.source)
    # Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages.
    np.empty(30_000_000, np.uint8)
    # On a GPU, one worker reads or writes while another computes.
    pool = ThreadPoolExecutor(workers if backend.device == "cpu" else _GPU_WORKERS)
    with staged(folder, plan.source, force) as staging, device_failures():
        try:
            findings, dropped = Findings(), _equal_ties(plan)
            writer = ShardWriter(staging, plan.slots(dropped), max_shard_size)
            add_rotations(plan.rotations, plan.source, findings)
            if calibrator:
                with all_threads(threads, backend) as threaded, np.errstate(all="ignore"):
                    calibrator.run(findings, writer, threaded, activation_memory, progress)
            del calibrator  # and with it the model
            copy_files(companions, plan.source.folder, staging)
            manifest = _execute(plan, findings, dropped, writer, backend, pool, progress)
        finally:
            pool.shutdown(cancel_futures=True)
    return {"output": str(folder), "backend": backend.name, **release_document(manifest, plan.source.config)}


def _equal_ties(plan: Plan) -> dict[str, str]:
    """The tied tensors that need no copy of their own."""
    tensors = plan.source.tensors
    return {copy: name for copy, name in plan.anatomy.tied.items() if tensors[copy].equals(tensors[name])}


def _execute(
    plan: Plan,
    findings: Findings,
    dropped: dict[str, str],
    writer: ShardWriter,
    backend: Backend,
    pool: ThreadPoolExecutor,
    progress: Progress,
) -> Manifest:
    source, folder = plan.source, writer.files[0].parent
    write_json(folder / CONFIG, {**(source.config or {}), "quantization_config": quantization_config(plan)})

    source_files = [*source.weight_files, *([source.folder / CONFIG] if source.config is not None else [])]
    source_records = _file_records(source_files, source.folder, pool)
    for name, values in findings.scale_tensors.items():
        writer.write(name, values)
    copies = {
        name: pool.submit(write_kept, source.tensors[name], plan.rounded_biases.get(name), findings, writer)
        for name in plan.kept
        if name not in dropped
    }
    jobs = {
        pool.submit(quantize_unit, unit, findings, backend, writer): sum(layer.tensor.size for layer in unit)
        for unit in plan.units
    }
    progress.start("Quantizing", sum(jobs.values()))
    grids = {name: job.result() for name, job in copies.items()}
    finished: dict[str, Outcome] = {}
    for job in as_completed(jobs):
        finished |= {outcome.name: outcome for outcome in job.result()}
        progress.advance(jobs[job])

    outcomes = [finished[layer.name] for layer in plan.layers]
    sqnr = figure(sqnr_db(sum(o.signal for o in outcomes), sum(o.noise for o in outcomes)))
    written = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        ptq_version=__version__,
        layout=plan.layout,
        recipe=_portable_recipe(plan, findings),
        source=SourceRecord(name=source.name, files=source_records()),
        calibration=None if findings.record is None else CalibrationRecord(**findings.record),
        transforms=findings.transforms,
        tuning=findings.tuning,
        kv_cache=findings.kv_cache,
        summary=records.summary(plan, sum(path.stat().st_size for path in writer.files), sqnr),
        notes=plan.notes + findings.notes + _concerns(outcomes),
        files=_file_records(written, folder, pool)(),
        tensors={
            name: finished[name].record
            if name in finished
            else records.kept_record(plan, name, dropped.get(name), grids.get(name), name in findings.edits)
            for name in source.tensors
        },
    )
    (folder / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")
    return manifest


def _portable_recipe(plan: Plan, findings: Findings) -> dict[str, Any]:
    """With the data's name in place of its path, and the calibration defaults spelt out."""
    recipe = plan.recipe.given()
    if findings.record is None or plan.recipe.calibration is None:
        return recipe
    used = {"data": findings.record["data"], "seq_len": findings.record["seq_len"]}
    return recipe | {"calibration": plan.recipe.calibration.model_copy(update=used).model_dump(exclude_none=True)}


def _file_records(paths: list[Path], folder: Path, pool: ThreadPoolExecutor) -> Callable[[], dict[str, FileRecord]]:
    """Starts hashing, and returns the function that waits for it."""
    hashes = {path: pool.submit(sha256, path) for path in paths}
    return lambda: {
        path.relative_to(folder).as_posix(): FileRecord(sha256=job.result(), bytes=path.stat().st_size)
        for path, job in hashes.items()
    }


def _concerns(outcomes: list[Outcome]) -> list[str]:
    notes = []
    # Error feedback trades error in the weights for less in the outputs, so SQNR says little about it.
    plain = [each for each in outcomes if each.record.rounding is None or each.record.rounding.kind == "nearest"]
    if poor := [outcome.name for outcome in plain if outcome.record.sqnr_db < _POOR_DB]:
        notes.append(f"The model is probably unusable: SQNR is below {_POOR_DB:g} dB in {listing(poor)}.")
    if fell_back := [outcome.name for outcome in outcomes if outcome.record.fallback]:
        notes.append(f"A fallback was taken in {listing(fell_back)}; the manifest says which.")
    return notes
