"""The manifest of a finished run, from its plan and what was written."""

import json
import statistics
from pathlib import Path
from typing import Any

import yaml

from ptq_cli.base.errors import listing
from ptq_cli.base.files import file_size, replace_file, sha256
from ptq_cli.base.version import __version__
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Plan
from ptq_cli.release import records
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.manifest import (
    FORMAT_VERSION,
    CalibrationRecord,
    DistillationRecord,
    FileRecord,
    KeptRecord,
    Manifest,
    QuantizedRecord,
    TransformRecord,
)
from ptq_cli.release.records import WrittenLayer
from ptq_cli.release.results import Calibrated

_POOR_DB = 6.0
_POSITIONS_PER_COLUMN = 4


def manifest_of(
    plan: Plan,
    written: dict[str, WrittenLayer],
    kept: dict[str, KeptRecord],
    calibrated: Calibrated | None,
    distillation: DistillationRecord | None,
    nbytes: int,
) -> dict[str, Any]:
    """The manifest's keys except `source` and `files`, whose hashes are still being computed."""
    layers = [written[layer.name] for layer in plan.layers]
    quantized = {name: written[name].record for name in plan.by_name}
    sqnr = figure(sqnr_db(sum(each.signal for each in layers), sum(each.noise for each in layers)))
    calibration, tokens = calibrated.record if calibrated else None, _expert_tokens(quantized)
    rotations = [
        TransformRecord(kind="hadamard", space=each.space, layers=[name for name, _, _ in each.places])
        for each in plan.rotations
    ]
    notes = [*calibrated.notes, *_thin_data_notes(plan, quantized)] if calibrated else []
    if distillation and distillation.stopped:
        notes.append(f"Distillation stopped at step {distillation.steps}, and kept its best. {distillation.stopped}.")
    return {
        "format_version": FORMAT_VERSION,
        "ptq_version": __version__,
        "layout": plan.layout,
        "recipe": portable_recipe(plan, calibration),
        "budget": plan.budget,
        "calibration": calibration,
        **_matrix_keys(plan),
        "transforms": [*rotations, *(calibrated.transforms if calibrated else ())],
        "distillation": distillation,
        "kv_cache": calibrated.kv_cache if calibrated else {},
        "output_ranges": calibrated.output_ranges if calibrated else {},
        "expert_tokens": tokens,
        "summary": records.summary(plan, nbytes, sqnr),
        "notes": plan.notes + notes + _routing_notes(tokens, quantized) + _quality_notes(quantized),
        "tensors": records.by_source_name(plan.source, {n: r.model_dump() for n, r in (quantized | kept).items()}),
    }


def write_manifest(manifest: Manifest, path: Path) -> None:
    replace_file(path, manifest.model_dump_json(indent=2).encode() + b"\n")


def portable_recipe(plan: Plan, calibration: CalibrationRecord | None) -> dict[str, Any]:
    """The recipe with names in place of the data's paths, and the calibration defaults spelt out."""
    recipe = plan.recipe.given()
    if plan.recipe.gates and (data := plan.recipe.gates.data) and Path(data).exists():
        recipe["gates"]["data"] = Path(data).name
    recipe |= {key: Path(recipe[key]).name for key in ("gguf_template", "importance_matrix") if recipe.get(key)}
    if calibration is None or plan.recipe.calibration is None:
        return recipe
    used = {"data": calibration.data, "seq_len": calibration.seq_len}
    return recipe | {"calibration": plan.recipe.calibration.model_copy(update=used).model_dump(exclude_none=True)}


def recipe_text(plan: Plan, calibration: CalibrationRecord | None) -> str:
    """The portable recipe as YAML, without the gates, which change no tensor."""
    recipe = portable_recipe(plan, calibration)
    keys = json.loads(json.dumps({key: value for key, value in recipe.items() if key != "gates"}))
    keys["rules"] = [{"match": rule["match"]} | rule for rule in keys["rules"]]
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=10_000)


def _matrix_keys(plan: Plan) -> dict[str, FileRecord]:
    if plan.recipe.importance_matrix is None:
        return {}
    path = Path(plan.recipe.importance_matrix).expanduser()
    return {"importance_matrix": FileRecord(sha256=sha256(path), bytes=file_size(path))}


def _thin_data_notes(plan: Plan, quantized: dict[str, QuantizedRecord]) -> list[str]:
    damped = {name: each for name, each in quantized.items() if each.rounding and each.rounding.damping is not None}
    solved = {name: seen.positions + (seen.borrowed or 0) for name, each in damped.items() if (seen := each.inputs)}
    widths = {name: plan.by_name[name].shape[1] for name in solved}
    if not (thin := [name for name, count in solved.items() if count < _POSITIONS_PER_COLUMN * widths[name]]):
        return []
    worst = min(thin, key=lambda name: solved[name] / widths[name])
    return [
        f"There is too little calibration data for {len(thin)} layers: {worst} has {widths[worst]:,} columns and saw "
        f"{solved[worst]:,} positions, where {_POSITIONS_PER_COLUMN * widths[worst]:,} or more are advised. "
        "Raise --samples or --seq-len."
    ]


def _expert_tokens(quantized: dict[str, QuantizedRecord]) -> dict[str, list[int]]:
    layers: dict[str, dict[int, int]] = {}
    for name, record in quantized.items():
        if (place := expert_place(name)) and (inputs := record.inputs):
            layers.setdefault(place.layer, {}).setdefault(place.number, inputs.positions)
    return {name: [seen.get(number, 0) for number in range(max(seen) + 1)] for name, seen in layers.items()}


def _routing_notes(tokens: dict[str, list[int]], quantized: dict[str, QuantizedRecord]) -> list[str]:
    if not (counts := [count for layer in tokens.values() for count in layer]):
        return []
    seldom = {name.rsplit(".", 2)[0] for name, each in quantized.items() if each.inputs and each.inputs.borrowed}
    borrowing = f" {len(seldom):,} experts saw few, and were also fitted on others' tokens." if seldom else ""
    return [
        f"Each expert saw from {min(counts):,} to {max(counts):,} calibration tokens, and the median one "
        f"{statistics.median_low(counts):,}. The manifest's expert_tokens has them all.{borrowing}"
    ]


def _quality_notes(quantized: dict[str, QuantizedRecord]) -> list[str]:
    notes = []
    # Error feedback trades error in the weights for less in the outputs, so SQNR says little about it.
    plain = [name for name, record in quantized.items() if record.rounding is None or record.rounding.kind == "nearest"]
    if poor := [name for name in plain if quantized[name].sqnr_db < _POOR_DB]:
        notes.append(f"The model is probably unusable: SQNR is below {_POOR_DB:g} dB in {listing(poor)}.")
    if swamped := {name: rows for name, record in quantized.items() if (rows := record.swamped_rows)}:
        names = sorted(swamped, key=lambda name: swamped[name].lowest_sqnr_db)
        notes.append(
            f"Outliers swamp the rows that share their scale in {listing(names)}: SQNR falls as low as "
            f"{swamped[names[0]].lowest_sqnr_db:z.1f} dB, in {sum(rows.count for rows in swamped.values()):,} rows. "
            "Give each row its own scale, as w8a16 and fp8-dynamic do with the method mse, or --ignore those layers."
        )
    if fell_back := [name for name, record in quantized.items() if record.fallback]:
        notes.append(f"A fallback was taken in {listing(fell_back)}; the manifest says which.")
    return notes
