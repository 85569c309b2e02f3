"""The documents of a plan and of a finished release."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ptq_cli.checkpoint.checkpoint import is_gguf
from ptq_cli.models.usage import architecture_of
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources
from ptq_cli.release import records
from ptq_cli.release.manifest import Manifest


def plan_document(
    plan: Plan, output: Path, calibration: dict[str, Any] | None, needs: Resources, notes: list[str]
) -> dict[str, Any]:
    tied = plan.graph.tied
    tensors = {name: records.kept_record(plan, name, tied.get(name)).model_dump(mode="json") for name in plan.kept}
    tensors |= {layer.name: records.planned_entry(layer) for layer in plan.layers}
    nbytes = sum(slot.nbytes for group in plan.slots(tied) for slot in group.values())
    layout: str = plan.layout
    if is_gguf(output):
        from ptq_cli.plan.gguf import file_bytes

        layout, nbytes = "gguf", file_bytes(plan, plan.layers)
    return {
        "output": str(output),
        "dry_run": True,
        "layout": layout,
        "layers_found_by": plan.graph.basis,
        "recipe": plan.recipe.given(),
        "budget": plan.budget,
        "calibration": calibration,
        "summary": records.summary(plan, nbytes, None).model_dump(mode="json"),
        "notes": plan.notes + notes,
        "units": [[layer.name for layer in unit] for unit in plan.units],
        "tensors": records.by_source_name(plan.source, tensors),
        "needs": asdict(needs),
    }


def release_document(manifest: Manifest, config: dict[str, Any] | None) -> dict[str, Any]:
    left_out = {"format_version", "ptq_version", "source", "files", *(manifest.model_extra or ())}
    return {"architecture": architecture_of(config), **manifest.model_dump(mode="json", exclude=left_out)}
