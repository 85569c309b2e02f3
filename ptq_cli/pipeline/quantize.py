"""The whole job: plan it, write it, judge it, and check the gates."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import device_failures
from ptq_cli.base.errors import CheckError, InputError, MachineError
from ptq_cli.base.files import file_size, sha256
from ptq_cli.base.progress import Progress, optional_step
from ptq_cli.base.sizes import format_duration, format_size
from ptq_cli.budget.search import SizeSearch
from ptq_cli.checkpoint.checkpoint import MANIFEST, manifest_beside
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.mixes import FLOATS
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.pipeline.export import write_folder
from ptq_cli.pipeline.floats import write_floats
from ptq_cli.pipeline.job import Delivery, Job, Request
from ptq_cli.pipeline.planning import completed, plan_job, with_matrix_apart
from ptq_cli.pipeline.quality import Figures, judged_by, with_quality
from ptq_cli.pipeline.smallest import write_smallest
from ptq_cli.pipeline.verify import gated_document
from ptq_cli.pipeline.write import write_release
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.assemble import write_manifest
from ptq_cli.release.destination import FileStaging, Staging, check_card_beside, staged_together
from ptq_cli.release.manifest import FileRecord, Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.release.shipment import Shipment
from ptq_cli.report.card import Card, checked_name, is_misleading
from ptq_cli.report.documents import plan_document, release_document
from ptq_cli.targets.exports import EXPORTS
from ptq_cli.targets.registry import release_uses, target_named, target_of
from ptq_cli.targets.target import AnyPath
from ptq_cli.verification.gates import Examination
from ptq_cli.verification.verdict import advice

_WORTH_TELLING_SECONDS = 60


def quantize(
    source: AnyPath,
    output: AnyPath | None = None,
    recipe: Recipe | AnyPath | None = None,
    *,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    max_shard_size: int | None = None,
    activation_memory: int | None = None,
    max_memory: int | None = None,
    card: bool = False,
    base_model: str | None = None,
    name: str | None = None,
    include: Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    export: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write a quantized copy of `source`, and return the document that `ptq quantize --json` prints.

    `source` is a .safetensors file, a shard index, a model folder or a Hugging Face id. `recipe` is a
    Recipe, a YAML file or a preset's name. `model_factory` is a function that builds the module, or
    "file.py:name". An `output` that ends in .gguf is a GGUF file, with its manifest beside it.
    If the recipe's scheme is a list, or "ladder", `output` is a folder for all those sizes.
    Sizes are in bytes. If the recipe's gates fail, it raises CheckError and writes no `output`.
    With `card` it writes a model card, which names `base_model` if the source is not on the Hub.
    `name` is what the card and a GGUF file call the model. Only the model's own files are copied, and those
    that match a pattern in `include`. With `export`, the output is the ONNX or MLX folder of the recipe's target.
    """
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    worker = Worker.of(SINGLE_PROCESS, 1, device, threads, activation_memory, max_memory, progress or Progress())
    delivery = Delivery(max_shard_size, card, base_model, name, include, force, dry_run, export)
    return quantize_as(worker, source, output, recipe, ModelCode.of(model_factory, trust_remote_code), delivery)


def quantize_as(
    worker: Worker, source: AnyPath, output: AnyPath | None, recipe: Recipe, code: ModelCode, delivery: Delivery
) -> dict[str, Any]:
    """`quantize`, as one of any number of workers. All must call it, and only the leader gets the document."""
    checkpoint, recipe = open_source(source), with_matrix_apart(recipe)
    checkpoint = replace(checkpoint, name=checked_name(delivery.name) or checkpoint.name)
    place = None if output is None else Path(output).expanduser()
    request = Request(checkpoint, place, code, Shipment.of(checkpoint, delivery.include), delivery)
    if recipe.lists_schemes:
        from ptq_cli.pipeline.ladder import write_ladder

        return write_ladder(request, os.fspath(source), recipe, worker, partial(_quantize_one, worker, source))
    return _quantize_one(worker, source, request, recipe)


def _quantize_one(worker: Worker, source: AnyPath, request: Request, recipe: Recipe) -> dict[str, Any]:
    checkpoint, place, delivery, recipe = (
        request.source,
        request.output,
        request.delivery,
        completed(recipe, request.output),
    )
    is_file = (target_named(recipe.target) if place is None else target_of(place)).writes_file
    delivery.check(recipe, is_file)
    if recipe.scheme in FLOATS:
        return write_floats(request, recipe, worker.progress) if worker.world.is_leader else {}
    model_card = None
    if delivery.card or delivery.base_model or (not is_file and is_misleading(checkpoint)):
        model_card = Card.of(checkpoint, os.fspath(source), delivery.base_model, delivery.name, worker.progress)

    def check_card(file: Path) -> None:
        if is_file and not delivery.force and worker.world.is_leader:
            check_card_beside(file, model_card is not None, "use --force")

    if recipe.searches_size and not (recipe.has_data or (recipe.gates and recipe.gates.data)):
        raise InputError("--max-kl needs data to measure on. Give --calib DATA, or --calib self for a language model.")
    if place:
        check_card(place)
    planned, search = plan_job(request, recipe, worker), None
    if not isinstance(planned, Job) and recipe.searches_size:
        search = SizeSearch(recipe.gates.max_kl or 0 if recipe.gates else 0, *planned.curve())
    job = planned if isinstance(planned, Job) else planned.job(search.next_size() if search else None)
    shortfall = job.shortfall()
    check_card(job.output)
    seconds, shipped = _estimated_seconds(job), {} if is_file else job.request.shipment.document()
    if delivery.dry_run:
        notes = [*job.worker.notes, *(job.data.given.notes if job.data and job.data.given else ())]
        notes += [*filter(None, [shortfall]), *["This is the first size that --max-kl would try."] * bool(search)]
        shown: dict[str, Any] = {"first_sample": job.data and job.data.first_sample(), "estimated_seconds": seconds}
        shown["device"] = job.worker.backend.device
        file_bytes = job.plan.target.file_bytes(job.plan) if is_file else None
        return (
            plan_document(job.plan.noting(*notes), job.output, file_bytes, job.samples, job.resources) | shown | shipped
        )
    if shortfall:
        raise MachineError(shortfall)
    if seconds and seconds >= _WORTH_TELLING_SECONDS:
        memory = format_size(job.resources.memory_bytes)
        worker.progress.tell(f"This will take roughly {format_duration(seconds)}, and about {memory} of memory.")

    with staged_together(job.output, job.plan.source, delivery.force, worker.world) as staging, device_failures():
        figures = None
        if search and not isinstance(planned, Job):
            job, manifest, figures = write_smallest(search, job, planned.job, staging)
        elif (manifest := write_release(job, staging)) and not (is_file or delivery.exports):
            manifest, figures = with_quality(job, staging.new, manifest)
        if not manifest:
            return {}
        conclude = _exported if delivery.exports else _concluded
        manifest, gates = conclude(job, source, staging, manifest, figures, model_card)
        check_card(job.output)  # it may have been written meanwhile
    document = {"output": str(job.output), "backend": job.worker.backend.name}
    document |= release_document(manifest, job.plan.source.config)
    return document | shipped | _next_steps(job, source, manifest) | gates


def _estimated_seconds(job: Job) -> int | None:
    if job.data is None:
        return None
    from ptq_cli.calibration.duration import estimated_seconds

    with optional_step("The estimate of the time", job.worker.progress):
        return estimated_seconds(job.data, job.worker)
    return None


def _concluded(
    job: Job, source: AnyPath, staging: Staging, manifest: Manifest, figures: Figures | None, card: Card | None
) -> tuple[Manifest, dict[str, Any]]:
    """Makes a judged release ready to publish. Returns its manifest and any checks, or raises CheckError."""
    plan, release = job.plan, staging.new
    if isinstance(staging, FileStaging):
        release = staging.file
        most = job.request.delivery.max_shard_size
        manifest = target_of(job.output).write_file(plan, staging.new, release, most, job.worker.progress)
        if figures is None:  # or a search for the smallest size has judged it
            manifest, figures = judged_by(job, release, manifest)
            write_manifest(manifest, manifest_beside(release))
    elif card:
        (release / CARD).unlink(missing_ok=True)  # the source's must not ship, even if the new one fails
        manifest = _with_card_recorded(release, manifest)
    gates = {"verification": _check_gates(job, source, release, figures)} if plan.recipe.gates else {}
    if card:
        uses, name = [], staging.place.name
        with optional_step("The card's advice on loading", job.worker.progress):
            uses = list(release_uses(release, name, manifest, job.request.code.trusts_remote))
        with optional_step("The card", job.worker.progress):
            card.write(release, name, manifest, uses)
            manifest = _with_card_recorded(release, manifest) if release.is_dir() else manifest
    return manifest, gates


def _exported(
    job: Job, source: AnyPath, staging: Staging, manifest: Manifest, _: Figures | None, card: Card | None
) -> tuple[Manifest, dict[str, Any]]:
    """`_concluded` for a run that goes on to its target's own folder, which is judged and takes the release's place."""
    target, progress, release = target_named(job.plan.recipe.target), job.worker.progress, open_release(staging.new)
    code, folder, keys = job.request.code, staging.folder / "export", job.plan.recipe.calibration
    options: dict[str, object] = {"trust_remote_code": True} if code.trusts_remote else {}
    options |= {"model_factory": code.factory, "data": keys and keys.data} if code.factory else {}
    options = {key: each for key, each in options.items() if key in EXPORTS[target.name].options}
    shipment = job.request.shipment.without({CARD} if card else set())
    folder.mkdir(exist_ok=True)
    nbytes = write_folder(release, target, folder, shipment, progress, options)["bytes"]
    manifest = manifest.model_copy(update={"summary": manifest.summary.model_copy(update={"bytes": nbytes})})
    manifest, figures = judged_by(job, folder, manifest)
    gates = {"verification": _check_gates(job, source, staging.new, figures, nbytes)} if job.plan.recipe.gates else {}
    if card:
        uses = list(target.uses(folder, name := staging.place.name, code.trusts_remote))
        card.write_exported(folder, name, manifest, target.hub_format, target.title, nbytes, uses)
    shutil.rmtree(staging.new)
    folder.rename(staging.new)
    return manifest, gates


def _with_card_recorded(folder: Path, manifest: Manifest) -> Manifest:
    """Brings the manifest in `folder` up to date with the card there, or with its absence."""
    files = {name: record for name, record in manifest.files.items() if name != CARD}
    if (card := folder / CARD).exists():
        files[CARD] = FileRecord(sha256=sha256(card), bytes=file_size(card))
    write_manifest(manifest := manifest.model_copy(update={"files": dict(sorted(files.items()))}), folder / MANIFEST)
    return manifest


def _next_steps(job: Job, source: AnyPath, manifest: Manifest) -> dict[str, Any]:
    """How to load, improve, export and measure a result that is in place."""
    recipe, output, quality = job.plan.recipe, str(job.output), manifest.quality
    assert quality is not None
    steps: dict[str, Any] = {"load_with": [], "advice": None}
    with optional_step("The advice on what to do next", job.worker.progress):
        steps["load_with"] = target_of(output).loading_lines(job.output, output, job.request.code.trusts_remote)
        steps["advice"] = advice(manifest) if quality.verdict in ("poor", "unusable") else None
    if job.request.delivery.exports:
        uses = target_named(recipe.target).uses(job.output, output, job.request.code.trusts_remote)
        steps |= {"load_with": next(uses).lines, "exported_to": recipe.target}
    elif target_named(to := str(recipe.target)).needs_export:
        factory = ["--model-factory", "FILE.py:NAME", "--data", "DATA"] if job.request.code.factory else []
        steps["export_with"] = shlex.join(["ptq", "export", output, "--to", to, "-o", f"{output}-{to}", *factory])
    if quality.basis in ("weights", "calibration samples"):
        template = ["--gguf-template", recipe.gguf_template] if recipe.gguf_template else []
        command = ["ptq", "eval", output, "--against", os.fspath(source), "--data", "held-out.txt", *template]
        steps["measure_with"] = shlex.join(command)
    return steps


def _check_gates(
    job: Job, source: AnyPath, release: Path, figures: Figures | None, nbytes: int | None = None
) -> dict[str, Any]:
    """Returns `verify`'s document for the staged `release`, or raises CheckError and leaves it there."""
    recipe, worker, target = job.plan.recipe, job.worker, target_named(job.plan.recipe.target)
    assert recipe.gates is not None
    original = open_source(source) if recipe.gates.needs_data else None
    asked = Examination(
        release, original, job.request.code, recipe.gguf_template, False, 1, worker.threads, worker.progress
    )
    found = target_of(release).findings(asked, target if target.loads_folders else None)
    found = replace(found, nbytes=nbytes) if nbytes and found.nbytes else found
    try:
        # The run has already told the notes of its figures.
        return gated_document(str(job.output), found, recipe.gates, lambda: (figures or {}) | {"notes": []})
    except CheckError as error:
        kept = f"The result is kept in {release}, and a run with other gates reuses it."
        message = f"{error} Nothing was put at {job.output}. {kept}"
        raise CheckError(message, error.document | {"path": str(release), "kept_in": str(release)}) from None
