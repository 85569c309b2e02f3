"""Rounding to the nearest value of an element format. The native kernels follow this definition."""

import torch
from torch import Tensor

from ptq_cli.formats.elements import ElementFormat, IntFormat

_FLOAT32_EXPONENT_MASK = 0x7F800000


def nearest(values: Tensor, element: ElementFormat) -> Tensor:
    """The closest value of `element` to each float32 in `values`: ties go to even, overflow saturates."""
    clamped = values.clamp(element.lowest, element.highest)
    if isinstance(element, IntFormat):
        return clamped.round_()
    binade = (clamped.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    step = binade.clamp_(min=2.0**element.min_exponent).mul_(2.0**-element.mantissa_bits)
    return clamped.div_(step).round_().mul_(step)
