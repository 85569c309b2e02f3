"""Writing a release as one GGUF file for llama.cpp."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import gguf
from gguf import GGMLQuantizationType as Type

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError, listing, require_fit
from ptq_cli.base.files import file_size, sha256
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import Checkpoint, manifest_beside
from ptq_cli.checkpoint.file_names import projector_beside
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.mixes import WIDE_MIXES
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import FAMILIES, fits_table
from ptq_cli.models.graph import is_in_block
from ptq_cli.release.assemble import write_manifest
from ptq_cli.release.config import plain_config
from ptq_cli.release.destination import clear
from ptq_cli.release.figures import figure
from ptq_cli.release.manifest import FileRecord, GgufRecord, KeptRecord, Manifest, QuantizedRecord
from ptq_cli.release.reader import Release
from ptq_cli.release.stored import StoredLayer
from ptq_cli.targets.gguf.carry import BLOCK, WHAT_WORKS, Drift, block_type
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, GgufLayout
from ptq_cli.targets.gguf.own_layout import own_layout
from ptq_cli.targets.gguf.usage import with_usage
from ptq_cli.targets.gguf.writer import Stored, write_gguf, write_projector

Embeddings = Literal["q8_0", "float"]


def export(
    release: Release, output: Path, progress: Progress, embeddings: Embeddings = "q8_0", name: str | None = None
) -> dict[str, Any]:
    """Writes the release's own codes as GGUF blocks. `embeddings` is the type of embeddings and a head in float."""
    if embeddings not in get_args(Embeddings):
        raise InputError(f"--to gguf takes --embeddings q8_0 or float, not {embeddings}.")
    layout, stored = _layout_of(release, name or release.manifest.source.name), _stored(release)
    types = _types(release, layout, stored)
    for tensor in (each for each in layout.tensors if each.name in (EMBEDDINGS, HEAD) and embeddings == "q8_0"):
        if types[tensor.name].name in WEIGHT_DTYPES and tensor.shape[1] % BLOCK == 0:
            types[tensor.name] = Type.Q8_0
    release.require_intact()
    inexact = _write(release, layout, types, output, None, progress)
    notes = layout.notes + _drift_notes(inexact)
    if release.quantizes_activations:
        notes.append("A GGUF file holds the weights only. llama.cpp quantizes activations in its own way.")
    for note in notes:
        progress.warn(note)
    return {
        "bytes": output.stat().st_size,
        "architecture": layout.architecture,
        "types": dict(Counter(kind.name for kind in types.values()).most_common()),
        "inexact_scales": {
            name: {"count": drift.inexact, "relative_error": figure(drift.relative_error)}
            for name, drift in inexact.items()
        },
        "notes": notes,
    }


def _write(
    release: Release,
    layout: GgufLayout,
    types: Mapping[str, Type],
    path: Path,
    shard_bytes: int | None,
    progress: Progress,
) -> dict[str, Drift]:
    """Writes the file or its shards, and any mmproj."""
    stored, records = _stored(release), release.manifest.stored
    moved = [name for name, each in records.items() if isinstance(each, QuantizedRecord) and each.storage.column_runs]
    if projector := layout.projector:
        dtypes, in_q8_0 = (
            {name: each.dtype for name, each in records.items()},
            release.manifest.recipe.get("quantize_vision"),
        )
        write_projector(projector_beside(path), projector, stored, dtypes, bool(in_q8_0), progress)
    return write_gguf(path, layout, stored, types, _label(release.manifest, stored), progress, moved, shard_bytes)


def write_with_manifest(
    release: Release, layout: GgufLayout, path: Path, shard_bytes: int | None, progress: Progress
) -> Manifest:
    """Writes a release that was planned for `layout`, and beside the file its manifest, which it returns."""
    stored, manifest = _stored(release), release.manifest
    path.parent.mkdir(exist_ok=True)
    clear(path.parent, but=[])
    _write(release, layout, _types(release, layout, stored), path, shard_bytes, progress)
    files = {
        each.name: FileRecord(sha256=sha256(each), bytes=file_size(each)) for each in sorted(path.parent.iterdir())
    }
    nbytes = sum(each.bytes for name, each in files.items() if name != projector_beside(path).name)
    sources = {each.name: list(dict.fromkeys(part.source for part in each.parts)) for each in layout.tensors}
    changes = {
        "layout": "gguf",
        "gguf": GgufRecord(architecture=layout.architecture, sources=sources),
        "files": files,
        "summary": manifest.summary.model_copy(update={"bytes": nbytes}),
    }
    manifest = manifest.model_copy(update=changes)
    write_manifest(manifest, manifest_beside(path))
    return manifest


def _layout_of(release: Release, title: str) -> GgufLayout:
    """The layout of the model that the manifest describes, if the release's config still agrees with that."""
    folder, records = release.checkpoint.folder, release.manifest.stored
    tensors = {name: StoredTensor(r.dtype, tuple(r.shape), name, folder, 0) for name, r in records.items()}
    model = replace(release.checkpoint, name=title, tensors=tensors, config=plain_config(release.checkpoint.config))
    layout = own_layout(
        model, [name for name, each in records.items() if isinstance(each, KeptRecord) and each.tied_to]
    )
    slots = {name: StoredTensor(each.dtype, each.shape, name, folder, 0) for name, each in release.slots.items()}
    _require_fit(replace(model, tensors=slots), layout)
    return with_usage(layout, model)


def _require_fit(model: Checkpoint, layout: GgufLayout) -> None:
    config = model.config or {}
    if config["model_type"] in FAMILIES and fits_table(config, model.tensors):
        return
    from ptq_cli.models.dry_load import dry_load

    try:
        report = dry_load(model, model.tensors, ModelCode())
    except InputError as error:
        raise InputError(f"Cannot use the config in {model.folder}: {error}.") from error
    problems = {
        "needs": report.missing,
        "has no place for": report.unexpected,
        "has other shapes for": report.misshapen,
    }
    require_fit(f"GGUF's {layout.architecture} architecture", model.folder, problems)


def _stored(release: Release) -> Stored:
    return {
        name: release.kept(name, record) if isinstance(record, KeptRecord) else release.layer(name, record)
        for name, record in release.manifest.stored.items()
    }


def _types(release: Release, layout: GgufLayout, stored: Stored) -> dict[str, Type]:
    layers = [each for name, each in stored.items() if isinstance(each, StoredLayer) and name in layout.layers]
    for layer in layers:
        if misfit := layer.misfits():
            raise InputError(f"{misfit[0]} Copy or quantize {release.checkpoint.folder} again.")
        if layer.shape[1] % BLOCK:
            raise InputError(
                f"{layer.name} has rows of {layer.shape[1]} weights, and GGUF's blocks need a multiple of {BLOCK}. "
                "Quantize again with --ignore for such layers."
            )
    quantized = {layer.name: kind for layer in layers if (kind := block_type(layer.layout))}
    if refused := [layer for layer in layers if layer.name not in quantized]:
        raise InputError(
            f"GGUF has no form for {listing(dict.fromkeys(each.scheme.label for each in refused))} "
            f"({listing((each.name for each in refused), 1)}). Quantize with {WHAT_WORKS}."
        )
    for layer in (each for each in layers if each.name in layout.moved):
        record, runs = release.manifest.stored[layer.name], layout.moved[layer.name]
        is_moved = isinstance(record, QuantizedRecord) and record.storage.column_runs == runs
        if not is_moved and layer.shape[1] // len(runs) % gguf.GGML_QUANT_SIZES[quantized[layer.name]][0]:
            raise InputError(
                f"GGUF has the columns of {layer.name} in another order. Quantize again with --target gguf."
            )
    dtypes = {name: each.dtype for name, each in release.manifest.stored.items()}
    for names in layout.sets_of_one_type():
        kinds = {quantized.get(name) or dtypes[name] for name in names}
        if len(kinds) > 1 or not (names[0] in quantized or kinds <= set(WEIGHT_DTYPES)):
            raise InputError(f"GGUF stores {listing(names)} as one tensor of one type, which they do not have.")
    return layout.types(quantized, dtypes)


def _label(manifest: Manifest, stored: Stored) -> str:
    """The name of the file's mix, or else of the type that most weights in its blocks have."""
    if manifest.budget and manifest.budget.mix:
        return WIDE_MIXES.get(manifest.budget.mix, manifest.budget.mix)
    layers = [each for each in stored.values() if isinstance(each, StoredLayer)]
    weights: Counter[str] = Counter()
    for layer in [each for each in layers if is_in_block(each.name)] or layers:
        if kind := block_type(layer.layout):
            weights[kind.name] += layer.shape[0] * layer.shape[1]
    return weights.most_common(1)[0][0]


def _drift_notes(inexact: Mapping[str, Drift]) -> list[str]:
    if not (worst := max(inexact, key=lambda name: inexact[name].relative_error, default=None)):
        return []
    return [
        f"fp16 cannot hold {sum(each.inexact for each in inexact.values()):,} scales or offsets exactly, in "
        f"{len(inexact)} layers. {worst} moved most, by {inexact[worst].relative_error:.1e} of its norm."
    ]
