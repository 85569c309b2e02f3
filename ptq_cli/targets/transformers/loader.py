"""Asking transformers itself whether it would load a plan's result or a folder, from the headers alone."""

from collections.abc import Container
from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.architecture import UnknownModelError
from ptq_cli.models.code import ModelCode
from ptq_cli.models.dry_load import can_dry_load, dry_load
from ptq_cli.models.graph import expert_place, is_expert
from ptq_cli.plan.plan import Plan
from ptq_cli.release.config import release_config
from ptq_cli.verification.result import Check, judged, skipped


def loading_fault(plan: Plan, code: ModelCode) -> str | None:
    """Half a sentence on why transformers would not load the plan's result whole, or None if it would."""
    slots = {name: slot for group in plan.slots(plan.graph.tied) for name, slot in group.items()}
    # One layer's experts stand for all, since tens of thousands of them would take minutes.
    stacks = list(dict.fromkeys(place.layer for layer in plan.layers if (place := expert_place(layer.name))))
    left_out = tuple(f"{stack}." for stack in stacks[1:])
    tensors = {name: slot for name, slot in slots.items() if not name.startswith(left_out)}
    if not can_dry_load(tensors):
        return None
    try:
        report = dry_load(replace(plan.source, config=release_config(plan)), tensors, code)
    except InputError as error:
        return str(error)
    missing = [key for key in report.missing if not (left_out and is_expert(key))]
    return next(replace(report, missing=missing).faults(unused=plan.kept), None)


def loader_check(checkpoint: Checkpoint, copied: Container[str], code: ModelCode) -> Check:
    """Has transformers load the headers. Tensors `copied` from the source may go unused, as they did there."""
    config = checkpoint.config or {}
    if "model_type" not in config:
        return skipped("loader", "config.json names no model for transformers to build.")
    if not can_dry_load(checkpoint.tensors):
        return skipped("loader", "Trying packed experts without reading them needs compressed-tensors 0.19 or later.")
    try:
        report = dry_load(checkpoint, checkpoint.tensors, code)
    except InputError as error:
        if isinstance(error, UnknownModelError) and "auto_map" in config:
            return skipped("loader", "The model's code ships with it, and runs only with --trust-remote-code.")
        return judged("loader", [f"transformers cannot load it: {error}."], "")
    dropped = [name for name in report.unexpected if name in copied]
    notes = [f"{report.loader} does not load {len(dropped)} tensors of the source, such as {n}." for n in dropped[:1]]
    faults = (f"{fault}." for fault in report.faults(unused=copied))
    return judged("loader", faults, f"{report.loader} loads it with no tensor missing, unexpected or misshapen.", notes)
