"""Error feedback (GPTQ: Frantar et al., 2022), in the form that needs no inverse (QuIP: Chee et al., 2023).

Matrices here are transposed, [columns, rows], as the column sweep takes them. Several may lie side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.schemes import Scheme
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.floats import substitute
from ptq_cli.rounding.batches import for_rows, in_order, times

_COPIED_ROWS = 512
# MKL factorizes a larger matrix in an order that depends on the number of threads.
_CHOLESKY_PANEL = 128
_SOLVED_PANEL = 256


@dataclass(frozen=True)
class FactoredHessian:
    """The LDL factors of a Hessian. With H = U D U' in `order`, a row's proxy loss e'He is one square per column."""

    hessian: Tensor
    order: Tensor
    feedback: Tensor
    """U', in `order`: ones on the diagonal, and zeros above it."""
    pivots: Tensor
    """D, in the columns' own order: what each one's rounding error costs once the later ones have made up for it."""

    @classmethod
    def of(
        cls, hessian: Tensor, damping: float, priorities: Tensor | None = None, run_length: int = 1
    ) -> "FactoredHessian | None":
        """Factorizes `hessian` after adding `damping` to its diagonal in place. Takes one more matrix of that size.

        The order is that of falling `priorities`, by default the diagonal, and keeps each run of columns together.
        None if it does not factorize.
        """
        # The columns with the largest inputs go first, while many are left to make up for them.
        by_run = (hessian.diagonal() if priorities is None else priorities).reshape(-1, run_length).sum(dim=1)
        order = by_run.repeat_interleave(run_length).argsort(descending=True, stable=True)
        hessian.diagonal().add_(damping)
        backwards, factor = order.flip(0), torch.empty_like(hessian)
        for rows in panels(len(hessian), _COPIED_ROWS):
            torch.index_select(hessian[backwards[rows]], 1, backwards, out=factor[rows])
        # It is symmetric, and the transposed view is already in the order that LAPACK wants.
        lower = factor.T
        if not _cholesky(lower) or not (roots := lower.diagonal().clone()).isfinite().all():
            return None
        lower.div_(roots)
        _reverse(factor)
        return cls(hessian, order, factor, roots.square()[backwards.argsort()])

    @classmethod
    def stacked(cls, parts: Sequence["FactoredHessian"]) -> "FactoredHessian":
        """For matrices side by side. Only `costs` and the solvers take the result."""
        if len(parts) == 1:
            return parts[0]
        return cls(*map(torch.stack, zip(*(vars(part).values() for part in parts), strict=True)))

    def costs(self, errors: Tensor) -> Tensor:
        """The proxy loss e'He of each row, from weight errors as [columns, rows]."""
        ordered = in_order(errors, self.order)
        # In runs from the last, in place. That skips the zeros above the diagonal, which only a CPU gains by.
        for run in reversed(list(panels(len(errors), _COPIED_ROWS // 2 if errors.is_cpu else len(errors)))):
            ordered[run] = times(self.feedback[..., run, : run.stop], ordered[: run.stop])
        return self.costs_of_misses(ordered)

    def costs_of_misses(self, misses: Tensor) -> Tensor:
        """The same from U'e, in `order`, which it overwrites. The sweep gives that as its misses."""
        return misses.square_().mul_(for_rows(self.pivots.gather(-1, self.order), misses.shape[1])).sum(dim=0)

    def carry(self, errors: Tensor) -> Tensor:
        """The weight errors, in the columns' own order, that feedback makes of rounding errors given in `order`."""
        return _substituted(self.feedback, errors, is_upper=False)[self.order.argsort()]

    def inverse_times(self, values: Tensor) -> Tensor:
        """Solves H x = `values`, for the damped H."""
        half = _substituted(self.feedback.T, values[self.order], is_upper=True)
        return self.carry(half / self.pivots[self.order, None])


@dataclass(frozen=True)
class Rounded:
    """A rounded matrix: weight = level * scale. Levels are [columns, rows], and scales [blocks down, across]."""

    scheme: Scheme
    levels: Tensor
    scales: Scales

    def restored(self) -> Tensor:
        steps: Tensor = spread_over(self.levels, self.scales, self.scheme).values
        return steps.mul_(self.levels)


def spread_over(matrix: Tensor, scales: Scales, scheme: Scheme) -> Scales:
    """The scale and zero point of each weight of a transposed matrix."""
    height, width = scheme.block.size((matrix.shape[1], matrix.shape[0]))
    across = torch.arange(len(matrix), device=matrix.device) // width
    if height > 1:
        scales = scales.take(torch.arange(matrix.shape[1], device=matrix.device) // height)
    return scales.map(lambda per_block: per_block.T.contiguous().index_select(0, across))


def panels(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _substituted(triangle: Tensor, values: Tensor, is_upper: bool) -> Tensor:
    """Solves with a unit triangle. On a CPU, products of panels are several times as fast as LAPACK's own loop."""
    solved, runs = (
        values.clone(memory_format=torch.contiguous_format),
        list(panels(len(values), _SOLVED_PANEL if values.is_cpu else len(values))),
    )
    for run in runs[::-1] if is_upper else runs:
        done = slice(run.stop, None) if is_upper else slice(run.start)
        if len(solved[done]):
            solved[run] -= times(triangle[run, done], solved[done])
        substitute(triangle[run, run], solved[run], is_upper=is_upper)
    return solved


def _cholesky(matrix: Tensor) -> bool:
    """Replaces `matrix` by its lower Cholesky factor. False if it is not positive definite."""
    failure = torch.zeros((), dtype=torch.int32, device=matrix.device)
    for panel in panels(len(matrix), _CHOLESKY_PANEL if matrix.is_cpu else len(matrix)):
        done, rest, later = slice(panel.start), slice(panel.start, None), slice(panel.stop, None)
        if panel.start:
            matrix[rest, panel].T.sub_(times(matrix[panel, done], matrix[rest, done].T))
        corner = matrix[panel, panel]
        torch.linalg.cholesky_ex(corner, out=(corner, failure))
        if failure:
            return False
        matrix[later, panel] = torch.linalg.solve_triangular(corner.T, matrix[later, panel], upper=True, left=False)
        matrix[panel, later] = 0
    return True


def _reverse(matrix: Tensor) -> None:
    """Reverses a square matrix along both axes, in place."""
    for top in panels((len(matrix) + 1) // 2, _COPIED_ROWS):
        bottom = slice(len(matrix) - top.stop, len(matrix) - top.start)
        matrix[top], matrix[bottom] = matrix[bottom].flip(0, 1), matrix[top].flip(0, 1)


def round_with_feedback(
    target: Tensor, scales: Scales, scheme: Scheme, factored: FactoredHessian, backend: Backend
) -> tuple[Rounded, Tensor]:
    """Rounds `target` by GPTQ in activation order, with static groups. Also gives each row's proxy loss."""
    ordered = in_order(target, factored.order)
    steps = spread_over(target, scales, scheme).map(partial(in_order, order=factored.order))
    swept = backend.sweep(
        ordered, ordered, factored.feedback, steps.values, scheme.element, zero_points=steps.zero_points
    )
    del ordered, steps
    levels = in_order(swept.levels, factored.order.argsort())
    return Rounded(scheme, levels, scales), factored.costs_of_misses(swept.misses)
