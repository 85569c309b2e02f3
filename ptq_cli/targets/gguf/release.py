"""A GGUF file, ptq's or another tool's, with the manifest that may lie beside it."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.checkpoint import manifest_beside
from ptq_cli.checkpoint.file_names import projector_beside
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.quantized import products_of, row_slices
from ptq_cli.formats.rows import SLICE
from ptq_cli.release.manifest import KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import read_manifest
from ptq_cli.targets.gguf.reader import GgufFile, GgufTensor, read_gguf

_PEAK_GROUP = 32


@dataclass(frozen=True)
class GgufRelease:
    file: GgufFile
    manifest: Manifest | None

    def mismatch(self, hashes: bool = True) -> str | None:
        """A sentence if the manifest is not this file's. A renamed pair still matches."""
        if self.manifest is None:
            return None
        beside, by_name = manifest_beside(self.file.path).name, self.manifest.files
        records = [each for name, each in by_name.items() if name not in self._projectors]
        is_alike = self.manifest.gguf is not None and self.manifest.gguf.sources.keys() == self.file.tensors.keys()
        if not is_alike or len(records) != len(self.file.shards):
            return f"{self.file.path} does not match the SHA-256 in {beside}."
        # A model runs on text without its mmproj, so only one that is there is checked.
        projectors = [(projector_beside(self.file.path), by_name[name]) for name in self._projectors]
        for path, record in (*zip(self.file.shards, records, strict=True), *projectors):
            if path.exists() and (path.stat().st_size != record.bytes or (hashes and sha256(path) != record.sha256)):
                return f"{path} does not match the SHA-256 in {beside}."
        return None

    @property
    def _projectors(self) -> list[str]:
        names = list(self.manifest.files) if self.manifest else []
        return [name for name in names if any(projector_beside(Path(other)).name == name for other in names)]

    def require_intact(self, hashes: bool = True) -> None:
        if mismatch := self.mismatch(hashes):
            raise InputError(f"{mismatch} Copy it again, or remove the manifest if you have edited the file.")

    def records_in(self, name: str) -> list[QuantizedRecord | KeptRecord]:
        """The manifest's entries for what a tensor of the file holds, if there is a manifest."""
        if self.manifest is None or self.manifest.gguf is None:
            return []
        return [self.manifest.stored[each] for each in self.manifest.gguf.sources[name] if each in self.manifest.stored]

    def worst_record(self, name: str) -> QuantizedRecord | None:
        records = (each for each in self.records_in(name) if isinstance(each, QuantizedRecord))
        return min(records, key=lambda each: each.sqnr_db, default=None)


def open_gguf(path: str | os.PathLike[str]) -> GgufRelease:
    file = read_gguf(Path(path).expanduser())
    beside = manifest_beside(file.path)
    return GgufRelease(file, read_manifest(beside) if os.path.lexists(beside) else None)


def slices_of(tensor: GgufTensor) -> list[slice]:
    return list(row_slices((tensor.data.shape[0], tensor.shape[-1]), SLICE))


@np.errstate(all="ignore")
def scales_in(tensor: GgufTensor) -> np.ndarray:
    """A quantized tensor's scales, as [rows, groups]. For a type that ptq does not write, the peaks of 32 weights."""
    if kind := BLOCK_TYPES.get(tensor.type.name):
        parts = [products_of(kind.terms_in(tensor.data.read(rows)))[0] for rows in slices_of(tensor)]
    else:
        values = (np.abs(tensor.values(rows)) for rows in slices_of(tensor))
        parts = [each.reshape(len(each), -1, _PEAK_GROUP).max(axis=2) for each in values]
    if not np.isfinite(scales := np.concatenate(parts)).all():
        raise InputError(f"The scales of {tensor.name} hold NaN or Inf. `ptq verify` lists all that is wrong.")
    return scales
