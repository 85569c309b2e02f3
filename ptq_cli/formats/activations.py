"""Quantizing activations and turning them back into floats, by compressed-tensors' rules."""

import math

import torch
from torch import Tensor

from ptq_cli.formats.elements import E4M3
from ptq_cli.formats.nearest import binade, nearest
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.schemes import TENSOR, Activations

_SMALLEST = 2.0**-126
_ROUNDS_UP_FROM = 1.75  # where a block's peak, in FP4's one mantissa bit, rounds to the next power of two


def simulate(inputs: Tensor, scheme: Activations, static: Scales | None) -> Tensor:
    """`inputs` has its channels last. `static` has the stored scale, or for NVFP4 the stored `outer` divisor."""
    values = inputs.detach().float()
    if not values.numel():
        return inputs
    width = values.shape[-1]
    if size := scheme.block.columns:
        values = torch.nn.functional.pad(values, (0, -width % size)).unflatten(-1, (-1, size))
    scales = static if scheme.block == TENSOR and static else _dynamic_scales(values, scheme, static)
    if scales.zero_points is None:
        levels = nearest(values / scales.values, scheme.element)
    else:
        levels = nearest(values / scales.values + scales.zero_points, scheme.element) - scales.zero_points
    restored: Tensor = levels * scales.values
    return (restored.flatten(-2)[..., :width] if size else restored).to(inputs.dtype)


def _dynamic_scales(values: Tensor, scheme: Activations, static: Scales | None) -> Scales:
    element = scheme.element
    steps = element.highest - element.lowest
    if scheme.asymmetric:
        low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / steps).clamp(min=_SMALLEST)
        return Scales(scales, nearest(element.lowest - low / scales, element))
    peak = values.abs().amax(-1, keepdim=True)
    if scheme.scale_storage == "e8m0":
        power = binade(peak)
        power = torch.where(peak >= _ROUNDS_UP_FROM * power, 2 * power, power)
        return Scales((power / 2 ** math.floor(math.log2(element.highest))).clamp(min=_SMALLEST))
    scales = peak / (steps / 2)
    if scheme.scale_storage == "fp8" and static and static.outer is not None:
        stored = nearest(scales * static.outer, E4M3)
        return Scales(torch.where(stored == 0, 2.0**-E4M3.mantissa_bits, stored) / static.outer)
    return Scales(scales.clamp(min=_SMALLEST))
