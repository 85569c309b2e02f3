"""Solving matrices in batches of slabs of rows, which are divided among the workers.

The last bits of a product depend on its shape, so batches follow from the layers alone, not the number of workers.
"""

import contextlib
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ptq_cli.base.arrays import Array
from ptq_cli.base.devices import narrow_products
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales, joined
from ptq_cli.kernel.backend import Backend
from ptq_cli.rounding.feedback import FactoredHessian, Rounded, panels
from ptq_cli.rounding.methods import MOST_COUPLED_ROWS, WeightSettings
from ptq_cli.rounding.rows import solve_rows_in_turn
from ptq_cli.rounding.solve import round_plainly, search_scales
from ptq_cli.scales.choose import describe_fallback, grid_of, outer_scales, split_scales
from ptq_cli.scales.codebooks import nearest_vectors

# A matrix has about this many slabs, unless they would be too small to keep a device busy, or outgrow its caches.
_SLABS = 8
_ROWS_ON_CPU, _ROWS_ON_GPU = (384, 1024), (1024, 4096)
# The weights that are solved in one call, which takes about ten floats for each.
_BATCH_ON_CPU, _BATCH_ON_GPU = 1 << 23, 1 << 27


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

    @cached_property
    def outer(self) -> Array | None:
        if len(self.slabs) == 1 and not self.couples_rows:
            return None
        matrix = self.target.T.numpy() if self.target.is_cpu else self.target.T
        return outer_scales(matrix, self.settings, self.scale_dtype, self.backend)

    def can_join(self, other: "Problem") -> bool:
        """Whether slabs of the two can be solved in one call."""
        if (
            not (self.factored and other.factored and self.settings.rounding.method.solver)
            or self.settings.scheme.block.rows != 1
        ):
            return False
        if self._is_one_search or other._is_one_search:
            return False
        alike = [(each.settings, each.scale_dtype, len(each.target), each.couples_rows) for each in (self, other)]
        has_outer = grid_of(self.settings, self.scale_dtype, None).storable.is_two_level
        return self is other or (alike[0] == alike[1] and not has_outer)


class _Slab(NamedTuple):
    number: int
    """Of its problem."""
    position: int
    problem: Problem

    @property
    def rows(self) -> slice:
        return self.problem.slabs[self.position]

    @property
    def target(self) -> Tensor:
        return self.problem.target[:, self.rows]


def batch_size(device: torch.device) -> int:
    """The most weights that are solved in one call, unless one slab has more."""
    return _BATCH_ON_CPU if device.type == "cpu" else _BATCH_ON_GPU


def _batches(problems: Sequence[Problem]) -> Iterator[list[_Slab]]:
    """Runs of slabs of one shape, such as a layer's tiles, or the same projection of several experts."""
    batch: list[_Slab] = []
    for slab in (
        _Slab(number, index, each) for number, each in enumerate(problems) for index in range(len(each.slabs))
    ):
        is_alike = batch and batch[0].target.shape == slab.target.shape and batch[0].problem.can_join(slab.problem)
        # Rows that are not solved in turn were cut into slabs in order to be shared out.
        is_cut = len(slab.problem.slabs) > 1 and not slab.problem.couples_rows
        if batch and (
            not is_alike or is_cut or (len(batch) + 1) * slab.target.numel() > batch_size(slab.target.device)
        ):
            yield batch
            batch = []
        batch.append(slab)
    yield from [batch] if batch else ()


def _solve_batch(batch: list[_Slab]) -> tuple[Rounded, list[int]]:
    """The slabs side by side, and for each the number of blocks that fell back to min-max."""
    first, target = batch[0].problem, torch.cat([slab.target for slab in batch], dim=1).contiguous()
    settings, dtype, backend = first.settings, first.scale_dtype, first.backend
    if not first.factored or not (solver := settings.rounding.method.solver):
        if kind := settings.scheme.codebook_type:
            scales, levels = nearest_vectors(target.T, first.importance, kind, backend)
            return Rounded(settings.scheme, levels.T, scales), [0]
        if first.fixed:
            return round_plainly(target, first.fixed, settings), [0]
        scales, minmax_fallbacks = search_scales(target, settings, dtype, backend, first.importance, first.outer)
        return round_plainly(target, scales, settings), [minmax_fallbacks]
    # Slabs with the same input need one copy of its Hessian, where each input has equally many.
    hessians = [slab.problem.factored for slab in batch if slab.problem.factored]
    runs = {len(list(run)) for _, run in groupby(hessians, key=id)}
    factored = FactoredHessian.stacked(hessians[:: math.gcd(*runs)])
    method: Callable[..., tuple[Rounded, list[int]]] = pkgutil.resolve_name(solver)
    arguments = {"factored": factored, "settings": settings, "dtype": dtype, "backend": backend}
    solve = partial(method, **arguments, fixed=first.fixed, outer=first.outer, matrices=len(batch))
    if not first.couples_rows:
        return solve(target)
    couplings = [(slab.problem.output_hessians or ())[slab.position] for slab in batch]
    return solve_rows_in_turn(target, couplings, settings.rounding.row_blocks, solve)


def solve_together(problems: Sequence[Problem], world: ProcessGroup) -> list[tuple[Rounded, str | None]]:
    """Rounds each problem, and gives every worker all results, each with any fallback that was taken."""
    # Adding -0 changes nothing, where adding 0 would change a level of -0, which has a code of its own.
    levels, own = [each.target.new_full(each.target.shape, -0.0) for each in problems], {}
    for batch in world.partition(list(_batches(problems)), lambda each: len(each) * each[0].target.numel()):
        world.check()
        # The error of TF32 is far below that of rounding the weights. That of a CPU's bf16 is not.
        with narrow_products(batch[0].target.device) if batch[0].target.is_cuda else contextlib.nullcontext():
            rounded, counts = _solve_batch(batch)
        all_scales = split_scales(rounded.scales, [slab.target.shape[1] for slab in batch], rounded.scheme)
        for slab, part, *rest in zip(batch, rounded.levels.chunk(len(batch), dim=1), all_scales, counts, strict=True):
            levels[slab.number][:, slab.rows], own[slab.number, slab.position] = part, rest
        del rounded, part
    found, results = world.merge_dicts(own), []
    for number, problem in enumerate(problems):
        world.all_reduce(levels[number])
        scales, minmax_fallbacks = zip(*(found[number, index] for index in range(len(problem.slabs))), strict=True)
        whole = replace(joined(scales, axis=0), outer=scales[0].outer)
        rounded = Rounded(problem.settings.scheme, levels[number], whole)
        results.append((rounded, describe_fallback(sum(minmax_fallbacks), problem.settings)))
    return results
