"""What each runtime would reject or misread. docs/runtimes.md has the versions that the rules come from."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ptq_cli.base.errors import listing
from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.graph import OUTPUT_AXES, ModuleGraph, is_expert, module_of
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.plan import Weight
from ptq_cli.targets.compressed.names import RUNTIMES

SERVING = tuple(RUNTIMES)
_SERVED_GROUPS = (32, 64, 128)
# Tensor parallelism cuts these layers along their inputs, and those of fused sets and the like along their outputs.
_CUT_BY_INPUTS = ("o_proj", "down_proj", "out_proj", "w2", "wo", "fc2", "dense", "dense_4h_to_h")
_CUT_BY_OUTPUTS = (
    "q_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "qkv_proj",
    "q_b_proj",
    "w1",
    "w3",
    "wq",
    "fc1",
    "dense_h_to_4h",
)
_CUT_BY_HEADS = ("k_proj", "v_proj", "wk", "wv")
_USUAL_BITS = (4, 8)
_WORD_BITS = 32
_MARLIN_TILE = 64
_EXPERT_LEAVES = (".gate_proj.weight", ".up_proj.weight", ".down_proj.weight")


def objections(target: str, layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
    """Half-sentences on why `target` cannot run these layers from the compressed-tensors layout."""
    yield from layer_objections(target, layers)
    yield from _objections_to_all_experts(target, layers, graph)
    if target in SERVING:
        yield from fused_objections(layers, graph)


def layer_objections(target: str, layers: Sequence[Weight]) -> Iterator[str]:
    """The objections that depend on one layer or one fused set alone."""
    for layer in layers:
        problem = _inexpressible(layer) or (_unserved(layer, target) if target in SERVING else _unloaded(layer))
        if not problem and is_expert(layer.name) and not _suits_experts(layer.scheme, target):
            problem = f"{target} rejects or misreads experts in {layer.scheme.label}"
        if problem:
            yield f"{problem} ({layer.name})"
    if target == "sglang":
        yield from _marlin_objections(layers)


def takes_negative_scales(target: str, layer: Weight) -> bool:
    """Whether the target's kernels all take them. SGLang runs dense integers on Marlin, which does; vLLM has many.

    Not all kernels for experts are known to, and a folder for no target may be served too.
    """
    return target not in (("auto", *SERVING) if is_expert(layer.name) else ("vllm",))


def hardware_note(layers: Sequence[Weight]) -> str | None:
    """Where vLLM has kernels for these layers' weight-only integers, if there are any."""
    integers = [layer for layer in layers if layer.scheme.is_weight_only_integer]
    widths = {layer.scheme.element.bits for layer in integers}
    if odd := sorted(widths - set(_USUAL_BITS)):
        return (
            f"vLLM runs {listing(odd)} bits only with its Humming kernel, on NVIDIA GPUs from Turing on. "
            "For other hardware, keep to w4a16 and w8a16: under a budget, list those in budget.schemes."
        )
    if any(is_expert(layer.name) and not layer.scheme.block.columns for layer in integers):
        return "vLLM runs experts with a scale per channel only with Marlin, on NVIDIA GPUs other than Hopper."
    if widths:
        devices = "NVIDIA and AMD GPUs" if 8 in widths else "NVIDIA, AMD and Intel GPUs, and for CPUs"
        return f"vLLM has kernels of {' and '.join(map(str, sorted(widths)))} bits for {devices}."
    return None


def fused_objections(layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
    by_name = {layer.name: layer for layer in layers}
    for names in fused_sets(name for name, role in graph.roles.items() if role.kind in OUTPUT_AXES):
        schemes = [by_name[name].scheme if name in by_name else None for name in names]
        if len({scheme and scheme.label for scheme in schemes}) > 1:
            members = (f"{n} is {s.label if s else 'float'}" for n, s in zip(names, schemes, strict=True))
            yield f"fused layers need one scheme, but {listing(members)}"
        elif schemes[0] and schemes[0].block.granularity == "tile":
            height = schemes[0].block.rows or 1
            for name in names[:-1]:
                if by_name[name].shape[0] % height:
                    yield f"tiles of {height} rows would straddle the end of {name}, which is fused to the next"


def split_objections(ways: int, layers: Sequence[Weight], config: dict[str, Any], target: str | None) -> Iterator[str]:
    """Half-sentences on why vLLM and SGLang cannot split these layers over that many GPUs."""
    if ways == 1:
        return
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    heads, shared = (
        count if isinstance(count := text.get(key), int) and count > 0 else 0
        for key in ("num_attention_heads", "num_key_value_heads")
    )
    for layer in layers:
        leaf, (outputs, inputs), block = module_of(layer.name).rpartition(".")[2], layer.shape, layer.scheme.block
        if leaf in _CUT_BY_INPUTS:
            # A cut may not fall inside a group, nor inside a packed word.
            per_word = _WORD_BITS // math.gcd(_WORD_BITS, layer.scheme.element.bits)
            word = per_word if layer.scheme.is_weight_only_integer else 1
            if inputs % (ways * (size := math.lcm(block.columns or 1, word))):
                yield f"{inputs} columns cannot be split into {ways} parts that are multiples of {size} ({layer.name})"
        elif leaf in _CUT_BY_OUTPUTS or leaf in _CUT_BY_HEADS:
            parts = min(ways, shared) if leaf in _CUT_BY_HEADS and shared else ways  # too few heads are repeated
            if outputs % (parts * (size := block.rows or 1)):
                yield f"{outputs} rows cannot be split into {parts} parts that are multiples of {size} ({layer.name})"
    if target == "sglang":
        yield from _marlin_objections(layers, ways, shared)
    if heads % ways:
        yield f"{heads} attention heads cannot be split into {ways} parts"
    if shared and shared % ways and ways % shared:
        yield f"{shared} key and value heads can be neither split into {ways} parts nor repeated to fill them"


def _marlin_objections(layers: Sequence[Weight], ways: int = 1, key_value_heads: int = 0) -> Iterator[str]:
    """SGLang has one kernel for dense weight-only integers. It pads the rows to whole tiles, but not the columns."""
    dense = {each.name: each for each in layers if each.scheme.is_weight_only_integer and not is_expert(each.name)}
    for names in fused_sets(dense):
        rows = 0
        for name in names:
            leaf, (outputs, columns) = module_of(name).rpartition(".")[2], dense[name].shape
            if leaf in _CUT_BY_HEADS:
                outputs //= min(ways, key_value_heads or ways)
            elif leaf in _CUT_BY_OUTPUTS:
                outputs //= ways
            elif leaf in _CUT_BY_INPUTS:
                columns //= ways
            rows += outputs
        is_odd = [math.ceil(size / _MARLIN_TILE) % 2 for size in (rows, columns)]
        if columns % _MARLIN_TILE or all(is_odd):
            yield (
                f"SGLang's kernel for weight-only integers needs columns in multiples of 64, and rows or columns in "
                f"multiples of 128, but gets {rows} x {columns} ({listing(names)}); fp8-dynamic does not use it"
            )


def _inexpressible(layer: Weight) -> str | None:
    if layer.scheme.block_type:
        return f"the compressed-tensors layout has no {layer.scheme.label}"
    if layer.role.kind not in ("linear", "token head"):
        return f"the compressed-tensors layout has no {layer.role.kind} layers"
    if not layer.name.endswith(".weight"):
        return "the compressed-tensors layout holds only a module's `weight`"
    if layer.scheme.element.config_type is None:
        return f"the compressed-tensors layout has no {layer.scheme.element.name}"
    if (scales := layer.scheme.scale_format).config_keys is None:
        advice = "though a named --target would get them expanded"
        return f"the compressed-tensors layout has no {scales.name} scales, {advice}"
    if layer.scheme.zero_points == "real":
        return "the compressed-tensors layout has no real zero points, though a named --target would get whole ones"
    return None


def _unloaded(layer: Weight) -> str | None:
    """Half a sentence on why transformers cannot load or run a layer, or None."""
    activations = layer.scheme.activations
    if activations and (size := activations.block.columns) and layer.shape[1] % size:
        return f"transformers needs widths that groups of {size} activations divide, and this is {layer.shape[1]}"
    return None


def _unserved(layer: Weight, target: str) -> str | None:
    scheme = layer.scheme
    granularity, bits = scheme.block.granularity, scheme.element.bits
    if target == "sglang" and layer.role.kind == "token head":
        return "it builds the head in float"
    if scheme.is_weight_only_integer:
        if target == "sglang" and bits not in (4, 8):
            return "weight-only integers must have 4 or 8 bits"
        if target == "sglang" and bits == 8 and scheme.zero_points != "none":
            return "its kernel takes zero points only with 4 bits"
        if granularity not in ("channel", "group"):
            return "weight-only integers need a scale per channel or group"
        if granularity == "group" and scheme.block.columns not in _SERVED_GROUPS:
            return f"its kernels take groups of {listing(_SERVED_GROUPS)}, not {scheme.block.columns}"
    elif scheme.element.config_type == "int":
        if scheme.zero_points != "none" or granularity not in ("tensor", "channel"):
            return "8-bit activations need symmetric weights with a scale per tensor or channel"
    elif not scheme.scale_format.is_microscaling:
        if scheme.block.label not in (("128x128",) if scheme.name == "fp8-block" else ("tensor", "channel")):
            return "FP8 needs a scale per tensor or channel, or the 128x128 tiles of fp8-block"
    elif scheme.name in ("mxfp4a16", "mxfp8a16"):
        if target == "vllm":
            return f"it would quantize the activations of {scheme.name} too"
        if bits == 8:
            return f"it has no kernel for {scheme.name}"
    return None


def _objections_to_all_experts(target: str, layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
    experts = [name for name, role in graph.roles.items() if role.kind == "linear" and is_expert(name)]
    found = [layer for layer in layers if is_expert(layer.name)]
    if not found:
        return
    if len(found) < len(experts) or len({layer.scheme for layer in found}) > 1:
        yield "one scheme serves all experts, so none can be ignored or differ"
    for layer in found:
        stack = graph.stack_of.get(layer.name)
        was_asked = target not in SERVING and graph.basis == "meta device"
        if stack and (stack in graph.unsplittable if was_asked else not layer.name.endswith(_EXPERT_LEAVES)):
            yield f"{target} cannot load the experts of {stack} as separate matrices"
            return


def _suits_experts(scheme: Scheme, target: str) -> bool:
    granularity = scheme.block.granularity
    if scheme.is_weight_only_integer:
        takes_zero_points = target == "vllm" and scheme.element.bits == 4
        if target == "vllm" and granularity == "channel" and scheme.element.bits not in _USUAL_BITS:
            return False  # Only Marlin takes a scale per channel.
        return scheme.block.rows == 1 and (scheme.zero_points == "none" or takes_zero_points)
    is_channel_fp8 = scheme.element == E4M3 and scheme.name != "fp8" and granularity == "channel"
    if scheme.name.startswith("mxfp4") or is_channel_fp8:
        return True
    served = {"fp8": "tensor", "fp8-block": "tile", "nvfp4": "group", "nvfp4a16": "group"}
    served |= {"w8a8": "channel", "mxfp8": "group"} if target == "vllm" else {}
    return target in SERVING and served.get(scheme.name) == granularity
