"""All checks of a release, in the order in which each rests on the last."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import default_threads, device_failures
from ptq_cli.base.errors import CheckError, InputError, suggest
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES
from ptq_cli.base.text import folded
from ptq_cli.checkpoint.checkpoint import CONFIG, MANIFEST, Checkpoint, open_checkpoint, read_json_object
from ptq_cli.checkpoint.header import StoredTensor, read_metadata
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.models.graph import REASONS
from ptq_cli.plan.config import PTQ_LAYOUT
from ptq_cli.plan.targets import SERVING, split_objections
from ptq_cli.recipe.model import GateKeys, Recipe
from ptq_cli.release.contents import Contents, read_contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import NewerFormatError, Release, read_manifest
from ptq_cli.release.stored import StoredLayer
from ptq_cli.verification import ledger, values
from ptq_cli.verification.against import measure
from ptq_cli.verification.gates import asked, check_gate_data, output_gates, weight_gates
from ptq_cli.verification.loader import loader_check
from ptq_cli.verification.result import Check, concluded, judged, skipped

_TARGETS = ("transformers", *SERVING)
_AFTER_FAILURE = "The release has to be whole first."


def verify(
    path: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    target: str | None = None,
    run: bool = False,
    tensor_parallel: int | None = None,
    gates: Mapping[str, Any] | None = None,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    activation_memory: int = DEFAULT_ACTIVATION_BYTES,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Check a release, or another tool's compressed-tensors folder, and return what `ptq verify --json` prints.

    With `run`, the model is loaded and used as its users would. `gates` has the keys of a recipe's `gates`.
    If anything fails, it raises CheckError, whose `document` is the same.
    """
    progress, threads = progress or Progress(), default_threads() if threads is None else threads
    limits = Recipe(gates=dict(gates or {}), tensor_parallel=tensor_parallel).gates or GateKeys()
    if (target := target and folded(target)) not in (None, *_TARGETS):
        raise InputError(f"There is no target {target!r}. {suggest(str(target), _TARGETS)}")
    if limits.needs_data and against is None:
        raise InputError("--max-kl and --max-perplexity-increase compare with the source. Give --against SOURCE.")
    folder, source = _folder(path), None if against is None else open_source(against)
    code = ModelCode.of(model_factory, trust_remote_code)
    if source:
        check_gate_data(limits, source, code)
    found = _Parsed()
    notes: list[str] = []
    with np.errstate(all="ignore"):
        checks = list(_structure_checks(folder, found, max(threads, 1)))
        is_whole = all(check["status"] != "failed" for check in checks)
        checks += _runtime_checks(found, target, tensor_parallel or 1)
        if target == "transformers" and found.checkpoint and found.declared:
            checks.append(loader_check(found.checkpoint, found.kept if found.manifest else (), code, notes))
        records = found.manifest.stored if found.manifest else {}
        sqnr = {name: record.sqnr_db for name, record in records.items() if isinstance(record, QuantizedRecord)}
        if source and found.is_readable:
            measured = measure(source, found.layers, found.kept, found.manifest, progress)
            checks.append(judged("source", measured.source_problems, f"It has every tensor of {source.name}."))
            message = f"The errors of {len(measured.sqnr_db)} layers were measured from the files."
            checks.append(judged("errors", measured.error_problems, message))
            notes += measured.notes
            sqnr, is_whole = measured.sqnr_db, is_whole and not measured.source_problems
        elif source:
            checks += [skipped(name, _AFTER_FAILURE) for name in ("source", "errors")]

    if run and is_whole:
        from ptq_cli.verification.use import use_check

        with device_failures():
            checks.append(use_check(folder, found.manifest is not None, code, notes))
    elif run:
        checks.append(skipped("run", _AFTER_FAILURE))
    if not is_whole or found.checkpoint is None:
        checks += [skipped(name, _AFTER_FAILURE) for name in asked(limits)]
    else:
        lacks_sqnr = limits.min_sqnr is not None and not sqnr
        if found.manifest is None and (limits.needs_data or limits.no_fallbacks or lacks_sqnr):
            raise InputError(
                f"{folder} has no ptq manifest. It takes --max-size, --min-coverage, and --min-sqnr with --against."
            )
        checks += weight_gates(limits, found.checkpoint, found.layers, found.kept, sqnr, found.manifest)
        if limits.needs_data and against and limits.data:
            from ptq_cli.evaluation.run import evaluate

            try:
                figures = evaluate(
                    folder,
                    against,
                    limits.data,
                    **limits.model_dump(include={"samples", "seq_len", "column"}),
                    model_factory=code.factory,
                    trust_remote_code=trust_remote_code,
                    device=device,
                    threads=threads,
                    activation_memory=activation_memory,
                    progress=progress,
                )
                checks += output_gates(limits, figures, sqnr)
                notes += figures["notes"]
            except CheckError as error:
                checks.append(judged("outputs", [str(error)], ""))
    summary = found.manifest.summary.model_dump(mode="json") if found.manifest else None
    return concluded({"path": os.fspath(path), "summary": summary, "notes": notes}, checks)


@dataclass
class _Parsed:
    """As much of a release as could be read."""

    checkpoint: Checkpoint | None = None
    manifest: Manifest | None = None
    declared: Declared | None = None
    contents: Contents | None = None
    layers: list[StoredLayer] = field(default_factory=list)
    kept: dict[str, StoredTensor] = field(default_factory=dict)
    is_readable: bool = False


def _folder(path: str | os.PathLike[str]) -> Path:
    """The release's folder. What never was a release is bad input, while a damaged one goes on to fail a check."""
    given = Path(path).expanduser()
    if os.fspath(path) and os.path.lexists(given / MANIFEST):
        return given
    if given.name == MANIFEST and given.is_file():
        return given.parent
    is_folder = os.path.isfile(given / CONFIG)  # noqa: PTH113 - Path.is_file raises on a name that is too long
    folder = given if is_folder else open_checkpoint(path).folder
    section = read_json_object(folder / CONFIG).get("quantization_config") if (folder / CONFIG).exists() else None
    is_compressed_tensors = isinstance(section, dict) and section.get("quant_method") == "compressed-tensors"
    if not (is_compressed_tensors or (folder / MANIFEST).exists()):
        raise InputError(f"{os.fspath(path)} is neither a ptq release nor a compressed-tensors checkpoint.")
    return folder


def _structure_checks(folder: Path, found: _Parsed, threads: int) -> Iterator[Check]:
    unreadable, lost = [], []
    try:
        found.checkpoint = open_checkpoint(folder)
    except InputError as error:
        unreadable.append(str(error))
    try:
        if os.path.lexists(folder / MANIFEST):
            found.manifest = read_manifest(folder / MANIFEST)
        elif found.checkpoint and read_metadata(found.checkpoint.weight_files[0]).get("manifest") == MANIFEST:
            lost.append(f"ptq wrote these weights, but their {MANIFEST} is missing.")
    except NewerFormatError:
        raise
    except InputError as error:
        lost.append(str(error))
    checkpoint, manifest = found.checkpoint, found.manifest
    if manifest or lost:
        mismatches = ledger.file_problems(folder, manifest, threads) if manifest else lost
        yield judged("hashes", mismatches, "The files match the manifest.")
    else:
        yield skipped("hashes", "There is no ptq manifest.")
    yield judged("files", unreadable, "The config, the headers and any index are readable and agree.")
    if checkpoint is None:
        yield from (skipped(name, _AFTER_FAILURE) for name in ("tensors", "config", "values", "fused"))
        return

    unaccounted: list[str] = []
    if manifest:
        found.layers = ledger.recorded_layers(Release(checkpoint, manifest), unaccounted)
        homes = {name: r.tied_to or name for name, r in manifest.stored.items() if isinstance(r, KeptRecord)}
        found.kept = {name: checkpoint.tensors[home] for name, home in homes.items() if home in checkpoint.tensors}
        yield judged("tensors", unaccounted, f"All {len(manifest.tensors)} tensors of the source are accounted for.")
    else:
        yield skipped("tensors", "Without a manifest, only --against can tell whether a tensor is missing.")
    misdeclared = _config_problems(checkpoint, found)
    yield judged("config", misdeclared, "The config and the tensors agree, both ways.")
    found.is_readable = not (unaccounted if manifest else misdeclared)
    problems = values.value_problems(checkpoint, found.layers, manifest)
    yield judged("values", problems, "All scales and floats are finite.")
    yield judged("fused", values.fused_problems(found.layers, manifest is not None), "Fused layers share their scales.")


def _config_problems(checkpoint: Checkpoint, found: _Parsed) -> list[str]:
    manifest = found.manifest
    if manifest and manifest.layout == "ptq":
        is_guarded = (checkpoint.config or {}).get("quantization_config") == PTQ_LAYOUT
        return [] if is_guarded else ["The config no longer keeps transformers from misreading ptq's own layout."]
    try:
        found.declared = Declared.of(checkpoint.config)
    except InputError as error:
        return [str(error)]
    reasons = {name: r.reason for name, r in manifest.stored.items() if isinstance(r, KeptRecord)} if manifest else {}
    embeddings = frozenset(name for name, reason in reasons.items() if reason == REASONS["embedding"])
    found.contents = contents = read_contents(checkpoint, found.declared, embeddings)
    if manifest:
        return contents.problems + list(ledger.disagreements(found.layers, contents))
    found.layers, found.kept = contents.layers, contents.kept
    return contents.problems or ([] if contents.layers else ["No layer is quantized."])


def _runtime_checks(found: _Parsed, target: str | None, ways: int) -> Iterator[Check]:
    if target and found.manifest and found.manifest.layout == "ptq":
        yield judged("target", [f"{target} cannot read ptq's own layout."], "")
    elif target and found.declared and found.contents and not found.contents.problems:
        problems = values.target_problems(target, found.declared, found.contents)
        yield judged("target", problems, f"It keeps the rules of {target}.")
    elif target:
        yield skipped("target", _AFTER_FAILURE)
    if ways > 1 and found.checkpoint and found.is_readable:
        objections = split_objections(ways, found.layers, found.checkpoint.config or {}, target)
        yield judged("tensor_parallel", (f"{each}." for each in objections), f"It can be split over {ways} GPUs.")
    elif ways > 1:
        yield skipped("tensor_parallel", _AFTER_FAILURE)
