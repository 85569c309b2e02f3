"""The checks of a GGUF file, ptq's or another tool's."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ptq_cli.base.errors import CheckError, InputError, MachineError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.file_names import first_file
from ptq_cli.formats.encode import row_energy
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.reader import NewerFormatError
from ptq_cli.targets.gguf.pair import GgufPair
from ptq_cli.targets.gguf.programs import output_of
from ptq_cli.targets.gguf.reader import GgufFile
from ptq_cli.targets.gguf.release import GgufRelease, open_gguf, slices_of
from ptq_cli.verification.against import misstatement, ruin
from ptq_cli.verification.gates import Examination, Extent, Findings
from ptq_cli.verification.result import Check, judged, skipped

_PROGRAM = "llama-completion"
_EXACT_DB, _LOSSLESS_DB = 0.05, 60.0
_FLOAT_DB = 45.0  # what rounding to bf16 leaves, with a margin


def file_findings(asked: Examination) -> Findings:
    path, source, run, progress = first_file(asked.path), asked.source, asked.runs, asked.progress
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is no file.")
    if run and not shutil.which(_PROGRAM):
        raise MachineError(f"--run needs llama.cpp's {_PROGRAM} on the PATH for a GGUF file. Install llama.cpp.")
    later = ["source", "errors"] * (source is not None) + ["run"] * run
    try:
        release = open_gguf(path)
    except NewerFormatError:
        raise
    except InputError as error:
        rest = (skipped(name) for name in ("hashes", "values", *later))
        return Findings([judged("files", [str(error)], ""), *rest])
    file, manifest = release.file, release.manifest
    hashes = judged("hashes", filter(None, [release.mismatch()]), "The file matches the manifest.")
    checks = [
        judged("files", [], f"The header is readable, and all {len(file.tensors)} tensors lie within the file."),
        hashes if manifest else skipped("hashes", "There is no ptq manifest."),
        judged("values", _value_problems(file, progress), "All weights decode to finite values."),
    ]
    if file.undecodable and checks[-1]["status"] != "failed":
        checks[-1] = skipped(
            "values", f"The gguf package cannot decode {listing(file.undecodable)}. The rest is finite."
        )
    if any(check["status"] == "failed" for check in checks):
        return Findings(checks + [skipped(name) for name in later], manifest)
    sqnr = {name: record.sqnr_db for name in file.tensors if (record := release.worst_record(name))}
    if source:
        *compared, measured = _source_checks(release, GgufPair(file, source, asked.code, asked.template), progress)
        checks, sqnr = checks + compared, sqnr | measured
        if compared[0]["status"] == "failed":
            return Findings(checks + [skipped("run")] * run, manifest)
    checks += [_run_check(path)] if run else []
    extents = {name: Extent(each.size, each.data.nbytes, each.type.name) for name, each in file.tensors.items()}
    quantized = {name: each for name, each in extents.items() if file.tensors[name].is_quantized}
    kept = {name: each for name, each in extents.items() if name not in quantized}
    return Findings(checks, manifest, sqnr, file.nbytes, quantized, kept)


def _value_problems(file: GgufFile, progress: Progress) -> Iterator[str]:
    progress.start("Decoding", sum(each.size for each in file.tensors.values()))
    for tensor in file.tensors.values():
        if tensor.is_decodable and not all(np.isfinite(tensor.values(rows)).all() for rows in slices_of(tensor)):
            yield f"{tensor.name} holds NaN or Inf."
        progress.advance(tensor.size)


def _source_checks(release: GgufRelease, pair: GgufPair, progress: Progress) -> tuple[Check, Check, dict[str, float]]:
    """The checks that the file is of this source, and of its errors, and each tensor's measured SQNR."""
    manifest, name = release.manifest, pair.source.name
    changed = manifest.source.changed_files(pair.source) if manifest else []
    mismatches = [f"{each} of {name} is not the file that was quantized." for each in changed]
    mismatches += [f"{each} differs from the template's." for each in pair.changed_constants()]
    misstated: list[str] = []
    transformed, sqnr = 0, {}
    progress.start("Comparing", len(pair.tensors))
    for tensor in pair.tensors.values():
        progress.advance(1)
        if any(record.transformed for record in release.records_in(tensor.name)):
            transformed += 1
            continue
        sums: dict[str, np.ndarray] = {}
        for part, rows in pair.runs(tensor):
            original = pair.original(tensor, part) + tensor.offset
            errors = pair.found(tensor, rows) + tensor.offset - original
            sums[part.source] = sums.get(part.source, 0) + np.array([row_energy(x).sum() for x in (original, errors)])
        found = {source: figure(sqnr_db(*each)) for source, each in sums.items()}
        if not release.file.tensors[tensor.name].is_quantized:
            mismatches += [f"{tensor.name} differs from the source's."] * (min(found.values(), default=150) < _FLOAT_DB)
        elif found:
            sqnr[tensor.name] = lowest = min(found.values())
            # The manifest's figure is for all the weights of one source.
            is_whole = len(found) == 1 and tensor.size == pair.source.tensors[tensor.parts[0].source].size
            if (record := release.worst_record(tensor.name)) is None:
                misstated += ruin(tensor.name, lowest)
            elif is_whole and abs(min(lowest, _LOSSLESS_DB) - min(record.sqnr_db, _LOSSLESS_DB)) > _EXACT_DB:
                misstated.append(misstatement(tensor.name, lowest, record))
    notes = [f"Transforms changed {transformed} tensors, whose errors are taken from the manifest."] * bool(transformed)
    return (
        judged("source", mismatches, f"It has every tensor of {name}.", notes),
        judged("errors", misstated, f"The errors of {len(sqnr)} tensors were measured from the files."),
        sqnr,
    )


def _run_check(path: Path) -> Check:
    prompt = ["-p", "The lighthouse keeper climbed the stairs and", "-no-cnv"]
    problems = []
    try:
        output_of(_PROGRAM, "-m", path.absolute(), *prompt, "-n", 8, "-c", 64, "--temp", 0, "--no-warmup")
    except CheckError as error:
        problems.append(str(error))
    return judged("run", problems, "llama.cpp loads it and generates.")
