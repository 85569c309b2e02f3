"""The whole job: plan it, write it, judge it, and check the gates."""

import os
import shlex
from pathlib import Path
from typing import Any

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import device_failures
from ptq_cli.base.errors import CheckError, InputError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_duration, format_size
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.usage import loading_lines
from ptq_cli.pipeline.job import Job, completed, plan_job
from ptq_cli.pipeline.quality import Figures, with_quality
from ptq_cli.pipeline.write import write_release
from ptq_cli.plan.exports import EXPORT_TARGETS
from ptq_cli.recipe.model import FOLDER_RUNTIMES, Recipe
from ptq_cli.release.destination import FileStaging, Staging, staged_together
from ptq_cli.release.manifest import Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.report.card import Card
from ptq_cli.report.documents import plan_document, release_document
from ptq_cli.verification.verdict import advice

_MORE_THAN_ANY_SCHEME = 64
_WORTH_TELLING_SECONDS = 60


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
    activation_memory: int | None = None,
    max_memory: int | None = None,
    card: bool = False,
    base_model: str | None = None,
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
    With `card` it writes a model card, which names `base_model` if the source is not on the Hub.
    """
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    worker = Worker.of(_world, _workers, device, threads, activation_memory, max_memory, progress or Progress())
    code = ModelCode.of(model_factory, trust_remote_code)
    checkpoint, recipe = open_source(source), completed(recipe, output)
    model_card = Card.of(checkpoint, os.fspath(source), base_model, worker.progress) if card or base_model else None

    def planned(keys: Recipe) -> Job:
        return plan_job(checkpoint, output, keys, code, worker, max_shard_size, force=force, dry_run=dry_run)

    search = None
    if recipe.searches_size:
        from ptq_cli.budget.run import predicted_curve
        from ptq_cli.budget.search import SizeSearch
        from ptq_cli.pipeline.smallest import at_size, write_smallest

        if not (recipe.has_data or (recipe.gates and recipe.gates.data)):
            raise InputError(
                "--max-kl needs data to measure on. Give --calib DATA, or --calib self for a language model."
            )
        curve = predicted_curve(checkpoint, at_size(recipe, _MORE_THAN_ANY_SCHEME), code, worker, max_shard_size)
        search = SizeSearch(recipe.gates.max_kl or 0 if recipe.gates else 0, *curve)
    job = planned(at_size(recipe, search.next_size() or 0) if search else recipe)
    seconds = _estimated_seconds(job)
    if dry_run:
        notes = [*(job.data.notes if job.data else ()), *(job.data.given.notes if job.data and job.data.given else ())]
        notes += [*filter(None, [job.shortfall]), *["This is the first size that --max-kl would try."] * bool(search)]
        shown = {"first_sample": job.data and job.data.first_sample(), "estimated_seconds": seconds}
        return plan_document(job.plan, job.output, job.samples, job.resources, notes) | shown
    if job.shortfall:
        raise MachineError(job.shortfall)
    if seconds and seconds >= _WORTH_TELLING_SECONDS:
        memory = format_size(job.resources.memory_bytes)
        worker.progress.tell(f"This will take roughly {format_duration(seconds)}, and about {memory} of memory.")

    with staged_together(job.output, job.plan.source, force, _world) as staging, device_failures():
        if search:
            job, manifest, figures = write_smallest(search, job, lambda bits: planned(at_size(recipe, bits)), staging)
        elif manifest := write_release(job, staging):
            manifest, figures = with_quality(job, staging.new, manifest)
        return _concluded(job, source, staging, manifest, figures, model_card) if manifest else {}


def _estimated_seconds(job: Job) -> int | None:
    if job.data is None:
        return None
    from ptq_cli.calibration.duration import estimated_seconds

    return estimated_seconds(job.data, job.worker)


def _concluded(
    job: Job,
    source: str | os.PathLike[str],
    staging: Staging,
    manifest: Manifest,
    figures: Figures | None,
    card: Card | None,
) -> dict[str, Any]:
    """Makes a judged release ready to publish, and returns its document. Raises CheckError if a gate fails."""
    plan, output = job.plan, str(job.output)
    if isinstance(staging, FileStaging) and plan.form:
        from ptq_cli.export.to_gguf import write_with_manifest

        release, lines = staging.file, [f"llama-cli -m {shlex.quote(output)}"]
        manifest = write_with_manifest(open_release(staging.new), plan.form, release, job.worker.progress)
    else:
        release, lines = staging.new, loading_lines(staging.new, output, trusts_remote=job.code.trusts_remote)
    gates = {"verification": _check_gates(job, source, release, figures)} if plan.recipe.gates else {}
    manifest = card.write(release, staging.place.name, manifest, job.code) if card else manifest
    assert manifest.quality is not None
    next_steps = {"advice": advice(manifest) if manifest.quality.verdict in ("poor", "unusable") else None}
    if (to := plan.recipe.target) in EXPORT_TARGETS:
        factory = ["--model-factory", "FILE.py:NAME", "--data", "DATA"] if job.code.factory else []
        next_steps["export_with"] = shlex.join(["ptq", "export", output, "--to", to, "-o", f"{output}-{to}", *factory])
    if manifest.quality.basis in ("weights", "calibration samples"):
        template = ["--gguf-template", plan.recipe.gguf_template] if plan.recipe.gguf_template else []
        command = ["ptq", "eval", output, "--against", os.fspath(source), "--data", "held-out.txt", *template]
        next_steps["measure_with"] = shlex.join(command)
    document = {"output": output, "backend": job.worker.backend.name} | release_document(manifest, plan.source.config)
    return document | {"load_with": lines} | next_steps | gates


def _check_gates(job: Job, source: str | os.PathLike[str], release: Path, figures: Figures | None) -> dict[str, Any]:
    """Returns `verify`'s document for the staged `release`, or raises CheckError and leaves it there."""
    from ptq_cli.verification.run import verify

    recipe, worker = job.plan.recipe, job.worker
    assert recipe.gates is not None
    try:
        document = verify(
            release,
            against=source if recipe.gates.needs_data else None,
            target=recipe.target if recipe.target in FOLDER_RUNTIMES else None,
            gguf_template=recipe.gguf_template,
            gates=recipe.gates.given(),
            model_factory=job.code.factory,
            trust_remote_code=job.code.trusts_remote,
            device=worker.backend.device,
            threads=worker.threads,
            activation_memory=worker.activation_bytes,
            progress=worker.progress,
            _figures=figures,
        )
    except CheckError as error:
        kept = f"The result is kept in {release}, and a run with other gates reuses it."
        message = f"{error} Nothing was put at {job.output}. {kept}"
        raise CheckError(message, error.document | {"kept_in": str(release)}) from None
    return document | {"path": str(job.output)}
