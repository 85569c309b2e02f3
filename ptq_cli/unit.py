"""One unit of work: read, choose scales, round, write."""

import math

import numpy as np

from ptq_cli.arrays import Array, as_float32, namespace
from ptq_cli.calibrate.findings import Findings, Outcome
from ptq_cli.errors import CheckError, listing
from ptq_cli.formats.dtypes import LIMITS, narrow, widen
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.figures import sqnr_db
from ptq_cli.release.manifest import BiasGrid
from ptq_cli.release.records import quantized_record
from ptq_cli.rounding.nearest import Loss, round_to_nearest
from ptq_cli.scales.choose import choose_scales
from ptq_cli.scales.grid import Shaping
from ptq_cli.source.finite import read_finite
from ptq_cli.source.header import StoredTensor
from ptq_cli.write.shards import ShardWriter

# At 0 dB the quantized weight is as far from the original as all zeros would be.
_RUINED_DB = 0.5
_NEGLIGIBLE_POWER = 1e-60


def quantize_unit(unit: Unit, findings: Findings, backend: Backend, writer: ShardWriter) -> list[Outcome]:
    """Safe to run twice, and beside any other unit. Layers that calibration has written are left as they are."""
    matrices = [_matrix(layer, findings, backend) for layer in unit]
    scales, fallback = findings.shared_scales, None
    if unit[0].name not in scales:
        scales, fallback = _choose(unit, matrices, findings, backend)
    return [
        findings.finished.get(layer.name) or write_layer(layer, matrix, scales[layer.name], fallback, findings, writer)
        for layer, matrix in zip(unit, matrices, strict=True)
    ]


def shared_scales(unit: Unit, findings: Findings, backend: Backend) -> dict[str, Scales]:
    """The scales of each layer, chosen once for the whole unit."""
    if unit[0].name not in findings.shared_scales:
        matrices = [_matrix(layer, findings, backend) for layer in unit]
        findings.shared_scales |= _choose(unit, matrices, findings, backend)[0]
    return findings.shared_scales


@np.errstate(all="ignore")
def write_layer(
    layer: Layer,
    matrix: Array,
    scales: Scales,
    fallback: str | None,
    findings: Findings,
    writer: ShardWriter,
    levels: Array | None = None,
) -> Outcome:
    """Without `levels`, each weight gets the nearest."""
    limit = min(LIMITS[layer.tensor.dtype].largest, LIMITS[layer.scale_dtype].largest)
    quantized, loss = round_to_nearest(matrix, scales, layer.scheme, limit, levels)
    for suffix, values in layer.layout.store(quantized).items():
        writer.write(layer.name + suffix, values)
    record = quantized_record(layer, scales, loss, fallback, findings)
    if levels is None or record.sqnr_db < _RUINED_DB:
        # Error feedback moves weights on purpose, so it is the scales that are judged.
        _refuse_ruin(layer, loss if levels is None else round_to_nearest(matrix, scales, layer.scheme, limit)[1])
    return Outcome(layer.name, record, float(loss.signal.sum()), float(loss.noise.sum()))


def write_kept(tensor: StoredTensor, bits: int | None, findings: Findings, writer: ShardWriter) -> BiasGrid | None:
    """With `bits`, a bias goes onto a symmetric grid. It stays in its dtype, the only form that runtimes load."""
    if bits is None and tensor.name not in findings.edits:
        writer.copy(tensor)
        return None
    values, grid = widen(read_edited(tensor, findings)), None
    if bits is not None:
        grid = BiasGrid(bits=bits, scale=float(np.abs(values).max()) / ((1 << (bits - 1)) - 1) or 1.0)
        values = (np.round(values.astype(np.float64) / grid.scale) * grid.scale).astype(np.float32)
    if not np.abs(values).max(initial=0) <= LIMITS[tensor.dtype].largest:
        raise CheckError(f"A transform takes {tensor.name} beyond the range of {tensor.dtype}. Remove that step.")
    writer.write(tensor.name, narrow(values, tensor.dtype))
    return grid


def read_edited(tensor: StoredTensor, findings: Findings) -> np.ndarray:
    values = read_finite(tensor)
    for edit in findings.edits.get(tensor.name, ()):
        values = edit.apply(widen(values))
    return values


def _matrix(layer: Layer, findings: Findings, backend: Backend) -> Array:
    return backend.place(as_matrix(read_edited(layer.tensor, findings), layer.output_axis))


@np.errstate(all="ignore")
def _choose(
    unit: Unit, matrices: list[Array], findings: Findings, backend: Backend
) -> tuple[dict[str, Scales], str | None]:
    found = [findings.importance[layer.name] for layer in unit if layer.name in findings.importance]
    # Layers that share a scale nearly always share their input too.
    is_common = len(found) == len(unit) and all(np.array_equal(each, found[0]) for each in found)
    importance = backend.place(found[0]) if is_common else None
    scales, fallback = choose_scales(_stacked(matrices), unit[0].treatment, unit[0].scale_dtype, backend, importance)
    own, start = {}, 0
    for layer in unit:
        rows = slice(start, start := start + layer.shape[0])
        own[layer.name] = scales.take(rows) if len(unit) > 1 and layer.scheme.block.rows else scales
    return own, fallback


def _stacked(matrices: list[Array]) -> Array:
    """Layers that share a scale, as one matrix. Their widths differ only where that scale is the only one."""
    if len(matrices) == 1:
        return matrices[0]
    width = math.gcd(*(matrix.shape[1] for matrix in matrices))
    return namespace(matrices[0]).concat([as_float32(matrix).reshape(-1, width) for matrix in matrices])


def _refuse_ruin(layer: Layer, loss: Loss) -> None:
    sqnr = float(sqnr_db(loss.signal.sum(), loss.noise.sum()))
    if sqnr < _RUINED_DB and loss.signal.sum() > _NEGLIGIBLE_POWER * layer.tensor.size:
        shaping = [key for key, value in vars(layer.treatment.shaping).items() if value != getattr(Shaping, key)]
        advice = (
            f"Check {listing(f'scales.{key}' for key in shaping)}" if shaping else "Use more bits or smaller blocks"
        )
        raise CheckError(
            f"{layer.scheme.label} with the strategy {layer.treatment.strategy.name!r} leaves nothing of "
            f"{layer.name} (SQNR {sqnr:.1f} dB). {advice}, or another strategy."
        )
