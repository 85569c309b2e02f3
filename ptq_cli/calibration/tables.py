"""Rounding the embeddings and the head for the end loss. They go first, so that the blocks can make up for them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ptq_cli.base.arrays import Array, as_float32, to_torch
from ptq_cli.calibration.statistics.tables import TableStatistics
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.quantized import Scales, converted, joined, row_slices, spread
from ptq_cli.formats.rows import LazyRows
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.choose import on_threads
from ptq_cli.plan.plan import Layer
from ptq_cli.release.manifest import EndLossName, RoundingRecord
from ptq_cli.release.records import with_codes
from ptq_cli.release.results import InputStats, QuantizedLayer, SolvedBlock
from ptq_cli.rounding.feedback import Rounded, spread_over
from ptq_cli.rounding.slabs import Problem, solve_together
from ptq_cli.rounding.solve import placed

_SOLVED_AT_ONCE = 1 << 24
# A table is as large as many layers, and a second round gains little.
_MOST_REFINEMENTS = 1


def quantize_embedding_or_head(
    layer: Layer, moments: TableStatistics | str, loss: EndLossName | None, source: EditedCheckpoint, worker: Worker
) -> SolvedBlock:
    """Rounds a table by its `moments`, or without them if those are the reason for having none. All workers call it."""
    keys, backend = layer.settings.rounding, on_threads(worker.backend, worker.threads)
    found = (
        None
        if isinstance(moments, str)
        else moments.factored(None if keys.damping == "auto" else keys.damping, layer.scheme.run_length)
    )
    factored, damping = found or (None, None)
    importance = factored.hessian.diagonal().clone() if factored else None
    factored = factored if layer.uses_hessian else None
    rounding = keys.model_copy(update={"refinements": min(keys.refinements or 0, _MOST_REFINEMENTS)})
    settings, scheme = replace(layer.settings, rounding=rounding), layer.scheme
    weight = source.matrix(layer.name, 0, backend)
    is_rowwise = scheme.block.rows == 1 and not (settings.shaping.scale_format.is_two_level or scheme.shares_scale)
    codes, parts, fallback = [], [], None
    runs = list(row_slices(layer.shape, _SOLVED_AT_ONCE if is_rowwise else layer.tensor.size))
    worker.progress.start(f"Rounding {layer.role.module}", len(runs))
    for rows in runs:
        target = to_torch(as_float32(weight[rows])).T
        problem = Problem(target, settings, layer.scale_dtype, factored, None, importance, backend)
        ((rounded, taken),) = solve_together([problem], worker.world)
        codes.append(_codes(rounded))
        parts.append(rounded.scales)
        fallback = fallback or taken
        worker.progress.advance(1)
    cause = moments.rstrip(".") if isinstance(moments, str) else "its gradients are zero or not finite"
    stats = InputStats(fallback=None if found else f"nearest rounding, without importance: {cause}")
    record = RoundingRecord(kind=keys.kind, damping=damping, end_loss=loss) if factored else None
    scales = joined(parts, axis=0)
    unpacked = QuantizedLayer(
        layer,
        converted(scales, partial(placed, backend=backend)),
        (),
        stats,
        layer.name in source.edits,
        fallback,
        record,
    )
    levels = LazyRows(layer.shape, backend.device, partial(_levels, layer, torch.cat(codes), scales, backend))
    return SolvedBlock(
        layer.name, [layer.name], [with_codes(unpacked, weight, levels)] if worker.world.is_leader else [], []
    )


def _codes(rounded: Rounded) -> Tensor:
    """As [rows, columns], in a quarter of the levels' memory."""
    element, zero_points = (
        rounded.scheme.element,
        spread_over(rounded.levels, rounded.scales, rounded.scheme).zero_points,
    )
    codes: Tensor = element.encode(
        rounded.levels if zero_points is None else element.nearest(rounded.levels + zero_points)
    )
    return codes.T


def _levels(layer: Layer, codes: Tensor, scales: Scales, backend: Backend, rows: slice) -> Array:
    levels, (steps, zero_points) = (
        layer.scheme.element.decode(codes[rows]),
        spread(scales, layer.scheme, layer.shape, rows),
    )
    if zero_points is not None:
        levels = (levels.reshape(*steps.shape[:2], -1) - zero_points).flatten(1)
    return placed(levels, backend)
