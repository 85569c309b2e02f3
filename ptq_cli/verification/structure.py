"""Reading as much of a release as can be read, and checking that its files, manifest and config agree."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.base.files import sha256
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, MANIFEST, RECIPE, Checkpoint, open_checkpoint, stays_inside
from ptq_cli.checkpoint.companions import is_reserved, runtime_files
from ptq_cli.checkpoint.header import StoredTensor, read_metadata
from ptq_cli.formats.layout import Slot
from ptq_cli.formats.schemes import Scheme
from ptq_cli.formats.static import KV_CACHE, static_slots
from ptq_cli.models.graph import REASONS
from ptq_cli.plan.rules import PTQ_LAYOUT
from ptq_cli.release.contents import Contents, read_contents
from ptq_cli.release.declared import Declared
from ptq_cli.release.manifest import KeptRecord, Manifest
from ptq_cli.release.reader import NewerFormatError, Release, read_manifest
from ptq_cli.release.records import totals
from ptq_cli.release.stored import StoredLayer
from ptq_cli.verification.result import Check, judged, skipped
from ptq_cli.verification.values import fused_problems, value_problems

# Publishing changes these. A file that was added or deleted later matters only if a runtime would read it.
_EDITABLE = ("README.md", ".gitattributes")
_LOADED = ("*.safetensors", "*.index.json", "*model*.bin", "*config.json", "*.jinja", "*.py", "tokenizer.*")


@dataclass
class ParsedRelease:
    """As much of a release as could be read."""

    checkpoint: Checkpoint | None = None
    manifest: Manifest | None = None
    declared: Declared | None = None
    contents: Contents | None = None
    layers: list[StoredLayer] = field(default_factory=list)
    kept: dict[str, StoredTensor] = field(default_factory=dict)
    is_readable: bool = False


def structure_checks(folder: Path, found: ParsedRelease, threads: int) -> Iterator[Check]:
    """Yields the checks that need only the folder, and fills `found` with what they could read."""
    unreadable, lost = [], []
    try:
        found.checkpoint = open_checkpoint(folder)
    except InputError as error:
        unreadable.append(str(error))
    try:
        if os.path.lexists(folder / MANIFEST):
            found.manifest = read_manifest(folder / MANIFEST)
        elif found.checkpoint and read_metadata(found.checkpoint.weight_files[0]).get("manifest") == MANIFEST:
            lost.append(f"ptq wrote these weights, but their {MANIFEST} is missing.")
    except NewerFormatError:
        raise
    except InputError as error:
        lost.append(str(error))
    checkpoint, manifest = found.checkpoint, found.manifest
    if manifest or lost:
        mismatches = _file_problems(folder, manifest, threads) if manifest else lost
        yield judged("hashes", mismatches, "The files match the manifest.")
    else:
        yield skipped("hashes", "There is no ptq manifest.")
    yield judged("files", unreadable, "The config, the headers and any index are readable and agree.")
    if checkpoint is None:
        yield from (skipped(name) for name in ("tensors", "config", "values", "fused"))
        return

    unaccounted: list[str] = []
    if manifest:
        found.layers = _recorded_layers(Release(checkpoint, manifest), unaccounted)
        homes = {name: r.tied_to or name for name, r in manifest.stored.items() if isinstance(r, KeptRecord)}
        found.kept = {name: checkpoint.tensors[home] for name, home in homes.items() if home in checkpoint.tensors}
        yield judged("tensors", unaccounted, f"All {len(manifest.tensors)} tensors of the source are accounted for.")
    else:
        yield skipped("tensors", "Without a manifest, only --against can tell whether a tensor is missing.")
    misdeclared = _config_problems(checkpoint, found)
    yield judged("config", misdeclared, "The config and the tensors agree, both ways.")
    found.is_readable = not (unaccounted if manifest else misdeclared)
    problems = value_problems(checkpoint, found.layers, manifest)
    yield judged("values", problems, "All scales and floats are finite.")
    yield judged("fused", fused_problems(found.layers, manifest is not None), "Fused layers share their scales.")


def _config_problems(checkpoint: Checkpoint, found: ParsedRelease) -> list[str]:
    manifest = found.manifest
    if manifest and manifest.layout == "ptq":
        is_guarded = (checkpoint.config or {}).get("quantization_config") == PTQ_LAYOUT
        return [] if is_guarded else ["The config no longer keeps transformers from misreading ptq's own layout."]
    try:
        found.declared = Declared.of(checkpoint.config)
    except InputError as error:
        return [str(error)]
    reasons = {name: r.reason for name, r in manifest.stored.items() if isinstance(r, KeptRecord)} if manifest else {}
    embeddings = frozenset(name for name, reason in reasons.items() if reason == REASONS["embedding"])
    found.contents = contents = read_contents(checkpoint, found.declared, embeddings)
    if manifest:
        return contents.problems + list(_disagreements(found.layers, contents))
    found.layers, found.kept = contents.layers, contents.kept
    return contents.problems or ([] if contents.layers else ["No layer is quantized."])


def _file_problems(folder: Path, manifest: Manifest, threads: int) -> Iterator[str]:
    read = runtime_files(folder, missing=manifest.files)

    def problem(name: str) -> str | None:
        record, path = manifest.files[name], folder / name
        if not stays_inside(name):
            return f"The manifest lists {name!r}, which is outside the folder."
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            is_needed = name in read or (is_reserved(name) and name != RECIPE)
            return f"{name} is missing." if is_needed else None
        if (size := path.stat().st_size) != record.bytes:
            return f"{name} has {size:,} bytes, and the manifest says {record.bytes:,}."
        return None if sha256(path) == record.sha256 else f"{name} does not match its SHA-256."

    with ThreadPoolExecutor(threads) as pool:
        yield from filter(None, pool.map(problem, (name for name in manifest.files if name not in _EDITABLE)))
    if ADAPTER_CONFIG in manifest.files:
        yield f"{ADAPTER_CONFIG} was copied from the source, whose adapter was not merged. Quantize the source again."
    added = read | {path.name for path in folder.iterdir() if any(fnmatch(path.name, each) for each in _LOADED)}
    for name in sorted(added - manifest.files.keys()):
        yield f"{name} is not in the manifest, and a runtime may read it."


def _recorded_layers(release: Release, problems: list[str]) -> list[StoredLayer]:
    """Returns the quantized layers that are stored as the manifest says. Each mismatch is added to `problems`."""
    tensors, records = release.checkpoint.tensors, release.manifest.stored
    layers, expected = [], set()

    def expect(name: str, slot: Slot) -> None:
        expected.add(name)
        if (found := tensors.get(name)) is None:
            problems.append(f"{name} is in the manifest, but in no file.")
        elif (found.dtype, found.shape) != (slot.dtype, slot.shape):
            stated = f"{slot.dtype} {list(slot.shape)}"
            problems.append(f"{name} is {found.dtype} {list(found.shape)}, and the manifest says {stated}.")

    for name, record in records.items():
        if isinstance(record, KeptRecord):
            expect(record.tied_to or name, record.slot)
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
    surplus = (name for name in tensors if name not in expected)
    problems += [f"{name} is stored, but no entry of the manifest accounts for it." for name in surplus]
    if not problems:
        problems += _summary_problems(release, layers)
    return layers


def _summary_problems(release: Release, layers: list[StoredLayer]) -> Iterator[str]:
    records = release.manifest.stored.values()
    kept = [record.slot for record in records if isinstance(record, KeptRecord)]
    for key, value in totals(layers, kept, release.checkpoint.nbytes).items():
        if (stated := getattr(release.manifest.summary, key)) != value:
            yield f"The manifest's summary has {key} {stated:,}, and the files give {value:,}."


def _disagreements(layers: list[StoredLayer], contents: Contents) -> Iterator[str]:
    """A sentence for each layer whose scheme differs between the manifest and the config."""
    declared = {layer.name: layer.scheme for layer in contents.layers}
    for layer in layers:
        if (theirs := declared.get(layer.name)) and _declarable(theirs) != _declarable(layer.scheme):
            yield f"The config has {layer.name} as {theirs.label}, and the manifest as {layer.scheme.label}."


def _declarable(scheme: Scheme) -> object:
    """The parts of a scheme that a compressed-tensors config can state."""
    element = replace(scheme.element, narrow=False)
    return element, scheme.block, scheme.scale_format, scheme.zero_points, scheme.activations
