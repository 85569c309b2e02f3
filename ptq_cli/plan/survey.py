"""Finding out what a checkpoint's tensors are, and refusing the checkpoints that ptq cannot take."""

import re
from dataclasses import replace

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.dequantize import dequantized
from ptq_cli.checkpoint.stacks import is_stack, unstacked
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import FAMILIES, fits_table, known_graph
from ptq_cli.models.graph import OUTPUT_AXES, ModuleGraph, Role, expert_place, guess_graph, module_of
from ptq_cli.models.modules import sentence_modules
from ptq_cli.plan.drafts import draft_tensors, with_draft_layers
from ptq_cli.plan.fit import checked_against_config
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.rules import Rules
from ptq_cli.plan.tables import with_kinds
from ptq_cli.recipe.model import Recipe
from ptq_cli.recipe.patterns import matches

_QUANTIZED_NAME = re.compile(
    r"(^|\.)(weight_packed|weight_scale(_inv|_2)?|qweight|qzeros|SCB|weight\.absmax|\w+_proj_(blocks|scales))$"
)
_GENERATES = re.compile(r"ConditionalGeneration|CausalLM|ImageTextToText|LMHead|Chat")
_TOWER = re.compile(
    r"(^|\.)((vision|audio|image)_(tower|model|encoder|projector|adapter|embed_tokens)|visual|vpm|resampler|connector"
    r"|(multi_modal|mm)_projector|embed_(vision|audio)|mlp1|qformer|language_projection)\."
)


def survey(source: Checkpoint, recipe: Recipe, code: ModelCode, target: Rules) -> Plan:
    """A plan without layers: the source in float and with a matrix for each expert, and its module graph."""
    source = _as_embedder(dequantized(source))
    _refuse_quantized(source)
    graph, notes = roles_in(source, code)
    if graph.basis == "meta device" and not code.trusts_remote:
        _refuse_unequal_experts(source, graph.roles)
    plan = checked_against_config(Plan(source, recipe, target, graph, notes=[*source.notes, *notes]), code)
    return with_draft_layers(_with_experts_apart(plan if recipe.quantize_vision else _with_towers_kept(plan)))


def _with_experts_apart(plan: Plan) -> Plan:
    source, graph, recipe = plan.source, plan.graph, plan.recipe
    stacks = {name for name, role in graph.roles.items() if role.kind == "fused experts"}
    stacks |= {name for name in draft_tensors(source) if is_stack(source.tensors[name])}
    if not plan.target.splits_flat_stacks:
        stacks = {name for name in stacks if len(source.tensors[name].shape) == 3}
    split = unstacked(source, stacks)
    ignored = {
        name
        for name, stack in split.stacks.items()
        if all(any(matches(each, (name, part, module_of(part))) for each in recipe.ignore) for part in stack.parts)
    }
    source = unstacked(source, stacks - ignored)
    roles = {name: graph.roles.get(name) or Role("linear", module_of(name)) for name in source.tensors}
    homes = {part: name for name, stack in source.stacks.items() for part in stack.parts}
    return replace(plan, source=source, graph=replace(graph, roles=roles, stack_of=homes))


def roles_in(checkpoint: Checkpoint, code: ModelCode) -> tuple[ModuleGraph, list[str]]:
    """The module graph of a checkpoint, from its names, shapes and config, with a note if it had to be guessed."""
    config, notes = checkpoint.config or {}, []
    if code.factory:
        from ptq_cli.models.meta import ask_factory

        return ask_factory(checkpoint, code), []
    if not code.trusts_remote and (graph := known_graph(config, checkpoint.tensors)):
        return graph, []
    if "model_type" in config:
        from ptq_cli.models.meta import ask_transformers

        try:
            return ask_transformers(checkpoint, code), []
        except InputError as error:
            notes.append(f"Layers are told apart by name and shape, because {error}.")
    is_tied = config.get("tie_word_embeddings") is True
    return guess_graph(checkpoint.tensors, ties_embeddings=is_tied, has_base_model="model_type" in config), notes


def _as_embedder(source: Checkpoint) -> Checkpoint:
    """A SentenceTransformer is saved without a head, even where its config names a class that needs one."""
    config = source.config or {}
    if not (family := FAMILIES.get(str(config.get("model_type")))) or not sentence_modules(source.folder):
        return source
    headless = config | {"architectures": [f"{family.name}Model"]}
    lacks_head = fits_table(headless, source.tensors) and not fits_table(config, source.tensors)
    return replace(source, config=headless) if lacks_head else source


def _refuse_quantized(checkpoint: Checkpoint) -> None:
    config = checkpoint.config or {}
    inner = config.get("text_config")
    sections = (config, inner if isinstance(inner, dict) else {})
    keys = ("quantization_config", "compression_config", "quantization")
    signs = [f"config.json has {key}" for section in sections for key in keys if section.get(key)]
    for name, tensor in checkpoint.tensors.items():
        is_coded_matrix = tensor.dtype.startswith(("F8", "I", "U")) and len(tensor.shape) > 1
        if _QUANTIZED_NAME.search(name) or (is_coded_matrix and name.endswith("weight")):
            signs.append(f"it holds {name} as {tensor.dtype}")
    if signs:
        raise InputError(
            f"{checkpoint.name} is already quantized: {' and '.join(signs[:2])}. Give its fp32, fp16 or bf16 original."
        )


def _with_towers_kept(plan: Plan) -> Plan:
    """The plan with a language model's vision and audio towers kept in float: text does not calibrate them."""
    weights = [name for name, role in plan.graph.roles.items() if role.kind in (*OUTPUT_AXES, "fused experts")]
    towers = [name for name in weights if _TOWER.search(name)]
    if not (0 < len(towers) < len(weights) and _GENERATES.search(str((plan.source.config or {}).get("architectures")))):
        return plan
    note = f"The {len(towers)} layers that read images or sound stay in float. --quantize-vision takes them too."
    return replace(plan, graph=with_kinds(plan.graph, dict.fromkeys(towers, "tower"))).noting(note)


def _refuse_unequal_experts(source: Checkpoint, roles: dict[str, Role]) -> None:
    layers: dict[str, dict[int, dict[str, tuple[int, ...]]]] = {}
    for name, role in roles.items():
        if role.kind == "linear" and (place := expert_place(name)):
            layers.setdefault(place.layer, {}).setdefault(place.number, {})[place.leaf] = source.tensors[name].shape
    for layer, experts in layers.items():
        # Ernie 4.5 VL's second half, for images, is a mixture of its own.
        halves = (source.config or {}).get("model_type") == "ernie4_5_vl_moe"
        for index in range(1, count := max(experts) + 1):
            like = count // 2 if halves and index >= count // 2 else 0
            first, other = experts.get(like, {}), experts.get(index, {})
            if leaf := min((each for each in {*first, *other} if first.get(each) != other.get(each)), default=None):
                shapes = [list(each[leaf]) if leaf in each else "missing" for each in (first, other)]
                raise InputError(
                    f"Runtimes need experts of equal shape, but {layer}.{like}.{leaf} is {shapes[0]} and "
                    f"{layer}.{index}.{leaf} is {shapes[1]}. Download or export the model again."
                )
