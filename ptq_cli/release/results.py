"""The frozen values that stages return, and that the release writer takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ptq_cli.base.arrays import Array, as_float32
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.edited import EditedCheckpoint, Rescale
from ptq_cli.formats.encode import SquaredErrors, round_to_nearest
from ptq_cli.formats.quantized import Scales, row_slices, slice_size
from ptq_cli.formats.rows import SLICE
from ptq_cli.plan.plan import Layer
from ptq_cli.release.manifest import (
    CacheRecord,
    CalibrationRecord,
    DistillationRecord,
    InputRecord,
    RoundingRecord,
    TransformRecord,
)

if TYPE_CHECKING:
    from ptq_cli.data.samples import Batch

CodeSlice = tuple[np.ndarray, SquaredErrors]
"""The codes of a run of rows as they are stored, and the errors of those rows."""


@dataclass(frozen=True)
class InputStats:
    """What observers learned about one layer's input. Without data it is empty."""

    record: InputRecord | None = None
    importance: np.ndarray | None = None
    """How much an error counts in each column of the weight."""
    static_scale: Scales | None = None
    fallback: str | None = None
    """Why the data could not be used as the recipe asks."""


@dataclass(frozen=True)
class QuantizedLayer:
    """All that the files and the manifest hold of one layer."""

    layer: Layer
    scales: Scales
    codes: Iterable[CodeSlice]
    """The slices may be computed as they are written, so that a large layer is never in memory whole.

    `scales` may then be complete only after the last of them.
    """
    inputs: InputStats
    is_transformed: bool
    fallback: str | None = None
    rounding: RoundingRecord | None = None
    nearest_errors: SquaredErrors | None = None
    """The errors of nearest rounding. They judge the scales where error feedback has moved weights far on purpose."""


QuantizedUnit = tuple[QuantizedLayer, ...]
"""Layers that share a scale, or usually a single one. One worker quantizes and writes them."""


@dataclass(frozen=True)
class Rescaling:
    """One smoothing or equalization of an input: its manifest record, and its edit to each source tensor."""

    record: TransformRecord
    edits: Sequence[tuple[str, Rescale]]


@dataclass(frozen=True)
class SolvedBlock:
    """A block that all workers have solved together. Each has the codes of its own share of the layers."""

    path: str
    names: Sequence[str]
    own_layers: Sequence[QuantizedLayer]
    rescalings: Sequence[Rescaling]


@dataclass(frozen=True)
class KeptTensor:
    """A tensor that stays in its dtype."""

    name: str
    source: EditedCheckpoint


@dataclass(frozen=True)
class Calibrated:
    """What is known once all samples have passed through the model."""

    record: CalibrationRecord
    source: EditedCheckpoint
    inputs: Mapping[str, InputStats]
    """The input statistics of each layer that no block has solved."""
    transforms: Sequence[TransformRecord]
    kv_cache: Mapping[str, CacheRecord]
    kv_scales: Mapping[str, np.ndarray]
    """The KV cache's scales as they are stored, by their names in the release."""
    output_ranges: Mapping[str, tuple[float, float]]
    notes: Sequence[str]
    spare_batches: "Sequence[Batch]"
    """For distillation, all workers' batches that rounding has not seen."""


@dataclass(frozen=True)
class Distilled:
    """What distillation changes in a model whose layers have all been written."""

    record: DistillationRecord
    own_layers: Iterable[QuantizedLayer]
    """This worker's share of the layers with new scales. They are read back as they are written again."""
    source: EditedCheckpoint
    """With the new norms."""


Result = QuantizedUnit | SolvedBlock | KeptTensor | Calibrated | Distilled


def code_slices(layer: Layer, weight: Array, scales: Scales, levels: Array | None = None) -> Iterator[CodeSlice]:
    """Yields packed codes and their errors for each run of rows: of `levels`, or else of rounding to nearest."""
    for rows, own in _runs_of_rows(layer, weight, scales):
        yield nearest_slice(layer, weight[rows], own, None if levels is None else levels[rows])


def nearest_errors_of(layer: Layer, weight: Array, scales: Scales) -> SquaredErrors:
    """The errors of rounding each weight to its nearest level."""
    runs, limit = _runs_of_rows(layer, weight, scales), layer.largest_weight
    return SquaredErrors.joined([round_to_nearest(weight[rows], own, layer.scheme, limit)[1] for rows, own in runs])


def _runs_of_rows(layer: Layer, weight: Array, scales: Scales) -> Iterator[tuple[slice, Scales]]:
    height = layer.scheme.block.rows
    for rows in row_slices(layer.shape, max(SLICE, slice_size(weight)), height or 1):
        yield rows, scales.take(slice(rows.start // height, -(-rows.stop // height))) if height else scales


def nearest_slice(layer: Layer, rows: Array, scales: Scales, levels: Array | None = None) -> CodeSlice:
    """The packed codes and the errors of some rows. Raises InputError for weights that a GGUF type cannot reach."""
    if kind := layer.scheme.block_type:
        rows, (lowest, highest) = as_float32(rows), kind.span
        if float(rows.min()) < lowest or float(rows.max()) > highest:
            raise InputError(
                f"{layer.name} has weights outside {lowest:.3g} to {highest:.3g}, which is all that the fp16 scales "
                f"of {kind.name} reach. Keep that layer in float with --ignore."
            )
    quantized, errors = round_to_nearest(rows, scales, layer.scheme, layer.largest_weight, levels)
    return layer.layout.store_codes(quantized), errors
