"""One unit of work: read, choose scales, round, write."""

from collections.abc import Iterator

import numpy as np

from ptq_cli.base.arrays import Array
from ptq_cli.base.dtypes import LIMITS, narrow, widen
from ptq_cli.base.errors import CheckError, listing
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.rows import SLICE, LazyRows, edited_slices, is_worth_slicing, read_edited, stacked
from ptq_cli.checkpoint.shards import ShardWriter
from ptq_cli.formats.encode import SquaredErrors, round_to_nearest
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import Scales, row_slices, slice_size
from ptq_cli.kernel.backend import Backend
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.figures import sqnr_db
from ptq_cli.release.findings import Findings, WrittenLayer
from ptq_cli.release.manifest import BiasGrid
from ptq_cli.release.records import quantized_record, swamped_rows
from ptq_cli.scales.choose import choose_scales, describe_fallback
from ptq_cli.scales.grid import Shaping

# At 0 dB the quantized weight is as far from the original as all zeros would be.
_RUINED_DB = 0.5
_NEGLIGIBLE_POWER = 1e-60


def quantize_unit(unit: Unit, findings: Findings, backend: Backend, writer: ShardWriter) -> list[WrittenLayer]:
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
) -> WrittenLayer:
    """Without `levels`, each weight gets the nearest."""
    limit = min(LIMITS[layer.tensor.dtype].largest, LIMITS[layer.scale_dtype].largest)
    layout, losses = layer.layout, []

    def codes() -> Iterator[np.ndarray]:
        for rows, own in _slices(layer, matrix, scales):
            chosen = None if levels is None else levels[rows]
            quantized, loss = round_to_nearest(matrix[rows], own, layer.scheme, limit, chosen)
            losses.append(loss)
            yield layout.store_codes(quantized.codes)

    writer.write_pieces(layer.name + layout.code_suffix, codes())
    for suffix, values in layout.store_scales(scales).items():
        writer.write(layer.name + suffix, values)
    for name in layer.slots().keys() & findings.scale_tensors.keys():
        writer.write(name, findings.scale_tensors[name])
    loss = SquaredErrors.joined(losses)
    judged = loss
    if levels is not None and (_is_ruined(layer, loss) or swamped_rows(layer, scales, loss)):
        # Error feedback moves weights on purpose, so it is the scales that are judged.
        judged = round_to_nearest(matrix, scales, layer.scheme, limit)[1]
    if _is_ruined(layer, loss) and _is_ruined(layer, judged):
        raise _ruin_error(layer, judged)
    record = quantized_record(layer, scales, loss, swamped_rows(layer, scales, judged), fallback, findings)
    return WrittenLayer(layer.name, record, float(loss.signal.sum()), float(loss.noise.sum()))


def write_kept(tensor: StoredTensor, bits: int | None, findings: Findings, writer: ShardWriter) -> BiasGrid | None:
    """With `bits`, a bias goes onto a symmetric grid. It stays in its dtype, the only form that runtimes load."""
    edits, grid = findings.edits.get(tensor.name, []), None
    if bits is None and not edits:
        writer.copy(tensor)
        return None
    if bits is not None:
        peak = float(np.abs(widen(read_edited(tensor, edits))).max())
        grid = BiasGrid(bits=bits, scale=peak / ((1 << (bits - 1)) - 1) or 1.0)

    def stored(values: np.ndarray) -> np.ndarray:
        if grid:
            values = (np.round(values.astype(np.float64) / grid.scale) * grid.scale).astype(np.float32)
        if not np.abs(values).max(initial=0) <= LIMITS[tensor.dtype].largest:
            raise CheckError(f"A transform takes {tensor.name} beyond the range of {tensor.dtype}. Remove that step.")
        return narrow(values, tensor.dtype)

    writer.write_pieces(tensor.name, (stored(widen(values)) for values in edited_slices(tensor, edits)))
    return grid


def _matrix(layer: Layer, findings: Findings, backend: Backend) -> Array:
    edits = findings.edits.get(layer.name, [])

    def read(rows: slice | None = None) -> Array:
        return backend.place(as_matrix(read_edited(layer.tensor, edits, rows), layer.output_axis))

    is_sliced = backend.device == "cpu" and layer.output_axis == 0 and is_worth_slicing(layer.tensor, edits)
    return LazyRows(layer.shape, backend.device, read) if is_sliced else read()


def _slices(layer: Layer, matrix: Array, scales: Scales) -> Iterator[tuple[slice, Scales]]:
    height = layer.scheme.block.rows
    for rows in row_slices(layer.shape, max(SLICE, slice_size(matrix)), height or 1):
        yield rows, scales.take(slice(rows.start // height, -(-rows.stop // height))) if height else scales


@np.errstate(all="ignore")
def _choose(
    unit: Unit, matrices: list[Array], findings: Findings, backend: Backend
) -> tuple[dict[str, Scales], str | None]:
    found = [findings.importance[layer.name] for layer in unit if layer.name in findings.importance]
    # Layers that share a scale nearly always share their input too.
    is_common = len(found) == len(unit) and all(np.array_equal(each, found[0]) for each in found)
    importance = backend.place(found[0]) if is_common else None
    scales, fallen = choose_scales(stacked(matrices), unit[0].settings, unit[0].scale_dtype, backend, importance)
    own, start = {}, 0
    for layer in unit:
        rows = slice(start, start := start + layer.shape[0])
        own[layer.name] = scales.take(rows) if len(unit) > 1 and layer.scheme.block.rows else scales
    return own, describe_fallback(fallen, unit[0].settings)


def _is_ruined(layer: Layer, loss: SquaredErrors) -> bool:
    signal = loss.signal.sum()
    return bool(sqnr_db(signal, loss.noise.sum()) < _RUINED_DB and signal > _NEGLIGIBLE_POWER * layer.tensor.size)


def _ruin_error(layer: Layer, loss: SquaredErrors) -> CheckError:
    sqnr = float(sqnr_db(loss.signal.sum(), loss.noise.sum()))
    shaping = [key for key, value in vars(layer.settings.shaping).items() if value != getattr(Shaping, key)]
    advice = f"Check {listing(f'scales.{key}' for key in shaping)}" if shaping else "Use more bits or smaller blocks"
    return CheckError(
        f"{layer.scheme.label} with the strategy {layer.settings.strategy.name!r} leaves nothing of "
        f"{layer.name} (SQNR {sqnr:.1f} dB). {advice}, or another strategy."
    )
