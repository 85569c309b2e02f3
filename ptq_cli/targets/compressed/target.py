"""What every runtime of the compressed-tensors layout asks. docs/runtimes.md has the versions behind the rules."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.schemes import FLOAT_SCALES, Scheme
from ptq_cli.models.graph import ModuleGraph, is_expert
from ptq_cli.plan.plan import LayoutName, Plan, Weight
from ptq_cli.release.contents import Contents, read_contents
from ptq_cli.release.declared import Declared
from ptq_cli.targets.compressed.config import quantization_config
from ptq_cli.targets.compressed.names import RUNTIMES, Runtime
from ptq_cli.targets.compressed.served import ServedModel
from ptq_cli.targets.steps import kept_if_minor, with_whole_zero_points
from ptq_cli.targets.target import Target

_EXPERT_LEAVES = (".gate_proj.weight", ".up_proj.weight", ".down_proj.weight")


class CompressedTensors(Target):
    loads_folders = True
    servers: tuple[Runtime, ...] = RUNTIMES
    """A layer stays in float if all of these build it so."""
    runs_transforms = False

    def objection_to(self, layer: Weight) -> str | None:
        """To a layer that the layout can express."""
        return None

    def takes_experts(self, scheme: Scheme) -> bool:
        if scheme.is_weight_only_integer:
            return scheme.block.rows == 1 and scheme.zero_points == "none"
        is_channel_fp8 = scheme.element == E4M3 and scheme.name != "fp8" and scheme.block.granularity == "channel"
        return scheme.name.startswith(("mxfp4", "w4afp8")) or is_channel_fp8

    def takes_apart(self, expert: str, graph: ModuleGraph) -> bool:
        """Whether it loads this matrix of a stack of experts by itself."""
        return expert.endswith(_EXPERT_LEAVES)

    def takes_negative_scales(self, layer: Weight) -> bool:
        return True

    def layer_objections(self, layers: Sequence[Weight]) -> Iterator[str]:
        for layer in layers:
            problem = _inexpressible(layer) or self.objection_to(layer)
            if not problem and is_expert(layer.name) and not self.takes_experts(layer.scheme):
                problem = f"{self.name} rejects or misreads experts in {layer.scheme.label}"
            if problem:
                yield f"{problem} ({layer.name})"

    def objections(self, layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
        yield from self.layer_objections(layers)
        found = {layer.name: layer.scheme for layer in layers if is_expert(layer.name)}
        experts = [name for name, role in graph.roles.items() if role.kind == "linear" and is_expert(name)]
        if 0 < len(found) < len(experts) or len(set(found.values())) > 1:
            yield "one scheme serves all experts, so none can be ignored or differ"
        if whole := [name for name in found if name in graph.stack_of and not self.takes_apart(name, graph)]:
            yield f"{self.name} cannot load the experts of {graph.stack_of[whole[0]]} as separate matrices"

    def narrow(self, plan: Plan) -> Plan:
        models = [ServedModel(each, plan.source.config) for each in self.servers]
        names = [name for name in plan.by_name if all(model.builds_in_float(name) for model in models)]
        reason = f"{'serving runtimes' if models[1:] else self.name} can load it only in float"
        if not (plan := plan.keeping(dict.fromkeys(names, reason))).layers:
            raise InputError(f"There is nothing to quantize: {reason} ({listing(names)}). Use --target ptq.")
        convolutions = [layer for layer in plan.layers if "convolution" in layer.role.kind]
        return kept_if_minor(plan, convolutions, "runtimes load convolutions only in float")

    def suit(self, plan: Plan) -> Plan:
        layers = (plan := self.with_safe_signs(plan, self.name)).layers
        own = {each.scheme.scale_format for each in layers if each.scheme.scale_format.config_keys is None}
        notes = sorted({f"{each.name.capitalize()} scales are written expanded, for {self.name}." for each in own})
        layers = [x.with_scheme(scale_format=FLOAT_SCALES) if x.scheme.scale_format in own else x for x in layers]
        return with_whole_zero_points(plan.with_layers(layers).noting(*notes))

    def with_safe_signs(self, plan: Plan, server: str) -> Plan:
        unsafe = {x.name for x in plan.layers if x.scheme.signed_scales and not self.takes_negative_scales(x)}
        note = f"Scales stay positive in {len(unsafe)} layers: {server} may pick a kernel that needs them so."
        layers = (layer.with_scheme(signed_scales=False) if layer.name in unsafe else layer for layer in plan.layers)
        return plan.with_layers(layers).noting(note) if unsafe else plan

    def layout(self, plan: Plan) -> LayoutName:
        return "compressed-tensors"

    def quantization_config(self, plan: Plan) -> dict[str, Any]:
        return quantization_config(plan)

    def folder_objections(self, declared: Declared, contents: Contents) -> Iterator[str]:
        yield from self.objections(contents.layers, contents.graph)
        yield from self.storage_objections(declared, contents)
        if declared.has_online_transforms and not self.runs_transforms:
            yield "it passes over the transforms that the config asks for at run time"

    def storage_objections(self, declared: Declared, contents: Contents) -> Iterator[str]:
        """Those that only files can raise, and no plan."""
        yield from ()

    def can_load(self, folder: Path) -> bool:
        declared = Declared.of((checkpoint := open_checkpoint(folder)).config)
        return not any(self.folder_objections(declared, read_contents(checkpoint, declared)))


def _inexpressible(layer: Weight) -> str | None:
    if layer.scheme.block_type:
        return f"the compressed-tensors layout has no {layer.scheme.label}"
    if layer.role.kind not in ("linear", "token head", "uncalibrated"):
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
