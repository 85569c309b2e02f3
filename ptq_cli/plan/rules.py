"""What the planner and the budgets ask of a target. The answers here are those of ptq's own layout, which takes all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ptq_cli.base.errors import InputError
from ptq_cli.formats.schemes import Scheme
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import ModuleGraph, is_expert
from ptq_cli.plan.fused import fused_sets
from ptq_cli.plan.parallel import split_objections
from ptq_cli.plan.plan import Layer, LayoutName, Plan, Weight
from ptq_cli.plan.tables import with_head_quantized

# transformers skips a quant_method that it does not know, and then invents the missing weights.
# It does check compressed-tensors' keys, so this makes it stop with the advice in its error.
PTQ_LAYOUT = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "ptq",
    "config_groups": {"ptq": {"targets": ["Linear"], "weights": {"ptq_layout": "open it with ptq_cli.load"}}},
}


class Rules:
    """An objection is half a sentence on why the target cannot load something."""

    name = "ptq"
    writes_file = False
    """Whether its artifact is one file, which is written from a folder in ptq's layout."""
    splits_flat_stacks = False
    """Whether experts that are stacked in two dimensions, as DBRX's are, may be taken apart."""
    needs_known_class = False
    """Whether the source has to fit a class of transformers, even if its config names none."""

    def layer_objections(self, layers: Sequence[Weight]) -> Iterator[str]:
        """Those that depend on one layer or one fused set alone. The plan, budgets and `verify` all obey them."""
        yield from ()

    def objections(self, layers: Sequence[Weight], graph: ModuleGraph) -> Iterator[str]:
        """Those to all of a model's quantized layers together."""
        yield from self.layer_objections(layers)

    def split_objections(self, ways: int, layers: Sequence[Weight], config: dict[str, Any]) -> Iterator[str]:
        yield from split_objections(ways, layers, config)

    # The steps of planning, in their order.

    def view(self, plan: Plan) -> Plan:
        """A plan without layers, with the tensors and roles that the target has."""
        return replace(plan, graph=with_head_quantized(plan.source, plan.graph)) if plan.recipe.quantize_head else plan

    def given_importance(self) -> Mapping[str, np.ndarray]:
        """That of each layer's columns, if the recipe names a file of the target's in place of data."""
        return {}

    def scheme_without_data(self, plan: Plan, name: str, asked: Scheme) -> str | None:
        """A safe scheme for a layer that calibration cannot run, or None if it has to follow the other experts."""
        if is_expert(name):
            return None
        is_safe = asked.element.bits == 8 and not (asked.activations and asked.activations.needs_calibration)
        return asked.name if is_safe else "w8a16"

    def narrow(self, plan: Plan) -> Plan:
        """The plan less the layers that have to stay in float, before group sizes are chosen."""
        return plan

    def suit(self, plan: Plan) -> Plan:
        """The plan with the scales, zero points and activations that the target computes with."""
        return plan

    def layout(self, plan: Plan) -> LayoutName:
        return "ptq"

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        """The plan as it will be written, with any last notes. Raises InputError if the target cannot load that."""
        return self.reject(plan, problem) if (problem := next(self.objections(plan.layers, plan.graph), None)) else plan

    def reject(self, plan: Plan, problem: str) -> Plan:
        raise InputError(f"--target {self.name} cannot run this: {problem}. Change the recipe, or use --target ptq.")

    def quantization_config(self, plan: Plan) -> dict[str, Any]:
        return PTQ_LAYOUT

    def file_bytes(self, plan: Plan) -> int | None:
        """The size of the artifact, if it is one file."""
        return None

    # What a budget asks.

    own_types: tuple[str, ...] = ()
    """The schemes to choose from by default, if it has types whose blocks are fixed."""
    draft_scheme: str | None = None

    def sets_of_one_scheme(self, plan: Plan) -> list[list[str]]:
        experts = list(filter(is_expert, plan.by_name))
        return fused_sets(name for name in plan.by_name if not is_expert(name)) + ([experts] if experts else [])

    def option_objections(self, draft: Plan, layers: list[Layer]) -> Iterator[str]:
        """Those to one such set under one scheme."""
        yield from self.layer_objections(layers)

    def prefers(self, draft: Plan, layer: Layer) -> bool:
        """Whether a plain run could choose this for the layer, and the artifact would hold it in the bits counted."""
        return True

    def budget_advice(self, draft: Plan) -> str:
        """For a budget that is too small."""
        return "Raise it."
