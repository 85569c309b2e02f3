"""Opening any artifact that ptq writes for measuring, in its own runtime where that is at hand."""

from dataclasses import replace
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.base.text import folded
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.evaluation.candidates import Candidate, Exported
from ptq_cli.models.code import ModelCode
from ptq_cli.targets.registry import reader_of, runtime_named


def open_candidate(
    path: Path, source: Checkpoint, code: ModelCode, template: str | None, target: str | None, threads: int
) -> Candidate | Exported:
    """The `target` "ptq" asks for the simulation, and any other for the runtime of that name."""
    reader, is_simulated = reader_of(path), folded(target or "") == "ptq"
    weights = reader.candidate(str(path), source, code, template)
    program = reader if target is None or is_simulated or folded(target) == reader.name else runtime_named(target)
    if program is not reader and (weights is None or reader.writes_file or program.writes_file):
        raise InputError(f"{program.title} does not load {path}. Remove --target.")
    runtime = None if is_simulated else program.runtime(path, threads)
    if weights is None:
        if runtime is None:
            raise InputError(f"ptq cannot simulate an export for {reader.title}. Remove --target.")
        return Exported(source, runtime)
    is_missed = runtime is None and not is_simulated and program.absent_note
    return replace(weights, runtime=runtime, notes=(str(program.absent_note),) if is_missed else ())
