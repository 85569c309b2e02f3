"""The default: a folder for transformers where it can load one, else for the servers, and else in ptq's layout."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.plan import Layer, LayoutName, Plan, Weight
from ptq_cli.plan.rules import PTQ_LAYOUT
from ptq_cli.targets.serving.target import fused_objections
from ptq_cli.targets.sglang.target import TARGET as SGLANG
from ptq_cli.targets.transformers.target import Transformers
from ptq_cli.targets.vllm.target import TARGET as VLLM
from ptq_cli.targets.vllm.target import with_grouped_experts

# vLLM and SGLang load the experts of these from separate matrices, and transformers does not.
_SERVED_APART = ("granitemoe", "granitemoeshared", "granitemoehybrid", "qwen3_vl_moe")


class Auto(Transformers):
    loads_folders = needs_known_class = False
    splits_flat_stacks = True

    def takes_negative_scales(self, layer: Weight) -> bool:
        return not is_expert(layer.name)  # the folder may be served too

    def narrow(self, plan: Plan) -> Plan:
        return with_grouped_experts(super().narrow(plan))

    def suit(self, plan: Plan) -> Plan:
        return VLLM.suit(plan) if _is_only_for_servers(plan) else self.with_safe_signs(plan, "a server")

    def layout(self, plan: Plan) -> LayoutName:
        return "ptq" if self.problem_with(plan) and not _is_only_for_servers(plan) else "compressed-tensors"

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        plan = VLLM.accept(plan, code) if _is_only_for_servers(plan) else super().accept(plan, code)
        if plan.layout == "ptq":
            return plan
        if problem := next(fused_objections(plan.layers, plan.graph), None):
            plan = plan.noting(f"vLLM and SGLang cannot serve the result: {problem}.")
        for server in (VLLM, SGLANG) if any(map(is_expert, plan.by_name)) else ():
            if problem := next(server.objections(plan.layers, plan.graph), None):
                plan = plan.noting(f"{server.name} will not load the result: {problem}.")
        return plan

    def reject(self, plan: Plan, problem: str) -> Plan:
        note = f"Only ptq_cli.load and `ptq export` will read the result: {problem}."
        return replace(plan, layout="ptq").noting(note)

    def quantization_config(self, plan: Plan) -> dict[str, Any]:
        return PTQ_LAYOUT if plan.layout == "ptq" else VLLM.quantization_config(plan)

    def option_objections(self, draft: Plan, layers: list[Layer]) -> Iterator[str]:
        if not _is_only_for_servers(draft.with_layers(layers)):
            yield from super().option_objections(draft, layers)

    def prefers(self, draft: Plan, layer: Layer) -> bool:
        return VLLM.prefers(draft, layer)


def _is_only_for_servers(plan: Plan) -> bool:
    """Whether transformers cannot load the experts in any quantized form, and vLLM can load these."""
    return (
        (plan.source.config or {}).get("model_type") in _SERVED_APART
        and plan.graph.has_unsplittable(plan.by_name)
        and not any(VLLM.objections(plan.layers, plan.graph))
    )


TARGET = Auto()
