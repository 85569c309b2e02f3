"""The definition of the kernels, in plain torch operations."""

from dataclasses import dataclass

import torch

from ptq_cli.base.arrays import Array
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.kernel.backend import Backend, ErrorInputs, SweepInputs, Swept


@dataclass(frozen=True)
class TorchBackend(Backend):
    device: str = "cpu"
    name = "torch"

    @torch.no_grad()
    def _quantize_error(self, inputs: ErrorInputs, element: ElementFormat, norm: float, unit: float) -> Array:
        values, scales, zero_points, importance = inputs
        values = values.contiguous()
        if importance is not None and len(importance) > 1:
            importance = importance[torch.arange(len(values), device=self.device) % len(importance)]

        errors = scales.new_empty(scales.shape)
        for candidate in range(scales.shape[1]):
            scale = scales[:, candidate, None]
            levels = element.multiples(values, scale, None if zero_points is None else zero_points[:, candidate, None])
            terms = levels.mul_(scale).sub_(values).div_(unit).abs_().pow_(norm)
            if importance is not None:
                terms.mul_(importance)
            errors[:, candidate] = terms.sum(dim=1)
        return errors

    @torch.no_grad()
    def _sweep(self, inputs: SweepInputs, element: ElementFormat) -> Swept:
        values, anchors, scales, zero_points, feedback = inputs
        levels, errors, misses = values.new_empty((3, *values.shape))
        by_matrix = errors.view(len(values), len(feedback), values.shape[1] // len(feedback)).transpose(0, 1)
        for column, scale in enumerate(scales):
            zero_point = 0 if zero_points is None else zero_points[column]
            value = values[column] + (feedback[:, column, None, :column] @ by_matrix[:, :column]).flatten()
            levels[column] = element.multiples(value, scale, zero_point)
            errors[column], misses[column] = anchors[column] - levels[column] * scale, value - levels[column] * scale
        return Swept(levels, errors, misses)
