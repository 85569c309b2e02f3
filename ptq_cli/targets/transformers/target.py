"""What transformers would reject or misread."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import ModuleGraph, expert_place, is_expert
from ptq_cli.plan.plan import Layer, Plan, Weight
from ptq_cli.release.contents import Contents
from ptq_cli.release.declared import Declared, Targets
from ptq_cli.report.card import Use
from ptq_cli.targets.compressed.config import wants_dequantize
from ptq_cli.targets.compressed.target import CompressedTensors
from ptq_cli.targets.steps import kept_if_minor
from ptq_cli.verification.result import Check
from ptq_cli.verification.structure import ParsedRelease


class Transformers(CompressedTensors):
    name = "transformers"
    needs_known_class = True

    def objection_to(self, layer: Weight) -> str | None:
        activations = layer.scheme.activations
        if activations and (size := activations.block.columns) and layer.shape[1] % size:
            return f"transformers needs widths that groups of {size} activations divide, and this is {layer.shape[1]}"
        return None

    def takes_apart(self, expert: str, graph: ModuleGraph) -> bool:
        was_asked = graph.basis == "meta device"
        return graph.stack_of[expert] not in graph.unsplittable if was_asked else super().takes_apart(expert, graph)

    def narrow(self, plan: Plan) -> Plan:
        plan = super().narrow(plan)
        return kept_if_minor(plan, _too_narrow(plan.layers, plan.graph), "transformers cannot load this layer packed")

    def problem_with(self, plan: Plan) -> str | None:
        packed = "transformers fails on this architecture's packed layers, so it needs 8 bits"
        return next(self.objections(plan.layers, plan.graph), packed if _too_narrow(plan.layers, plan.graph) else None)

    def accept(self, plan: Plan, code: ModelCode) -> Plan:
        if problem := self.problem_with(plan):
            return self.reject(plan, problem)
        if any(layer.scheme.scale_format.is_microscaling and layer.scale_dtype != "BF16" for layer in plan.layers):
            plan = plan.noting('transformers runs NVFP4 and MX weights only with dtype="bfloat16".')
        if any(layer.packed and layer.role.module in plan.graph.unpackable for layer in plan.layers):
            # It takes integer experts only packed.
            layers = (x if is_expert(x.name) else replace(x, packed=x.scheme.element.bits < 8) for x in plan.layers)
            plan = plan.with_layers(layers)
        plan = replace(plan, dequantizes=wants_dequantize(plan))
        if plan.graph.basis == "meta device":  # the model is outside the table of families
            from ptq_cli.targets.transformers.loader import loading_fault

            if (problem := loading_fault(plan, code)) and plan.dequantizes:
                problem = loading_fault(plan := replace(plan, dequantizes=False), code)
            if problem:
                return self.reject(plan, problem)
        if plan.layers[0].scheme.activations and plan.dequantizes:
            return plan.noting(
                "transformers runs this model with float activations, and so loses less than ptq measures."
            )
        return plan

    def option_objections(self, draft: Plan, layers: list[Layer]) -> Iterator[str]:
        yield from self.layer_objections(layers) if draft.layout != "ptq" else ()
        if _too_narrow(layers, draft.graph):
            yield "transformers cannot load them packed"

    def budget_advice(self, draft: Plan) -> str:
        advice = "Raise it, or use --target ptq: transformers loads some only at 8 bits."
        return advice if draft.graph.unpackable else super().budget_advice(draft)

    def storage_objections(self, declared: Declared, contents: Contents) -> Iterator[str]:
        for layer in contents.layers:
            if layer.layout.packed and layer.role.module in contents.graph.unpackable:
                yield f"it fails on this architecture's packed layers ({layer.name})"
        # It goes by the names that modules have once they are loaded.
        targets, stored = Targets(declared), {layer.name: layer.scheme for layer in contents.layers}
        for name in contents.linear_weights:
            role = contents.graph.roles[name]
            if role.kind == "router" or expert_place(name):
                continue  # not a linear module there
            group = None if targets.ignores([role.module], "Linear") else targets.group_of([role.module], "Linear")
            if (found := group.scheme() if group else None) != stored.get(name):
                built, held = (each.label if each else "float" for each in (found, stored.get(name)))
                yield f"it would build its module {role.module} for {built}, but {name} is {held}"

    def loader_checks(self, found: ParsedRelease, code: ModelCode) -> Iterator[Check]:
        from ptq_cli.targets.transformers.loader import loader_check

        if found.checkpoint and found.declared:
            yield loader_check(found.checkpoint, found.kept if found.manifest else (), code)

    def uses(self, place: Path, name: str, trusts_remote: bool) -> Iterator[Use]:
        yield from super().uses(place, name, trusts_remote) if self.can_load(place) else ()


def _too_narrow(layers: list[Layer], graph: ModuleGraph) -> list[Layer]:
    """The layers that have to be packed, in modules that transformers cannot load so."""
    return [layer for layer in layers if layer.scheme.element.bits < 8 and layer.role.module in graph.unpackable]


TARGET = Transformers()
