"""A compressed-tensors checkpoint as a runtime sees it: from its config and its tensors, with no manifest."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ptq_cli.base.dtypes import WEIGHT_DTYPES
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import WeightLayout
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import ModuleGraph, Role, expert_place
from ptq_cli.plan.plan import module_names
from ptq_cli.plan.survey import roles_in
from ptq_cli.release.declared import SERVED_ONLY, Declared, Group, Targets
from ptq_cli.release.stored import StoredLayer

_PART = re.compile(r"(.*)\.(weight_(packed|shape|g_idx)|(weight|input|output)_(scale|zero_point|global_scale))", re.S)
CACHE_SCALE = re.compile(r".*\.[qkv]_(scale|zero_point)", re.S)
_CLASSES = {"linear": "Linear", "head": "Linear", "embedding": "Embedding"}


@dataclass
class Contents:
    graph: ModuleGraph
    layers: list[StoredLayer] = field(default_factory=list)
    """The quantized layers whose tensors agree with the config."""
    kept: dict[str, StoredTensor] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    embeddings: frozenset[str] = frozenset()
    problems: list[str] = field(default_factory=list)

    @property
    def linear_weights(self) -> list[str]:
        floats = (name for name, each in self.kept.items() if name.endswith(".weight") and len(each.shape) == 2)
        names = (*(layer.name for layer in self.layers), *(name for name in floats if name not in self.embeddings))
        return [name for name in names if self.graph.roles[name].kind in ("linear", "head", "router")]


def read_contents(checkpoint: Checkpoint, declared: Declared, embeddings: frozenset[str] = frozenset()) -> Contents:
    """Reads the layers as the config declares them, noting each mismatch. `embeddings` names known embedding tables."""
    parts: dict[str, list[str]] = {}
    for name in checkpoint.tensors:
        if match := _PART.fullmatch(name):
            parts.setdefault(f"{match[1]}.weight", []).append(name)
    shapes = {name: _shape(name, checkpoint) for name in parts}
    kept = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if not (name in parts or _PART.fullmatch(name) or CACHE_SCALE.fullmatch(name))
    }
    floats = {name: StoredTensor("F32", shape, name, checkpoint.folder, 0) for name, shape in shapes.items() if shape}
    graph, _ = roles_in(replace(checkpoint, tensors=kept | floats), ModelCode())
    contents = Contents(graph, kept=kept, config=checkpoint.config, embeddings=embeddings)
    targets, used = Targets(declared), set()
    problems = contents.problems
    if (status := declared.quantization_status) not in ("compressed", SERVED_ONLY):
        problems.append(f"quantization_status is {status!r}, so runtimes would not unpack the weights.")
    problems += [f"{parts[name][0]} has no weight matrix beside it." for name, shape in shapes.items() if not shape]

    for name, role in graph.roles.items():
        if not name.endswith(".weight") or len((kept.get(name) or floats[name]).shape) != 2:
            continue
        kind = "Embedding" if name in embeddings else _CLASSES.get(role.kind, "Linear" if name in floats else None)
        names = module_names(name, role)
        is_ignored, group = targets.ignores(names, kind), targets.group_of(names, kind)
        scheme = group.scheme() if group and not is_ignored else None
        used.add(id(group))
        if name in kept:
            if scheme and kind:
                problems.append(f"{name} is stored in {kept[name].dtype}, but the config does not ignore it.")
        elif group is None or scheme is None:
            cause = "ignores it" if is_ignored else "has no scheme for it"
            problems.append(f"{name} is quantized, but the config {cause}.")
        else:
            # transformers has no place for the separate experts of some families, which servers do load.
            role = replace(role, kind="linear") if expert_place(name) else role
            layer = _layer(name, role, scheme, declared.packs(group), floats[name].shape, checkpoint)
            found = layer.misfits() + _misdeclared(layer, group)
            found += [f"{part} has no place in {scheme.label}." for part in parts[name] if part not in layer.slots()]
            problems += found
            contents.layers += [] if found else [layer]

    for module in _unstored(graph, checkpoint):
        group = targets.group_of([module], "Linear")
        if group and group.weights and not targets.ignores([module], "Linear"):
            problems.append(f"{module} has no quantized tensors, but the config targets it and does not ignore it.")
    unused = [key for key, each in declared.config_groups.items() if each.weights and id(each) not in used]
    problems += [f"The config's {key} matches no layer." for key in unused]
    has_cache_scales = any(name.endswith(".k_scale") for name in checkpoint.tensors)
    if has_cache_scales != (declared.kv_cache_scheme is not None):
        problems.append("The config's kv_cache_scheme and the k_scale tensors must both be there, or neither.")
    return contents


def _shape(name: str, checkpoint: Checkpoint) -> tuple[int, ...] | None:
    plain, packed, stated = (checkpoint.tensors.get(name + suffix) for suffix in ("", "_packed", "_shape"))
    shape: tuple[int, ...] = ()
    if packed and stated and stated.shape == (2,) and stated.dtype[0] == "I":
        shape = tuple(stated.read().tolist())
    elif packed and len(packed.shape) == 2:
        shape = (packed.shape[0], packed.shape[1] * 2 * (packed.nbytes // max(packed.size, 1)))  # as if of 4 bits
    elif plain:
        shape = plain.shape
    return shape if len(shape) == 2 and 0 < min(shape) <= max(shape) < 1 << 31 else None


def _layer(
    name: str, role: Role, scheme: Scheme, packed: bool, shape: tuple[int, ...], checkpoint: Checkpoint
) -> StoredLayer:
    scale = checkpoint.tensors.get(name + "_scale")
    dtype = scale.dtype if scale and scale.dtype in WEIGHT_DTYPES else "BF16"
    # The planner never quantizes heads or routers, so its rules know them only as the linear layers that they are.
    role = replace(role, kind="linear") if role.kind in ("head", "router") else role
    return StoredLayer(name, role, WeightLayout(scheme, (shape[0], shape[1]), dtype, packed), checkpoint)


def _misdeclared(layer: StoredLayer, group: Group) -> list[str]:
    scheme = layer.scheme
    if group.weights and group.weights.num_bits != scheme.element.bits:
        return [f"The config gives {layer.name} floats of {group.weights.num_bits} bits, which do not exist."]
    if not (layer.layout.packed or scheme.element.can_be_stored(packed=False)):
        return [f"The config's format for {layer.name} does not pack FP{scheme.element.bits}."]
    if scheme.block.granularity == "group" and layer.shape[1] % scheme.block.size(layer.shape)[1]:
        return [f"Groups of {scheme.block.columns} do not divide the {layer.shape[1]} columns of {layer.name}."]
    return []


def _unstored(graph: ModuleGraph, checkpoint: Checkpoint) -> list[str]:
    """The linear modules that a runtime builds with no weight of their own, such as a tied head."""
    if graph.basis == "meta device":
        return list(graph.unstored_linears)
    has_head = re.search("CausalLM|LMHead", str((checkpoint.config or {}).get("architectures")))
    return ["lm_head"] if has_head and all(role.module != "lm_head" for role in graph.roles.values()) else []


def foreign_contents(checkpoint: Checkpoint) -> Contents:
    """The contents of another tool's checkpoint. Raises InputError unless its config and tensors agree."""
    try:
        contents = read_contents(checkpoint, Declared.of(checkpoint.config))
    except InputError as error:
        raise InputError(f"{checkpoint.name} is quantized, but not in a form that ptq reads. {error}") from None
    if contents.problems or not contents.layers:
        problem = next(iter(contents.problems), "It has no quantized layer.")
        raise InputError(f"{checkpoint.name} is damaged. {problem} `ptq verify` lists all that is wrong.")
    return contents
