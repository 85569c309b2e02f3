"""Running a job's stages through one writing loop."""

import heapq
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ptq_cli.calibration.transforms.hadamard import rotated
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.pipeline.job import Job
from ptq_cli.pipeline.units import quantize_units
from ptq_cli.release.destination import Staging
from ptq_cli.release.hashes import Hasher
from ptq_cli.release.manifest import Manifest
from ptq_cli.release.results import InputStats, KeptTensor, QuantizedUnit, Result
from ptq_cli.release.writer import ReleaseWriter
from ptq_cli.scales.importance import floored_importance


def write_release(job: Job, staging: Staging) -> Manifest | None:
    """Fills `staging.new`, or finishes what an earlier run began there. Only the leader gets the manifest."""
    plan, worker, at_once = job.plan, job.worker, job.resources.units_at_once
    pool = ThreadPoolExecutor(at_once)
    try:
        # A view, such as a dequantized tensor, has no one place in a file.
        is_plain = all(type(each) is StoredTensor for each in plan.source.tensors.values())
        is_large = job.resources.overflows_cache(plan)
        hasher = Hasher(pool, worker.world, is_large, is_large and is_plain and not job.data and worker.world.size == 1)
        writer = ReleaseWriter(
            plan,
            staging,
            job.request.delivery.shard_bytes,
            job.request.shipment,
            job.identity,
            hasher,
            at_once,
            worker.progress,
        )
        for result in _stages(job, staging, writer, pool) if writer.start() else ():
            writer.add(result)
            del result  # a block's codes, before the next block is solved
        return writer.finish()
    finally:
        pool.shutdown(cancel_futures=True)


def _stages(job: Job, staging: Staging, writer: ReleaseWriter, pool: ThreadPoolExecutor) -> Iterator[Result]:
    """Yields this worker's results that are not yet written: solved blocks, then the rest in the files' order."""
    plan, world = job.plan, job.worker.world
    source, inputs = rotated(plan.source, plan.rotations), _given_inputs(job)
    if job.data:
        from ptq_cli.calibration.run import Calibration
        from ptq_cli.pipeline.sharing import shared_originals, shared_tables, shared_teacher

        calibration = Calibration(plan, job.data, source, writer.resumed_blocks, writer.read)
        teacher, originals = shared_teacher(job, source), shared_originals(job, bool(writer.resumed_blocks))
        calibrated = yield from calibration.run(job.worker, teacher, originals, shared_tables(job))
        yield calibrated
        source, inputs = calibrated.source, calibrated.inputs
        if plan.recipe.distillation:
            from ptq_cli.calibration.distillation.run import distill

            yield from quantize_units(job, source, inputs, set(writer.written), pool)
            written = writer.all_written()
            distilled = distill(job.data, calibrated, written, writer.shards.read, staging.distillation, job.worker)
            yield distilled
            source = distilled.source
    names = world.partition(list(plan.kept), lambda name: source.tensors[name].nbytes * (name not in writer.tied))
    kept: list[KeptTensor | QuantizedUnit] = [
        KeptTensor(name, source) for name in sorted(names, key=lambda name: source.tensors[name].place)
    ]
    units = quantize_units(job, source, inputs, set(writer.written), pool)

    def place(result: KeptTensor | QuantizedUnit) -> tuple[Path, int]:
        return (source.tensors[result.name] if isinstance(result, KeptTensor) else result[0].layer.tensor).place

    yield from heapq.merge(kept, units, key=place)


def _given_inputs(job: Job) -> Mapping[str, InputStats]:
    given = job.plan.target.given_importance()
    return {name: InputStats(importance=floored_importance(squares)) for name, squares in given.items()}
