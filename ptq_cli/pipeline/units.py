"""Quantizing the work units that need no error feedback: a scale search, then rounding to nearest."""

from collections.abc import Container, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait

import numpy as np

from ptq_cli.base.arrays import Array, to_numpy
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.checkpoint.header import require_finite
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import Scales, row_slices, slice_size
from ptq_cli.formats.rows import SLICE, LazyRows
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.choose import on_threads
from ptq_cli.models.graph import TOKEN_TABLES
from ptq_cli.pipeline.job import Job
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.results import CodeSlice, InputStats, QuantizedLayer, QuantizedUnit, code_slices, nearest_slice
from ptq_cli.scales.choose import choose_together
from ptq_cli.scales.codebooks import nearest_vectors
from ptq_cli.scales.guess import guessed_importance
from ptq_cli.scales.one_pass import OnePass

# Enough to make a call's cost small, and few enough to be still in the cache when they are packed and written.
_READ_AT_ONCE = 1 << 20


def quantize_units(
    job: Job, source: EditedCheckpoint, inputs: Mapping[str, InputStats], done: Container[str], pool: ThreadPoolExecutor
) -> Iterator[QuantizedUnit]:
    """Yields this worker's share of the layers that are not `done`, while `pool` searches the next few."""

    def size(unit: Unit) -> int:
        return sum(layer.tensor.size for layer in unit if layer.name not in done)

    in_files = sorted(job.plan.units, key=lambda unit: unit[0].tensor.place)
    worker, at_once = job.worker, job.resources.units_at_once
    if units := worker.world.partition([unit for unit in in_files if size(unit)], size):
        worker.progress.start("Quantizing", sum(map(size, units)))
    backend = on_threads(worker.backend, worker.threads // at_once)
    # Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages.
    np.empty(30_000_000, np.uint8)
    searches: set[Future[QuantizedUnit]] = set()
    is_on_disk = job.resources.overflows_cache(job.plan)
    with ThreadPoolExecutor(1) as reader:
        for unit in units:
            for layer in unit if is_on_disk else ():
                reader.submit(layer.tensor.read_ahead)
            searches.add(pool.submit(quantize_unit, unit, source, inputs, done, backend))
            if len(searches) > at_once:
                finished, searches = wait(searches, return_when=FIRST_COMPLETED)
                yield from (search.result() for search in finished)
    yield from (search.result() for search in as_completed(searches))


@np.errstate(all="ignore")
def quantize_unit(
    unit: Unit, source: EditedCheckpoint, inputs: Mapping[str, InputStats], done: Container[str], backend: Backend
) -> QuantizedUnit:
    """The unit's layers with their scales and codes. Those `done` count in a shared scale, but are left out."""
    stats = [inputs.get(layer.name, InputStats()) for layer in unit]
    first, (importance, is_guess) = unit[0], _importance(unit, stats, source)
    if len(unit) == 1 and first.output_axis == 0 and first.name not in source.edits and first.tensor.is_row_major:
        one_pass = OnePass.of(first.settings, first.scale_dtype, first.shape[1], backend, importance, is_guess)
        if one_pass:
            scales = Scales(np.empty(first.scheme.block.count(first.shape), np.float32))
            return (QuantizedLayer(first, scales, _in_one_pass(first, one_pass, scales), stats[0], False),)
    weights = [source.matrix(layer.name, layer.output_axis, backend) for layer in unit]
    placed = None if importance is None else backend.place(importance)
    if first.scheme.codebook_type:
        scales = Scales(np.empty(first.scheme.block.count(first.shape), np.float32))
        slices = _as_vectors(first, weights[0], placed, scales, backend)
        return (QuantizedLayer(first, scales, slices, stats[0], first.name in source.edits),)
    chosen, fallback = choose_together(weights, first.settings, first.scale_dtype, backend, placed, is_guess)
    layers = []
    for layer, weight, own, each in zip(unit, weights, chosen, stats, strict=True):
        if layer.name not in done:
            # A weight that is in memory is encoded at once, so that only its codes wait for the writer.
            codes = code_slices(layer, weight, own)
            held = codes if isinstance(weight, LazyRows) else list(codes)
            layers.append(QuantizedLayer(layer, own, held, each, layer.name in source.edits, fallback))
    return tuple(layers)


def _importance(unit: Unit, stats: list[InputStats], source: EditedCheckpoint) -> tuple[np.ndarray | None, bool]:
    """What an error counts in each of the unit's columns, and whether that is only a guess from its weights."""
    if found := [each.importance for each in stats if each.importance is not None]:
        # Layers that share a scale nearly always share their input too.
        is_common = len(found) == len(unit) and all(np.array_equal(each, found[0]) for each in found)
        return found[0] if is_common else None, False
    layer, strategy = unit[0], unit[0].settings.strategy
    gains = layer.scheme.block_type is not None and layer.scheme.element.bits < 8
    # The columns of a table of tokens follow no such rule.
    if not gains or strategy.name != "mse" or layer.role.kind in TOKEN_TABLES:
        return None, False
    slices = [source.read(layer.name)] if layer.output_axis else source.slices(layer.name)
    matrices = (as_matrix(each, layer.output_axis) for each in slices)
    return guessed_importance(matrices, layer.shape, strategy.options["norm"]), True


def _as_vectors(
    layer: Layer, weight: Array, importance: Array | None, scales: Scales, backend: Backend
) -> Iterator[CodeSlice]:
    """Fills in the `scales` of each run of rows, and yields its codes."""
    assert layer.scheme.codebook_type is not None
    for rows in row_slices(layer.shape, max(SLICE, slice_size(weight))):
        with np.errstate(all="ignore"):
            own, levels = nearest_vectors(values := weight[rows], importance, layer.scheme.codebook_type, backend)
        scales.values[rows] = to_numpy(own.values)
        yield nearest_slice(layer, values, own, levels)


def _in_one_pass(layer: Layer, one_pass: OnePass, scales: Scales) -> Iterator[CodeSlice]:
    """Reads each run of rows once, fills in its `scales`, and yields its codes."""
    for rows in row_slices(layer.shape, _READ_AT_ONCE * one_pass.backend.threads):
        values = layer.tensor.read(rows).reshape(-1, layer.shape[1])
        if (found := one_pass.quantize(values, layer.largest_weight)) is None:
            require_finite(layer.tensor, values)
            own = one_pass.in_general(values)
            scales.values[rows] = own.values
            yield nearest_slice(layer, values, own)
        else:
            scales.values[rows] = found[0].scales.values
            yield layer.layout.store_codes(found[0]), found[1]
