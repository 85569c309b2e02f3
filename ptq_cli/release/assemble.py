"""The manifest of a finished run, from its plan and its findings."""

import json
import statistics
from pathlib import Path
from typing import Any

import yaml

from ptq_cli.base.errors import listing
from ptq_cli.base.version import __version__
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Plan
from ptq_cli.release import records
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.findings import Findings, WrittenLayer
from ptq_cli.release.manifest import FORMAT_VERSION, BiasGrid, CalibrationRecord

_POOR_DB = 6.0


def manifest_of(
    plan: Plan, findings: Findings, dropped: dict[str, str], grids: dict[str, BiasGrid | None], nbytes: int
) -> dict[str, Any]:
    """All of its keys but the hashes, which may still be on their way."""
    outcomes = [findings.finished[layer.name] for layer in plan.layers]
    sqnr = figure(sqnr_db(sum(each.signal for each in outcomes), sum(each.noise for each in outcomes)))
    calibration = None if findings.record is None else CalibrationRecord(**findings.record)
    tokens = _expert_tokens(outcomes) if calibration else {}
    entries = {each.name: each.record.model_dump() for each in outcomes} | {
        name: records.kept_record(plan, name, dropped.get(name), grids.get(name), name in findings.edits).model_dump()
        for name in plan.kept
    }
    return {
        "format_version": FORMAT_VERSION,
        "ptq_version": __version__,
        "layout": plan.layout,
        "recipe": portable_recipe(plan, calibration),
        "budget": plan.budget,
        "calibration": calibration,
        "transforms": findings.transforms,
        "tuning": findings.tuning,
        "kv_cache": findings.kv_cache,
        "expert_tokens": tokens,
        "summary": records.summary(plan, nbytes, sqnr),
        "notes": plan.notes + findings.notes + _routing(tokens) + _concerns(outcomes),
        "tensors": records.by_source_name(plan.source, entries),
    }


def portable_recipe(plan: Plan, calibration: CalibrationRecord | None) -> dict[str, Any]:
    """The recipe with names in place of the data's paths, and the calibration defaults spelt out."""
    recipe = plan.recipe.given()
    if plan.recipe.gates and (data := plan.recipe.gates.data) and Path(data).exists():
        recipe["gates"]["data"] = Path(data).name
    if calibration is None or plan.recipe.calibration is None:
        return recipe
    used = {"data": calibration.data, "seq_len": calibration.seq_len}
    return recipe | {"calibration": plan.recipe.calibration.model_copy(update=used).model_dump(exclude_none=True)}


def recipe_text(plan: Plan, findings: Findings) -> str:
    """Without the gates, which change no tensor."""
    recipe = portable_recipe(plan, None if findings.record is None else CalibrationRecord(**findings.record))
    keys = json.loads(json.dumps({key: value for key, value in recipe.items() if key != "gates"}))
    keys["rules"] = [{"match": rule["match"]} | rule for rule in keys["rules"]]
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=10_000)


def _expert_tokens(outcomes: list[WrittenLayer]) -> dict[str, list[int]]:
    layers: dict[str, dict[int, int]] = {}
    for outcome in outcomes:
        if (place := expert_place(outcome.name)) and (inputs := outcome.record.inputs):
            layers.setdefault(place.layer, {}).setdefault(place.number, inputs.positions)
    return {name: [seen.get(number, 0) for number in range(max(seen) + 1)] for name, seen in layers.items()}


def _routing(tokens: dict[str, list[int]]) -> list[str]:
    if not (counts := [count for layer in tokens.values() for count in layer]):
        return []
    return [
        f"Each expert saw from {min(counts):,} to {max(counts):,} calibration tokens, and the median one "
        f"{statistics.median_low(counts):,}. The manifest's expert_tokens has them all."
    ]


def _concerns(outcomes: list[WrittenLayer]) -> list[str]:
    notes = []
    # Error feedback trades error in the weights for less in the outputs, so SQNR says little about it.
    plain = [each for each in outcomes if each.record.rounding is None or each.record.rounding.kind == "nearest"]
    if poor := [outcome.name for outcome in plain if outcome.record.sqnr_db < _POOR_DB]:
        notes.append(f"The model is probably unusable: SQNR is below {_POOR_DB:g} dB in {listing(poor)}.")
    if swamped := {each.name: rows for each in outcomes if (rows := each.record.swamped_rows)}:
        names = sorted(swamped, key=lambda name: swamped[name].lowest_sqnr_db)
        notes.append(
            f"Outliers swamp the rows that share their scale in {listing(names)}: SQNR falls as low as "
            f"{swamped[names[0]].lowest_sqnr_db:z.1f} dB, in {sum(rows.count for rows in swamped.values()):,} rows. "
            "Give each row its own scale, as w8a16 and fp8-dynamic do with the method mse, or --ignore those layers."
        )
    if fell_back := [outcome.name for outcome in outcomes if outcome.record.fallback]:
        notes.append(f"A fallback was taken in {listing(fell_back)}; the manifest says which.")
    return notes
