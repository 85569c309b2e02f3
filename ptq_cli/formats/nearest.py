"""Rounding to the nearest value of an element format. The native kernels follow this definition."""

from ptq_cli.base.arrays import Array, namespace
from ptq_cli.formats.elements import ElementFormat, IntFormat

_FLOAT32_EXPONENT_MASK = 0x7F800000


def nearest(values: Array, element: ElementFormat) -> Array:
    """The closest value of `element` to each float32 in `values`: ties go to even, overflow saturates."""
    xp = namespace(values)
    rounded = values.clip(element.lowest, element.highest)
    if isinstance(element, IntFormat):
        return xp.round(rounded, out=rounded)
    step = binade(rounded).clip(2.0**element.min_exponent, element.highest)
    step *= 2.0**-element.mantissa_bits
    rounded /= step
    xp.round(rounded, out=rounded)
    rounded *= step
    return rounded


def binade(values: Array) -> Array:
    """The largest power of two that is no greater than each float32's magnitude."""
    xp = namespace(values)
    return (values.view(xp.int32) & _FLOAT32_EXPONENT_MASK).view(xp.float32)
