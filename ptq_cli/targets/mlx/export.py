"""Writing a release as a folder that mlx-lm loads."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ptq_cli.base.dtypes import narrow, widen
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.checkpoint import CONFIG, natural_order
from ptq_cli.checkpoint.shards import DEFAULT_SHARD_BYTES, ShardWriter, write_json
from ptq_cli.formats.layout import Slot
from ptq_cli.models.graph import REASONS, expert_place, module_of
from ptq_cli.release.manifest import KeptRecord, QuantizedRecord
from ptq_cli.release.reader import Release
from ptq_cli.targets.integers.matrix import Integers, embedding_bits, rounded_table
from ptq_cli.targets.mlx.config import SPLIT_BY_MLX, mlx_config, spelt_out
from ptq_cli.targets.mlx.families import FAMILIES, Family
from ptq_cli.targets.mlx.target import TARGET

_TOKEN_TABLES = ("embed_tokens", "embed_in", "word_embeddings", "tok_embeddings", "lm_head", "embed_out")
_EXPERT_LEAVES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_NEVER_RUN = re.compile(r"(^|\.)mtp\.|rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$")

_Form = tuple[int, int]
"""Bits, and the size of a group."""


def export(release: Release, output: Path, progress: Progress, embeddings: str = "int8") -> dict[str, Any]:
    """Writes the release's own codes in MLX's affine form, and rounds the embeddings and the head as asked."""
    table_bits = embedding_bits(embeddings, "mlx")
    checkpoint, manifest = release.checkpoint, release.manifest
    records = {name: each for name, each in manifest.stored.items() if _is_loaded(name, each)}
    # transformers unties a head that differs from the embeddings, where mlx-lm would drop it.
    if checkpoint.config and records.keys() & {"lm_head.weight", "embed_out.weight"}:
        checkpoint = replace(checkpoint, config=checkpoint.config | {"tie_word_embeddings": False})
    TARGET.require(checkpoint, release.layers, bool(manifest.kv_cache))
    config = mlx_config(spelt_out(checkpoint))
    family, forms = FAMILIES[config["model_type"]], _forms(release, table_bits)
    parts = _parts_by_name(_in_blocks(records, config), family)
    slots = {name: _slots(name, records[own[0]], forms.get(own[0]), own) for name, own in parts.items()}
    converted = {
        name: narrow(np.ascontiguousarray(convert(widen(release.weight(name)))), records[name].dtype)
        for ending, convert in family.converts.items()
        for name in parts
        if re.search(ending, name)
    }
    slots |= {name: {name: Slot(records[name].dtype, values.shape)} for name, values in converted.items()}
    release.require_intact()
    writer = ShardWriter(output, slots.values(), DEFAULT_SHARD_BYTES)
    progress.start("Exporting", sum(map(len, parts.values())))
    for name, own in parts.items():
        found = zip(*(_tensors(release, each, forms.get(each)) for each in own), strict=True)
        for key, values in zip(slots[name], found, strict=True):
            writer.write(key, converted.get(key, values[0]) if own == [name] else np.stack(values))
        progress.advance(len(own))
    named = {name: forms[own[0]] for name, own in parts.items() if own[0] in forms}
    write_json(output / CONFIG, config | {"quantization": _section(named)})
    return {"bytes": sum(file.stat().st_size for file in writer.files)}


def _is_loaded(name: str, record: QuantizedRecord | KeptRecord) -> bool:
    """mlx-lm stops at a tensor that its model has no place for."""
    is_idle = isinstance(record, KeptRecord) and (record.tied_to or record.reason == REASONS["unused"])
    return not (is_idle or _NEVER_RUN.search(name))


def _in_blocks(names: Iterable[str], config: dict[str, Any]) -> list[str]:
    """The names, less those of draft layers, which are numbered on from the model's own."""
    numbers = {name: int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", name)) else 0 for name in names}
    return [name for name, number in numbers.items() if number < config.get("num_hidden_layers", math.inf)]


def _forms(release: Release, table_bits: int | None) -> dict[str, _Form]:
    forms = {
        layer.name: (
            next(bits for bits in TARGET.widths if bits >= layer.scheme.element.bits),
            TARGET.stored_group(layer) or 0,
        )
        for layer in release.layers
        if not layer.name.endswith(SPLIT_BY_MLX)
    }
    for name, record in release.manifest.stored.items():
        is_table = isinstance(record, KeptRecord) and record.reason in (REASONS["embedding"], REASONS["head"])
        if table_bits and is_table and name.endswith(tuple(f"{each}.weight" for each in _TOKEN_TABLES)):
            sizes = [size for size in TARGET.group_sizes[1:] if record.shape[1] % size == 0]
            forms |= {name: (table_bits, sizes[0])} if sizes else {}
    return forms


def _parts_by_name(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """The source's tensors, by their names in mlx-lm, which stacks each projection of a layer's experts."""
    parts: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_order):
        place = expert_place(name)
        stack = (
            place and f"{place.layer.removesuffix('experts')}switch_mlp.{_EXPERT_LEAVES.get(place.leaf, place.leaf)}"
        )
        for ours, theirs in family.renames.items():
            stack = stack and stack.replace(ours, theirs)
        parts.setdefault(f"{stack}.weight" if stack else name, []).append(name)
    return parts


def _slots(name: str, record: QuantizedRecord | KeptRecord, form: _Form | None, parts: list[str]) -> dict[str, Slot]:
    experts = () if parts == [name] else (len(parts),)
    if form is None:
        return {name: Slot(record.dtype, (*experts, *record.shape))}
    (rows, columns), (bits, group), module = record.shape, form, module_of(name)
    scales = Slot(record.storage.scale_dtype if record.quantized else record.dtype, (*experts, rows, columns // group))
    codes = Slot("U32", (*experts, rows, columns * bits // 32))
    return {name: codes, f"{module}.scales": scales, f"{module}.biases": scales}


def _tensors(release: Release, name: str, form: _Form | None) -> list[np.ndarray]:
    """In the order of `_slots`. MLX's weight is code * scale + bias."""
    if form is None:
        return [release.weight(name)]
    dtype: str
    if isinstance(record := release.manifest.stored[name], QuantizedRecord):
        matrix, dtype = Integers.of(release.quantized(name, record), TARGET.widths, form[1]), record.storage.scale_dtype
    else:
        matrix, dtype = rounded_table(release.weight(name), *form, record.dtype), record.dtype
    floats = (
        narrow(np.ascontiguousarray(each), dtype) for each in (matrix.scales, -matrix.zero_points * matrix.scales)
    )
    return [matrix.packed().view(np.uint32), *floats]


def _section(forms: dict[str, _Form]) -> dict[str, Any]:
    def keys(form: _Form) -> dict[str, int]:
        return {"bits": form[0], "group_size": form[1]}

    [(usual, _)] = Counter(forms.values()).most_common(1)
    return keys(usual) | {"mode": "affine"} | {module_of(n): keys(form) for n, form in forms.items() if form != usual}
