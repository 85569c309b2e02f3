"""What the plan decides for a mixture of experts, so that the result can be served."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ptq_cli.models.graph import ModuleGraph, is_expert
from ptq_cli.plan.groups import DEFAULT_GROUP_SIZES
from ptq_cli.plan.plan import Layer
from ptq_cli.plan.select import aliases_of
from ptq_cli.recipe.model import Recipe
from ptq_cli.recipe.patterns import NameIndex
from ptq_cli.targets.compressed.target import SERVING, objections

# vLLM and SGLang load the experts of these from separate matrices, and transformers does not.
_SERVED_APART = ("granitemoe", "granitemoeshared", "granitemoehybrid", "qwen3_vl_moe")


def wants_groups(recipe: Recipe, target: str) -> bool:
    """Whether experts should have groups, which most of vLLM's kernels need, and no scale per channel."""
    return target in ("auto", "vllm") and not recipe.granularity


def with_groups(layers: list[Layer], graph: ModuleGraph, recipe: Recipe, target: str, notes: list[str]) -> list[Layer]:
    """A mixture's layers with groups in place of w8a16's scale per channel, unless the recipe asks for that."""
    if not wants_groups(recipe, target) or not any(is_expert(each.name) for each in layers):
        return layers
    ungrouped = {each.name for each in layers if each.scheme.is_weight_only_integer and not each.scheme.block.columns}
    if rules := [rule for rule in recipe.rules if rule.granularity]:  # They speak only for their own layers.
        index = NameIndex(aliases_of(graph))
        ungrouped = set(filter(is_expert, ungrouped)) - {name for rule in rules for name in index.picked_by(rule.match)}
    widths = {each.shape[1] for each in layers if each.name in ungrouped and is_expert(each.name)}
    if not widths or any(width % DEFAULT_GROUP_SIZES[-1] for width in widths):
        return layers
    notes.append("Scales are per group, and not per channel, since vLLM's kernel for experts on Hopper needs groups.")
    return [
        replace(each, settings=replace(each.settings, picks_group_size=True)) if each.name in ungrouped else each
        for each in layers
    ]


def is_only_for_servers(layers: list[Layer], graph: ModuleGraph, config: dict[str, Any] | None) -> bool:
    """Whether transformers cannot load the experts in any quantized form, and vLLM can load these."""
    return (
        (config or {}).get("model_type") in _SERVED_APART
        and graph.has_unsplittable(each.name for each in layers)
        and not any(objections("vllm", layers, graph))
    )


def serving_notes(layers: list[Layer], graph: ModuleGraph) -> Iterator[str]:
    """Which servers will not load a mixture that was planned for no target, and why."""
    for target in SERVING if any(is_expert(each.name) for each in layers) else ():
        if problem := next(objections(target, layers, graph), None):
            yield f"{target} will not load the result: {problem}."
