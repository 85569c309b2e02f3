"""The definition of the kernels, in plain torch operations."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq_cli.base.arrays import Array
from ptq_cli.formats.elements import Codebook, ElementFormat
from ptq_cli.formats.elements.codebook import Signs
from ptq_cli.kernel.backend import Backend, ErrorInputs, Found, SweepInputs, Swept, VectorInputs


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

    @torch.no_grad()
    def _search_vectors(self, inputs: VectorInputs, codebook: Codebook) -> Found:
        values, scales = inputs.values.mT, inputs.scales.unbind(dim=1)
        couplings = inputs.couplings.repeat_interleave(values.shape[1] // len(inputs.couplings), dim=0).transpose(0, 1)
        books, tried = self.place(codebook.vectors).chunk(codebook.books), []
        for scale, book in itertools.product(scales, books):
            levels, cost = _round_groups(values / scale[..., None], couplings, book, codebook.signs)
            tried.append((levels, scale, cost * scale * scale))
        levels, chosen, costs = map(torch.stack, zip(*tried, strict=True))
        least, picks = costs.min(dim=0, keepdim=True)
        return Found(levels.take_along_dim(picks[..., None], 0)[0].mT, chosen.gather(0, picks)[0], least[0])


def _round_groups(values: Tensor, couplings: Tensor, book: Tensor, sign_rule: Signs) -> tuple[Tensor, Tensor]:
    """The levels of `values` [groups, rows, width], which are in units of their scale, and each group's cost."""
    levels, total, length = torch.empty_like(values), torch.zeros_like(values[..., 0]), book.shape[1]
    for start in range(0, values.shape[-1], length):
        run, first = slice(start, start + length), start - start % 8
        reached = values[..., start : first + 8].clone()
        reached[..., :length] += (couplings[..., run, :start] @ (values - levels)[..., :start, None])[..., 0]
        is_negative = reached.signbit() & (sign_rule != "in vectors")
        if sign_rule == "even":
            is_odd = (is_negative.sum(dim=-1) + levels[..., first:start].signbit().sum(dim=-1)) % 2 == 1
            cheapest = (reached * couplings.diagonal(dim1=-2, dim2=-1)[..., start : first + 8]).abs().argmin(dim=-1)
            is_negative ^= is_odd[..., None] & (
                torch.arange(reached.shape[-1], device=book.device) == cheapest[..., None]
            )
        entries = torch.where(is_negative[..., None, :length], -book, book)
        errors = reached[..., None, :length] - entries
        costs = (errors @ couplings[..., run, run] * errors).sum(dim=-1)
        # Costs are compared by their first 20 bits, and the first entry wins a tie.
        picks = (costs.view(torch.int32) >> 12).argmin(dim=-1, keepdim=True)
        levels[..., run] = entries.take_along_dim(picks[..., None], -2)[..., 0, :]
        total += costs.gather(-1, picks)[..., 0]
    return levels, total
