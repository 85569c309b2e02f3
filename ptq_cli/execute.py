"""Executing a plan into a folder: calibration, the work units, and the manifest."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ptq_cli import __version__, resume
from ptq_cli.calibrate.findings import Findings, Outcome
from ptq_cli.devices import all_threads
from ptq_cli.errors import InputError, listing
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.plan import Plan
from ptq_cli.progress import Progress
from ptq_cli.release import records
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.manifest import FORMAT_VERSION, BiasGrid, CalibrationRecord, FileRecord, Manifest, SourceRecord
from ptq_cli.release.reader import read_manifest
from ptq_cli.source.checkpoint import CONFIG, INDEX, MANIFEST
from ptq_cli.transforms.hadamard import add_rotations
from ptq_cli.unit import quantize_unit, write_kept
from ptq_cli.write.config import quantization_config
from ptq_cli.write.destination import Work, clear
from ptq_cli.write.files import copy_files, sha256, sync
from ptq_cli.write.journal import Journal
from ptq_cli.write.shards import ShardWriter, write_json

if TYPE_CHECKING:
    from ptq_cli.calibrate.run import Calibrator

_POOR_DB = 6.0


@dataclass
class Execution:
    plan: Plan
    code: ModelCode
    calibrator: "Calibrator | None"
    companions: list[Path]
    backend: Backend
    threads: int
    shard_bytes: int
    activation_bytes: int
    progress: Progress

    def run(self, work: Work, pool: ThreadPoolExecutor) -> Manifest:
        """Fills `work.new`, carrying on from whatever an earlier run of the same job left there."""
        plan, source, folder = self.plan, self.plan.source, work.new
        inputs = [*source.weight_files, *([source.folder / CONFIG] if source.config is not None else [])]
        source_files = _file_records(inputs, source.folder, pool)
        journal = Journal(work.journal, self._identifier(source_files), self.progress)
        if journal.is_resumed and (manifest := self._finished_manifest(folder, pool)):
            self.progress.warn("Resuming: an earlier run has written everything.")
            return _write_manifest(manifest, folder)
        clear(folder, but=list(folder.glob("*.safetensors")) if journal.is_resumed else [])
        findings, dropped = Findings(), _equal_ties(plan)
        writer = ShardWriter(folder, plan.slots(dropped), self.shard_bytes, mark=MANIFEST)
        journal.keep_intact(writer)
        if journal.is_resumed:
            done = sum(len(entry["layers"]) for entry in journal.entries)
            self.progress.warn(f"Resuming: an earlier run has written {done} of {len(plan.layers)} layers.")

        add_rotations(plan.rotations, source, findings)
        resume.restore((entry for entry in journal.entries if "block" in entry), findings)
        if self.calibrator:
            with all_threads(self.threads, self.backend) as threaded, np.errstate(all="ignore"):
                self.calibrator.run(findings, writer, journal, threaded, self.activation_bytes, self.progress)
            self.calibrator = None  # and with it the model
        resume.restore((entry for entry in journal.entries if "block" not in entry), findings)
        grids = self._write_tensors(findings, dropped, writer, journal, pool)

        # Only now, so that no runtime could load a half-written folder.
        copy_files(self.companions, source.folder, folder)
        write_json(folder / CONFIG, {**(source.config or {}), "quantization_config": quantization_config(plan)})
        written = _all_records(folder, pool)
        syncing = [pool.submit(sync, path) for path in writer.files]
        outcomes = [findings.finished[layer.name] for layer in plan.layers]
        sqnr = figure(sqnr_db(sum(o.signal for o in outcomes), sum(o.noise for o in outcomes)))
        calibration = None if findings.record is None else CalibrationRecord(**findings.record)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            ptq_version=__version__,
            layout=plan.layout,
            recipe=_portable(plan, calibration),
            source=SourceRecord(name=source.name, files=source_files()),
            calibration=calibration,
            transforms=findings.transforms,
            tuning=findings.tuning,
            kv_cache=findings.kv_cache,
            summary=records.summary(plan, sum(path.stat().st_size for path in writer.files), sqnr),
            notes=plan.notes + findings.notes + _concerns(outcomes),
            tensors={
                name: findings.finished[name].record
                if name in findings.finished
                else records.kept_record(plan, name, dropped.get(name), grids.get(name), name in findings.edits)
                for name in source.tensors
            },
            files=written(),
        )
        for job in syncing:
            job.result()  # a failed write is reported only once
        return _write_manifest(manifest, folder)

    def _finished_manifest(self, folder: Path, pool: ThreadPoolExecutor) -> Manifest | None:
        """That of a whole result which never got to its place, such as one that failed a gate, brought up to date."""
        try:
            manifest = read_manifest(folder / MANIFEST)
        except InputError:
            return None
        (folder / MANIFEST).unlink()
        if (files := _all_records(folder, pool)()) != manifest.files:
            return None
        own = [path for path in folder.iterdir() if path.name in (CONFIG, INDEX) or path.suffix == ".safetensors"]
        clear(folder, but=own)
        copy_files(self.companions, self.plan.source.folder, folder)
        copies = _file_records([folder / path for path in self.companions], folder, pool)()
        files = dict(sorted((copies | {path.name: files[path.name] for path in own}).items()))
        return manifest.model_copy(update={"recipe": _portable(self.plan, manifest.calibration), "files": files})

    def _identifier(self, source_files: Callable[[], dict[str, FileRecord]]) -> Callable[[], dict[str, str]]:
        data = self.calibrator.describe(self.calibrator.dataset) if self.calibrator else None

        @cache
        def identify() -> dict[str, str]:
            files = {name: record.sha256 for name, record in source_files().items()}
            # Other files, such as a log that keeps growing, change no tensor unless they change the samples.
            code = (path for path in self.companions if path.suffix == ".py" and self.code.trusts_remote)
            files |= {path.as_posix(): sha256(self.plan.source.folder / path) for path in code}
            return resume.identity(self.plan, self.code, [self.plan.source.name, files], data, self.shard_bytes)

        return identify

    def _write_tensors(
        self,
        findings: Findings,
        dropped: dict[str, str],
        writer: ShardWriter,
        journal: Journal,
        pool: ThreadPoolExecutor,
    ) -> dict[str, BiasGrid | None]:
        """Finishes every layer in `findings`, and gives the grids of the kept tensors."""
        plan = self.plan
        for name, values in findings.scale_tensors.items():
            writer.write(name, values)
        copies = {
            name: pool.submit(write_kept, plan.source.tensors[name], plan.rounded_biases.get(name), findings, writer)
            for name in plan.kept
            if name not in dropped
        }
        units = [unit for unit in plan.units if any(layer.name not in findings.finished for layer in unit)]
        jobs = {pool.submit(quantize_unit, unit, findings, self.backend, writer): unit for unit in units}
        if units:
            self.progress.start("Quantizing", sum(layer.tensor.size for unit in units for layer in unit))
        grids = {name: job.result() for name, job in copies.items()}
        for job in as_completed(jobs):
            findings.finished |= {outcome.name: outcome for outcome in job.result()}
            journal.add(resume.layers_entry(jobs[job], findings.finished, writer))
            self.progress.advance(sum(layer.tensor.size for layer in jobs[job]))
        return grids


def _equal_ties(plan: Plan) -> dict[str, str]:
    """The tied tensors that need no copy of their own."""
    tensors = plan.source.tensors
    return {copy: name for copy, name in plan.anatomy.tied.items() if tensors[copy].equals(tensors[name])}


def _all_records(folder: Path, pool: ThreadPoolExecutor) -> Callable[[], dict[str, FileRecord]]:
    return _file_records(
        sorted((path for path in folder.rglob("*") if path.is_file()), key=Path.as_posix), folder, pool
    )


def _write_manifest(manifest: Manifest, folder: Path) -> Manifest:
    partial = folder.with_name(f"{MANIFEST}.partial")
    partial.write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")
    partial.replace(folder / MANIFEST)
    return manifest


def _portable(plan: Plan, calibration: CalibrationRecord | None) -> dict[str, Any]:
    """The recipe with names in place of the data's paths, and the calibration defaults spelt out."""
    recipe = plan.recipe.given()
    if plan.recipe.gates and (data := plan.recipe.gates.data) and Path(data).exists():
        recipe["gates"]["data"] = Path(data).name
    if calibration is None or plan.recipe.calibration is None:
        return recipe
    used = {"data": calibration.data, "seq_len": calibration.seq_len}
    return recipe | {"calibration": plan.recipe.calibration.model_copy(update=used).model_dump(exclude_none=True)}


def _file_records(paths: list[Path], folder: Path, pool: ThreadPoolExecutor) -> Callable[[], dict[str, FileRecord]]:
    """Starts hashing, and returns the function that waits for it."""
    hashes = {path: pool.submit(sha256, path) for path in paths}
    return lambda: {
        path.relative_to(folder).as_posix(): FileRecord(sha256=job.result(), bytes=path.stat().st_size)
        for path, job in hashes.items()
    }


def _concerns(outcomes: list[Outcome]) -> list[str]:
    notes = []
    # Error feedback trades error in the weights for less in the outputs, so SQNR says little about it.
    plain = [each for each in outcomes if each.record.rounding is None or each.record.rounding.kind == "nearest"]
    if poor := [outcome.name for outcome in plain if outcome.record.sqnr_db < _POOR_DB]:
        notes.append(f"The model is probably unusable: SQNR is below {_POOR_DB:g} dB in {listing(poor)}.")
    if fell_back := [outcome.name for outcome in outcomes if outcome.record.fallback]:
        notes.append(f"A fallback was taken in {listing(fell_back)}; the manifest says which.")
    return notes
