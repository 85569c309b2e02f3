"""The layers that have to share a scheme, and the schemes that each such set could take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.schemes import named_scheme, scheme_key
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.make import under_settings
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.plan.select import aliases_of
from ptq_cli.recipe.merge import under_rule
from ptq_cli.recipe.model import BudgetKeys, Recipe, Rule
from ptq_cli.recipe.patterns import NameIndex
from ptq_cli.recipe.settings import LayerSettings, settings_for
from ptq_cli.targets.auto.target import wants_groups
from ptq_cli.targets.compressed.target import SERVING, layer_objections, split_objections
from ptq_cli.targets.integers.target import EXPORT_TARGETS, WIDTHS, layer_objection, stored_group

_GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Option:
    keys: dict[str, Any]
    """The recipe keys of the rule that chooses this option."""
    layers: list[Layer]

    @property
    def bits(self) -> int:
        return sum(layer.layout.bits for layer in self.layers)


def options_for(plan: Plan, requested: Recipe, budget: BudgetKeys) -> tuple[list[list[Option]], list[Layer]]:
    """Each set's menu of options, smallest first, and the layers whose scheme a rule of the recipe has settled."""
    candidates, index = list(_candidates(plan.recipe, requested, budget)), NameIndex(aliases_of(plan.graph))
    settled = {name for rule in requested.rules for name in index.picked_by(rule.match)}
    menus = []
    for layers in _sets(plan):
        if not (free := [layer for layer in layers if layer.name not in settled]):
            continue
        tried = [Option(keys, under_settings(plan, free, settings)) for keys, settings in candidates]
        refusals = [next(_objections(plan, option.layers), None) for option in tried]
        options = [option for option, refusal in zip(tried, refusals, strict=True) if refusal is None]
        if not options:
            raise InputError(f"No scheme of the budget suits {listing(each.name for each in free)}: {refusals[0]}.")
        ruled = {layer.scheme.label for layer in layers if layer.name in settled}
        options = [option for option in options if option.layers[0].scheme.label in ruled] or options
        options = [option for option in options if _is_preferred(plan.recipe, option.layers[0])] or options
        menus.append(sorted(options, key=lambda option: option.bits))
    return menus, [layer for layer in plan.layers if layer.name in settled]


def _candidates(
    resolved: Recipe, requested: Recipe, budget: BudgetKeys
) -> Iterator[tuple[dict[str, Any], LayerSettings]]:
    """Yields each option's rule keys and settings. Block shapes and zero points vary unless the recipe sets them."""
    is_open = not (requested.granularity or requested.group_size or requested.tile_size)
    is_gguf, names = resolved.target == "gguf", budget.schemes
    if is_gguf and "schemes" not in budget.given():
        names = [scheme_key(name) for name in BLOCK_TYPES if _suits(resolved, scheme=name)]
    for name in dict.fromkeys(names):
        blocks: list[dict[str, Any]] = [{}]
        if named_scheme(name).is_weight_only_integer and not is_gguf:
            sizes: list[dict[str, Any]] = [{"group_size": size} for size in _GROUP_SIZES]
            if is_open:
                blocks = [{"granularity": "channel"}, *sizes]
                if named_scheme(name).element.bits < 8 and _may_add_zero_points(resolved, name):
                    blocks += [block | {"asymmetric": True} for block in blocks]
            elif requested.granularity == "group" and not requested.group_size:
                blocks = sizes
        for block in blocks:
            keys = {"scheme": name, **block}
            yield keys, settings_for(under_rule(resolved, Rule(match="*", **keys)))


def _may_add_zero_points(resolved: Recipe, scheme: str) -> bool:
    return resolved.asymmetric is None and _suits(resolved, scheme=scheme, asymmetric=True)


def _suits(resolved: Recipe, **keys: Any) -> bool:
    """Whether a rule with these keys goes with the rest of the recipe."""
    try:
        settings_for(under_rule(resolved, Rule(match="*", **keys)))
    except InputError:
        return False
    return True


def _sets(plan: Plan) -> list[list[Layer]]:
    layers = {layer.name: layer for layer in plan.layers}
    if plan.form:
        return [[layers[name] for name in names] for names in plan.form.sets_of_one_type() if names[0] in layers]
    dense = [[layers[name] for name in names] for names in fused_sets(name for name in layers if not is_expert(name))]
    return dense + ([experts] if (experts := [each for name, each in layers.items() if is_expert(name)]) else [])


def _is_preferred(recipe: Recipe, layer: Layer) -> bool:
    """Whether a plain run could choose this for the layer, and an export would store it in the bits counted here."""
    target, scheme = recipe.target or "auto", layer.scheme
    if target in EXPORT_TARGETS:
        return scheme.element.bits in WIDTHS[target] and scheme.block.columns == stored_group(target, layer)
    is_ungrouped = scheme.is_weight_only_integer and not scheme.block.columns
    return not (is_ungrouped and is_expert(layer.name) and wants_groups(recipe, target))


def _objections(plan: Plan, layers: list[Layer]) -> Iterator[str]:
    target, scheme = plan.recipe.target or "auto", layers[0].scheme
    width = math.gcd(*(layer.shape[1] for layer in layers))
    if scheme.block_type and width % scheme.block_type.size:
        yield f"blocks of {scheme.block_type.size} do not divide their widths"
    if scheme.block.granularity == "group" and width % (scheme.block.columns or 1):
        yield f"groups of {scheme.block.columns} do not divide their widths"
    if plan.layout != "ptq":
        yield from layer_objections("transformers" if target == "auto" else target, layers)
    if target in EXPORT_TARGETS:
        yield from filter(None, (layer_objection(target, layer) for layer in layers))
    is_unpackable = any(layer.role.module in plan.graph.unpackable for layer in layers)
    if is_unpackable and scheme.element.bits < 8 and target not in ("ptq", "gguf", *EXPORT_TARGETS, *SERVING):
        yield "transformers cannot load them packed"
    yield from split_objections(plan.recipe.tensor_parallel or 1, layers, plan.source.config or {}, target)
