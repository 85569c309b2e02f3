"""The checks of a folder, in the order in which each rests on the last."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ptq_cli.base.devices import device_failures
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, MANIFEST, open_checkpoint, read_json_object
from ptq_cli.plan.rules import Rules
from ptq_cli.release.manifest import QuantizedRecord
from ptq_cli.verification.against import source_checks
from ptq_cli.verification.gates import Examination, Extent, Findings
from ptq_cli.verification.result import Check, judged, skipped
from ptq_cli.verification.structure import ParsedRelease, structure_checks

if TYPE_CHECKING:
    from ptq_cli.targets.target import Target


def folder_findings(asked: Examination, runtime: "Target | None") -> Findings:
    folder, source, code, found = asked.path, asked.source, asked.code, ParsedRelease()
    with np.errstate(all="ignore"):
        checks = list(structure_checks(folder, found, max(asked.threads, 1)))
        is_whole = all(check["status"] != "failed" for check in checks)
        checks += _runtime_checks(found, runtime, asked.ways)
        checks += runtime.loader_checks(found, code) if runtime else ()
        records = found.manifest.stored if found.manifest else {}
        sqnr = {name: record.sqnr_db for name, record in records.items() if isinstance(record, QuantizedRecord)}
        if source and found.is_readable:
            same_tensors, same_errors, sqnr = source_checks(source, found, asked.progress)
            checks += [same_tensors, same_errors]
            is_whole &= same_tensors["status"] == "passed"
        elif source:
            checks += [skipped(name) for name in ("source", "errors")]
    if asked.runs and is_whole:
        from ptq_cli.targets.run import use_check

        with device_failures():
            checks.append(use_check(folder, found.manifest is not None, code))
    elif asked.runs:
        checks.append(skipped("run"))
    if not is_whole or found.checkpoint is None:
        return Findings(checks, found.manifest)
    layers = {
        each.name: Extent(math.prod(each.shape), each.layout.bits // 8, each.scheme.name) for each in found.layers
    }
    kept = {each.name: Extent(each.size, each.nbytes, each.dtype) for each in found.kept.values()}  # a tied one once
    return Findings(checks, found.manifest, sqnr, found.checkpoint.nbytes, layers, kept)


def release_folder(path: str | os.PathLike[str]) -> Path:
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


def _runtime_checks(found: ParsedRelease, target: "Target | None", ways: int) -> Iterator[Check]:
    if target and found.manifest and found.manifest.layout == "ptq":
        yield judged("target", [f"{target.name} cannot read ptq's own layout."], "")
    elif target and found.declared and found.contents and not found.contents.problems:
        reasons = target.folder_objections(found.declared, found.contents)
        problems = (f"{target.name} cannot run this: {reason}." for reason in reasons)
        yield judged("target", problems, f"It keeps the rules of {target.name}.")
    elif target:
        yield skipped("target")
    if ways > 1 and found.checkpoint and found.is_readable:
        objections = (target or Rules()).split_objections(ways, found.layers, found.checkpoint.config or {})
        yield judged("tensor_parallel", (f"{each}." for each in objections), f"It can be split over {ways} GPUs.")
    elif ways > 1:
        yield skipped("tensor_parallel")
