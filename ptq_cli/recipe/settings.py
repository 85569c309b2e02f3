"""From a recipe's keys to what is done with one layer."""

from dataclasses import dataclass, replace

from ptq_cli.base.errors import InputError
from ptq_cli.formats.schemes import CHANNEL, TENSOR, Block, Scheme, named_scheme
from ptq_cli.recipe.model import ActivationKeys, LayerKeys, Recipe, ScaleKeys
from ptq_cli.rounding.methods import RoundingKeys, WeightSettings
from ptq_cli.scales.grid import Shaping
from ptq_cli.scales.registry import bind_strategy

_DEFAULT_GROUP = 128
_DEFAULT_TILE = (128, 128)
# Symmetric, and asymmetric.
_GGUF_FORMS = {"w4a16": ("Q4_0", "Q4_1"), "w5a16": ("Q5_0", "Q5_1"), "w8a16": ("Q8_0",)}


@dataclass(frozen=True)
class LayerSettings(WeightSettings):
    """What a recipe asks for one layer."""

    activations: ActivationKeys
    share: str | None
    bias_bits: int | None
    picks_group_size: bool
    """The recipe leaves the group size to the plan."""

    def check(self) -> None:
        if self.scheme.codebook_type and (self.strategy.name != "mse" or self.shaping.is_affine):
            raise InputError(
                f"{self.scheme.label} chooses each scale together with its vectors, so it needs the strategy 'mse', "
                "with no rescale or shift."
            )
        if need := self.strategy.unmet_need(self.scheme, self.shaping):
            raise InputError(f"The strategy {self.strategy.name!r} does not suit {self.scheme.label}: it needs {need}.")


def settings_for(keys: Recipe) -> LayerSettings:
    """The layer settings for a resolved recipe, which names a scheme and a strategy."""
    scales = keys.scales or ScaleKeys()
    named = named_scheme(keys.scheme or "")
    named = _for_gguf(named, keys) if keys.target == "gguf" else named
    scheme = replace(named, block=_block(named, keys))
    is_free = not (keys.group_size or named.has_fixed_groups)
    picks_group_size = scheme.block.granularity == "group" and is_free
    shaping = Shaping(**{key: value for key, value in scales.given().items() if key in Shaping.__annotations__})
    scheme = _with_scale_format(_with_grid(scheme, bool(keys.asymmetric), scales), shaping)
    options = scales.model_extra or {}
    strategy = bind_strategy(scales.strategy or "", options, list(ScaleKeys.model_fields), keys.has_importance)
    if scales.share and scheme.block != TENSOR:
        raise InputError("scales.share needs one scale per tensor. Add 'granularity: tensor'.")
    scheme, activations = _with_activations(scheme, keys.activations or ActivationKeys())
    rounding = keys.rounding or RoundingKeys()
    if rounding.refinements is None:
        rounding = rounding.model_copy(update={"refinements": rounding.default_refinements})
    settings = LayerSettings(
        scheme, strategy, shaping, rounding, activations, scales.share, keys.bias_bits, picks_group_size
    )
    settings.check()
    return settings


def _for_gguf(scheme: Scheme, keys: LayerKeys) -> Scheme:
    """The GGUF type that a scheme stands for in such a file."""
    if scheme.block_type or scheme.name == "mxfp4a16":
        return scheme
    if scheme.name not in _GGUF_FORMS:
        raise InputError(f"GGUF has no form for {scheme.name}. Use one of its types, such as Q4_K_M, or `ptq methods`.")
    forms = _GGUF_FORMS[scheme.name]
    return named_scheme(forms[-1] if keys.asymmetric else forms[0])


def _with_grid(scheme: Scheme, asymmetric: bool, scales: ScaleKeys) -> Scheme:
    if kind := scheme.block_type:
        if asymmetric and not kind.has_offsets:
            raise InputError(f"{kind.name} has no offsets, so it cannot be asymmetric. Q4_K, Q5_K and Q4_1 have them.")
        if scales.narrow or (scales.signed is False and scheme.signed_scales):
            raise InputError(f"{kind.name} settles its own grid. Remove scales.narrow and scales.signed.")
        return scheme
    if not scheme.element.evenly_spaced:
        if asymmetric:
            raise InputError(f"{scheme.name} has no zero points, so it cannot be asymmetric. Use an integer scheme.")
        return scheme
    gains_from_sign = scheme.is_weight_only_integer and scheme.element.bits < 8 and not (asymmetric or scales.narrow)
    return replace(
        scheme,
        element=replace(scheme.element, narrow=bool(scales.narrow)),
        zero_points=(scales.zero_point or "integer") if asymmetric else "none",
        signed_scales=gains_from_sign and scales.signed is not False,
    )


def _with_activations(scheme: Scheme, keys: ActivationKeys) -> tuple[Scheme, ActivationKeys]:
    if scheme.activations is None:
        return scheme, keys
    is_integer = scheme.activations.element.evenly_spaced
    if keys.asymmetric and not is_integer:
        raise InputError(f"The activations of {scheme.name} have no zero point. Use w8a8 or w8a8-static.")
    if keys.strategy == "kl" and not is_integer:
        raise InputError(f"The strategy 'kl' needs evenly spaced codes, which the activations of {scheme.name} lack.")
    if keys.strategy == "mse" and scheme.activations.scale_format.has_global_scale:
        raise InputError(f"{scheme.name} calibrates only an outer scale, which 'mse' cannot score. Use minmax.")
    strategy = keys.strategy or ("mse" if is_integer else "minmax")
    inputs = replace(scheme.activations, asymmetric=keys.asymmetric)
    return replace(scheme, activations=inputs), keys.model_copy(update={"strategy": strategy})


def _with_scale_format(scheme: Scheme, shaping: Shaping) -> Scheme:
    """Only a format with two levels changes what is stored. The others restrict the values of the scheme's own."""
    own, asked = scheme.scale_format, shaping.scale_format
    if scheme.has_terms and (shaping.format not in ("float", "coded") or shaping.minimum):
        raise InputError(f"{scheme.label} has its own scale format. Remove scales.format and scales.minimum.")
    if own.is_microscaling and shaping.format not in ("float", own.recipe_name):
        raise InputError(f"{scheme.name} has its own scale format, and cannot store {shaping.format} scales.")
    if not asked.can_be_stored(scheme.block.rows):
        raise InputError(
            f"{asked.name.capitalize()} scales need one scale per channel or group. Change the granularity."
        )
    return replace(scheme, scale_format=asked) if asked.is_two_level and not scheme.block_type else scheme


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
    if scheme.has_fixed_groups and block != scheme.block:
        raise InputError(
            f"{scheme.name} is defined on groups of {scheme.block.columns}. Drop the granularity and group size."
        )
    return block
