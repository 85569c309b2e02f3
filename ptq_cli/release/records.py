"""The figures that the manifest keeps on each tensor and on the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ptq_cli.adapters.views import Merged
from ptq_cli.base.arrays import Array, to_numpy
from ptq_cli.base.errors import CheckError, InputError, listing
from ptq_cli.checkpoint.checkpoint import Checkpoint, natural_order
from ptq_cli.checkpoint.columns import in_own_order, runs_of
from ptq_cli.checkpoint.dequantize import Decoded
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.checkpoint.stacks import ExpertMatrix
from ptq_cli.formats.encode import SquaredErrors
from ptq_cli.formats.layout import Slot
from ptq_cli.formats.quantized import Scales
from ptq_cli.plan.plan import Layer, Plan, Weight
from ptq_cli.release.figures import figure, scale_figures, sqnr_db
from ptq_cli.release.manifest import BiasGrid, ChannelError, KeptRecord, QuantizedRecord, Storage, Summary, SwampedRows
from ptq_cli.release.results import QuantizedLayer, code_slices, nearest_errors_of
from ptq_cli.scales.grid import Shaping

Document = dict[str, Any]

_WORST_CHANNELS = 3
# At 0 dB the quantized weight is as far from the original as all zeros would be.
_RUINED_DB = 0.5
_FAINT_POWER = 1e-12  # of weights near the smallest fp16
_NEGLIGIBLE_POWER = 1e-60
# An ordinary row is measured against this quantile of the rows' powers, which neither outliers nor dead rows move.
_TYPICAL_QUANTILE = 0.9
_DEAD_POWER = 0.01


@dataclass(frozen=True)
class WrittenLayer:
    """A layer's manifest record, with the sums of squares of its weights and of their errors."""

    record: QuantizedRecord
    signal: float
    noise: float


def planned_entry(layer: Layer) -> Document:
    """The keys of a layer's manifest record that are known before it is quantized."""
    return {
        "shape": list(layer.tensor.shape),
        "dtype": layer.tensor.dtype,
        "quantized": True,
        "module": layer.role.module,
        "scheme": layer.scheme.name,
        "strategy": layer.settings.strategy.name,
        "rounding": {"kind": layer.settings.rounding.kind},
        "storage": Storage.of(layer.layout, layer.output_axis, runs_of(layer.tensor)).model_dump(mode="json"),
        "bits_per_weight": figure(layer.layout.bits / layer.tensor.size),
    }


def written_layer(quantized: QuantizedLayer, errors: SquaredErrors) -> WrittenLayer:
    """The record of a layer whose stored codes have `errors`. Raises CheckError if nothing is left of the weight."""
    layer, scales, judged = quantized.layer, quantized.scales, quantized.nearest_errors or errors
    refuse_ruin(layer, errors, judged)
    signal, noise, channels = errors.signal.sum(), errors.noise.sum(), sqnr_db(errors.signal, errors.noise)
    worst = np.argsort(channels, kind="stable")[:_WORST_CHANNELS]
    record = QuantizedRecord(
        **planned_entry(layer) | {"rounding": quantized.rounding},
        dequantized_from=stored_dtype(layer.tensor),
        **scale_figures(to_numpy(scales.values)),
        sqnr_db=figure(sqnr_db(signal, noise)),
        clipped=figure(errors.clipped / layer.tensor.size),
        worst_channels=[ChannelError(channel=int(i), sqnr_db=figure(channels[i])) for i in worst],
        swamped_rows=swamped_rows(layer, scales, judged),
        transformed=quantized.is_transformed,
        inputs=quantized.inputs.record,
        fallback="; ".join(filter(None, (quantized.fallback, quantized.inputs.fallback))) or None,
    )
    return WrittenLayer(record, float(signal), float(noise))


def with_codes(quantized: QuantizedLayer, weight: Array, levels: Array) -> QuantizedLayer:
    """`quantized` with the packed codes of `levels`. Raises CheckError if its scales leave nothing of `weight`."""
    layer, scales, nearest = quantized.layer, quantized.scales, None
    codes = list(code_slices(layer, weight, scales, levels))
    errors = SquaredErrors.joined([each for _, each in codes])
    if is_ruined(layer, errors) or swamped_rows(layer, scales, errors):
        nearest = nearest_errors_of(layer, weight, scales)
        refuse_ruin(layer, errors, nearest)
    return replace(quantized, codes=codes, nearest_errors=nearest)


def is_ruined(layer: Layer, errors: SquaredErrors) -> bool:
    """Whether the errors are about as large as the weights, unless those are all but zero."""
    signal = errors.signal.sum()
    return bool(sqnr_db(signal, errors.noise.sum()) < _RUINED_DB and signal > _NEGLIGIBLE_POWER * layer.tensor.size)


def refuse_ruin(layer: Layer, errors: SquaredErrors, nearest_errors: SquaredErrors) -> None:
    if is_ruined(layer, errors) and is_ruined(layer, nearest_errors):
        sqnr = float(sqnr_db(nearest_errors.signal.sum(), nearest_errors.noise.sum()))
        if layer.scheme.block_type and errors.signal.sum() < _FAINT_POWER * layer.tensor.size:
            raise InputError(
                f"The weights of {layer.name} are too small for the fp16 scales of {layer.scheme.label}, which leave "
                "nothing of them. Keep that layer in float with --ignore."
            )
        keys = vars(layer.settings.shaping).items()
        shaping = [f"scales.{key}" for key, value in keys if value != getattr(Shaping, key)]
        advice = f"Check {listing(shaping)}" if shaping else "Use more bits or smaller blocks"
        raise CheckError(
            f"{layer.scheme.label} with the strategy {layer.settings.strategy.name!r} leaves nothing of "
            f"{layer.name} (SQNR {sqnr:.1f} dB). {advice}, or another strategy."
        )


def swamped_rows(layer: Layer, scales: Scales, errors: SquaredErrors) -> SwampedRows | None:
    """The ordinary rows with a poor SQNR under a shared scale, which the layer's SQNR hides behind its outliers."""
    has_shared_scales = layer.scheme.block.rows != 1 or scales.outer is not None
    if not has_shared_scales or not errors.signal.any():
        return None
    typical = np.quantile(errors.signal[errors.signal > 0], _TYPICAL_QUANTILE, method="lower")
    ordinary = sqnr_db(errors.signal, errors.noise)[errors.signal >= _DEAD_POWER * typical]
    # About half of what the element format gives a healthy row: 6 dB at 4 bits, and 18 dB at 8.
    floor_db = max(3 * (layer.scheme.element.bits - 2), 1)
    count = int(np.count_nonzero(ordinary < floor_db))
    return SwampedRows(count=count, lowest_sqnr_db=figure(ordinary.min())) if count else None


def kept_record(
    plan: Plan, name: str, tied_to: str | None, grid: BiasGrid | None = None, transformed: bool = False
) -> KeptRecord:
    tensor = plan.source.tensors[name]
    reason = f"tied to {tied_to}, and stored once" if tied_to else plan.kept[name]
    return KeptRecord(
        quantized=False,
        shape=list(tensor.shape),
        dtype=tensor.dtype,
        dequantized_from=stored_dtype(tensor),
        narrowed_to=plan.narrowed_dtype(tied_to or name),
        reason=reason,
        tied_to=tied_to,
        grid=grid,
        transformed=transformed,
    )


def stored_dtype(tensor: StoredTensor) -> str | None:
    """The format in which the source holds a weight that is dequantized as it is read."""
    tensor = tensor.stack if isinstance(tensor, ExpertMatrix) else in_own_order(tensor)
    tensor = tensor.base if isinstance(tensor, Merged) else tensor
    return tensor.source_format if isinstance(tensor, Decoded) else None


def by_source_name(source: Checkpoint, records: dict[str, Document]) -> dict[str, Document]:
    """`records` by the names in the source's files: experts are joined into stacks, and absorbed scales added."""
    entries = dict(records)
    for name, stack in source.stacks.items():
        parts = {part: entries.pop(part) for part in stack.parts}
        entries[name] = summary_of_parts(parts) | {
            "shape": list(stack.shape),
            "transposed": stack.is_transposed,
            "parts": parts,
        }
    for name, (tensor, reason) in source.absorbed.items():
        record = KeptRecord(quantized=False, shape=list(tensor.shape), dtype=tensor.dtype, reason=reason, absorbed=True)
        entries[name] = record.model_dump(mode="json")
    return {name: entries[name] for name in sorted(entries, key=natural_order)}


def summary_of_parts(parts: dict[str, Document]) -> Document:
    """The manifest keys of several experts' matrices, summarized from those of the quantized ones."""
    quantized = [part for part in parts.values() if part["quantized"]]

    def each(key: str) -> list[Any]:
        return [part[key] for part in quantized]

    whole = quantized[0] | {"module": quantized[0]["module"].rsplit(".", 2)[0]}
    whole["bits_per_weight"] = figure(np.mean(each("bits_per_weight")))
    if "sqnr_db" not in whole:
        return whole
    worst = quantized[int(np.argmin(each("sqnr_db")))]
    fallbacks = [fallback for fallback in each("fallback") if fallback]
    return whole | {
        "scale_min": min(each("scale_min")),
        "scale_median": float(np.median(each("scale_median"))),
        "scale_max": max(each("scale_max")),
        "scale_histogram": np.sum(each("scale_histogram"), axis=0).tolist(),
        "sqnr_db": worst["sqnr_db"],
        "clipped": figure(np.mean(each("clipped"))),
        "worst_channels": [],
        "swamped_rows": None,
        "inputs": None,
        "fallback": f"in {len(fallbacks)} of {len(parts)} parts, such as {fallbacks[0]}" if fallbacks else None,
    }


def totals(layers: Sequence[Weight], kept: Sequence[Slot], nbytes: int) -> Document:
    """The keys of a summary that follow from the quantized layers, the kept tensors and the size of the files."""
    weights = sum(math.prod(layer.shape) for layer in layers)
    return {
        "bytes": nbytes,
        "quantized_tensors": len(layers),
        "kept_tensors": len(kept),
        "quantized_weights": weights,
        "kept_weights": sum(tensor.size for tensor in kept),
        "bits_per_weight": figure(sum(layer.layout.bits for layer in layers) / max(weights, 1)),
    }


def summary(plan: Plan, nbytes: int, sqnr: float | None) -> Summary:
    """The manifest's summary for weight files of `nbytes`. A dry run has no `sqnr`."""
    kept = [plan.source.tensors[name] for name in plan.kept]
    return Summary(**totals(plan.layers, kept, nbytes), source_bytes=plan.source.nbytes, sqnr_db=sqnr)
