"""Quantizing the work units that need no error feedback: a scale search, then rounding to nearest."""

from collections.abc import Container, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait

import numpy as np

from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.formats.rows import LazyRows
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.choose import on_threads
from ptq_cli.pipeline.job import Job
from ptq_cli.plan.plan import Unit
from ptq_cli.release.results import InputStats, QuantizedLayer, QuantizedUnit, code_slices
from ptq_cli.scales.choose import choose_together


def quantize_units(
    job: Job, source: EditedCheckpoint, inputs: Mapping[str, InputStats], done: Container[str], pool: ThreadPoolExecutor
) -> Iterator[QuantizedUnit]:
    """Yields this worker's share of the layers that are not `done`, while `pool` searches the next few."""

    def size(unit: Unit) -> int:
        return sum(layer.tensor.size for layer in unit if layer.name not in done)

    worker, at_once = job.worker, job.resources.units_at_once
    if units := worker.world.partition([unit for unit in job.plan.units if size(unit)], size):
        worker.progress.start("Quantizing", sum(map(size, units)))
    backend = on_threads(worker.backend, worker.threads // at_once)
    # Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages.
    np.empty(30_000_000, np.uint8)
    searches: set[Future[QuantizedUnit]] = set()
    for unit in units:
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
    weights = [source.matrix(layer.name, layer.output_axis, backend) for layer in unit]
    # Layers that share a scale nearly always share their input too.
    found = [each.importance for each in stats if each.importance is not None]
    is_common = len(found) == len(unit) and all(np.array_equal(each, found[0]) for each in found)
    importance = backend.place(found[0]) if is_common else None
    scales, fallback = choose_together(weights, unit[0].settings, unit[0].scale_dtype, backend, importance)
    layers = []
    for layer, weight, own, each in zip(unit, weights, scales, stats, strict=True):
        if layer.name not in done:
            # A weight that is in memory is encoded at once, so that only its codes wait for the writer.
            codes = code_slices(layer, weight, own)
            held = codes if isinstance(weight, LazyRows) else list(codes)
            layers.append(QuantizedLayer(layer, own, held, each, layer.name in source.edits, fallback))
    return tuple(layers)
