"""Checking the files and tensors against the manifest."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, stays_inside
from ptq_cli.formats.layout import Slot
from ptq_cli.formats.schemes import Scheme
from ptq_cli.formats.static import KV_CACHE, static_slots
from ptq_cli.release.contents import Contents
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import Release
from ptq_cli.release.stored import StoredLayer

# Publishing changes these. A file that was added later matters only if a runtime would read it.
_EDITABLE = ("README.md", ".gitattributes")
_LOADED = ("*.safetensors", "*.index.json", "*model*.bin", "*config.json", "*.jinja", "*.py", "tokenizer.*")


def file_problems(folder: Path, manifest: Manifest, threads: int) -> Iterator[str]:
    def problem(name: str) -> str | None:
        record, path = manifest.files[name], folder / name
        if not stays_inside(name):
            return f"The manifest lists {name!r}, which is outside the folder."
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            return f"{name} is missing."
        if (size := path.stat().st_size) != record.bytes:
            return f"{name} has {size:,} bytes, and the manifest says {record.bytes:,}."
        return None if sha256(path) == record.sha256 else f"{name} does not match its SHA-256."

    with ThreadPoolExecutor(threads) as pool:
        yield from filter(None, pool.map(problem, (name for name in manifest.files if name not in _EDITABLE)))
    if ADAPTER_CONFIG in manifest.files:
        yield f"{ADAPTER_CONFIG} was copied from the source, whose adapter was not merged. Quantize the source again."
    for path in sorted(folder.iterdir()):
        if path.name not in manifest.files and any(fnmatch(path.name, pattern) for pattern in _LOADED):
            yield f"{path.name} is not in the manifest, and a runtime may read it."


def recorded_layers(release: Release, problems: list[str]) -> list[StoredLayer]:
    """The quantized layers that are stored as the manifest says. Any other tensor that is not adds to `problems`."""
    tensors, records = release.checkpoint.tensors, release.manifest.stored
    layers, expected = [], set()

    def expect(name: str, slot: Slot) -> None:
        expected.add(name)
        if (found := tensors.get(name)) is None:
            problems.append(f"{name} is in the manifest, but in no file.")
        elif (found.dtype, found.shape) != (slot.dtype, slot.shape):
            problems.append(
                f"{name} is {found.dtype} {list(found.shape)}, and the manifest says {slot.dtype} {list(slot.shape)}."
            )

    for name, record in records.items():
        if isinstance(record, KeptRecord):
            expect(record.tied_to or name, Slot(record.dtype, tuple(record.shape)))
            continue
        try:
            layer, before = release.layer(name, record), len(problems)
        except InputError as error:
            problems.append(str(error))
            continue
        for part, slot in layer.slots().items():
            expect(part, slot)
        problems += layer.misfits() if len(problems) == before else []
        layers += [layer] if len(problems) == before else []
    for name, cache in release.manifest.kv_cache.items():
        for kind in "kv":
            for part, slot in static_slots(f"{name}.{kind}", KV_CACHE, cache.scale_dtype).items():
                expect(part, slot)
    problems += [
        f"{name} is stored, but no entry of the manifest accounts for it." for name in tensors if name not in expected
    ]
    if not problems:
        problems += _summary_problems(release, layers)
    return layers


def _summary_problems(release: Release, layers: list[StoredLayer]) -> Iterator[str]:
    records = release.manifest.stored.values()
    kept = [
        Slot(record.dtype, tuple(record.shape)).size for record in records if not isinstance(record, QuantizedRecord)
    ]
    weights = sum(layer.shape[0] * layer.shape[1] for layer in layers)
    found = {
        "bytes": release.checkpoint.nbytes,
        "quantized_tensors": len(layers),
        "kept_tensors": len(kept),
        "quantized_weights": weights,
        "kept_weights": sum(kept),
        "bits_per_weight": figure(sum(layer.layout.bits for layer in layers) / max(weights, 1)),
    }
    for key, value in found.items():
        if (stated := getattr(release.manifest.summary, key)) != value:
            yield f"The manifest's summary has {key} {stated:,}, and the files give {value:,}."


def disagreements(layers: list[StoredLayer], contents: Contents) -> Iterator[str]:
    """A sentence for each layer whose scheme differs between the manifest and the config."""
    declared = {layer.name: layer.scheme for layer in contents.layers}
    for layer in layers:
        if (theirs := declared.get(layer.name)) and _declarable(theirs) != _declarable(layer.scheme):
            yield f"The config has {layer.name} as {theirs.label}, and the manifest as {layer.scheme.label}."


def _declarable(scheme: Scheme) -> object:
    """The parts of a scheme that a compressed-tensors config can state."""
    element = replace(scheme.element, narrow=False)
    return element, scheme.block, scheme.scale_format, scheme.zero_points, scheme.activations
