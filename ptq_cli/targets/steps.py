"""Steps of planning that several targets take."""

from ptq_cli.base.errors import listing
from ptq_cli.plan.plan import Layer, Plan

# Layers below this share of the weights are not worth a layout that no runtime loads.
_MINOR_SHARE = 0.25


def kept_if_minor(plan: Plan, awkward: list[Layer], reason: str) -> Plan:
    sizes = {layer.name: layer.tensor.size for layer in awkward}
    if not 0 < sum(sizes.values()) < _MINOR_SHARE * sum(layer.tensor.size for layer in plan.layers):
        return plan
    note = f"Kept in float, since {reason}: {listing(sizes)}. --target ptq takes them."
    return plan.keeping(dict.fromkeys(sizes, reason)).noting(note)


def with_whole_zero_points(plan: Plan) -> Plan:
    real = {layer.name for layer in plan.layers if layer.scheme.zero_points == "real"}
    layers = (layer.with_scheme(zero_points="integer") if layer.name in real else layer for layer in plan.layers)
    return (
        plan.with_layers(layers).noting(f"Zero points are whole numbers, for {plan.recipe.target}.") if real else plan
    )
