"""The documents of a plan and of a finished release."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ptq_cli.base.dtypes import DTYPES
from ptq_cli.models.graph import REASONS
from ptq_cli.models.usage import architecture_of
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.resources import Resources
from ptq_cli.release import records
from ptq_cli.release.manifest import Manifest
from ptq_cli.report.shares import with_loss_shares

_TABLE = re.compile(r"(^|\.)(lm_head|embed_(tokens|in|out)|wte|word_embeddings|tok_embeddings)$")


def plan_document(
    plan: Plan, output: Path, file_bytes: int | None, calibration: dict[str, Any] | None, needs: Resources
) -> dict[str, Any]:
    """With `file_bytes`, the output is one file of the target's own."""
    tied = plan.graph.tied
    tensors = {name: records.kept_record(plan, name, tied.get(name)).model_dump(mode="json") for name in plan.kept}
    tensors |= {layer.name: records.planned_entry(layer) for layer in plan.layers}
    nbytes = file_bytes or sum(slot.nbytes for group in plan.slots(tied) for slot in group.values())
    document = {
        "output": str(output),
        "dry_run": True,
        "layout": plan.target.name if file_bytes else plan.layout,
        "layers_found_by": plan.graph.basis,
        "recipe": plan.recipe.given(),
        "budget": plan.budget,
        "calibration": calibration,
        "summary": records.summary(plan, nbytes, None).model_dump(mode="json"),
        "notes": plan.notes,
        "units": [[layer.name for layer in unit] for unit in plan.units],
        "tensors": records.by_source_name(plan.source, tensors),
        "needs": asdict(needs),
    }
    return _with_parts(document)


def release_document(manifest: Manifest, config: dict[str, Any] | None) -> dict[str, Any]:
    left_out = {"format_version", "ptq_version", "source", "files", *(manifest.model_extra or ())}
    document = {"architecture": architecture_of(config), "source_name": manifest.source.name}
    document |= manifest.model_dump(mode="json", exclude=left_out)
    return with_loss_shares(_with_parts(document))


def _with_parts(document: dict[str, Any]) -> dict[str, Any]:
    """The document with where its bytes are: in quantized layers, in the embeddings and the head, or elsewhere."""
    parts = {"quantized": 0, "embeddings": 0}
    for name, record in document["tensors"].items():
        for each in record.get("parts", {name: record}).values():
            size = math.prod(each["shape"])
            if each["quantized"]:
                parts["embeddings" if _TABLE.search(each["module"]) else "quantized"] += round(
                    size * each["bits_per_weight"] / 8
                )
            elif each["reason"] in (REASONS["embedding"], REASONS["head"]) and each["dtype"] in DTYPES:
                parts["embeddings"] += size * DTYPES[each.get("narrowed_to") or each["dtype"]].itemsize
    return document | {"bytes_by_part": parts | {"other": max(document["summary"]["bytes"] - sum(parts.values()), 0)}}
