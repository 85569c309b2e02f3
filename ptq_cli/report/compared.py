"""A release or a GGUF file, as `ptq diff` sees one."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.release.manifest import KeptRecord, Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.report.formats import Document, scheme_label

SECTIONS = ("recipe", "source", "calibration", "summary", "quality")
_KEYS = ("shape", "bits_per_weight", "sqnr_db", "scale_min", "scale_median", "scale_max", "fallback")


@dataclass(frozen=True)
class Compared:
    sections: Document
    files: dict[str, str]
    """The SHA-256 of each."""
    nbytes: int
    tensors: dict[str, Document]
    stored: Callable[[str], list[StoredTensor | None]]
    scales: Callable[[str], np.ndarray]
    """Of a quantized tensor."""


def compared_release(path: str | os.PathLike[str]) -> Compared:
    release = open_release(path)
    release.require_intact()
    manifest, records = release.manifest, release.manifest.stored
    layers = {name: release.layer(name, each) for name, each in records.items() if not isinstance(each, KeptRecord)}

    def stored(name: str) -> list[StoredTensor | None]:
        record = records[name]
        parts = [record.tied_to or name] if isinstance(record, KeptRecord) else list(layers[name].slots())
        return list(map(release.checkpoint.tensors.get, parts))

    def scales(name: str) -> np.ndarray:
        record = records[name]
        assert not isinstance(record, KeptRecord)
        return np.asarray(release.scales(name, record).values)

    files = {name: record.sha256 for name, record in manifest.files.items()}
    tensors = {name: _side(record.model_dump(mode="json")) for name, record in records.items()}
    return Compared(_sections(manifest), files, release.checkpoint.nbytes, tensors, stored, scales)


def compared_gguf(path: str | os.PathLike[str]) -> Compared:
    from ptq_cli.targets.gguf.inspection import GgufInspector
    from ptq_cli.targets.gguf.release import open_gguf, scales_in

    release = open_gguf(path)
    release.require_intact()
    file, inspector = release.file, GgufInspector(release)
    sections = _sections(release.manifest) | {"summary": inspector.summary, "metadata": inspector.metadata}
    tensors = {name: _side(inspector.record(name)) for name in file.tensors}
    return Compared(
        sections,
        {"the GGUF file": sha256(file.path)},
        file.nbytes,
        tensors,
        lambda name: [file.tensors[name].data],
        lambda name: scales_in(file.tensors[name]),
    )


def _sections(manifest: Manifest | None) -> Document:
    return dict.fromkeys(SECTIONS) | (manifest.model_dump(mode="json", include={*SECTIONS}) if manifest else {})


def _side(record: Document) -> Document:
    if not record["quantized"]:
        return {"scheme": record.get("narrowed_to") or record["dtype"], "shape": record["shape"], "sqnr_db": None}
    return {"scheme": scheme_label(record), **{key: record[key] for key in _KEYS if key in record}}
