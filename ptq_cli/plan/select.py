"""Which tensors a recipe quantizes, and with what settings."""

from collections.abc import Iterable

from ptq_cli.base.errors import InputError, listing
from ptq_cli.models.graph import OUTPUT_AXES, REASONS, ModuleGraph
from ptq_cli.plan.plan import module_names
from ptq_cli.recipe.merge import under_rule
from ptq_cli.recipe.model import Recipe, Rule
from ptq_cli.recipe.patterns import NameIndex, matches, nearest_names
from ptq_cli.recipe.settings import LayerSettings, settings_for


def aliases_of(graph: ModuleGraph) -> dict[str, list[str]]:
    """The names by which a pattern may pick each tensor."""
    aliases = {
        name: [name, *(alias + end for alias in module_names(name, role) for end in ("", ".weight"))]
        for name, role in graph.roles.items()
    }
    for part, stack in graph.stack_of.items():
        aliases[part].append(stack)
    return aliases


def picked_by(rules: Iterable[Rule], graph: ModuleGraph) -> set[str]:
    """The tensors that any of the rules matches."""
    index = NameIndex(aliases_of(graph))
    return {name for rule in rules for name in index.picked_by(rule.match)}


def select(graph: ModuleGraph, recipe: Recipe) -> tuple[dict[str, LayerSettings], dict[str, str]]:
    """The settings of each tensor to quantize, and the reason for keeping each of the others."""
    aliases = aliases_of(graph)
    weights = [name for name, role in graph.roles.items() if role.kind in OUTPUT_AXES]
    kept = {name: REASONS[role.kind] for name, role in graph.roles.items() if role.kind not in OUTPUT_AXES}

    whole_stacks = [name for name, role in graph.roles.items() if role.kind == "fused experts"]
    unstored = [module + end for module in graph.unstored_linears for end in ("", ".weight")]
    index = NameIndex(aliases)

    def matching(pattern: str, use: str) -> list[str]:
        found = index.picked_by(pattern)
        # A stack that is ignored whole was left in one piece.
        found = found or [name for name in whole_stacks if use != "rule" and "expert" in pattern]
        if not found and not matches(pattern, unstored):
            modules = [aliases[name][1] for name in (*weights, *kept)]
            raise InputError(f"The {use} {pattern!r} matches nothing. {nearest_names(pattern, modules)}")
        return [name for name in found if graph.roles[name].kind in OUTPUT_AXES]

    layer_settings = dict.fromkeys(weights, settings_for(recipe))
    for rule in recipe.rules:
        if not (names := matching(rule.match, "rule")):
            raise InputError(
                f"The rule {rule.match!r} matches only tensors that ptq keeps in float, such as embeddings, "
                "norms and, without --quantize-head or --quantize-vision, heads and vision towers. Remove it."
            )
        try:
            layer_settings |= dict.fromkeys(names, settings_for(under_rule(recipe, rule)))
        except InputError as error:
            raise InputError(f"In the rule {rule.match!r}: {error}") from None
    for pattern in recipe.ignore:
        kept |= dict.fromkeys(matching(pattern, "ignore pattern"), f"ignored by {pattern!r}")
    layer_settings = {name: settings for name, settings in layer_settings.items() if name not in kept}
    if not layer_settings:
        reasons = listing(dict.fromkeys(kept.values()), limit=6)
        raise InputError(f"There is nothing to quantize: every tensor is kept ({reasons}).")
    return layer_settings, kept
