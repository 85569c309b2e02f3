"""The document of `ptq inspect`: scales and errors of a release, or weight ranges of a float checkpoint."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ptq_cli.arrays import row_ranges
from ptq_cli.errors import InputError, listing, suggest
from ptq_cli.formats.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import row_slices, slice_size
from ptq_cli.plan.families import known_anatomy
from ptq_cli.plan.roles import OUTPUT_AXES, guess_anatomy, module_of
from ptq_cli.recipe.patterns import checked_pattern, matches, nearest_names
from ptq_cli.release.figures import log_histogram, outliers
from ptq_cli.release.manifest import KeptRecord
from ptq_cli.release.reader import Release, layout_of, open_model
from ptq_cli.report.documents import release_document
from ptq_cli.source.checkpoint import Checkpoint
from ptq_cli.source.header import StoredTensor

Document = dict[str, Any]

_READERS = 2


def inspect(path: str | os.PathLike[str], *, tensor: str | None = None, filter: str | None = None) -> Document:
    """The document that `ptq inspect --json` prints.

    `tensor` adds that tensor's channels. `filter` keeps the tensors that contain the text or match the pattern.
    """
    model = open_model(path)
    names = list(model.manifest.tensors if isinstance(model, Release) else model.tensors)
    chosen = None if tensor is None else _find(tensor, names)
    if filter is not None:
        names = _filtered(filter, names)
    if isinstance(model, Checkpoint):
        return _float_document(model, [chosen] if chosen else names, chosen)
    document = {"kind": "quantized", **release_document(model.manifest, model.checkpoint.config)}
    document["tensors"] = {name: document["tensors"][name] for name in ([*names, chosen] if chosen else names)}
    return document | (_channel_scales(model, chosen) if chosen else {})


def _find(wanted: str, names: list[str]) -> str:
    for name in (wanted, f"{wanted}.weight"):
        if name in names:
            return name
    ending = [name for name in names if name.endswith((f".{wanted}", f".{wanted}.weight"))]
    if len(ending) == 1:
        return ending[0]
    if ending:
        raise InputError(f"{wanted!r} could be {listing(ending)}. Give more of the name.")
    raise InputError(f"There is no tensor {wanted!r}. {suggest(wanted, names)}")


def _filtered(pattern: str, names: list[str]) -> list[str]:
    try:
        checked_pattern(pattern)
    except ValueError as error:
        raise InputError(f"The filter cannot be {pattern!r}: {error}.") from None
    if found := [name for name in names if pattern in name or matches(pattern, (name, module_of(name)))]:
        return found
    raise InputError(f"The filter {pattern!r} matches nothing. {nearest_names(pattern, list(map(module_of, names)))}")


def _channel_scales(release: Release, name: str) -> Document:
    record = release.manifest.tensors[name]
    if isinstance(record, KeptRecord):
        raise InputError(
            f"{name} is not quantized ({record.reason}), so it has no scales. Inspect the source for its ranges."
        )
    layout, scales = layout_of(record), release.scales(name, record)
    per_channel = np.arange(layout.shape[0]) // layout.scheme.block.size(layout.shape)[0]

    def listed(per_block: np.ndarray) -> Any:
        return (per_block[per_channel] if layout.scheme.block.columns else per_block[per_channel, 0]).tolist()

    document = {"tensor": name, "scales": listed(scales.values)}
    if scales.zero_points is not None:
        document["zero_points"] = listed(scales.zero_points)
    return document | {"outliers": outliers(np.abs(scales.values).max(axis=1)[per_channel])}


def _float_document(checkpoint: Checkpoint, names: list[str], chosen: str | None) -> Document:
    if (checkpoint.config or {}).get("quantization_config"):
        raise InputError(f"{checkpoint.name} is quantized but has no ptq manifest, so ptq cannot inspect it.")
    tensors = checkpoint.tensors
    roles = (known_anatomy(checkpoint.config or {}, tensors) or guess_anatomy(tensors, False)).roles
    document: Document = {
        "kind": "float",
        "summary": {"bytes": checkpoint.nbytes, "weights": sum(tensor.size for tensor in tensors.values())},
        "tensors": {},
    }
    measurable = [name for name in names if _has_channels(tensors[name], is_chosen=bool(chosen))]
    with ThreadPoolExecutor(_READERS) as pool:
        jobs = {
            name: pool.submit(_channel_ranges, tensors[name], OUTPUT_AXES.get(roles[name].kind, 0))
            for name in measurable
        }
    for name in names:
        tensor, kind = tensors[name], roles[name].kind
        record: Document = {"shape": list(tensor.shape), "dtype": tensor.dtype, "quantized": False, "role": kind}
        if name in jobs:
            ranges = jobs[name].result()
            record |= _describe(ranges)
            if chosen:
                listed = [[end if np.isfinite(end) else None for end in ends] for ends in ranges.tolist()]
                document |= {"tensor": name, "ranges": listed, "outliers": record["outliers"]}
        elif chosen:
            raise InputError(f"{name} holds no float weights, so it has no ranges.")
        document["tensors"][name] = record
    return document


def _has_channels(tensor: StoredTensor, is_chosen: bool) -> bool:
    return tensor.dtype in WEIGHT_DTYPES and tensor.size > 0 and (len(tensor.shape) > 1 or is_chosen)


def _channel_ranges(tensor: StoredTensor, output_axis: int) -> np.ndarray:
    """The lowest and highest weight of each output channel, as [channels, 2]."""
    matrix = as_matrix(np.atleast_1d(tensor.read()), output_axis)
    bands = (row_ranges(widen(matrix[rows])) for rows in row_slices(matrix.shape, slice_size(matrix)))
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.stack(band, axis=1) for band in bands]).astype(np.float64)


def _describe(ranges: np.ndarray) -> Document:
    is_finite = np.isfinite(ranges).all(axis=1)
    ranges = np.where(is_finite[:, None], ranges, 0.0)
    peaks = np.abs(ranges).max(axis=1)
    median = float(np.median(peaks))
    return {
        "weight_min": float(ranges.min()),
        "weight_max": float(ranges.max()),
        "peak_min": float(peaks.min()),
        "peak_median": median,
        "peak_max": float(peaks.max()),
        "peak_histogram": log_histogram(peaks, median),
        "outliers": outliers(peaks),
        "non_finite_channels": np.flatnonzero(~is_finite).tolist(),
    }
