"""Quantizing activations and turning them back into floats, by compressed-tensors' rules."""

from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.scale_formats.base import SMALLEST_SCALE
from ptq_cli.formats.schemes import TENSOR, Activations


def simulate(inputs: Tensor, scheme: Activations, static: Scales | None) -> Tensor:
    """`inputs`, channels last, as a runtime would round them. `static` has their stored scale or `outer` divisor."""
    values = inputs.detach().float()
    if not values.numel():
        return inputs
    width = values.shape[-1]
    if size := scheme.block.columns:
        values = torch.nn.functional.pad(values, (0, -width % size)).unflatten(-1, (-1, size))
    scales = static if scheme.block == TENSOR and static else _dynamic_scales(values, scheme, static)
    restored: Tensor = scheme.element.multiples(values, scales.values, scales.zero_points) * scales.values
    return (restored.flatten(-2)[..., :width] if size else restored).to(inputs.dtype)


def _dynamic_scales(values: Tensor, scheme: Activations, static: Scales | None) -> Scales:
    element = scheme.element
    if scheme.asymmetric:
        axes = tuple(range(values.ndim)) if scheme.spans_batch else -1
        low, high = values.amin(axes, keepdim=True).clamp(max=0), values.amax(axes, keepdim=True).clamp(min=0)
        scales = ((high - low) / (element.highest - element.lowest)).clamp(min=SMALLEST_SCALE)
        return Scales(scales, element.nearest(element.lowest - low / scales))
    scale_format = replace(scheme.scale_format, outer=static and static.outer)
    return Scales(scale_format.dynamic(values.abs().amax(-1, keepdim=True), element))
