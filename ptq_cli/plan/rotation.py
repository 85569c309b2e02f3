"""Which tensors the `hadamard` step rotates. Unlike a rescaling, it spans the model, so it needs a known family."""

import re
from dataclasses import replace

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError, listing
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.models.families import FAMILIES, known_graph
from ptq_cli.models.graph import ModuleGraph
from ptq_cli.models.modules import sentence_modules
from ptq_cli.plan.plan import Place, Plan, Rotation
from ptq_cli.recipe.model import Transform

_HEAD = "lm_head.weight"
# Within a block: each norm with the layers that read it, and the layers that add to the residual stream.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj", "mlp.gate_up_proj"),
}
_WRITERS = ("self_attn.o_proj", "mlp.down_proj")


def with_rotations(plan: Plan, step: Transform) -> Plan:
    """The plan with its rotations. A tied head gets a tensor of its own if the residual stream is rotated."""
    source, graph, config = plan.source, plan.graph, plan.source.config or {}
    family = FAMILIES.get(str(config.get("model_type")))
    blocks = [match[1] for name in source.tensors if (match := re.fullmatch(r"(.*)self_attn\.o_proj\.weight", name))]
    if family is None or graph.basis != "family table" or not blocks:
        known = listing((name for name, each in FAMILIES.items() if each.prefix == "model"), 20)
        raise InputError(f"The hadamard step does not know how {source.name} is wired. It takes {known}. Remove it.")
    rotations = [_of_values(block, source) for block in blocks]
    base = blocks[0].partition("layers.")[0]
    embedding, is_tied = base + "embed_tokens.weight", config.get("tie_word_embeddings", family.ties_by_default)
    is_causal = "CausalLM" in str(config.get("architectures")) and (is_tied or _HEAD in source.tensors)
    obstacle = None if is_causal else "it has no language-model head to rotate back in"
    if sentence_modules(source.folder):
        obstacle = "its embeddings are the stream itself"
    if family.norms_outputs:
        obstacle = "it has norms after its attention and MLP"
    if obstacle and step.residual is True:
        raise InputError(f"The residual stream of {source.name} cannot be rotated: {obstacle}. Set residual: false.")
    if obstacle and step.residual == "auto":
        plan = plan.noting(f"Only attention's values are rotated, not the residual stream: {obstacle}.")
    if not obstacle and step.residual:
        if is_tied:
            source, graph = _untied(source, embedding)
            plan = plan.noting(
                f"Rotating the residual stream unties the head from the embedding, which adds "
                f"{format_size(source.tensors[_HEAD].nbytes)}. With residual: false, it adds nothing."
            )
        rotations.insert(0, _of_residual(blocks, base, source, family.norm_offset))
    _check_shapes(rotations, source)
    return replace(plan, source=source, graph=graph, rotations=rotations)


def _untied(source: Checkpoint, embedding: str) -> tuple[Checkpoint, ModuleGraph]:
    if embedding not in source.tensors:
        raise InputError(f"The hadamard step needs {embedding}, which {source.name} lacks.")
    tensors = source.tensors | {_HEAD: source.tensors.get(_HEAD) or replace(source.tensors[embedding], name=_HEAD)}
    config = (source.config or {}) | {"tie_word_embeddings": False}
    graph = known_graph(config, tensors)
    assert graph is not None
    return replace(source, tensors=tensors, config=config), graph


def _of_values(block: str, source: Checkpoint) -> Rotation:
    """The rotation of a block's values: attention only mixes positions, so a head's may be in any basis."""
    config, output = source.config or {}, block + "self_attn.o_proj.weight"
    heads, width = config.get("num_attention_heads"), source.tensors[output].shape[1]
    shared = config.get("num_key_value_heads") or heads
    if not isinstance(heads, int) or not isinstance(shared, int) or heads < 1 or width % heads:
        raise InputError(f"The hadamard step needs a num_attention_heads in config.json that divides {width}.")
    size, is_fused = width // heads, block + "self_attn.qkv_proj.weight" in source.tensors
    module, start = ("qkv_proj", width + shared * size) if is_fused else ("v_proj", 0)
    return Rotation("values", size, [*_outputs(f"{block}self_attn.{module}", source, start), (output, 1, 0)])


def _of_residual(blocks: list[str], base: str, source: Checkpoint, norm_offset: float) -> Rotation:
    norms = {base + "norm.weight": [_HEAD]} | {
        f"{block}{norm}.weight": [name for reader in readers if (name := f"{block}{reader}.weight") in source.tensors]
        for block in blocks
        for norm, readers in _READERS.items()
    }
    places = [(name, 1, 0) for names in ([base + "embed_tokens.weight"], *norms.values()) for name in names]
    places += [place for block in blocks for writer in _WRITERS for place in _outputs(block + writer, source, 0)]
    return Rotation("residual", source.tensors[_HEAD].shape[-1], places, norms, norm_offset)


def _outputs(module: str, source: Checkpoint, start: int) -> list[Place]:
    bias = [(f"{module}.bias", 0, start)] if f"{module}.bias" in source.tensors else []
    return [(f"{module}.weight", 0, start), *bias]


def _check_shapes(rotations: list[Rotation], source: Checkpoint) -> None:
    for rotation in rotations:
        for name, axis, start in (*rotation.places, *((norm, 0, 0) for norm in rotation.norms)):
            tensor = source.tensors.get(name)
            length = tensor.shape[axis] - start if tensor and len(tensor.shape) > axis else 0
            is_whole = length == rotation.size if rotation.space == "residual" else length % rotation.size == 0
            if tensor is None or tensor.dtype not in WEIGHT_DTYPES or length <= 0 or not is_whole:
                raise InputError(
                    f"The hadamard step cannot rotate {source.name}: {name} is missing, or does not fit its "
                    "config.json. Remove the step."
                )
