"""Group sizes that divide the layers' widths."""

from ptq_cli.base.errors import InputError, listing
from ptq_cli.formats.schemes import CHANNEL, Block
from ptq_cli.plan.plan import Layer, Plan

DEFAULT_GROUP_SIZES = (128, 64, 32)


def with_group_sizes(plan: Plan) -> Plan:
    """Picks the sizes that the recipe left open, and refuses those that do not divide."""
    layers = plan.layers
    if undecided := [layer for layer in layers if layer.settings.picks_group_size]:
        uneven = [layer.name for layer in undecided if layer.shape[1] % DEFAULT_GROUP_SIZES[-1]]
        widths = {layer.shape[1] for layer in undecided if layer.name not in uneven}
        size = next(size for size in DEFAULT_GROUP_SIZES if all(width % size == 0 for width in widths))
        if widths and size != DEFAULT_GROUP_SIZES[0]:
            plan = plan.noting(f"The group size is {size}, the largest of 128, 64 and 32 that divides every width.")
        if uneven:
            plan = plan.noting(f"No default group size divides {listing(uneven)}: one scale per channel there.")
        layers = [_with_group(layer, size) if layer.settings.picks_group_size else layer for layer in layers]
    grouped = [layer for layer in layers if layer.scheme.block.granularity == "group"]
    if misfits := [layer for layer in grouped if layer.shape[1] % stored_together(layer)]:
        raise InputError(_explain(misfits, grouped))
    return plan.with_layers(layers)


def stored_together(layer: Layer) -> int:
    """The columns of a group, or of a GGUF block, which may hold several."""
    return kind.size if (kind := layer.scheme.block_type) else layer.scheme.block.size(layer.shape)[1]


def _with_group(layer: Layer, size: int) -> Layer:
    return layer.with_scheme(block=CHANNEL if layer.shape[1] % size else Block(1, size))


def _explain(misfits: list[Layer], grouped: list[Layer]) -> str:
    first = misfits[0]
    size, width = stored_together(first), first.shape[1]
    others = f" and {len(misfits) - 1} more layers" if len(misfits) > 1 else ""
    problem = f"The group size {size} does not divide the {width} inputs of {first.name}{others}."
    if first.scheme.has_fixed_groups:
        return f"{problem} {first.scheme.name} has no other size: use --ignore, or a rule with another scheme."
    divisors = [divisor for divisor in range(2, width + 1) if width % divisor == 0]
    common = [divisor for divisor in divisors if all(layer.shape[1] % divisor == 0 for layer in grouped)]
    nearest = sorted(sorted(common or divisors, key=lambda divisor: max(divisor / size, size / divisor))[:4])
    sizes = f" Sizes that divide {'every width' if common else 'it'}: {listing(nearest, 4)}." if nearest else ""
    return f"{problem}{sizes} Or use --granularity channel, --ignore or a rule."
