"""A rounded matrix whose codes and scales follow gradients, straight through the rounding."""

from dataclasses import replace

import torch
from torch import Tensor

from ptq_cli.rounding.feedback import Rounded, spread_over
from ptq_cli.scales.grid import Grid

_NEARLY_HALF = 0.49


class Tunable:
    """A matrix to tune. `code_offsets` move each code, and `log_scales` each block's peak, in steps of the grid."""

    def __init__(self, start: Rounded, offsets: Tensor, grid: Grid | None) -> None:
        """`offsets` are the weights' distances from their levels. Scales are tuned only if there is a `grid`."""
        self._start, self._grid, self.current = start, grid, start
        self.log_scales = torch.zeros_like(start.scales.values)
        self._zero_points = spread_over(start.levels, start.scales, start.scheme).zero_points
        element = start.scheme.element
        self._spacings = element.spacing(start.levels)
        self._peak_steps = element.highest / element.last_step
        # Codes that were nearly a tie move first, and cost least.
        self.code_offsets = (offsets / self._spacings).nan_to_num().clamp(-_NEARLY_HALF, _NEARLY_HALF).contiguous()

    def take_gradient(self, gradient: Tensor) -> None:
        """Sets the parameters' gradients from that of the transposed weights, each up to a factor that Adam ignores."""
        current = self.current
        along = gradient * spread_over(gradient, current.scales, current.scheme).values
        self.code_offsets.grad = along.contiguous()
        if self._grid:
            width = current.scheme.block.columns or len(along)
            terms = torch.nn.functional.pad(along * current.levels, (0, 0, 0, -len(along) % width))
            self.log_scales.grad = terms.unflatten(0, (-1, width)).sum(dim=1).T.contiguous()

    def update(self) -> None:
        start = self._start
        ratios = start.levels + self.code_offsets * self._spacings
        if self._zero_points is None:
            levels = start.scheme.element.nearest(ratios)
        else:
            levels = start.scheme.element.nearest(ratios + self._zero_points) - self._zero_points
        scales = start.scales
        if self._grid:
            stretched = scales.values * (self.log_scales / self._peak_steps).exp()
            scales = replace(scales, values=self._grid.store(stretched.reshape(-1, 1), "nearest").view_as(stretched))
        self.current = Rounded(start.scheme, levels, scales)
