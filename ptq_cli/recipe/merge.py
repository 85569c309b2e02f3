"""Layering settings: a method, an effort, a recipe, flags, and then a rule."""

from typing import Any

from ptq_cli.base.errors import InputError
from ptq_cli.formats.schemes import SCHEMES
from ptq_cli.recipe.efforts import EFFORT_KEYS, effort_keys
from ptq_cli.recipe.files import method_keys, shipped_name
from ptq_cli.recipe.model import Recipe, Rule, ScaleKeys

Keys = dict[str, Any]

_DEFAULTS = {"method": "mse", "scheme": "w8a16", "target": "auto"}
_BLOCK_KEYS = ("granularity", "group_size", "tile_size")
_WHOLE_MODEL_STEPS = {"transforms", "distillation"}
_BUDGET_SIZES = {"bits_per_weight", "fit", "max_kl"}


def with_flags(recipe: Recipe, flags: Recipe) -> Recipe:
    """`recipe` under the command line's flags, whose --ignore adds to its own."""
    keys, over = recipe.given(), flags.given()
    if over.get("budget", {}).keys() & _BUDGET_SIZES:
        keys.pop("scheme", None)
        keys["budget"] = {key: value for key, value in keys.get("budget", {}).items() if key not in _BUDGET_SIZES}
    elif "scheme" in over:
        keys.pop("budget", None)
    if recipe.method and (flags.effort or shipped_name(flags.method or recipe.method) != shipped_name(recipe.method)):
        # A saved recipe spells out its method's steps, and they go with that method.
        steps = Recipe(**method_keys(recipe.method)).model_dump(include={"rounding", *_WHOLE_MODEL_STEPS})
        stated = recipe.model_dump()
        keys = {key: value for key, value in keys.items() if key not in steps or steps[key] != stated[key]}
    if flags.effort:
        keys.pop("method", None)
        for section in EFFORT_KEYS.keys() & keys.keys():
            keys[section] = {key: value for key, value in keys[section].items() if key not in EFFORT_KEYS[section]}
    return Recipe(**_override(keys, over) | {"ignore": recipe.ignore + flags.ignore})


def resolve(recipe: Recipe) -> Recipe:
    """`recipe` with the defaults and its method's keys filled in."""
    keys = _override(_DEFAULTS | effort_keys(recipe.effort or "normal", recipe.has_data), recipe.given())
    method = method_keys(keys["method"])
    if steps := keys.get("transforms"):
        kinds = {step["kind"] for step in steps}
        keys["transforms"] = steps + [step for step in method.get("transforms", ()) if step["kind"] not in kinds]
    return Recipe(**_override(method, keys) | {"method": shipped_name(keys["method"])})


def under_rule(resolved: Recipe, rule: Rule) -> Recipe:
    """The settings for a rule's layers. It has no patterns, which would be validated again for every rule."""
    keys = resolved.model_copy(update={"rules": [], "ignore": []}).given()
    if rule.method is not None:
        if method_keys(rule.method).keys() & _WHOLE_MODEL_STEPS:
            raise InputError(f"The method {rule.method!r} acts on the whole model, so a rule cannot choose it.")
        keys = _override(_without_method(keys), method_keys(rule.method))
    return Recipe(**_override(keys, {key: value for key, value in rule.given().items() if key != "match"}))


def overruled_method(resolved: Recipe) -> str | None:
    """A sentence for a recipe whose strategy leaves nothing of the method's."""
    own = method_keys(resolved.method or "")["scales"]["strategy"]
    if resolved.scales is None or resolved.scales.strategy == own:
        return None
    return f"The recipe's strategy {resolved.scales.strategy!r} replaces that of the method {resolved.method!r}."


def _override(base: Keys, over: Keys) -> Keys:
    """Drops the inherited keys that only made sense beside a key that `over` replaces."""
    stale: set[str] = set()
    if "scheme" in over and not any(
        name in SCHEMES and SCHEMES[name].is_weight_only_integer for name in over["scheme"].split(",")
    ):
        stale = {*_BLOCK_KEYS, "asymmetric"} if over["scheme"] != base.get("scheme") else set()
    if any(key in over for key in _BLOCK_KEYS):
        size = {"group": "group_size", "tile": "tile_size"}.get(over.get("granularity", ""))
        stale |= set(_BLOCK_KEYS) - {size}
    merged = {key: value for key, value in base.items() if key not in stale} | over
    if "scales" in base and "scales" in over:
        inherited = base["scales"]
        if over["scales"].get("strategy", inherited.get("strategy")) != inherited.get("strategy"):
            inherited = {key: value for key, value in inherited.items() if key in ScaleKeys.model_fields}
        merged["scales"] = inherited | over["scales"]
    for section in ("activations", "calibration", "rounding", "distillation", "gates", "budget"):
        if section in base and section in over:
            merged[section] = base[section] | over[section]
    return merged


def _without_method(keys: Keys) -> Keys:
    """`keys` less what their method put there."""

    def less(keys: Keys, method: Keys) -> Keys:
        return {key: value for key, value in keys.items() if method.get(key) != value or key == "strategy"}

    method = method_keys(keys["method"])
    own = less(keys, method) | {"scales": less(keys["scales"], method["scales"])}
    if "rounding" in method and "rounding" in own:
        own["rounding"] = less(own["rounding"], method["rounding"])
    return own
