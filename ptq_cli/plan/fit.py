"""Checking from headers alone that the source, and the planned result, have the tensors that transformers needs."""

from dataclasses import replace

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import fits_table
from ptq_cli.models.graph import ModuleGraph, expert_place, is_expert
from ptq_cli.plan.plan import Plan
from ptq_cli.targets.compressed.config import release_config


def checked_against_config(
    source: Checkpoint, graph: ModuleGraph, code: ModelCode, target: str | None, notes: list[str]
) -> ModuleGraph:
    """Raises InputError if a tensor is missing or misshapen. Gives `graph` with any surplus ones marked unused."""
    config = source.config or {}
    is_listed = graph.basis == "family table"
    if code.factory or "model_type" not in config or (is_listed and fits_table(config, source.tensors)):
        return graph
    from ptq_cli.models.dry_load import dry_load

    # The class that ships with a model may differ from the one that transformers has for it.
    has_own_class = "auto_map" in config and not code.trusts_remote
    try:
        report = dry_load(source, source.tensors, code)
    except InputError as error:
        if has_own_class or (graph.basis == "names and shapes" and target != "transformers"):
            return graph
        raise InputError(
            f"transformers cannot load {source.name}: {error}. Check its config.json, or upgrade transformers."
        ) from None
    if faults := "; ".join(report.faults(unused=report.unexpected)):
        if not has_own_class and (is_listed or report.is_named or target == "transformers"):
            raise InputError(
                f"{source.name} does not fit its config.json: {faults}. Download or export it again, "
                "or give --model-factory if the model is your own."
            )
        notes.append(f"Only the model's own class will load the result: {faults}.")
        return graph
    if report.optional:
        notes.append(f"The source lacks {listing(report.optional)}, which transformers fills with random values.")
    unused = [name for name in report.unexpected if name in graph.roles and report.is_named and not has_own_class]
    if unused:
        notes.append(f"{report.loader} does not load {listing(unused)}. They are copied as they are.")
    return replace(graph, roles=graph.roles | {each: replace(graph.roles[each], kind="unused") for each in unused})


def loading_fault(plan: Plan, code: ModelCode) -> str | None:
    """Half a sentence on why transformers would not load the plan's result whole, or None if it would."""
    from ptq_cli.models.dry_load import can_dry_load, dry_load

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
