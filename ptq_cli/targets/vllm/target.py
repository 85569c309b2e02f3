"""Where vLLM differs from SGLang."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ptq_cli.base.errors import listing
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.groups import DEFAULT_GROUP_SIZES
from ptq_cli.plan.plan import Layer, Plan, Weight
from ptq_cli.plan.select import picked_by
from ptq_cli.targets.compressed.names import VLLM
from ptq_cli.targets.serving.target import USUAL_BITS, Server

if TYPE_CHECKING:
    from ptq_cli.evaluation.runtime import Runtime


class Vllm(Server):
    name, title = "vllm", "vLLM"
    serve_command = "vllm serve"
    servers = (VLLM,)
    runs_transforms = True
    expert_blocks: ClassVar = Server.expert_blocks | {"w8a8": "channel", "mxfp8": "group"}

    def objection_to(self, layer: Weight) -> str | None:
        if layer.scheme.name in ("mxfp4a16", "mxfp8a16"):
            return f"it would quantize the activations of {layer.scheme.name} too"
        return super().objection_to(layer)

    def takes_experts(self, scheme: Scheme) -> bool:
        if not scheme.is_weight_only_integer:
            return super().takes_experts(scheme)
        if scheme.block.granularity == "channel" and scheme.element.bits not in USUAL_BITS:
            return False  # Only Marlin takes a scale per channel.
        return scheme.block.rows == 1 and (scheme.zero_points == "none" or scheme.element.bits == 4)

    def takes_negative_scales(self, layer: Weight) -> bool:
        """It has many kernels, and not all do."""
        return False

    def narrow(self, plan: Plan) -> Plan:
        return with_grouped_experts(super().narrow(plan))

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        plan = super().accept(plan, code)
        return plan.noting(note) if plan.recipe.target == self.name and (note := _hardware_note(plan.layers)) else plan

    def runtime(self, path: Path, threads: int) -> "Runtime":
        from ptq_cli.evaluation.runtime import require_package
        from ptq_cli.targets.vllm.runtime import VllmEngine

        require_package("vllm", "vLLM", "pip install vllm")
        return VllmEngine(path, threads)

    def prefers(self, draft: Plan, layer: Layer) -> bool:
        return not (_is_ungrouped(layer) and is_expert(layer.name) and not draft.recipe.granularity)


def with_grouped_experts(plan: Plan) -> Plan:
    """A mixture with groups, which most of vLLM's kernels need, unless the recipe asks for a scale per channel."""
    ungrouped = set() if plan.recipe.granularity else {each.name for each in plan.layers if _is_ungrouped(each)}
    if rules := [rule for rule in plan.recipe.rules if rule.granularity]:  # They speak only for their own layers.
        ungrouped = set(filter(is_expert, ungrouped)) - picked_by(rules, plan.graph)
    widths = {plan.by_name[name].shape[1] for name in ungrouped if is_expert(name)}
    if not widths or any(width % DEFAULT_GROUP_SIZES[-1] for width in widths):
        return plan
    note = "Scales are per group, and not per channel, since vLLM's kernel for experts on Hopper needs groups."
    return plan.noting(note).with_layers(
        replace(each, settings=replace(each.settings, picks_group_size=True)) if each.name in ungrouped else each
        for each in plan.layers
    )


def _is_ungrouped(layer: Weight) -> bool:
    return layer.scheme.is_weight_only_integer and not layer.scheme.block.columns


def _hardware_note(layers: Sequence[Weight]) -> str | None:
    """Where vLLM has kernels for these layers' weight-only integers, if there are any."""
    if any(layer.scheme.name == "w4afp8" for layer in layers):
        return "vLLM runs w4afp8 only on NVIDIA's Hopper GPUs."
    integers = [layer for layer in layers if layer.scheme.is_weight_only_integer]
    widths = {layer.scheme.element.bits for layer in integers}
    if odd := sorted(widths - set(USUAL_BITS)):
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


TARGET = Vllm()
