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
from ptq_cli.release.reader import open_release
from ptq_cli.verification.verdict import judge

Figures = dict[str, Any]


def with_quality(job: Job, folder: Path, manifest: Manifest) -> tuple[Manifest, Figures | None]:
    """Adds the verdict to the manifest in `folder`. Returns that, and `ptq eval`'s figures if any were measured."""
    gates, worker, figures = job.plan.recipe.gates or GateKeys(), job.worker, None
    basis: Basis = "weights"
    try:
        if job.data or gates.needs_data or gates.data is not None:
            figures, basis = _measured(job, gates, folder)
    except Exception as error:
        # A CheckError is no failure to measure, but a finding: the model is broken.
        if gates.needs_data or isinstance(error, CheckError):
            raise
        cause = error if isinstance(error, PtqError) else f"{first_line(error)}."
        worker.progress.warn(f"The result is complete, but its outputs were not measured. {cause}")
    manifest = manifest.model_copy(update={"quality": judge(manifest, figures, basis)})
    write_manifest(manifest, folder / MANIFEST)
    return manifest, figures


def _measured(job: Job, gates: GateKeys, folder: Path) -> tuple[Figures, Basis]:
    from ptq_cli.data.load import load_dataset
    from ptq_cli.data.samples import Request
    from ptq_cli.evaluation.candidates import candidate_of
    from ptq_cli.evaluation.run import Runner

    worker, candidate = job.worker, candidate_of(open_release(folder), job.request.source)
    runner = Runner(job.request.code, worker.backend.device, worker.threads, worker.activation_bytes, worker.progress)
    if gates.data is None:
        assert job.data is not None
        dataset, basis = job.data.for_judging(worker.progress)
        return runner.compare(candidate, lambda _: dataset), basis
    request = Request(gates.data, gates.samples, gates.seq_len, None, gates.column)
    figures = runner.compare(candidate, partial(load_dataset, request))
    for note in figures["notes"]:
        worker.progress.warn(note)
    is_calibrations = job.samples and job.samples.get("data_sha256") == figures["data"]["data_sha256"]
    return figures, "calibration samples" if is_calibrations else "given data"
