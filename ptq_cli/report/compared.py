"""A release or a GGUF file, as `ptq diff` sees one."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.release.manifest import KeptRecord, Manifest
from ptq_cli.release.reader import open_release
from ptq_cli.report.foreign import intact_scales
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
    layers = {layer.name: layer for layer in release.layers}

    def stored(name: str) -> list[StoredTensor | None]:
        record = records[name]
        parts = [record.tied_to or name] if isinstance(record, KeptRecord) else list(layers[name].slots())
        return list(map(release.checkpoint.tensors.get, parts))

    files = {name: record.sha256 for name, record in manifest.files.items()}
    tensors = {name: side_of(record.model_dump(mode="json")) for name, record in records.items()}
    return Compared(
        sections_of(manifest),
        files,
        release.checkpoint.nbytes,
        tensors,
        stored,
        lambda name: intact_scales(layers[name]).values,
    )


def sections_of(manifest: Manifest | None) -> Document:
    return dict.fromkeys(SECTIONS) | (manifest.model_dump(mode="json", include={*SECTIONS}) if manifest else {})


def side_of(record: Document) -> Document:
    if not record["quantized"]:
        return {"scheme": record.get("narrowed_to") or record["dtype"], "shape": record["shape"], "sqnr_db": None}
    return {"scheme": scheme_label(record), **{key: record[key] for key in _KEYS if key in record}}
