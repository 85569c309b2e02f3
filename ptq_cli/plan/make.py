"""Making the plan from a checkpoint's headers and a recipe."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, config_dtype
from ptq_cli.formats.schemes import FLOAT_SCALES
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import ModuleGraph, is_expert, module_of
from ptq_cli.plan.fit import loading_fault
from ptq_cli.plan.fused import work_units
from ptq_cli.plan.groups import settle_group_sizes
from ptq_cli.plan.plan import Layer, LayoutName, Plan
from ptq_cli.plan.sampling import with_calibration_defaults
from ptq_cli.plan.select import select
from ptq_cli.plan.steps import check_steps, plan_transforms
from ptq_cli.plan.survey import survey
from ptq_cli.plan.tables import with_head_quantized
from ptq_cli.recipe.merge import overruled_method, resolve
from ptq_cli.recipe.model import Recipe, ScaleKeys
from ptq_cli.recipe.settings import LayerSettings, settings_for
from ptq_cli.targets.auto.target import is_only_for_servers, serving_notes, with_groups
from ptq_cli.targets.compressed.config import wants_dequantize
from ptq_cli.targets.compressed.served import without_float_only
from ptq_cli.targets.compressed.target import (
    SERVING,
    fused_objections,
    hardware_note,
    objections,
    split_objections,
    takes_negative_scales,
)
from ptq_cli.targets.integers.target import EXPORT_TARGETS, for_export, require_exportable
from ptq_cli.targets.mlx.config import SPLIT_BY_MLX

if TYPE_CHECKING:
    from ptq_cli.targets.gguf.form import GgufLayout

# Layers below this share of the weights are not worth a layout that no runtime loads.
_MINOR_SHARE = 0.25


def make_plan(
    source: Checkpoint, requested: Recipe, code: ModelCode, is_draft: bool = False, form: "GgufLayout | None" = None
) -> Plan:
    """The plan for a checkpoint under a recipe. A draft's schemes are not yet chosen, so no target checks them.

    `form` is that of an earlier plan for the same GGUF file, which saves making it again.
    """
    recipe = resolve(requested)
    target = _folder_target(recipe)
    notes = [note] if requested.method and (note := overruled_method(recipe)) else []
    recipe, sizing = with_calibration_defaults(recipe, source)
    notes += sizing
    source, graph = survey(source, recipe, code, notes)
    rotations, source, graph = plan_transforms(recipe, source, graph, notes)
    if recipe.target == "gguf":
        from ptq_cli.targets.gguf import planning as gguf

        gguf.check_steps_for_gguf(recipe)
        form = form or gguf.gguf_form(source, graph, recipe.gguf_template)
        source, graph = gguf.with_tables(source, graph, form)
        notes += form.notes
    elif recipe.quantize_head:
        graph = with_head_quantized(source, graph)
    layer_settings, kept = select(graph, recipe)
    layers = [_layer(source, graph, name, settings) for name, settings in layer_settings.items()]
    if form:
        layers = gguf.settle_types(layers, recipe, graph, form, kept, notes)
    if target != "ptq":
        layers = without_float_only(layers, target, source.config, kept)
        convolutions = [layer for layer in layers if "convolution" in layer.role.kind]
        layers = _without_if_minor(layers, convolutions, "runtimes load convolutions only in float", kept, notes)
    if recipe.target == "mlx":
        # It splits this matrix of latent attention as it loads, and would round the halves afresh.
        kept |= {each.name: "mlx-lm would round it again" for each in layers if each.name.endswith(SPLIT_BY_MLX)}
        layers = [layer for layer in layers if layer.name not in kept]
        others = [layer for layer in layers if "convolution" in layer.role.kind]
        layers = _without_if_minor(layers, others, "mlx-lm loads convolutions only in float", kept, notes)
    if target not in ("ptq", *SERVING):
        narrow = [layer for layer in _unpackable(layers, graph) if layer.scheme.element.bits < 8]
        layers = _without_if_minor(layers, narrow, "transformers cannot load this layer packed", kept, notes)
    layers = settle_group_sizes(layers if is_draft else with_groups(layers, graph, recipe, target, notes), notes)
    if (is_open := target == "auto" and not is_draft) and is_only_for_servers(layers, graph, source.config):
        target = "vllm"
    layers = for_export(recipe.target or "", _with_scales_for(target, layers, notes), notes)
    for layer in layers:
        layer.settings.check()
    if recipe.target in EXPORT_TARGETS and not is_draft:
        require_exportable(recipe.target, source, layers, recipe.kv_cache is not None)
    check_steps(recipe, layers)
    judged = [] if is_draft and target != "auto" else layers
    layout = _choose_layout(target, judged, graph, notes)
    notes += serving_notes(layers, graph) if is_open and layout == "compressed-tensors" else ()
    notes += [note] if recipe.target == "vllm" and (note := hardware_note(judged)) else []
    if layout == "compressed-tensors" and _unpackable(layers, graph) and target not in SERVING:
        # transformers takes integer experts only packed.
        layers = [one if is_expert(one.name) else replace(one, packed=one.scheme.element.bits < 8) for one in layers]
    split = split_objections(recipe.tensor_parallel or 1, [] if is_draft else layers, source.config or {}, target)
    if problem := next(split, None):
        raise InputError(f"The result could not be split {recipe.tensor_parallel} ways: {problem}. Change the recipe.")
    _refuse_name_clashes(source, layers)
    biases = {
        bias: bits
        for layer in layers
        if (bits := layer.settings.bias_bits) and kept.get(bias := layer.name.removesuffix("weight") + "bias") == "bias"
    }
    kept |= {bias: f"bias, rounded to {bits} bits" for bias, bits in biases.items()}
    attentions = _attentions(source, graph) if recipe.kv_cache else {}
    units = work_units(layers)
    plan = Plan(source, _spelt_out(recipe), graph, layout, units, kept, biases, attentions, rotations, notes, form)
    return replace(plan, is_draft=True) if is_draft else _tried_in_transformers(plan, target, code)


def under_settings(plan: Plan, layers: list[Layer], settings: LayerSettings) -> list[Layer]:
    """The layers as the plan would have them under other settings, whose group size is already chosen."""
    layers = [_layer(plan.source, plan.graph, each.name, settings) for each in layers]
    return for_export(plan.recipe.target or "", _with_scales_for(_folder_target(plan.recipe), layers, []), [])


def _folder_target(recipe: Recipe) -> str:
    """The runtime that has to load the folder. Other formats are written from one in ptq's own layout."""
    return "ptq" if recipe.target in ("gguf", *EXPORT_TARGETS) else recipe.target or "auto"


def _layer(source: Checkpoint, graph: ModuleGraph, name: str, settings: LayerSettings) -> Layer:
    # Runtimes cast scales to the config's dtype on loading, so they are rounded to it before codes are chosen.
    stated, tensor, scheme = config_dtype(source.config), source.tensors[name], settings.scheme
    scale_dtype = stated if stated in ("F16", "BF16") else tensor.dtype
    scale_dtype = "F16" if scheme.block_type else scale_dtype
    packed = scheme.is_weight_only_integer or scheme.element.bits < 8
    return Layer(tensor, graph.roles[name], settings, scale_dtype, packed)


def _without_if_minor(
    layers: list[Layer], awkward: list[Layer], reason: str, kept: dict[str, str], notes: list[str]
) -> list[Layer]:
    sizes = {layer.name: layer.tensor.size for layer in awkward}
    if not 0 < sum(sizes.values()) < _MINOR_SHARE * sum(layer.tensor.size for layer in layers):
        return layers
    kept |= dict.fromkeys(sizes, reason)
    notes.append(f"Kept in float, since {reason}: {listing(sizes)}. --target ptq takes them.")
    return [layer for layer in layers if layer.name not in sizes]


def _unpackable(layers: list[Layer], graph: ModuleGraph) -> list[Layer]:
    return [layer for layer in layers if layer.packed and layer.role.module in graph.unpackable]


def _with_scales_for(target: str, layers: list[Layer], notes: list[str]) -> list[Layer]:
    """The layers with the signs, scale formats and zero points that the target can load."""
    unsafe = {layer.name for layer in layers if layer.scheme.signed_scales and not takes_negative_scales(target, layer)}
    if unsafe:
        server = target if target in SERVING else "a server"
        notes.append(f"Scales stay positive in {len(unsafe)} layers: {server} may pick a kernel that needs them so.")
    layers = [layer.with_scheme(signed_scales=False) if layer.name in unsafe else layer for layer in layers]
    if target in ("auto", "ptq"):
        return layers
    own = {each.scheme.scale_format for each in layers if each.scheme.scale_format.config_keys is None}
    notes += sorted({f"{each.name.capitalize()} scales are written expanded, for {target}." for each in own})
    layers = [one.with_scheme(scale_format=FLOAT_SCALES) if one.scheme.scale_format in own else one for one in layers]
    if any(each.scheme.zero_points == "real" for each in layers):
        notes.append(f"Zero points are whole numbers, for {target}.")
    return [each.with_scheme(zero_points="integer") if each.scheme.zero_points == "real" else each for each in layers]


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


def _choose_layout(target: str, layers: list[Layer], graph: ModuleGraph, notes: list[str]) -> LayoutName:
    if target == "ptq":
        return "ptq"
    problem = next(objections("transformers" if target == "auto" else target, layers, graph), None)
    if target not in SERVING and any(layer.scheme.element.bits < 8 for layer in _unpackable(layers, graph)):
        problem = problem or "transformers fails on this architecture's packed layers, so it needs 8 bits"
    if problem:
        return _own_layout(target, problem, notes)
    if target == "auto" and (problem := next(fused_objections(layers, graph), None)):
        notes.append(f"vLLM and SGLang cannot serve the result: {problem}.")
    if target in SERVING and (problem := next(objections("transformers", layers, graph), None)):
        notes.append(f"transformers will not load the result, though {target} and ptq_cli.load will: {problem}.")
    is_microscaled = (layer.scheme.scale_format.is_microscaling and layer.scale_dtype != "BF16" for layer in layers)
    if target not in SERVING and any(is_microscaled):
        notes.append('transformers runs NVFP4 and MX weights only with dtype="bfloat16".')
    return "compressed-tensors"


def _tried_in_transformers(plan: Plan, target: str, code: ModelCode) -> Plan:
    """The plan, in ptq's layout if the model is outside the family table and transformers cannot load the result."""
    plan = replace(plan, dequantizes=wants_dequantize(plan))
    if plan.layout == "compressed-tensors" and plan.graph.basis == "meta device" and target not in SERVING:
        if (problem := loading_fault(plan, code)) and plan.dequantizes:
            problem = loading_fault(plan := replace(plan, dequantizes=False), code)
        if problem:
            return replace(plan, layout=_own_layout(target, problem, plan.notes))
    if target not in SERVING and plan.layers[0].scheme.activations and plan.dequantizes:
        plan.notes.append("transformers runs this model with float activations, and so loses less than ptq measures.")
    return plan


def _own_layout(target: str, problem: str, notes: list[str]) -> LayoutName:
    if target != "auto":
        raise InputError(f"--target {target} cannot run this: {problem}. Change the recipe, or use --target ptq.")
    notes.append(f"Only ptq_cli.load and `ptq export` will read the result: {problem}.")
    return "ptq"


def _refuse_name_clashes(source: Checkpoint, layers: list[Layer]) -> None:
    for layer in layers:
        if taken := (layer.slots().keys() & source.tensors.keys()) - {layer.name}:
            raise InputError(f"Quantizing {layer.name} would overwrite {listing(taken)}. Keep it with --ignore.")


def _spelt_out(recipe: Recipe) -> Recipe:
    """The recipe with its strategy's defaults filled in, so that the manifest's copy outlives a change in them."""
    given = (recipe.scales or ScaleKeys()).given()
    scales = {key: given[key] for key in given if key in ScaleKeys.model_fields} | settings_for(recipe).strategy.options
    steps = recipe.model_dump(include={"tuning", "distillation"}, exclude_none=True)
    return Recipe(**recipe.given() | {"scales": scales} | steps)
