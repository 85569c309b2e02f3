"""The layers that have to share a scheme, and the schemes that each such set could take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.plan.groups import DEFAULT_GROUP_SIZES, stored_together
from ptq_cli.plan.make import under_settings
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.plan.select import picked_by
from ptq_cli.recipe.merge import under_rule
from ptq_cli.recipe.model import BudgetKeys, Recipe, Rule
from ptq_cli.recipe.settings import LayerSettings, settings_for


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
    candidates, settled = list(_candidates(plan, requested, budget)), picked_by(requested.rules, plan.graph)
    uncalibrated = (each for each in plan.layers if each.role.kind == "uncalibrated")
    settled |= {each.name for each in uncalibrated if plan.target.scheme_without_data(plan, each.name, each.scheme)}
    menus = []
    for names in plan.target.sets_of_one_scheme(plan):
        layers = [plan.by_name[name] for name in names]
        if not (free := [layer for layer in layers if layer.name not in settled]):
            continue
        tried = [Option(keys, under_settings(plan, free, settings)) for keys, settings in candidates]
        refusals = [next(_objections(plan, option.layers), None) for option in tried]
        options = [option for option, refusal in zip(tried, refusals, strict=True) if refusal is None]
        if not options:
            raise InputError(f"No scheme of the budget suits {listing(each.name for each in free)}: {refusals[0]}.")
        ruled = {layer.scheme.label for layer in layers if layer.name in settled}
        options = [option for option in options if option.layers[0].scheme.label in ruled] or options
        options = [option for option in options if plan.target.prefers(plan, option.layers[0])] or options
        menus.append(sorted(options, key=lambda option: option.bits))
    return menus, [layer for layer in plan.layers if layer.name in settled]


def _candidates(plan: Plan, requested: Recipe, budget: BudgetKeys) -> Iterator[tuple[dict[str, Any], LayerSettings]]:
    """Yields each option's rule keys and settings. Block shapes and zero points vary unless the recipe sets them."""
    is_open = not (requested.granularity or requested.group_size or requested.tile_size)
    resolved, own_types, names = plan.recipe, plan.target.own_types, budget.schemes
    if own_types and "schemes" not in budget.given():
        names = [name for name in own_types if _suits(resolved, scheme=name)]
    for name in dict.fromkeys(names):
        blocks: list[dict[str, Any]] = [{}]
        if named_scheme(name).is_weight_only_integer and not own_types:
            sizes: list[dict[str, Any]] = [{"group_size": size} for size in DEFAULT_GROUP_SIZES]
            if is_open:
                blocks = [{"granularity": "channel"}, *sizes]
                may_shift = named_scheme(name).element.bits < 8 and resolved.asymmetric is None
                if may_shift and _suits(resolved, scheme=name, asymmetric=True):
                    blocks += [block | {"asymmetric": True} for block in blocks]
            elif requested.granularity == "group" and not requested.group_size:
                blocks = sizes
        for block in blocks:
            keys = {"scheme": name, **block}
            yield keys, settings_for(under_rule(resolved, Rule(match="*", **keys)))


def _suits(resolved: Recipe, **keys: Any) -> bool:
    """Whether a rule with these keys goes with the rest of the recipe."""
    try:
        settings_for(under_rule(resolved, Rule(match="*", **keys)))
    except InputError:
        return False
    return True


def _objections(plan: Plan, layers: list[Layer]) -> Iterator[str]:
    scheme, size = layers[0].scheme, stored_together(layers[0])
    if scheme.block.granularity == "group" and any(layer.shape[1] % size for layer in layers):
        yield f"{'blocks' if scheme.block_type else 'groups'} of {size} do not divide their widths"
    yield from plan.target.option_objections(plan, layers)
    yield from plan.target.split_objections(plan.recipe.tensor_parallel or 1, layers, plan.source.config or {})
