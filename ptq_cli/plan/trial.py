"""Having transformers load the result that a plan describes, on the meta device, before any of it is made."""

from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.models.code import ModelCode
from ptq_cli.models.dry_load import can_dry_load, dry_load
from ptq_cli.models.graph import expert_place, is_expert
from ptq_cli.plan.config import release_config
from ptq_cli.plan.plan import Plan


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
