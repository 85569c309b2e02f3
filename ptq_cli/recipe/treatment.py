"""From a recipe's keys to what is done with one layer."""

from dataclasses import dataclass, replace

from ptq_cli.errors import InputError
from ptq_cli.formats.elements import IntFormat
from ptq_cli.formats.schemes import CHANNEL, TENSOR, Block, Scheme, named_scheme
from ptq_cli.recipe.model import LayerKeys, ScaleKeys
from ptq_cli.scales.registry import Strategy, bind_strategy

_DEFAULT_GROUP = 128
_DEFAULT_TILE = (128, 128)


@dataclass(frozen=True)
class Treatment:
    scheme: Scheme
    strategy: Strategy
    picks_group_size: bool
    """The recipe leaves the group size to the plan."""


def treatment_for(keys: LayerKeys) -> Treatment:
    """`keys` are resolved, so they name a scheme and a strategy."""
    scales = keys.scales or ScaleKeys()
    named = named_scheme(keys.scheme or "")
    scheme = replace(named, block=_block(named, keys))
    if keys.asymmetric:
        if not isinstance(scheme.element, IntFormat):
            raise InputError(f"{scheme.name} has no zero points, so it cannot be asymmetric. Use an integer scheme.")
        scheme = replace(scheme, zero_points="integer")
    gains_from_sign = scheme.is_weight_only_integer and scheme.element.bits < 8 and not keys.asymmetric
    scheme = replace(scheme, signed_scales=gains_from_sign and scales.signed is not False)
    strategy = bind_strategy(scales.strategy or "", scales.model_extra or {}, list(ScaleKeys.model_fields))
    is_open = scheme.block.granularity == "group" and scheme.scale_storage == named.scale_storage == "float"
    return Treatment(scheme, strategy, picks_group_size=is_open and keys.group_size is None)


def _block(scheme: Scheme, keys: LayerKeys) -> Block:
    implied = "group" if keys.group_size else "tile" if keys.tile_size else scheme.block.granularity
    granularity = keys.granularity or implied
    for key, needed in (("group_size", "group"), ("tile_size", "tile")):
        if getattr(keys, key) and granularity != needed:
            raise InputError(f"{key} needs granularity {needed!r}, not {granularity!r}. Drop one of the two.")
    own_group = scheme.block.columns if scheme.block.granularity == "group" else _DEFAULT_GROUP
    block = {
        "tensor": TENSOR,
        "channel": CHANNEL,
        "group": Block(1, keys.group_size or own_group),
        "tile": Block(*(keys.tile_size or _DEFAULT_TILE)),
    }[granularity]
    if scheme.scale_storage != "float" and block != scheme.block:
        raise InputError(
            f"{scheme.name} is defined on groups of {scheme.block.columns}. Drop the granularity and group size."
        )
    return block
