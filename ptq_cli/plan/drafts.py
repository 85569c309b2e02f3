"""Draft layers, for multi-token prediction. transformers does not run them, so calibration never sees them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from ptq_cli.base.errors import listing
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.graph import is_router, module_of
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.select import picked_by
from ptq_cli.plan.tables import with_kinds
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.model import Recipe
from ptq_cli.recipe.settings import LayerSettings, settings_for

# What joins a token's embedding to the hidden state, and copies of the embeddings and the head.
_ENDS = re.compile(r".*\.(fc|eh_proj|embed_tokens|head)\.weight")


def draft_tensors(source: Checkpoint) -> list[str]:
    """They have a prefix of their own, or follow the last block."""
    config = source.config or {}
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    blocks, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    numbers = range(blocks, blocks + count) if isinstance(blocks, int) and isinstance(count, int) else range(0)

    def is_draft(name: str) -> bool:
        block = re.match(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.(\d+)\.", name)
        return bool(re.match(r"(model\.)?mtp\.", name) or (block and int(block[1]) in numbers))

    return list(filter(is_draft, source.tensors))


def with_draft_layers(plan: Plan) -> Plan:
    """The plan with the draft blocks' matrices as layers. Servers build the rest of them only in float."""
    names = draft_tensors(plan.source)
    matrices = (name for name in names if len(plan.source.tensors[name].shape) == 2 and name.endswith(".weight"))
    layers = [name for name in matrices if not (_ENDS.fullmatch(name) or is_router(module_of(name), names))]
    return replace(plan, graph=with_kinds(plan.graph, dict.fromkeys(layers, "uncalibrated"))) if layers else plan


def settings_without_data(plan: Plan, asked: Mapping[str, LayerSettings]) -> dict[str, LayerSettings]:
    """For the layers that calibration never sees: nearest rounding, in a safe scheme unless a rule names one."""
    names = [name for name in asked if plan.graph.roles[name].kind == "uncalibrated"]
    ruled = picked_by((rule for rule in plan.recipe.rules if rule.scheme), plan.graph) if names else set()

    @cache
    def plain(scheme: str) -> LayerSettings:
        # Min-max gives back MXFP4 weights exactly.
        return settings_for(resolve(Recipe(scheme=scheme, method="minmax" if scheme == "mxfp4a16" else "mse")))

    def settled(name: str) -> LayerSettings:
        scheme = None if name in ruled else plan.target.scheme_without_data(plan, name, asked[name].scheme)
        return plain(scheme) if scheme else replace(asked[name], rounding=plain("w8a16").rounding)

    return {name: settled(name) for name in names}


def without_static_drafts(plan: Plan) -> Plan:
    static = [each.name for each in plan.layers if each.role.kind == "uncalibrated" and each.is_static]
    return plan.keeping(dict.fromkeys(static, "a draft layer, whose static scale no data can give"))


def notes_on_uncalibrated(plan: Plan) -> Iterator[str]:
    drafts = set(draft_tensors(plan.source))
    layers = [each for each in plan.layers if each.role.kind == "uncalibrated"]
    if labels := dict.fromkeys(each.scheme.label for each in layers if each.name in drafts):
        yield f"transformers does not run the draft layers, so they are rounded without data, to {listing(labels)}."
    if count := sum(each.scheme.name == "mxfp4a16" for each in layers if each.name not in drafts):
        yield f"{count:,} matrices of experts were published in MXFP4, and keep their values."
