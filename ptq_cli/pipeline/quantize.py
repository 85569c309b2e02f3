"""The whole job: plan it, run its stages through one writing loop, and check the gates."""

import os
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ptq_cli.base.devices import device_failures
from ptq_cli.base.errors import CheckError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.usage import loading_lines
from ptq_cli.pipeline.job import Job, plan_job
from ptq_cli.pipeline.units import quantize_units
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.destination import FileStaging, Staging, staged_together
from ptq_cli.release.hashes import Hasher
from ptq_cli.release.reader import open_release
from ptq_cli.release.results import KeptTensor, Result
from ptq_cli.release.writer import ReleaseWriter
from ptq_cli.report.documents import plan_document, release_document
from ptq_cli.transforms.hadamard import rotated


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
    "file.py:name". An `output` that ends in .gguf is a GGUF file, with its manifest beside it.
    Sizes are in bytes. If the recipe's gates fail, it raises CheckError and writes no `output`.
    """
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    worker = Worker.of(_world, _workers, device, threads, activation_memory, max_memory, progress or Progress())
    code = ModelCode.of(model_factory, trust_remote_code)
    job = plan_job(source, output, recipe, code, worker, max_shard_size, force=force, dry_run=dry_run)
    if dry_run:
        notes = [*(job.data.notes if job.data else ()), *filter(None, [job.shortfall])]
        return plan_document(job.plan, job.output, job.samples, job.resources, notes)
    if job.shortfall:
        raise MachineError(job.shortfall)

    plan, at_once = job.plan, job.resources.units_at_once
    with staged_together(job.output, plan.source, force, _world) as staging, device_failures():
        pool = ThreadPoolExecutor(at_once)
        try:
            hasher = Hasher(pool, _world, job.resources.overflows_cache(plan))
            writer = ReleaseWriter(
                plan, staging, max_shard_size, job.companions, job.identity, hasher, at_once, worker.progress
            )
            for result in _stages(job, staging, writer, pool) if writer.start() else ():
                writer.add(result)
                del result  # a block's codes, before the next block is solved
            manifest = writer.finish()
        finally:
            pool.shutdown(cancel_futures=True)
        if manifest is None:
            return {}
        document = {"output": str(job.output), "backend": worker.backend.name}
        if isinstance(staging, FileStaging) and plan.form:
            from ptq_cli.export.to_gguf import write_with_manifest

            release, lines = staging.file, [f"llama-cli -m {shlex.quote(str(job.output))}"]
            manifest = write_with_manifest(open_release(staging.new), plan.form, release, worker.progress)
        else:
            release, lines = staging.new, loading_lines(staging.new, str(job.output), trusts_remote=trust_remote_code)
        gates = {"verification": _check_gates(job, source, release)} if plan.recipe.gates else {}
        return document | release_document(manifest, plan.source.config) | {"load_with": lines} | gates


def _stages(job: Job, staging: Staging, writer: ReleaseWriter, pool: ThreadPoolExecutor) -> Iterator[Result]:
    """Yields this worker's results that are not yet written: solved blocks, kept tensors, then the other layers."""
    plan, world = job.plan, job.worker.world
    source, inputs = rotated(plan.source, plan.rotations), None
    if job.data:
        from ptq_cli.calibration.run import Calibration

        calibration = Calibration(plan, job.data, source, writer.resumed_blocks, writer.shards.read)
        calibrated = yield from calibration.run(job.worker)
        yield calibrated
        source, inputs = calibrated.source, calibrated.inputs
        if plan.recipe.distillation:
            from ptq_cli.distillation.run import distill

            yield from quantize_units(job, source, inputs, set(writer.written), pool)
            written = writer.all_written()
            distilled = distill(job.data, calibrated, written, writer.shards.read, staging.distillation, job.worker)
            yield distilled
            source = distilled.source
    for name in world.partition(list(plan.kept), lambda name: source.tensors[name].nbytes * (name not in writer.tied)):
        yield KeptTensor(name, source)
    yield from quantize_units(job, source, inputs or {}, set(writer.written), pool)


def _check_gates(job: Job, source: str | os.PathLike[str], release: Path) -> dict[str, Any]:
    """Returns `verify`'s document for the staged `release`, or raises CheckError and leaves it there."""
    from ptq_cli.verification.run import verify

    recipe, worker = job.plan.recipe, job.worker
    assert recipe.gates is not None
    try:
        document = verify(
            release,
            against=source if recipe.gates.needs_data else None,
            target=None if recipe.target in ("auto", "gguf", "ptq") else recipe.target,
            gguf_template=recipe.gguf_template,
            gates=recipe.gates.given(),
            model_factory=job.code.factory,
            trust_remote_code=job.code.trusts_remote,
            device=worker.backend.device,
            threads=worker.threads,
            activation_memory=worker.activation_bytes,
            progress=worker.progress,
        )
    except CheckError as error:
        kept = f"The result is kept in {release}, and a run with other gates reuses it."
        message = f"{error} Nothing was put at {job.output}. {kept}"
        raise CheckError(message, error.document | {"kept_in": str(release)}) from None
    return document | {"path": str(job.output)}
