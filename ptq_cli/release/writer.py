"""The one place where results become files: it writes them, journals them, and ends with the manifest."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.base.errors import InputError, MachineError, listing
from ptq_cli.base.files import file_size, sync
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import CONFIG, INDEX, MANIFEST, RECIPE
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.shards import ShardWriter, write_json
from ptq_cli.checkpoint.stamps import Stamp
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.plan.plan import Plan
from ptq_cli.release import resume
from ptq_cli.release.assemble import manifest_of, portable_recipe, recipe_text, write_manifest
from ptq_cli.release.config import release_config
from ptq_cli.release.destination import Staging, clear
from ptq_cli.release.hashes import Hasher
from ptq_cli.release.journal import Entry, Journal
from ptq_cli.release.manifest import DistillationRecord, KeptRecord, Manifest, SourceRecord
from ptq_cli.release.reader import read_manifest
from ptq_cli.release.records import WrittenLayer, kept_record
from ptq_cli.release.results import (
    Calibrated,
    Distilled,
    KeptTensor,
    QuantizedLayer,
    QuantizedUnit,
    Result,
    SolvedBlock,
)
from ptq_cli.release.shipment import Shipment
from ptq_cli.release.tensors import write_kept, write_layer
from ptq_cli.release.trailing import TrailingHashes

_SHARDS = "model[.-]*safetensors"


class ReleaseWriter:
    """Fills a staging folder. Call `start`, then `add` for each result, then `finish`; every worker does the same."""

    def __init__(
        self,
        plan: Plan,
        staging: Staging,
        shard_bytes: int,
        shipment: Shipment,
        identify: Callable[[object], dict[str, str]],
        hasher: Hasher,
        at_once: int,
        progress: Progress,
    ) -> None:
        """`identify` turns the source's hashes into a digest of each input. `at_once` writes run on the pool."""
        self._plan, self._staging, self._shard_bytes, self._shipment = plan, staging, shard_bytes, shipment
        self._hasher, self._world, self._at_once, self._progress = hasher, hasher.world, at_once, progress
        source = plan.source
        # Hashes that come last cannot open the journal. It then has the files' stamps, for any later run too.
        stamps = {name: str(Stamp.of(path).state) for name, path in source.files.items()}
        earlier = Journal.identity_in(staging.journal)
        is_by_stamps = (
            earlier.get("the source") == identify([source.name, stamps])["the source"] if earlier else hasher.trails
        )
        self._trailing = (
            TrailingHashes(source.files, source.tensors.values()) if hasher.trails and is_by_stamps else None
        )
        self._hashed_first = hasher.records({} if self._trailing else source.files)
        self._source_files = self._trailing.records if self._trailing else self._hashed_first
        self._unjournaled: list[Entry] = []
        self._identify = cache(lambda: identify([source.name, stamps if is_by_stamps else self._source_hashes()]))
        self._pending: dict[Future[Any], Callable[[Any], None]] = {}
        self._block_written: Future[None] | None = None
        self._kept: dict[str, KeptRecord] = {}
        self._calibrated: Calibrated | None = None
        self._distillation: DistillationRecord | None = None
        self.written: dict[str, WrittenLayer] = {}
        self.resumed_blocks: list[SolvedBlock] = []

    def _source_hashes(self) -> dict[str, str]:
        return {name: each.sha256 for name, each in self._source_files().items()}

    def start(self) -> bool:
        """Takes over what an earlier run with the same inputs has left. False if nothing remains to be added."""
        plan, world, folder = self._plan, self._world, self._staging.new
        journal = Journal(self._staging.journal, self._identify, self._progress) if world.is_leader else None
        self._reused = self._earlier_manifest() if journal and journal.is_resumed else None
        self._is_complete = world.broadcast(self._reused is not None)
        if self._is_complete:
            self._progress.warn("Resuming: an earlier run has written everything.")
            return False
        if journal:
            clear(folder, but=list(folder.glob(_SHARDS)) if journal.is_resumed else [])
        self.tied = world.broadcast(plan.equal_ties() if world.is_leader else {})
        options = {"creates": world.is_leader, "releases_pages": self._hasher.releases_pages and not self._trailing}
        self.shards = ShardWriter(folder, plan.slots(self.tied), self._shard_bytes, MANIFEST, **options)
        entries = world.broadcast(journal.keep_intact(self.shards) if journal else [])
        self._journal = journal or Journal(Path(f"{self._staging.journal}-{world.rank}"), self._identify, Progress())
        for entry in entries:
            self.shards.checksums |= entry["checksums"]
            self.written |= resume.layers_in(entry)
            self.resumed_blocks += [resume.block_in(entry)] if "block" in entry else []
        for name in self.written if self._trailing else ():
            self._passed(plan.source.tensors[name])
        if self._journal.is_resumed:
            count = f"{len(self.written)} of {len(plan.layers)}"
            self._progress.warn(f"Resuming: an earlier run has written {count} layers.")
        return True

    def add(self, result: Result) -> None:
        """Writes and journals a result, on the pool unless workers have to exchange its records."""
        pool = self._hasher.pool
        match result:
            case SolvedBlock() if self._world.size == 1:
                self._await_block()
                self._block_written = pool.submit(self._add_block, result)
            case SolvedBlock():
                self._add_block(result)
            case Calibrated():
                self._await_block()
                self._calibrated = result
                for name, values in result.kv_scales.items() if self._world.is_leader else ():
                    self.shards.write(name, values)
            case Distilled():
                # Not journaled: the new scales no longer match their entries, so a kill from here on costs only time.
                self._distillation = result.record
                self._add_together(result.own_layers)
            case KeptTensor():
                self._pending[pool.submit(self._write_kept, result)] = self._kept.update
            case tuple():  # a QuantizedUnit
                self._pending[pool.submit(self._write_unit, result)] = self._journal_unit
        self._await_writes(leaving=self._at_once)

    def read(self, name: str) -> np.ndarray:
        """A tensor of any block that has been added. Any thread may call it."""
        self._await_block()
        return self.shards.read(name)

    def all_written(self) -> dict[str, WrittenLayer]:
        """Waits until every worker's layers so far are in the files, and returns them all."""
        self._await_writes(leaving=0)
        self.written = self._world.merge_dicts(self.written)
        self.shards.checksums = self._world.merge_dicts(self.shards.checksums)
        return self.written

    def finish(self) -> Manifest | None:
        """Waits for all writes, and adds the other files and last the manifest. Only the leader gets that back."""
        manifest = self._reused if self._is_complete else self._new_manifest()
        if manifest:
            write_manifest(manifest, self._staging.new / MANIFEST)
        return manifest

    def _add_block(self, block: SolvedBlock) -> None:
        written, checksums = self._add_together(block.own_layers)
        if self._world.is_leader:
            self._journal.add(resume.entry_of(written, checksums, block))

    def _await_block(self) -> None:
        if self._block_written:
            self._block_written.result()

    def _add_together(self, own_layers: Iterable[QuantizedLayer]) -> tuple[dict[str, WrittenLayer], dict[str, int]]:
        """Writes this worker's layers. Returns the records and checksums of all workers'."""
        own = {each.layer.name: write_layer(each, self.shards) for each in own_layers}
        written = self._world.merge_dicts(own)
        checksums = self._world.merge_dicts(self._checksums(own))
        self.written |= written
        self.shards.checksums |= checksums
        return written, checksums

    def _write_unit(self, unit: QuantizedUnit) -> dict[str, WrittenLayer]:
        written = {each.layer.name: write_layer(each, self.shards) for each in unit}
        for each in unit:
            self._passed(each.layer.tensor)
        return written

    def _passed(self, tensor: StoredTensor) -> None:
        if self._trailing:
            self._trailing.passed(tensor)
        elif self._hasher.releases_pages:
            tensor.release_flat(0, tensor.size)

    def _journal_unit(self, written: dict[str, WrittenLayer]) -> None:
        self.written |= written
        self._unjournaled.append(resume.entry_of(written, self._checksums(written)))
        # The journal starts with the source's hashes, and waiting for those would leave the other threads idle.
        while self._unjournaled and (self._hashed_first.are_ready or len(self.written) == len(self._plan.by_name)):
            self._journal.add(self._unjournaled.pop(0))
        self._progress.advance(sum(self._plan.by_name[name].tensor.size for name in written))

    def _write_kept(self, kept: KeptTensor) -> dict[str, KeptRecord]:
        name, tied_to = kept.name, self.tied.get(kept.name)
        dtype = self._plan.kept_slot(name).dtype
        grid = None if tied_to else write_kept(kept, dtype, self._plan.rounded_biases.get(name), self.shards)
        if self._trailing:
            self._trailing.passed(kept.source.tensors[name])
        return {name: kept_record(self._plan, name, tied_to, grid, name in kept.source.edits)}

    def _checksums(self, layers: dict[str, WrittenLayer]) -> dict[str, int]:
        return {slot: self.shards.checksums[slot] for name in layers for slot in self._plan.by_name[name].slots()}

    def _await_writes(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            for done in wait(self._pending, return_when=FIRST_COMPLETED).done:
                self._pending.pop(done)(done.result())

    def _new_manifest(self) -> Manifest | None:
        plan, world, folder, files = self._plan, self._world, self._staging.new, self.shards.files
        written, kept = self.all_written(), world.merge_dicts(self._kept)
        if world.local_size < world.size:
            self._check_shared_files()
        syncing = [self._hasher.pool.submit(sync, path) for path in world.partition(files, file_size)]
        weights = self._hasher.records({path.name: path for path in files})
        if world.is_leader:
            # Only now, so that no runtime could load a half-written folder.
            self._shipment.copy_to(folder)
            write_json(folder / CONFIG, release_config(plan))
            if plan.budget:
                text = recipe_text(plan, self._calibrated.record if self._calibrated else None)
                (folder / RECIPE).write_text(text, encoding="utf-8", newline="\n")
        others = self._hasher.all_records(folder, but=files)
        nbytes = sum(map(file_size, files))
        document = (
            manifest_of(plan, written, kept, self._calibrated, self._distillation, nbytes) if world.is_leader else None
        )
        records = dict(sorted((weights() | others()).items()))
        for job in syncing:
            job.result()  # a failed write is reported only once
        world.all_gather("synced")
        if document is None:
            return None
        source = SourceRecord(name=plan.source.name, files=self._source_files())
        return Manifest(**document, source=source, files=records)

    def _check_shared_files(self) -> None:
        """Reads all tensors back, since a network file system may lose one of two machines' writes to a page."""
        for path in self.shards.files:
            sync(path)
        checksums = self.shards.checksums
        names = sorted(checksums)[self._world.rank :: self._world.size]
        if lost := [name for name in names if not self.shards.holds(name, checksums[name])]:
            raise MachineError(
                f"The file system has lost what was written to {listing(lost)}. The same command will redo it."
            )
        self._world.all_gather("checked")

    def _earlier_manifest(self) -> Manifest | None:
        """The updated manifest of a finished run that was never published, as after a failed gate, or else None."""
        folder, hasher = self._staging.new, replace(self._hasher, world=SINGLE_PROCESS)
        try:
            manifest = read_manifest(folder / MANIFEST)
        except InputError:
            return None
        (folder / MANIFEST).unlink()
        if (files := hasher.all_records(folder)()) != manifest.files:
            return None
        own = [*(folder / name for name in (CONFIG, INDEX, RECIPE) if name in files), *folder.glob(_SHARDS)]
        clear(folder, but=own)
        self._shipment.copy_to(folder)
        copies = hasher.records({name: folder / name for name in self._shipment.origins})()
        files = dict(sorted((copies | {path.name: files[path.name] for path in own}).items()))
        return manifest.model_copy(update={"recipe": portable_recipe(self._plan, manifest.calibration), "files": files})
