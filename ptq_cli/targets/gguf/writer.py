"""Filling a GGUF layout with a model's tensors, as they are stored."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ptq_cli.base.dtypes import DTYPES, LIMITS, narrow, widen
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.checkpoint.columns import Runs, columns_of
from ptq_cli.checkpoint.file_names import shard_of
from ptq_cli.checkpoint.header import StoredTensor, read_finite
from ptq_cli.formats.quantized import row_slices
from ptq_cli.release.stored import StoredLayer
from ptq_cli.targets.gguf.carry import Drift, carried_rows
from ptq_cli.targets.gguf.layout import FileTensor, GgufLayout

Stored = Mapping[str, StoredLayer | StoredTensor]

_SLICE = 1 << 22
_MOST_DRIFT = 0.01
_Q8_0_LARGEST = 127 * 65504


def write_gguf(
    path: Path,
    layout: GgufLayout,
    stored: Stored,
    types: Mapping[str, Type],
    label: str,
    progress: Progress,
    moved: Container[str] = (),
    shard_bytes: int | None = None,
) -> dict[str, Drift]:
    """Writes the file, a few rows at a time. Returns what fp16 did to the scales of the layers that it changed.

    The layers in `moved` already have their columns in the file's order.
    """
    drifts: dict[str, Drift] = {}

    def data(tensor: FileTensor) -> Iterator[np.ndarray]:
        if tensor.constant and not (tensor.parts and isinstance(stored[tensor.parts[0].source], StoredLayer)):
            yield from [each] if isinstance(each := tensor.constant[1], np.ndarray) else each.pieces()
        elif not tensor.can_be_a_layer:
            for part in tensor.parts:
                yield _converted(
                    tensor.picked(part, _floats(stored[part.source])), part.source, types[tensor.name], tensor
                )
        else:
            for part in tensor.parts:
                drifts[part.source] = drift = Drift()
                pieces = _rows(stored[part.source], tensor, types[tensor.name], drift)
                if part.columns and part.source not in moved:
                    pieces = map(partial(_with_runs_moved, runs=part.columns), pieces)
                yield from pieces if part.rows is None else [np.concatenate(list(pieces))[part.rows]]
        progress.advance(tensor.size)

    progress.start("Writing GGUF", sum(tensor.size for tensor in layout.tensors))
    for number, shard in enumerate(shards := layout.shards(types, shard_bytes), start=1):
        shard.write(shard_of(path, number, len(shards)), types, label, data)
    return {name: drift for name, drift in drifts.items() if drift.inexact}


def write_projector(
    path: Path, layout: GgufLayout, stored: Stored, dtypes: Mapping[str, str], in_q8_0: bool, progress: Progress
) -> None:
    """Writes an mmproj. It has only floats and Q8_0, so a tower's own codes are not carried over."""
    whole = replace(layout, tensors=[_as_floats(each) for each in layout.tensors])
    kinds = layout.types({}, dtypes) | {x.name: Type.Q8_0 for x in layout.tensors if in_q8_0 and x.takes_q8_0}
    label = max(layout.tensors, key=lambda each: each.size * each.takes_q8_0).name
    write_gguf(path, whole, stored, kinds, kinds[label].name.replace("F32", "F16"), progress)


def _as_floats(tensor: FileTensor) -> FileTensor:
    return tensor if tensor.arrange else replace(tensor, arrange=partial(tensor.picked, tensor.parts[0]))


def _floats(stored: StoredLayer | StoredTensor) -> np.ndarray:
    return widen(read_finite(stored)) if isinstance(stored, StoredTensor) else stored.quantized().dequantize("F32")


def _with_runs_moved(rows: np.ndarray, runs: Runs) -> np.ndarray:
    """It works on floats, and on the bytes of blocks if a run is whole blocks."""
    return rows.take(columns_of(runs, rows.shape[1]), axis=1)


def _rows(stored: StoredLayer | StoredTensor, tensor: FileTensor, kind: Type, drift: Drift) -> Iterator[np.ndarray]:
    slices = list(row_slices((stored.shape[0], tensor.shape[-1]), _SLICE))
    if isinstance(stored, StoredTensor):
        yield from (_converted(read_finite(stored, rows), stored.name, kind, tensor) for rows in slices)
    elif stored.scheme.block_type:
        yield from map(stored.checkpoint.tensors[stored.name + stored.layout.code_suffix].read, slices)
    else:
        yield from carried_rows(stored, slices, drift)
    if drift.relative_error > _MOST_DRIFT:
        raise InputError(
            f"The scales of {stored.name} are beyond the range of fp16, in which GGUF stores them. "
            "Quantize again with --ignore for that layer."
        )


def _converted(values: np.ndarray, name: str, kind: Type, tensor: FileTensor) -> np.ndarray:
    if kind == Type.F32:
        return tensor.of_source(widen(values))
    if kind != Type.Q8_0:
        if values.dtype == DTYPES[kind.name]:
            return values
        if np.abs(values := widen(values)).max() > LIMITS[kind.name].largest:
            raise InputError(f"{name} has values beyond the range of {kind.name}. Use BF16.")
        return narrow(values, kind.name)
    if np.abs(values := widen(values)).max() > _Q8_0_LARGEST:
        raise InputError(f"{name} has values beyond the range of Q8_0. Use --embeddings float.")
    with np.errstate(all="ignore"):  # the reciprocal of a vanishing scale
        return gguf.quantize(values, Type.Q8_0)
