"""One unit of work: read, choose scales, round, write."""

from dataclasses import dataclass

import numpy as np

from ptq_cli.errors import CheckError
from ptq_cli.formats.dtypes import LIMITS, widen
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.manifest import QuantizedRecord
from ptq_cli.release.records import quantized_record
from ptq_cli.rounding.nearest import round_to_nearest
from ptq_cli.scales.choose import choose_scales
from ptq_cli.source.finite import require_finite
from ptq_cli.write.shards import ShardWriter

# At 0 dB the quantized weight is as far from the original as all zeros would be.
_RUINED_DB = 0.5
_NEGLIGIBLE_POWER = 1e-60


@dataclass(frozen=True)
class Outcome:
    name: str
    record: QuantizedRecord
    signal: float
    noise: float


def quantize_unit(unit: Unit, backend: Backend, writer: ShardWriter) -> list[Outcome]:
    """Safe to run twice, and beside any other unit."""
    first = unit[0]
    matrices = [_read(layer) for layer in unit]
    # Layers that share a scale are stacked and treated as one.
    stack = backend.place(matrices[0] if len(unit) == 1 else np.concatenate([widen(m) for m in matrices]))
    del matrices
    outcomes, start = [], 0
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        scales = choose_scales(stack, first.treatment, first.scale_dtype, backend)
        for layer in unit:
            rows = slice(start, start := start + layer.shape[0])
            own = _rows_of(scales, rows) if len(unit) > 1 and layer.scheme.block.rows else scales
            limit = min(LIMITS[layer.tensor.dtype].largest, LIMITS[layer.scale_dtype].largest)
            quantized, loss = round_to_nearest(stack[rows], own, layer.scheme, limit)
            for suffix, values in layer.layout.store(quantized).items():
                writer.write(layer.name + suffix, values)
            record = quantized_record(layer, own, loss, None)
            outcomes.append(Outcome(layer.name, record, float(loss.signal.sum()), float(loss.noise.sum())))
            _refuse_ruin(layer, outcomes[-1])
    return outcomes


def _read(layer: Layer) -> np.ndarray:
    weight = layer.tensor.read()
    require_finite(layer.tensor, weight)
    return as_matrix(weight, layer.output_axis)


def _rows_of(scales: Scales, rows: slice) -> Scales:
    return scales.map(lambda array: array[rows])


def _refuse_ruin(layer: Layer, outcome: Outcome) -> None:
    if outcome.record.sqnr_db < _RUINED_DB and outcome.signal > _NEGLIGIBLE_POWER * layer.tensor.size:
        raise CheckError(
            f"{layer.scheme.label} with the strategy {layer.treatment.strategy.name!r} leaves nothing of "
            f"{layer.name} (SQNR {outcome.record.sqnr_db:.1f} dB). Use more bits, smaller groups or --method mse."
        )
