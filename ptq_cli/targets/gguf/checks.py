"""The checks of a GGUF file, ptq's or another tool's."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ptq_cli.base.errors import InputError, MachineError, listing
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.encode import row_energy
from ptq_cli.models.code import ModelCode
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.reader import NewerFormatError
from ptq_cli.targets.gguf.pair import GgufPair
from ptq_cli.targets.gguf.reader import GgufFile
from ptq_cli.targets.gguf.release import GgufRelease, open_gguf, slices_of
from ptq_cli.verification.gates import Extent, Findings, Inventory
from ptq_cli.verification.result import Check, judged, skipped
from ptq_cli.verification.structure import AFTER_FAILURE

_PROGRAM = "llama-completion"
_EXACT_DB, _LOSSLESS_DB = 0.05, 60.0
_FLOAT_DB = 45.0  # what rounding to bf16 leaves, with a margin


def file_findings(
    path: Path,
    source: Checkpoint | None,
    code: ModelCode,
    template: str | None,
    run: bool,
    notes: list[str],
    progress: Progress,
) -> Findings:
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
        rest = (skipped(name, AFTER_FAILURE) for name in ("hashes", "values", *later))
        return Findings([judged("files", [str(error)], ""), *rest], None, None, {})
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
        return Findings(checks + [skipped(name, AFTER_FAILURE) for name in later], manifest, None, {})
    sqnr = {name: record.sqnr_db for name in file.tensors if (record := release.worst_record(name))}
    if source:
        same_tensors, same_errors = _source_checks(
            release, GgufPair(file, source, code, template), sqnr, notes, progress
        )
        checks += [same_tensors, same_errors]
        if same_tensors["status"] == "failed":
            return Findings(checks + [skipped("run", AFTER_FAILURE)] * run, manifest, None, sqnr)
    checks += [_run_check(path)] if run else []
    extents = {name: Extent(each.size, each.data.nbytes, each.type.name) for name, each in file.tensors.items()}
    quantized = {name: each for name, each in extents.items() if file.tensors[name].is_quantized}
    kept = {name: each for name, each in extents.items() if name not in quantized}
    return Findings(checks, manifest, Inventory(file.nbytes, quantized, kept, manifest), sqnr)


def _value_problems(file: GgufFile, progress: Progress) -> Iterator[str]:
    progress.start("Decoding", sum(each.size for each in file.tensors.values()))
    for tensor in file.tensors.values():
        if tensor.is_decodable and not all(np.isfinite(tensor.values(rows)).all() for rows in slices_of(tensor)):
            yield f"{tensor.name} holds NaN or Inf."
        progress.advance(tensor.size)


def _source_checks(
    release: GgufRelease, pair: GgufPair, sqnr: dict[str, float], notes: list[str], progress: Progress
) -> tuple[Check, Check]:
    """The checks that the file is of this source, and of its errors. `sqnr` gains the figures that are measured."""
    manifest, name = release.manifest, pair.source.name
    changed = manifest.source.changed_files(pair.source) if manifest else []
    mismatches = [f"{each} of {name} is not the file that was quantized." for each in changed]
    mismatches += [f"{each} differs from the template's." for each in pair.changed_constants()]
    misstated: list[str] = []
    transformed = count = 0
    progress.start("Comparing", len(pair.tensors))
    for tensor in pair.tensors.values():
        progress.advance(1)
        if any(record.transformed for record in release.records_in(tensor.name)):
            transformed += 1
            continue
        sums: dict[str, np.ndarray] = {}
        for part, rows in pair.runs(tensor):
            original = pair.original(part) + tensor.offset
            errors = pair.found(tensor, rows) + tensor.offset - original
            sums[part.source] = sums.get(part.source, 0) + np.array([row_energy(x).sum() for x in (original, errors)])
        found = {source: figure(sqnr_db(*each)) for source, each in sums.items()}
        if not release.file.tensors[tensor.name].is_quantized:
            mismatches += [f"{tensor.name} differs from the source's."] * (min(found.values(), default=150) < _FLOAT_DB)
        elif found:
            sqnr[tensor.name], count = min(found.values()), count + 1
            misstated += _misstated(
                release, tensor.name, found, is_whole=len(found) == 1 and _has_all(pair, tensor.name)
            )
    if transformed:
        notes.append(f"Transforms changed {transformed} tensors, whose errors are taken from the manifest.")
    return (
        judged("source", mismatches, f"It has every tensor of {name}."),
        judged("errors", misstated, f"The errors of {count} tensors were measured from the files."),
    )


def _has_all(pair: GgufPair, name: str) -> bool:
    """Whether the tensor has all the weights of its first source, as the manifest's figure for that one does."""
    return pair.tensors[name].size == pair.source.tensors[pair.tensors[name].parts[0].source].size


def _misstated(release: GgufRelease, name: str, found: dict[str, float], is_whole: bool) -> Iterator[str]:
    record, lowest = release.worst_record(name), min(found.values())
    if record:
        if is_whole and abs(min(lowest, _LOSSLESS_DB) - min(record.sqnr_db, _LOSSLESS_DB)) > _EXACT_DB:
            yield f"{name} has an SQNR of {lowest:.2f} dB, and the manifest says {record.sqnr_db:.2f}."
    elif lowest <= 0:
        yield f"{name} has an SQNR of {lowest:.1f} dB: nothing of the source's weight is left."


def _run_check(path: Path) -> Check:
    prompt = ["-p", "The lighthouse keeper climbed the stairs and", "-no-cnv"]
    command = [_PROGRAM, "-m", str(path.absolute()), *prompt, "-n", "8", "-c", "64", "--temp", "0", "--no-warmup"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    causes = [line.strip() for line in done.stderr.splitlines() if "error" in line.lower() or "ASSERT" in line]
    problems = [f"llama.cpp fails on it ({causes[0] if causes else f'exit {done.returncode}'})."]
    return judged("run", problems if done.returncode else [], "llama.cpp loads it and generates.")
