"""Executing a plan into a folder: calibration, the work units, and the manifest."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ptq_cli.base.devices import torch_threads
from ptq_cli.base.errors import InputError, MachineError, listing
from ptq_cli.base.files import copy_files, file_size, sha256, sync
from ptq_cli.base.progress import Progress
from ptq_cli.calibration.unit import quantize_unit, write_kept
from ptq_cli.checkpoint.checkpoint import CONFIG, INDEX, MANIFEST, RECIPE
from ptq_cli.checkpoint.shards import ShardWriter, write_json
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.choose import on_threads
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.config import release_config
from ptq_cli.plan.plan import Plan, Unit
from ptq_cli.release import resume
from ptq_cli.release.assemble import manifest_of, portable_recipe, recipe_text
from ptq_cli.release.destination import Staging, clear
from ptq_cli.release.findings import Findings, WrittenLayer
from ptq_cli.release.hashes import Hasher, Records
from ptq_cli.release.journal import Journal
from ptq_cli.release.manifest import BiasGrid, Manifest, SourceRecord
from ptq_cli.release.reader import read_manifest
from ptq_cli.transforms.hadamard import add_rotations

if TYPE_CHECKING:
    from ptq_cli.calibration.run import Calibrator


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
    world: ProcessGroup
    releases_pages: bool

    def run(self, work: Staging, pool: ThreadPoolExecutor) -> Manifest | None:
        """Fills `work.new`, carrying on from whatever an earlier run left there. Only the leader gets the manifest."""
        plan, source, folder, world = self.plan, self.plan.source, work.new, self.world
        hasher = Hasher(pool, world, self.releases_pages)
        source_files = hasher.records(source.files)
        identify = self._identifier(source_files)
        journal = Journal(work.journal, identify, self.progress) if world.is_leader else None
        manifest = self._finished_manifest(folder, pool) if journal and journal.is_resumed else None
        if world.broadcast(manifest is not None):
            self.progress.warn("Resuming: an earlier run has written everything.")
            return manifest and _write_manifest(manifest, folder)
        if journal:
            clear(folder, but=list(folder.glob("*.safetensors")) if journal.is_resumed else [])
        findings, dropped = Findings(), world.broadcast(plan.equal_ties() if world.is_leader else {})
        writer = ShardWriter(
            folder,
            plan.slots(dropped),
            self.shard_bytes,
            mark=MANIFEST,
            creates=world.is_leader,
            releases_pages=self.releases_pages,
        )
        if journal:
            journal.keep_intact(writer)
        entries = world.broadcast(journal.entries if journal else [])
        journal = journal or Journal.of_worker(work.journal, world.rank, identify, entries)
        writer.checksums |= {name: crc for entry in entries for name, crc in entry["checksums"].items()}
        if journal.is_resumed:
            done = sum(len(entry["layers"]) for entry in entries)
            self.progress.warn(f"Resuming: an earlier run has written {done} of {len(plan.layers)} layers.")

        add_rotations(plan.rotations, source, findings)
        resume.restore((entry for entry in entries if "block" in entry), findings)
        if self.calibrator:
            with torch_threads(self.threads), np.errstate(all="ignore"):
                threaded = on_threads(self.backend, self.threads)
                self.calibrator.run(findings, writer, journal, threaded, self.activation_bytes, self.progress)
            self.calibrator = None  # and with it the model
        resume.restore((entry for entry in entries if "block" not in entry), findings)
        grids = self._write_tensors(findings, dropped, writer, journal, pool)
        if world.local_size < world.size:
            _check_shared_files(writer, world)

        if world.is_leader:
            # Only now, so that no runtime could load a half-written folder.
            copy_files(self.companions, source.folder, folder)
            write_json(folder / CONFIG, release_config(plan))
            if plan.budget:
                (folder / RECIPE).write_text(recipe_text(plan, findings), encoding="utf-8", newline="\n")
        syncing = [pool.submit(sync, path) for path in world.partition(writer.files, file_size)]
        written = hasher.all_records(folder)
        nbytes = sum(map(file_size, writer.files))
        document = manifest_of(plan, findings, dropped, grids, nbytes) if world.is_leader else None
        files = written()
        for job in syncing:
            job.result()  # a failed write is reported only once
        world.all_gather("synced")
        if document is None:
            return None
        origin = SourceRecord(name=source.name, files=source_files())
        return _write_manifest(Manifest(**document, source=origin, files=files), folder)

    def _finished_manifest(self, folder: Path, pool: ThreadPoolExecutor) -> Manifest | None:
        """That of a whole result which never got to its place, such as one that failed a gate, brought up to date."""
        try:
            manifest = read_manifest(folder / MANIFEST)
        except InputError:
            return None
        (folder / MANIFEST).unlink()
        hasher = Hasher(pool, SINGLE_PROCESS, self.releases_pages)
        if (files := hasher.all_records(folder)()) != manifest.files:
            return None
        own = [
            path for path in folder.iterdir() if path.name in (CONFIG, INDEX, RECIPE) or path.suffix == ".safetensors"
        ]
        clear(folder, but=own)
        copy_files(self.companions, self.plan.source.folder, folder)
        copies = hasher.records({path.as_posix(): folder / path for path in self.companions})()
        files = dict(sorted((copies | {path.name: files[path.name] for path in own}).items()))
        return manifest.model_copy(update={"recipe": portable_recipe(self.plan, manifest.calibration), "files": files})

    def _identifier(self, source_files: Records) -> Callable[[], dict[str, str]]:
        data = self.calibrator.describe(self.calibrator.dataset) if self.calibrator else None

        @cache
        def identify() -> dict[str, str]:
            with self.plan.source.unchanged():  # or the journal would file old work under the new hashes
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
        plan, world = self.plan, self.world

        def quantize(unit: Unit) -> list[WrittenLayer]:
            outcomes = quantize_unit(unit, findings, self.backend, writer)
            for layer in unit if self.releases_pages else ():
                layer.tensor.release_flat(0, layer.tensor.size)
            return outcomes

        of_layers = {name for layer in plan.layers for name in layer.slots()}
        for name in findings.scale_tensors.keys() - of_layers if world.is_leader else ():
            writer.write(name, findings.scale_tensors[name])
        kept = [plan.source.tensors[name] for name in plan.kept if name not in dropped]
        copies = {
            tensor.name: pool.submit(write_kept, tensor, plan.rounded_biases.get(tensor.name), findings, writer)
            for tensor in world.partition(kept, lambda tensor: tensor.nbytes)
        }
        units = [unit for unit in plan.units if any(layer.name not in findings.finished for layer in unit)]
        jobs = {pool.submit(quantize, unit): unit for unit in world.partition(units, _weights)}
        if jobs:
            self.progress.start("Quantizing", sum(map(_weights, jobs.values())))
        grids = {name: job.result() for name, job in copies.items()}
        own: dict[str, WrittenLayer] = {}
        for job in as_completed(jobs):
            own |= {outcome.name: outcome for outcome in job.result()}
            journal.add(resume.layers_entry(jobs[job], own, writer))
            self.progress.advance(_weights(jobs[job]))
        findings.finished |= world.merge_dicts(own)
        return world.merge_dicts(grids)


def _weights(unit: Unit) -> int:
    return sum(layer.tensor.size for layer in unit)


def _check_shared_files(writer: ShardWriter, world: ProcessGroup) -> None:
    """A network file system may lose one of two machines' writes to the same page."""
    for path in writer.files:
        sync(path)
    checksums = world.merge_dicts(writer.checksums)
    names = sorted(checksums)[world.rank :: world.size]
    if lost := [name for name in names if not writer.holds(name, checksums[name])]:
        raise MachineError(
            f"The file system has lost what was written to {listing(lost)}. The same command will redo it."
        )
    world.all_gather("checked")


def _write_manifest(manifest: Manifest, folder: Path) -> Manifest:
    partial = folder.with_name(f"{MANIFEST}.partial")
    partial.write_bytes(manifest.model_dump_json(indent=2).encode() + b"\n")
    partial.replace(folder / MANIFEST)
    return manifest
