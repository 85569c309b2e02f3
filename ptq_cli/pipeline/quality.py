"""Judging a release that has been written: on data where there is some, and otherwise by its weights."""

from functools import partial
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import CheckError, PtqError, first_line
from ptq_cli.checkpoint.checkpoint import MANIFEST
from ptq_cli.pipeline.job import Job
from ptq_cli.recipe.model import GateKeys
from ptq_cli.release.assemble import write_manifest
from ptq_cli.release.manifest import Basis, Manifest
from ptq_cli.verification.verdict import judge

Figures = dict[str, Any]


def with_quality(job: Job, folder: Path, manifest: Manifest) -> tuple[Manifest, Figures | None]:
    """Adds the verdict to the manifest in `folder`. Returns that, and `ptq eval`'s figures if any were measured."""
    manifest, figures = judged_by(job, folder, manifest)
    write_manifest(manifest, folder / MANIFEST)
    return manifest, figures


def judged_by(job: Job, artifact: Path, manifest: Manifest) -> tuple[Manifest, Figures | None]:
    """The manifest with the verdict on `artifact`, which is its release or what was made of that."""
    gates, worker, figures = job.plan.recipe.gates or GateKeys(), job.worker, None
    basis: Basis = "weights"
    try:
        if job.data or gates.needs_data or gates.data is not None:
            figures, basis = _measured(job, gates, artifact)
    except Exception as error:
        # A CheckError is no failure to measure, but a finding: the model is broken.
        if gates.needs_data or isinstance(error, CheckError):
            raise
        cause = error if isinstance(error, PtqError) else f"{first_line(error)}."
        worker.progress.warn(f"The result is complete, but its outputs were not measured. {cause}")
    return manifest.model_copy(update={"quality": judge(manifest, figures, basis)}), figures


def _measured(job: Job, gates: GateKeys, artifact: Path) -> tuple[Figures, Basis]:
    from ptq_cli.data.load import scoring_dataset
    from ptq_cli.evaluation.run import Runner
    from ptq_cli.pipeline.candidates import open_candidate

    worker, code, template = job.worker, job.request.code, job.plan.recipe.gguf_template
    candidate = open_candidate(
        artifact, job.request.source, code, None if artifact.is_dir() else template, None, worker.threads
    )
    references = job.request.shared.references if job.request.shared else None
    runner = Runner(code, worker.backend.device, worker.threads, worker.activation_bytes, worker.progress, references)
    if gates.data is None:
        assert job.data is not None
        dataset, basis = job.data.for_judging(worker.progress)
        figures = runner.compare(candidate, lambda _: dataset)
    else:
        read = partial(scoring_dataset, gates.data, gates.samples, gates.seq_len, gates.column)
        figures = runner.compare(candidate, read)
        is_calibrations = job.samples and job.samples.get("data_sha256") == figures["data"]["data_sha256"]
        basis = "calibration samples" if is_calibrations else "given data"
    for note in (*candidate.notes, *(figures["notes"] if gates.data or candidate.runtime else ())):
        worker.progress.warn(note)
    return runner.with_general_text(candidate, figures), basis
