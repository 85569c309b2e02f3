"""What both vLLM and SGLang would reject or misread."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from ptq_cli.base.errors import listing
from ptq_cli.checkpoint.checkpoint import CONFIG, read_json_object
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import OUTPUT_AXES, ModuleGraph, is_expert
from ptq_cli.models.usage import architecture_of
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.plan import Plan, Weight
from ptq_cli.release.contents import Contents
from ptq_cli.release.declared import SERVED_ONLY, Declared
from ptq_cli.report.card import Use
from ptq_cli.targets.compressed.config import wants_dequantize
from ptq_cli.targets.compressed.served import ServedModel
from ptq_cli.targets.compressed.target import CompressedTensors
from ptq_cli.targets.serving.lookup import lookup_objections
from ptq_cli.targets.transformers.target import TARGET as TRANSFORMERS

USUAL_BITS = (4, 8)
_GROUP_SIZES = (32, 64, 128)
_W4AFP8_EXPERT_TILE = 256


class Server(CompressedTensors):
    expert_blocks: ClassVar = {"fp8": "tensor", "fp8-block": "tile", "nvfp4": "group", "nvfp4a16": "group"}
    """The schemes in which it runs experts and transformers does not, with what shares a scale."""

    def objection_to(self, layer: Weight) -> str | None:
        scheme, granularity = layer.scheme, layer.scheme.block.granularity
        if scheme.is_weight_only_integer:
            if granularity not in ("channel", "group"):
                return "weight-only integers need a scale per channel or group"
            if granularity == "group" and scheme.block.columns not in _GROUP_SIZES:
                return f"its kernels take groups of {listing(_GROUP_SIZES)}, not {scheme.block.columns}"
        elif scheme.name == "w4afp8":
            if scheme.zero_points != "none" or scheme.block.label != "g128":
                return "w4afp8 needs symmetric weights in groups of 128"
            if is_expert(layer.name) and any(size % _W4AFP8_EXPERT_TILE for size in layer.shape):
                return f"its kernel for experts in w4afp8 needs widths that {_W4AFP8_EXPERT_TILE} divides"
        elif scheme.element.config_type == "int":
            if scheme.zero_points != "none" or granularity not in ("tensor", "channel"):
                return "8-bit activations need symmetric weights with a scale per tensor or channel"
        elif not scheme.scale_format.is_microscaling:
            if scheme.block.label not in (("128x128",) if scheme.name == "fp8-block" else ("tensor", "channel")):
                return "FP8 needs a scale per tensor or channel, or the 128x128 tiles of fp8-block"
        elif scheme.name == "mxfp8a16":
            return f"it has no kernel for {scheme.name}"
        return None

    def takes_experts(self, scheme: Scheme) -> bool:
        return super().takes_experts(scheme) or self.expert_blocks.get(scheme.name) == scheme.block.granularity

    def takes_negative_scales(self, layer: Weight) -> bool:
        """Not all kernels for experts are known to."""
        return not is_expert(layer.name)

    def objections(self, layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
        yield from super().objections(layers, graph)
        yield from fused_objections(layers, graph)

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        plan = replace(super().accept(plan, code), dequantizes=wants_dequantize(plan))
        problem = next(TRANSFORMERS.objections(plan.layers, plan.graph), None)
        note = f"transformers will not load the result, though {self.name} and ptq_cli.load will: {problem}."
        return plan.noting(note) if problem else plan

    def quantization_config(self, plan: Plan) -> dict[str, Any]:
        is_beyond = plan.graph.has_unsplittable(plan.by_name) or any(TRANSFORMERS.objections(plan.layers, plan.graph))
        return super().quantization_config(plan) | ({"quantization_status": SERVED_ONLY} if is_beyond else {})

    def storage_objections(self, declared: Declared, contents: Contents) -> Iterator[str]:
        for layer in contents.layers:
            is_safe = self.takes_negative_scales(layer) and not layer.scheme.scale_format.has_global_scale
            if not is_safe and (layer.scales().values < 0).any():
                advice = f"quantize with --target {self.name}"
                yield f"it may pick a kernel that needs positive scales ({layer.name}); {advice}"
            if layer.scheme.is_weight_only_integer and not layer.layout.packed:
                yield f"weight-only integers have to be packed ({layer.name})"
        yield from lookup_objections(ServedModel(self.servers[0], contents.config), declared, contents)

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        architecture = architecture_of(read_json_object(place / CONFIG)) or ""
        if re.search("CausalLM|LMHeadModel|ConditionalGeneration", architecture) and self.can_load(place):
            yield Use(self.title, "sh", [f"{self.serve_command} {shlex.quote(name)}"])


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
