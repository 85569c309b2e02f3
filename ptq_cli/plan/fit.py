"""Checking from headers alone that the source has the tensors that transformers needs."""

from dataclasses import replace

from ptq_cli.base.errors import InputError, listing
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import fits_table
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.tables import with_kinds


def checked_against_config(plan: Plan, code: ModelCode) -> Plan:
    """Raises InputError if a tensor is missing or misshapen. Gives the plan with any surplus ones marked unused."""
    source, graph, config = plan.source, plan.graph, plan.source.config or {}
    is_listed = graph.basis == "family table"
    if code.factory or "model_type" not in config or (is_listed and fits_table(config, source.tensors)):
        return plan
    from ptq_cli.models.dry_load import dry_load

    # The class that ships with a model may differ from the one that transformers has for it.
    has_own_class = "auto_map" in config and not code.trusts_remote
    try:
        report = dry_load(source, source.tensors, code)
    except InputError as error:
        if has_own_class or (graph.basis == "names and shapes" and not plan.target.needs_known_class):
            return plan
        raise InputError(
            f"transformers cannot load {source.name}: {error}. Check its config.json, or upgrade transformers."
        ) from None
    if faults := "; ".join(report.faults(unused=report.unexpected)):
        if not has_own_class and (is_listed or report.is_named or plan.target.needs_known_class):
            raise InputError(
                f"{source.name} does not fit its config.json: {faults}. Download or export it again, "
                "or give --model-factory if the model is your own."
            )
        return plan.noting(f"Only the model's own class will load the result: {faults}.")
    if report.optional:
        plan = plan.noting(f"The source lacks {listing(report.optional)}, which transformers fills with random values.")
    unused = [name for name in report.unexpected if name in graph.roles and report.is_named and not has_own_class]
    if unused:
        plan = plan.noting(f"{report.loader} does not load {listing(unused)}. They are copied as they are.")
    return replace(plan, graph=with_kinds(graph, dict.fromkeys(unused, "unused")))
