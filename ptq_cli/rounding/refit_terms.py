"""Refitting both levels of a GGUF block's scales to the codes. Matrices are transposed, as in feedback.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ptq_cli.formats.quantized import Scales
from ptq_cli.rounding.batches import times
from ptq_cli.rounding.feedback import Rounded, panels
from ptq_cli.scales.terms import offset_multipliers, rounded_factors, scale_multipliers

Storable = Callable[[Tensor], Tensor]
# A row's rounding noise grows with it.
_MOST_GROWTH = 1.125


def refit_terms(target: Tensor, rounded: Rounded, hessian: Tensor) -> Rounded:
    """Least squares for each group's multipliers in turn, and then for its block's factors. No row's cost rises."""
    scheme, kind, stored = rounded.scheme, rounded.scheme.block_type, rounded.scales.terms
    assert kind is not None and stored is not None
    # What a unit more of a scale, and of an offset, adds to each weight.
    bases = rounded.levels[None]
    if kind.has_offsets:
        levels = (rounded.levels + _zero_points(rounded.scales, kind.group)).round()
        bases = torch.stack([levels - kind.element.lowest, torch.full_like(levels, -1)])
    terms, errors = stored.permute(1, 2, 3, 0).contiguous(), target - rounded.restored()
    as_multipliers = partial(scale_multipliers, kind=kind), partial(offset_multipliers, kind=kind)
    as_factors = (lambda each: rounded_factors(each.abs())), rounded_factors
    for block, span in zip(terms, panels(len(target), kind.size), strict=True):
        slopes, curvature = times(hessian[..., span, :], errors), hessian[..., span, span]
        own, moved = bases[:, span], errors[span]
        for index, group in enumerate(panels(kind.size, kind.group) if kind.groups > 1 else (), start=1):
            within = curvature[..., group, group]
            change = _improve(block[:, index], own[:, group] * block[:, :1], as_multipliers, within, slopes[group])
            slopes -= times(curvature[..., group], change)
            moved[group] -= change
        multiplied = own * block[:, 1:].repeat_interleave(kind.group, dim=1)
        moved -= _improve(block[:, 0], multiplied, as_factors, curvature, slopes)
    scales = Scales.of_terms(terms.permute(3, 0, 1, 2).contiguous(), kind.element)
    if not kind.has_offsets:
        return replace(rounded, scales=scales)
    return Rounded(scheme, levels - _zero_points(scales, kind.group), scales)


def undo_shrinkage(target: Tensor, rounded: Rounded, hessian: Tensor) -> Rounded:
    """Scales each row up until its output's error is uncorrelated with the target's output.

    Least squares shrinks a coarsely rounded row. Unlike noise, that error has the same sign in every layer.
    """
    assert rounded.scales.terms is not None
    slopes, terms = times(hessian, target), rounded.scales.terms.clone()
    growth = (slopes * target).sum(dim=0) / (slopes * rounded.restored()).sum(dim=0)
    terms[..., 0] = rounded_factors(terms[..., 0] * growth.nan_to_num(1, 1, 1).clamp(1, _MOST_GROWTH)[:, None, None])
    return replace(rounded, scales=Scales.of_terms(terms, rounded.scheme.element))


def _zero_points(scales: Scales, group: int) -> Tensor:
    """Of each weight, as [columns, rows]."""
    return torch.as_tensor(scales.zero_points).T.repeat_interleave(group, dim=0)


def _improve(values: Tensor, bases: Tensor, storable: Sequence[Storable], hessian: Tensor, slopes: Tensor) -> Tensor:
    """Moves `values` [kinds, rows], in place, to storable ones of less cost. Returns the change in the weights."""
    gradient = (bases * slopes).sum(dim=1)
    gram = (bases[:, None] * torch.stack([times(hessian, each) for each in bases])).sum(dim=2)
    slope, curvature = gradient[0], gram[0, 0]
    if len(values) > 1:  # the offset will follow the scale
        slope, curvature = slope - gradient[1] * (ratio := gram[0, 1] / gram[1, 1]), curvature - gram[0, 1] * ratio
    new = [storable[0](values[0] + (slope / curvature).nan_to_num(0, 0, 0))]
    if len(values) > 1:
        slope = gradient[1] - gram[0, 1] * (new[0] - values[0])
        new.append(storable[1](values[1] + (slope / gram[1, 1]).nan_to_num(0, 0, 0)))
    steps = (better := torch.stack(new)) - values
    gains = (steps * (2 * gradient - (gram * steps).sum(dim=1))).sum(dim=0) > 0
    values.copy_(torch.where(gains, better, values))
    return (bases * torch.where(gains, steps, 0)[:, None]).sum(dim=0)
