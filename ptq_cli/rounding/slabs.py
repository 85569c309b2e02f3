"""Solving matrices in slabs of rows, which are divided among the workers.

The last bits of a product depend on its shape, so slabs follow from the layer alone, not the number of workers.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap

from torch import Tensor

from ptq_cli.base.arrays import Array
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales, joined
from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.feedback import FactoredHessian, Rounded, panels
from ptq_cli.rounding.methods import MOST_COUPLED_ROWS, WeightSettings
from ptq_cli.rounding.rows import solve_rows_in_turn
from ptq_cli.rounding.solve import round_plainly, search_scales
from ptq_cli.scales.choose import describe_fallback, outer_scales

# A matrix has about this many slabs, unless they would be too small to keep a device busy, or outgrow its caches.
_SLABS = 8
_ROWS_ON_CPU, _ROWS_ON_GPU = (384, 1024), (1024, 4096)


def output_tiles(rows: int) -> list[slice]:
    """The runs of a layer's rows that make up for each other's errors."""
    return list(panels(rows, -(-rows // -(-rows // MOST_COUPLED_ROWS))))


@dataclass(frozen=True)
class Problem:
    target: Tensor
    """The weights to round, as [columns, rows]."""
    settings: WeightSettings
    scale_dtype: str
    factored: FactoredHessian | None
    fixed: Scales | None
    importance: Tensor | None
    backend: Backend
    output_hessians: Sequence[Tensor] | None = None
    """The Hessian of the end loss in the rows, as its diagonal tiles."""

    @cached_property
    def couples_rows(self) -> bool:
        is_rowwise = self.settings.scheme.block.rows == 1 and not self._is_one_search
        return bool(self.output_hessians and self.factored and is_rowwise)

    @cached_property
    def _is_one_search(self) -> bool:
        scheme, sees_all = self.settings.scheme, self.settings.strategy.sees_whole_tensor
        return bool(scheme.block.rows is None or self.fixed or sees_all or scheme.scale_format.needs_all_rows)

    @cached_property
    def slabs(self) -> list[slice]:
        """Runs of rows of about equal size. There is only one where a scale search has to see all rows."""
        scheme, rows = self.settings.scheme, self.target.shape[1]
        if self._is_one_search or scheme.block.rows is None:
            return [slice(0, rows)]
        if self.couples_rows:
            return list(starmap(slice, pairwise(accumulate(map(len, self.output_hessians or ()), initial=0))))
        least, most = _ROWS_ON_CPU if self.target.is_cpu else _ROWS_ON_GPU
        count = max(round(rows / min(max(rows // _SLABS, least), most)), 1)
        return list(panels(rows, -(-rows // (count * scheme.block.rows)) * scheme.block.rows))

    def solve_slab(self, index: int) -> tuple[Rounded, int]:
        settings, dtype, target = self.settings, self.scale_dtype, self.target[:, self.slabs[index]].contiguous()
        if self.factored and (solver := settings.rounding.method.solver):
            method: Callable[..., tuple[Rounded, int]] = pkgutil.resolve_name(solver)

            def solve(rows: Tensor) -> tuple[Rounded, int]:
                return method(rows, self.factored, settings, dtype, self.backend, self.fixed, self._outer)

            if self.couples_rows and self.output_hessians:
                return solve_rows_in_turn(target, self.output_hessians[index], settings.rounding.row_blocks, solve)
            return solve(target)
        if self.fixed:
            return round_plainly(target, self.fixed, settings), 0
        scales, fallen = search_scales(target, settings, dtype, self.backend, self.importance, self._outer)
        return round_plainly(target, scales, settings), fallen

    @cached_property
    def _outer(self) -> Array | None:
        if len(self.slabs) == 1 and not self.couples_rows:
            return None
        matrix = self.target.T.numpy() if self.target.is_cpu else self.target.T
        return outer_scales(matrix, self.settings, self.scale_dtype, self.backend)


def solve_together(problems: Sequence[Problem], world: ProcessGroup) -> list[tuple[Rounded, str | None]]:
    """Rounds each problem, and gives every worker all results, each with any fallback that was taken."""
    jobs = [(number, index, rows) for number, each in enumerate(problems) for index, rows in enumerate(each.slabs)]
    # Adding -0 changes nothing, where adding 0 would change a level of -0, which has a code of its own.
    levels, own = [each.target.new_full(each.target.shape, -0.0) for each in problems], {}
    for number, index, rows in world.partition(jobs, lambda job: job[2].stop - job[2].start):
        world.check()
        part, fallen = problems[number].solve_slab(index)
        levels[number][:, rows], own[number, index] = part.levels, (part.scales, fallen)
    found, results = world.merge_dicts(own), []
    for number, problem in enumerate(problems):
        world.all_reduce(levels[number])
        scales, counts = zip(*(found[number, index] for index in range(len(problem.slabs))), strict=True)
        whole = replace(joined(scales, axis=0), outer=scales[0].outer)
        rounded = Rounded(problem.settings.scheme, levels[number], whole)
        results.append((rounded, describe_fallback(sum(counts), problem.settings)))
    return results
