"""Making the plan from a checkpoint's headers, a recipe and the rules of a target."""

import re
from dataclasses import fields, replace

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, config_dtype
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import ModuleGraph, module_of
from ptq_cli.plan.drafts import notes_on_uncalibrated, settings_without_data, without_static_drafts
from ptq_cli.plan.fused import work_units
from ptq_cli.plan.groups import with_group_sizes
from ptq_cli.plan.plan import Draft, Layer, Plan
from ptq_cli.plan.rules import Rules
from ptq_cli.plan.sampling import with_calibration_defaults
from ptq_cli.plan.select import select
from ptq_cli.plan.steps import check_steps, with_transforms
from ptq_cli.plan.survey import survey
from ptq_cli.recipe.merge import overruled_method, resolve
from ptq_cli.recipe.model import Recipe, ScaleKeys
from ptq_cli.recipe.settings import LayerSettings, settings_for


def make_plan(source: Checkpoint, requested: Recipe, code: ModelCode, target: Rules) -> Plan:
    """The plan for a checkpoint under a recipe. An earlier plan's `target` saves what it has learnt of the model."""
    plan = _proposed(source, requested, code, target)
    plan, ways = plan.target.accept(plan, code), plan.recipe.tensor_parallel or 1
    if problem := next(target.split_objections(ways, plan.layers, plan.source.config or {}), None):
        raise InputError(f"The result could not be split {ways} ways: {problem}. Change the recipe.")
    return _finished(plan)


def make_draft(source: Checkpoint, requested: Recipe, code: ModelCode, target: Rules) -> Draft:
    """The same before a budget has chosen the schemes, so the target does not judge them."""
    plan = _finished(_proposed(source, requested, code, target))
    return Draft(**{each.name: getattr(plan, each.name) for each in fields(plan)})


def under_settings(plan: Plan, layers: list[Layer], settings: LayerSettings) -> list[Layer]:
    """The layers as the plan would have them under other settings, whose group size is already chosen."""
    return plan.target.suit(plan.with_layers(_layer(plan, each.name, settings) for each in layers)).layers


def _proposed(source: Checkpoint, requested: Recipe, code: ModelCode, target: Rules) -> Plan:
    recipe = resolve(requested)
    notes = [note] if requested.method and (note := overruled_method(recipe)) else []
    recipe, sizing = with_calibration_defaults(recipe, source)
    plan = survey(source, recipe, code, target)
    plan = target.view(with_transforms(replace(plan, notes=notes + sizing + plan.notes)))
    settings, kept = select(plan.graph, recipe)
    settings |= settings_without_data(plan, settings)
    plan = replace(plan, kept=kept).with_layers(_layer(plan, name, each) for name, each in settings.items())
    plan = without_static_drafts(plan)
    plan = target.suit(with_group_sizes(target.narrow(plan)))
    for layer in plan.layers:
        layer.settings.check()
    attentions = _attentions(plan.source, plan.graph) if recipe.kv_cache else {}
    return replace(_with_rounded_biases(plan), layout=target.layout(plan), attentions=attentions)


def _finished(plan: Plan) -> Plan:
    check_steps(plan.recipe, plan.layers)
    for layer in plan.layers:
        if taken := (layer.slots().keys() & plan.source.tensors.keys()) - {layer.name}:
            raise InputError(f"Quantizing {layer.name} would overwrite {listing(taken)}. Keep it with --ignore.")
    plan = plan.noting(*notes_on_uncalibrated(plan))
    return replace(plan, recipe=_spelt_out(plan.recipe), units=work_units(plan.layers))


def _layer(plan: Plan, name: str, settings: LayerSettings) -> Layer:
    # Runtimes cast scales to the config's dtype on loading, so they are rounded to it before codes are chosen.
    stated, tensor, scheme = config_dtype(plan.source.config), plan.source.tensors[name], settings.scheme
    scale_dtype = stated if stated in ("F16", "BF16") else tensor.dtype
    scale_dtype = "F16" if scheme.block_type else scale_dtype
    packed = scheme.is_weight_only_integer or scheme.element.bits < 8
    return Layer(tensor, plan.graph.roles[name], settings, scale_dtype, packed)


def _with_rounded_biases(plan: Plan) -> Plan:
    asked = {layer.name.removesuffix("weight") + "bias": layer.settings.bias_bits for layer in plan.layers}
    biases = {bias: bits for bias, bits in asked.items() if bits and plan.kept.get(bias) == "bias"}
    reasons = {bias: f"bias, rounded to {bits} bits" for bias, bits in biases.items()}
    return replace(plan, rounded_biases=biases, kept=plan.kept | reasons)


def _attentions(source: Checkpoint, graph: ModuleGraph) -> dict[str, str]:
    found = {
        module_of(name).rpartition(".")[0]: role.module.rpartition(".")[0]
        for name, role in graph.roles.items()
        if role.kind == "linear"
        and role.module.endswith((".self_attn.k_proj", ".self_attn.qkv_proj"))
        and not re.search("vision|visual|audio", role.module)
    }
    if not found:
        raise InputError("kv_cache needs self_attn modules with a k_proj or qkv_proj, and this model has none.")
    if "num_key_value_heads" not in str(source.config):
        raise InputError(
            "transformers loads kv_cache scales only if config.json has num_key_value_heads. Remove kv_cache."
        )
    return found


def _spelt_out(recipe: Recipe) -> Recipe:
    """The recipe with its strategy's defaults filled in, so that the manifest's copy outlives a change in them."""
    given = (recipe.scales or ScaleKeys()).given()
    scales = {key: given[key] for key in given if key in ScaleKeys.model_fields} | settings_for(recipe).strategy.options
    steps = recipe.model_dump(include={"distillation"}, exclude_none=True)
    return Recipe(**recipe.given() | {"scales": scales} | steps)
