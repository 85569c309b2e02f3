"""The distillation stage: load what was written, tune it, and hand back the layers and norms that changed."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from ptq_cli.base.arrays import to_numpy, to_torch
from ptq_cli.base.devices import torch_threads
from ptq_cli.calibration.data import TUNING_USES, CalibrationData
from ptq_cli.calibration.distillation.descent import Descent, Outcome
from ptq_cli.calibration.distillation.student import Student
from ptq_cli.checkpoint.edited import EditedCheckpoint, Rescale
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.quantized import Quantized, Scales, converted
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of
from ptq_cli.plan.plan import Layer
from ptq_cli.release.figures import figure
from ptq_cli.release.keys import digest
from ptq_cli.release.manifest import DistillationRecord, QuantizedRecord
from ptq_cli.release.records import WrittenLayer, with_codes
from ptq_cli.release.results import Calibrated, Distilled, InputStats, QuantizedLayer
from ptq_cli.release.values import Read, float_weight, written_matrix, written_weight


def distill(
    data: CalibrationData,
    calibrated: Calibrated,
    written: Mapping[str, WrittenLayer],
    read_written: Read,
    state_file: Path,
    worker: Worker,
) -> Distilled:
    """Tunes the model of which every layer is `written`. All workers must call it."""
    plan, source, device = data.plan, calibrated.source, worker.backend.device
    assert plan.recipe.distillation is not None
    with torch_threads(worker.threads), np.errstate(all="ignore"), contextlib.ExitStack() as held:

        def loaded(read: Callable[[str], Tensor]) -> StreamedModel:
            stream = StreamedModel(plan.source, data.code, replace(weights_of(plan.source), read=read))
            stream.prepare(device, compute_dtype(plan.source, device))
            for block in stream.blocks:
                held.enter_context(stream.holding(block))
            return stream

        def quantized_weight(name: str) -> Tensor:
            layer = plan.by_name.get(name)
            return to_torch(written_weight(layer, read_written) if layer else float_weight(plan, source, name))

        teacher, student = loaded(weights_of(plan.source).read), Student(plan, loaded(quantized_weight), read_written)
        # The records' figures change with any code or scale.
        start = [written[layer.name].noise for layer in plan.layers]
        identity = digest([plan.recipe.distillation.model_dump(), calibrated.record.model_dump(), start])
        descent = Descent(
            student, teacher, data.is_language_model, plan.recipe.distillation, worker, state_file, identity
        )
        outcome = Outcome(0, 0, stopped="The model has no float scales or norms to tune")
        if student.tuned:
            outcome = descent.run(
                *([each for each in calibrated.spare_batches if each.use == use] for use in TUNING_USES)
            )
    norms = {name: to_numpy(each.log_factors.exp().flatten()) for name, each in student.norms.items() if outcome.best}
    record = DistillationRecord(
        loss="kl" if data.is_language_model else "outputs",
        before=figure(outcome.before) if math.isfinite(outcome.before) else None,
        after=figure(outcome.lowest) if math.isfinite(outcome.lowest) else None,
        steps=outcome.steps,
        best_step=outcome.best_step,
        stopped=outcome.stopped,
        norms={name: figure(np.abs(factors - 1).max()) for name, factors in norms.items()},
    )

    def layers() -> Iterator[QuantizedLayer]:
        changed = [plan.by_name[name] for name in student.scales if outcome.best]
        for layer in worker.world.partition(changed, lambda each: each.tensor.size):
            quantized = written_matrix(layer, read_written)
            scales = student.stretched_scales(layer, quantized.scales)
            yield _with_scales(layer, quantized, scales, written[layer.name].record, source, worker.backend)

    return Distilled(record, layers(), source.with_edits((name, Rescale(0, each)) for name, each in norms.items()))


def _with_scales(
    layer: Layer, old: Quantized, scales: Scales, record: QuantizedRecord, source: EditedCheckpoint, backend: Backend
) -> QuantizedLayer:
    levels = Quantized(old.scheme, old.codes, Scales(np.ones_like(scales.values), scales.zero_points)).dequantize("F32")
    weight = source.matrix(layer.name, layer.output_axis, backend)
    unpacked = QuantizedLayer(
        layer,
        converted(scales, backend.place),
        (),
        InputStats(record.inputs),
        record.transformed,
        record.fallback,
        record.rounding,
    )
    return with_codes(unpacked, weight, backend.place(levels))
