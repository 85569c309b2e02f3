"""The quantization_config that tells a runtime how to read the tensors."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.scale_formats import ScaleFormat
from ptq_cli.formats.schemes import Activations, Block
from ptq_cli.formats.static import KV_CACHE
from ptq_cli.models.graph import ModuleGraph, expert_place
from ptq_cli.models.usage import starts_with_forward
from ptq_cli.plan.plan import Layer, Plan, module_names
from ptq_cli.targets.compressed.names import RUNTIMES
from ptq_cli.targets.compressed.served import ServedModel

# compressed-tensors' formats for float weights, by the names of the element and the scale format.
_FLOAT_FORMATS = {
    ("e4m3", "float"): "float-quantized",
    ("e2m1", "fp8"): "nvfp4-pack-quantized",
    ("e2m1", "e8m0"): "mxfp4-pack-quantized",
    ("e4m3", "e8m0"): "mxfp8-quantized",
}
# transformers finds the experts' scheme by a regex that has the word, and would otherwise take the first group's.
_EXPERTS = r"re:(.*\.)?experts\.\d+\.\w+$"


def wants_dequantize(plan: Plan) -> bool:
    """Whether transformers should unpack the model as it loads, and not at the top module's first call.

    It would then decode every layer by the first scheme, and have no place for the scales of activations.
    """
    first, layers = plan.layers[0], plan.layers
    return (
        "model_type" in (plan.source.config or {})
        and not starts_with_forward(plan.source.config, plan.source.folder)
        and not (plan.attentions or first.is_static)
        and all(_group(layer) == _group(first) for layer in layers)
    )


def quantization_config(plan: Plan) -> dict[str, Any]:
    groups: list[dict[str, Any]] = []
    members: list[list[str]] = []
    for layer in plan.layers:
        if (group := _group(layer)) not in groups:
            groups.append(group)
            members.append([])
        members[groups.index(group)].append(layer.name)
    # A class is a safe target only where every linear module is known to be quantized or ignored.
    if len(groups) == 1 and plan.graph.basis in ("family table", "meta device"):
        targets = [["Linear"]]
    else:
        targets = [_targets(weights, plan) for weights in members]
    for head in plan.tables:  # vLLM's is no linear module, and may lie inside a language model
        leaves = dict.fromkeys(re.escape(name.rpartition(".")[2]) for name in module_names(head.name, head.role))
        targets[groups.index(_group(head))].append(f"re:(.*\\.)?({'|'.join(leaves)})$")
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": {"targets": targets[i], **group} for i, group in enumerate(groups)},
        "ignore": _float_linears(plan),
        **({"kv_cache_scheme": _activations(KV_CACHE)} if plan.attentions else {}),
        **({"dequantize": True} if plan.dequantizes else {}),
    }


def _targets(weights: list[str], plan: Plan) -> list[str]:
    dense = [name for name in weights if not expert_place(name)]
    names = dict.fromkeys(each for name in dense for each in module_names(name, plan.graph.roles[name]))
    others = [each for name in dense for each in _names_in_any_class(name, plan.graph) if each not in names]
    others += [name for name, needs_regex in _served_names(dense, plan) if needs_regex or name not in names]
    # transformers warns of each target that matches nothing, so the names that it lacks share one.
    return [*names, *([_any_of(others)] if others else []), *([_EXPERTS] if len(dense) < len(weights) else [])]


def _served_names(weights: list[str], plan: Plan) -> Iterator[tuple[str, bool]]:
    """What vLLM and SGLang call the modules that hold just these weights.

    With each comes whether it needs a regex: SGLang rewrites some plain entries into names that it never looks up.
    """
    # Experts are never fused with another layer, and there may be tens of thousands.
    chosen = set(weights)
    matrices = [name for name in _matrices(plan) if name in chosen or not expert_place(name)]
    for runtime in RUNTIMES:
        model = ServedModel(runtime, plan.source.config)
        for module in model.modules(matrices):
            if chosen.issuperset(module.weights):
                yield module.name, model.as_read(module.name) != module.name


def _any_of(names: Iterable[str]) -> str:
    """A regex for exactly these names, with those that differ only in their layer's number as one alternative."""
    numbers: dict[tuple[str, ...], list[str]] = {}
    for name in dict.fromkeys(names):
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        numbers.setdefault((before, *rest[1:]), []).extend(rest[:1])
    alternatives = (f"({'|'.join(found)})".join(map(re.escape, around)) for around, found in numbers.items())
    # transformers would take a regex that spells out this word, as in shared_experts, for that of the experts.
    return f"re:({'|'.join(alternatives)})$".replace("experts", "expert[s]")


def _matrices(plan: Plan) -> list[str]:
    """The weights, quantized or not, for which a runtime may build a linear module."""
    return [
        name
        for name, tensor in plan.source.tensors.items()
        if len(tensor.shape) == 2 and name.endswith(".weight") and plan.graph.roles[name].kind != "embedding"
    ]


def _names_in_any_class(name: str, graph: ModuleGraph) -> list[str]:
    """The names of a weight's module, whether the checkpoint is loaded with its head or without."""
    role, prefix = graph.roles[name], f"{graph.base_prefix}."
    names = module_names(name, role)
    if graph.base_prefix and role.kind != "head":
        other = role.module.removeprefix(prefix) if role.module.startswith(prefix) else prefix + role.module
        if other not in names and f"{other}.weight" not in graph.roles:
            names.append(other)
    return names


def _float_linears(plan: Plan) -> list[str]:
    kept = [name for name in _matrices(plan) if name in plan.kept]
    names = {each for name in kept for each in _names_in_any_class(name, plan.graph)}
    names.update(plan.graph.unstored_linears)
    served = list(_served_names(kept, plan))
    names.update(name for name, needs_regex in served if not needs_regex)
    if rewritten := [name for name, needs_regex in served if needs_regex]:
        names.add(_any_of(rewritten))
    for name in plan.kept:
        if (role := plan.graph.roles[name]).kind == "fused experts":
            # Runtimes look a stack up as its first expert's matrices, under the name that it has once loaded.
            names.update(f"re:{re.escape(each.rpartition('.')[0])}($|\\.)" for each in (name, role.module))
    return sorted(names | _float_towers(plan))


def _float_towers(plan: Plan) -> set[str]:
    """A regex for each vision or audio tower, since runtimes have names of their own inside those of any model type.

    It holds the first part of the tower's name that no quantized layer has in its own.
    """
    towers = [name.split(".")[:-1] for name, role in plan.graph.roles.items() if role.kind == "tower"]
    quantized = [layer.name for layer in plan.layers] if towers else []
    names = [each for name in quantized for each in _names_in_any_class(name, plan.graph)]
    taken = {part for name in (*names, *dict(_served_names(quantized, plan))) for part in name.split(".")}
    roots = {next((part for part in parts if part not in taken and not part.isdigit()), None) for parts in towers}
    return {rf"re:(.*\.)?{re.escape(root)}($|\.)" for root in roots if root}


def _group(layer: Layer) -> dict[str, Any]:
    scheme = layer.scheme
    weights = _arguments(scheme.element, scheme.block, scheme.scale_format, scheme.zero_points != "none")
    group = {"format": _format(layer), "weights": weights}
    return group | ({"input_activations": _activations(scheme.activations)} if scheme.activations else {})


def _format(layer: Layer) -> str:
    scheme = layer.scheme
    if scheme.element.config_type == "int":
        return "pack-quantized" if layer.packed else "int-quantized"
    return _FLOAT_FORMATS[scheme.element.name, scheme.scale_format.name]


def _activations(inputs: Activations) -> dict[str, Any]:
    arguments = _arguments(inputs.element, inputs.block, inputs.scale_format, inputs.asymmetric)
    if inputs.block.granularity == "channel":
        arguments["strategy"] = "token"
    return arguments | {"dynamic": "local" if inputs.scale_format.has_global_scale else not inputs.needs_calibration}


def _arguments(element: ElementFormat, block: Block, scales: ScaleFormat, asymmetric: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "num_bits": element.bits,
        "type": element.config_type,
        "symmetric": not asymmetric,
        "dynamic": False,
        "strategy": block.granularity,
    }
    if block.granularity == "group":
        arguments["group_size"] = block.columns
    if block.granularity == "tile":
        arguments |= {"strategy": "block", "block_structure": [block.rows, block.columns]}
    return arguments | (scales.config_keys or {})
