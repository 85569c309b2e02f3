"""All checks of a release, in the order in which each rests on the last."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.adapters.open import open_source
from ptq_cli.base.devices import default_threads, device_failures
from ptq_cli.base.errors import CheckError, InputError, suggest
from ptq_cli.base.progress import Progress
from ptq_cli.base.text import folded
from ptq_cli.checkpoint.checkpoint import CONFIG, MANIFEST, Checkpoint, is_gguf, open_checkpoint, read_json_object
from ptq_cli.models.code import Factory, ModelCode
from ptq_cli.recipe.model import GateKeys, Recipe
from ptq_cli.release.manifest import QuantizedRecord
from ptq_cli.targets.compressed.target import SERVING, split_objections
from ptq_cli.targets.serving.lookup import loader_check, target_problems
from ptq_cli.verification.against import source_checks
from ptq_cli.verification.gates import (
    Extent,
    Findings,
    Inventory,
    check_gate_data,
    given_gates,
    output_gates,
    weight_gates,
)
from ptq_cli.verification.result import Check, concluded, judged, skipped
from ptq_cli.verification.structure import AFTER_FAILURE, ParsedRelease, structure_checks
from ptq_cli.verification.verdict import advice

_TARGETS = ("transformers", *SERVING, "gguf")


def verify(
    path: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    target: str | None = None,
    run: bool = False,
    tensor_parallel: int | None = None,
    gates: Mapping[str, Any] | None = None,
    gguf_template: str | os.PathLike[str] | None = None,
    model_factory: Factory | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    threads: int | None = None,
    activation_memory: int | None = None,
    progress: Progress | None = None,
    _figures: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Check a release, a GGUF file or another tool's compressed-tensors folder. Returns `ptq verify --json`'s document.

    With `run`, the model is loaded and used as its users would. `gates` has the keys of a recipe's `gates`.
    If anything fails, it raises CheckError, whose `document` is the same.
    """
    progress, threads = progress or Progress(), default_threads() if threads is None else threads
    limits = Recipe(gates=dict(gates or {}), tensor_parallel=tensor_parallel).gates or GateKeys()
    if (target := target and folded(target)) not in (None, *_TARGETS):
        raise InputError(f"There is no target {target!r}. {suggest(str(target), _TARGETS)}")
    if limits.needs_data and against is None:
        raise InputError("Gates on the outputs, such as --max-kl, compare with the source. Give --against SOURCE.")
    if is_gguf(path) and (target not in (None, "gguf") or tensor_parallel):
        raise InputError("A GGUF file is for llama.cpp. Remove --target and --tensor-parallel.")
    if not is_gguf(path) and (target == "gguf" or gguf_template):
        raise InputError(f"{os.fspath(path)} is no GGUF file. `ptq export --to gguf` makes one.")
    place, source = (
        Path(path).expanduser() if is_gguf(path) else _folder(path),
        None if against is None else open_source(against),
    )
    code, template = ModelCode.of(model_factory, trust_remote_code), os.fspath(gguf_template or "") or None
    if source and limits.needs_data and _figures is None:
        check_gate_data(limits, source, code)
    notes: list[str] = []
    if is_gguf(place):
        from ptq_cli.targets.gguf.checks import file_findings

        found = file_findings(place, source, code, template, run, notes, progress)
    else:
        found = _folder_findings(place, source, code, target, tensor_parallel or 1, run, threads, notes, progress)
    checks, sqnr = found.checks, found.sqnr
    if found.inventory is None:
        checks += [skipped(name, AFTER_FAILURE) for name in given_gates(limits)]
    else:
        lacks_sqnr = limits.min_sqnr is not None and not sqnr
        if found.manifest is None and is_gguf(place) and (limits.no_fallbacks or lacks_sqnr):
            raise InputError(f"{place} has no ptq manifest. It takes no --no-fallbacks, and --min-sqnr with --against.")
        if found.manifest is None and not is_gguf(place) and (limits.needs_data or limits.no_fallbacks or lacks_sqnr):
            raise InputError(
                f"{place} has no ptq manifest. It takes --max-size, --min-coverage, and --min-sqnr with --against."
            )
        checks += weight_gates(limits, found.inventory, sqnr)
        if limits.needs_data and _figures is not None:
            checks += output_gates(limits, _figures, sqnr)
        elif limits.needs_data and against and limits.data:
            from ptq_cli.evaluation.run import evaluate

            try:
                figures = evaluate(
                    place,
                    against,
                    limits.data,
                    **limits.model_dump(include={"samples", "seq_len", "column"}),
                    gguf_template=template,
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
    for check in (each for each in checks if each["status"] == "failed" and "limit" in each):
        check["message"] += f" {advice(found.manifest, check['name'])}"
    summary = found.manifest.summary.model_dump(mode="json") if found.manifest else None
    return concluded({"path": os.fspath(path), "summary": summary, "notes": notes}, checks)


def _folder_findings(
    folder: Path,
    source: Checkpoint | None,
    code: ModelCode,
    target: str | None,
    ways: int,
    run: bool,
    threads: int,
    notes: list[str],
    progress: Progress,
) -> Findings:
    found = ParsedRelease()
    with np.errstate(all="ignore"):
        checks = list(structure_checks(folder, found, max(threads, 1)))
        is_whole = all(check["status"] != "failed" for check in checks)
        checks += _runtime_checks(found, target, ways)
        if target == "transformers" and found.checkpoint and found.declared:
            checks.append(loader_check(found.checkpoint, found.kept if found.manifest else (), code, notes))
        records = found.manifest.stored if found.manifest else {}
        sqnr = {name: record.sqnr_db for name, record in records.items() if isinstance(record, QuantizedRecord)}
        if source and found.is_readable:
            same_tensors, same_errors, sqnr = source_checks(source, found, notes, progress)
            checks += [same_tensors, same_errors]
            is_whole &= same_tensors["status"] == "passed"
        elif source:
            checks += [skipped(name, AFTER_FAILURE) for name in ("source", "errors")]
    if run and is_whole:
        from ptq_cli.targets.run import use_check

        with device_failures():
            checks.append(use_check(folder, found.manifest is not None, code, notes))
    elif run:
        checks.append(skipped("run", AFTER_FAILURE))
    if not is_whole or found.checkpoint is None:
        return Findings(checks, found.manifest, None, sqnr)
    layers = {
        each.name: Extent(math.prod(each.shape), each.layout.bits // 8, each.scheme.name) for each in found.layers
    }
    kept = {each.name: Extent(each.size, each.nbytes, each.dtype) for each in found.kept.values()}  # a tied one once
    return Findings(checks, found.manifest, Inventory(found.checkpoint.nbytes, layers, kept, found.manifest), sqnr)


def _folder(path: str | os.PathLike[str]) -> Path:
    """The release's folder. Raises InputError for what never was a release; a damaged one goes on to fail a check."""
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


def _runtime_checks(found: ParsedRelease, target: str | None, ways: int) -> Iterator[Check]:
    if target and found.manifest and found.manifest.layout == "ptq":
        yield judged("target", [f"{target} cannot read ptq's own layout."], "")
    elif target and found.declared and found.contents and not found.contents.problems:
        problems = target_problems(target, found.declared, found.contents)
        yield judged("target", problems, f"It keeps the rules of {target}.")
    elif target:
        yield skipped("target", AFTER_FAILURE)
    if ways > 1 and found.checkpoint and found.is_readable:
        objections = split_objections(ways, found.layers, found.checkpoint.config or {}, target)
        yield judged("tensor_parallel", (f"{each}." for each in objections), f"It can be split over {ways} GPUs.")
    elif ways > 1:
        yield skipped("tensor_parallel", AFTER_FAILURE)
