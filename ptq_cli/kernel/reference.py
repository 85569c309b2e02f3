"""The definition of the kernels, in plain torch operations."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ptq_cli.base.arrays import to_torch
from ptq_cli.formats.elements import ElementFormat
from ptq_cli.kernel.backend import check_arguments, check_sweep


@dataclass(frozen=True)
class TorchBackend:
    device: str = "cpu"

    @property
    def name(self) -> str:
        return "torch"

    def place(self, array: np.ndarray) -> Tensor:
        return to_torch(array).to(self.device)

    @torch.no_grad()
    def quantize_error(
        self,
        values: Tensor,
        scales: Tensor,
        element: ElementFormat,
        *,
        zero_points: Tensor | None = None,
        importance: Tensor | None = None,
        norm: float = 2.0,
        unit: float = 1.0,
    ) -> Tensor:
        check_arguments(self.device, values, scales, element, zero_points, importance, norm, unit)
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
    def sweep(
        self,
        values: Tensor,
        anchors: Tensor,
        feedback: Tensor,
        scales: Tensor,
        element: ElementFormat,
        *,
        zero_points: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        check_sweep(self.device, values, anchors, feedback, scales, element, zero_points)
        levels, errors = values.new_empty((2, *values.shape))
        for column, scale in enumerate(scales):
            zero_point = 0 if zero_points is None else zero_points[column]
            value = values[column] + feedback[column, :column] @ errors[:column]
            levels[column] = element.multiples(value, scale, zero_point)
            errors[column] = anchors[column] - levels[column] * scale
        return levels, errors
