"""What a GGUF file asks of a plan: a place for every layer, and a type that divides its rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.columns import with_columns_moved
from ptq_cli.formats.block_types import BLOCK_TYPES, BlockType, nearest_type
from ptq_cli.formats.mixes import NEED_DATA, gguf_name
from ptq_cli.formats.schemes import Scheme, gguf_scheme, scheme_key
from ptq_cli.models.graph import OUTPUT_AXES, Kind, ModuleGraph, is_expert
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.plan.select import picked_by
from ptq_cli.plan.tables import with_kinds
from ptq_cli.recipe.model import Recipe
from ptq_cli.release.records import stored_dtype
from ptq_cli.targets.gguf.importance import read_importance
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, PER_LAYER_EMBEDDINGS, GgufLayout
from ptq_cli.targets.gguf.mix_types import mix_types
from ptq_cli.targets.gguf.own_layout import own_layout
from ptq_cli.targets.gguf.template import layout_of_template
from ptq_cli.targets.gguf.usage import with_usage
from ptq_cli.targets.target import Target

_FOR_HEADS = BLOCK_TYPES["Q6_K"]
_SMALLEST_BLOCK = 32


def gguf_layout(plan: Plan, template: str | Path | None) -> GgufLayout:
    """The layout of a surveyed source, by the table of families or from a template."""
    source, graph, ties = plan.source, plan.graph, plan.equal_ties()
    layout = (
        layout_of_template(Path(template).expanduser(), source, graph, ties) if template else own_layout(source, ties)
    )
    return with_usage(layout, source)


@dataclass(frozen=True)
class GgufRules(Target):
    file_layout: GgufLayout | None = None
    """Where the model's tensors go, once a plan has found out."""
    offers_codebooks: bool = True
    """Whether a budget may choose the IQ1 to IQ3 types."""
    importance: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)

    name = "gguf"
    writes_file = True
    own_types = tuple(map(scheme_key, BLOCK_TYPES))
    draft_scheme = "q5-1"  # It divides any row that another type does, and suits any method.

    def view(self, plan: Plan) -> Plan:
        recipe = plan.recipe
        if recipe.kv_cache or recipe.tensor_parallel or any(each.bias_bits for each in (recipe, *recipe.rules)):
            raise InputError("A GGUF file has no place for kv_cache, tensor_parallel or bias_bits. Remove them.")
        if recipe.gguf_template and (recipe.transforms or recipe.distillation):
            raise InputError(
                "Transforms and distillation change norms, and a file with a template takes those from the template. "
                "Use another method, such as realign."
            )
        layout = self.file_layout or gguf_layout(plan, recipe.gguf_template)
        importance = self.importance
        if recipe.importance_matrix and not importance:
            importance = read_importance(Path(recipe.importance_matrix).expanduser(), layout, plan.source)
        target = replace(self, file_layout=layout, importance=importance)
        return _with_tables(replace(plan, target=target), layout).noting(*layout.notes)

    def given_importance(self) -> Mapping[str, np.ndarray]:
        return self.importance

    def scheme_without_data(self, plan: Plan, name: str, asked: Scheme) -> str | None:
        if stored_dtype(plan.source.tensors[name]) == "MXFP4":
            return "mxfp4a16"
        least = (
            "Q6_K" if name == layout_of(plan).source_of(PER_LAYER_EMBEDDINGS) else "Q4_K" if is_expert(name) else "Q8_0"
        )
        is_named = asked.block_type and asked.name != self.draft_scheme
        return asked.name if is_named and asked.element.bits > BLOCK_TYPES[least].element.bits else scheme_key(least)

    def narrow(self, plan: Plan) -> Plan:
        plan = _with_columns_moved(_with_types(plan))
        if not plan.layers:
            raise InputError(f"There is nothing to quantize: GGUF's types need rows that {_SMALLEST_BLOCK} divides.")
        require_data(None, filter(None, (each.scheme.block_type for each in plan.layers)), plan.recipe)
        labels = {layer.name: layer.scheme.label for layer in plan.layers}
        for names in layout_of(plan).sets_of_one_type():
            if len(found := {labels.get(name, "float"): name for name in names}) > 1:
                members = listing(f"{name} is {label}" for label, name in found.items())
                raise InputError(
                    f"GGUF stores these layers as one tensor, of one type, but {members}. Change the rules."
                )
        return plan

    def option_objections(self, draft: Plan, layers: list[Layer]) -> Iterator[str]:
        if layers[0].scheme.name in NEED_DATA and not draft.recipe.has_importance:
            yield f"{layers[0].scheme.label} needs --calib"

    def prefers(self, draft: Plan, layer: Layer) -> bool:
        return self.offers_codebooks or not layer.scheme.codebook_type

    def sets_of_one_scheme(self, plan: Plan) -> list[list[str]]:
        return [names for names in layout_of(plan).sets_of_one_type() if names[0] in plan.by_name]

    def file_bytes(self, plan: Plan) -> int:
        quantized = {x.name: Type[kind.name if (kind := x.scheme.block_type) else "MXFP4"] for x in plan.layers}
        dtypes = {name: plan.kept_slot(name).dtype for name in plan.kept}
        return layout_of(plan).file_bytes(layout_of(plan).types(quantized, dtypes))


def require_data(mix: str | None, kinds: Iterable[BlockType], recipe: Recipe) -> None:
    """Refuses the types that llama.cpp refuses without an importance matrix."""
    if not recipe.has_importance and (
        needy := next((each.name for each in kinds if scheme_key(each.name) in NEED_DATA), None)
    ):
        raise InputError(
            f"{mix or needy} loses too much without data. Give --calib DATA, --calib self or llama.cpp's importance "
            "matrix, or use IQ3_S or Q2_K, which need none."
        )


def layout_of(plan: Plan) -> GgufLayout:
    assert isinstance(plan.target, GgufRules) and plan.target.file_layout
    return plan.target.file_layout


def _with_tables(plan: Plan, layout: GgufLayout) -> Plan:
    """The plan without a tied copy, and with just those tensors as layers that the file can quantize."""
    source, graph = plan.source, plan.graph
    dropped = {copy: name for copy, name in graph.tied.items() if copy not in layout.sources}
    absorbed = {copy: (source.tensors[copy], f"tied to {name}, and stored once") for copy, name in dropped.items()}
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in dropped}
    roles = {name: graph.roles[name] for name in tensors}
    layers, ruled = [name for name, role in roles.items() if role.kind in OUTPUT_AXES], ruled_layers(plan.recipe, graph)
    kinds: dict[str, Kind] = {
        name: "other" if name in layout.sources else "unused" for name in set(layers) - layout.layers
    }
    kinds |= {
        name: "tower" for name in layers if layout.projector and name in layout.projector.sources - layout.sources
    }
    passed = [name for name in layers if name in layout.layers - ruled and stored_dtype(tensors[name]) == "MXFP4"]
    kinds |= dict.fromkeys(filter(None, (*passed, layout.source_of(PER_LAYER_EMBEDDINGS))), "uncalibrated")
    if embeddings := layout.source_of(EMBEDDINGS):
        kinds[embeddings] = "token embedding"
        kinds[layout.source_of(HEAD) or embeddings] = "token head"
    graph = with_kinds(replace(graph, roles=roles, tied={}), kinds)
    return replace(plan, source=replace(source, tensors=tensors, absorbed=source.absorbed | absorbed), graph=graph)


def _with_columns_moved(plan: Plan) -> Plan:
    source = with_columns_moved(
        plan.source, {n: runs for n, runs in layout_of(plan).moved.items() if n in plan.by_name}
    )
    return replace(plan, source=source).with_layers(replace(x, tensor=source.tensors[x.name]) for x in plan.layers)


def _with_types(plan: Plan) -> Plan:
    """The plan with types that divide the rows, and more bits where llama.cpp gives them and no rule names one."""
    ruled, named = ruled_layers(plan.recipe, plan.graph), BLOCK_TYPES.get(gguf_name(str(plan.recipe.scheme)))
    free = {each.name for each in plan.calibrated_layers} - ruled
    theirs = mix_types(named.name, layout_of(plan), free, plan.recipe.has_importance) if named else {}
    settled, kept, moved = [], {}, defaultdict(list)
    for layer in plan.layers:
        if layer.shape[1] % _SMALLEST_BLOCK:
            kept[layer.name] = f"no GGUF type divides its rows of {layer.shape[1]}"
            moved[layer.scheme.label, "float"].append(layer.name)
            continue
        wanted = layer.scheme.block_type
        if layer.role.kind == "token head" and layer.name not in ruled:
            wanted = wanted if wanted and wanted.bits_per_weight > _FOR_HEADS.bits_per_weight else _FOR_HEADS
        if wanted and (kind := nearest_type(wanted, layer.shape[1])):
            is_raised = layer.name in free and theirs.get(layer.name, kind).bits_per_weight > kind.bits_per_weight
            layer = with_type(layer, theirs[layer.name] if is_raised else kind)
            moved[wanted.name, layer.scheme.label] += [layer.name] * (kind != wanted)
        settled.append(layer)
    notes = (
        f"{a} does not divide the rows of {listing(names, 2)}: {b} there." for (a, b), names in moved.items() if names
    )
    return plan.with_layers(settled).keeping(kept).noting(*notes)


def ruled_layers(recipe: Recipe, graph: ModuleGraph) -> set[str]:
    """The layers whose type a rule names."""
    return picked_by((rule for rule in recipe.rules if rule.scheme), graph)


def with_type(layer: Layer, kind: BlockType) -> Layer:
    """The layer with that type. In place of IQ4_NL, a strategy that needs even steps gets Q4_0, of the same size."""
    if kind.name == "IQ4_NL" and layer.settings.strategy.unmet_need(gguf_scheme(kind), layer.settings.shaping):
        kind = BLOCK_TYPES["Q4_0"]
    return replace(layer, settings=replace(layer.settings, scheme=gguf_scheme(kind)), scale_dtype="F16")
