"""Refusing, while planning, the steps of a recipe that this model or this data cannot take."""

from ptq_cli.base.errors import InputError
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.plan.rotation import with_rotations
from ptq_cli.recipe.model import Recipe

_ADVICE = "Give --calib DATA, or --calib self for a language model"
_DYNAMIC = {"w8a8-static": "w8a8", "fp8": "fp8-dynamic", "nvfp4": "nvfp4a16"}
_RESCALINGS = {"smooth": "Smoothing", "equalize": "Equalization"}


def with_transforms(plan: Plan) -> Plan:
    steps = plan.recipe.transforms
    for step in steps:
        if (key := "strength" if step.kind == "hadamard" else "residual") in step.given():
            raise InputError(f"The {step.kind} step has no key {key!r}. Remove it.")
    if any(step.kind == "hadamard" for step in steps[1:]):
        raise InputError("The hadamard step must come first, and once: it would undo a rescaling before it.")
    return with_rotations(plan, steps[0]) if steps and steps[0].kind == "hadamard" else plan


def check_steps(recipe: Recipe, layers: list[Layer]) -> None:
    rescalings = [_RESCALINGS[step.kind] for step in recipe.transforms if step.kind in _RESCALINGS]
    feedback = [f"Rounding by {layer.settings.rounding.kind}" for layer in layers if layer.uses_hessian]
    if rescalings and not any("linear" in layer.role.kind for layer in layers):
        raise InputError(f"{rescalings[0]} acts on linear layers, and none is quantized here. Use another method.")
    if rescalings and feedback and any(layer.settings.share for layer in layers):
        raise InputError(
            f"{rescalings[0]} would change weights whose shared scale is already fixed. Remove it, or scales.share."
        )
    if head := next((layer for layer in layers if layer.role.kind == "token head" and layer.scheme.activations), None):
        raise InputError(f"A head is quantized weight-only, not as {head.scheme.name}. Give {head.name} a rule.")
    if recipe.has_data:
        return
    if static := next((layer.scheme.name for layer in layers if layer.is_static), None):
        raise InputError(
            f"{static} has static activation scales, which need data. {_ADVICE}, or use {_DYNAMIC[static]}."
        )
    steps = {"Distillation": recipe.distillation, "kv_cache": recipe.kv_cache}
    if needy := [*rescalings, *feedback, *filter(steps.get, steps)]:
        raise InputError(f"{needy[0]} needs data. {_ADVICE}.")
