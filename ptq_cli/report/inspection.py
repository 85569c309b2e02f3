"""The document of `ptq inspect`: scales and errors of a release, or weight ranges of a float checkpoint."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from ptq_cli.base.arrays import row_ranges
from ptq_cli.base.dtypes import WEIGHT_DTYPES, widen
from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint, Stack
from ptq_cli.checkpoint.dequantize import dequantized
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.layout import as_matrix
from ptq_cli.formats.quantized import row_slices, slice_size
from ptq_cli.models.families import known_graph
from ptq_cli.models.graph import OUTPUT_AXES, Role, guess_graph
from ptq_cli.release.contents import foreign_contents
from ptq_cli.release.figures import log_histogram, outliers
from ptq_cli.release.reader import Release, open_model
from ptq_cli.release.stored import StoredLayer
from ptq_cli.report.documents import release_document
from ptq_cli.report.foreign import foreign_document, intact_scales
from ptq_cli.report.formats import Document
from ptq_cli.report.names import filtered, find

_READERS = 2


class Inspector:
    """Reads scales or ranges from a release, another tool's compressed-tensors checkpoint or a float one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        model = open_model(path)
        self._checkpoint = checkpoint = model.checkpoint if isinstance(model, Release) else model
        self.name = checkpoint.name
        self._quantized: Document | None = None
        self._layers: dict[str, StoredLayer] = {}
        self._stacks: dict[str, Stack] = {}
        if isinstance(model, Release):
            self._quantized = release_document(model.manifest, checkpoint.config)
            self._layers = {layer.name: layer for layer in model.layers}
            self._stacks = model.manifest.stacks
            return
        if "compressed-tensors" not in str(checkpoint.config):
            self._checkpoint = checkpoint = dequantized(checkpoint)
        if (checkpoint.config or {}).get("quantization_config"):
            contents = foreign_contents(checkpoint)
            self._quantized = foreign_document(checkpoint, contents)
            self._layers = {layer.name: layer for layer in contents.layers}

    def document(self, tensor: str | None, filter: str | None) -> Document:
        names = list(self._quantized["tensors"] if self._quantized else self._checkpoint.tensors)
        homes = {part: name for name, stack in self._stacks.items() for part in stack.parts}
        chosen = None if tensor is None else find(tensor, [*names, *homes])
        if filter is not None:
            names = filtered(filter, names)
        if self._quantized is None:
            return _float_document(self._checkpoint, self._roles, [chosen] if chosen else names, chosen)
        records = self._quantized["tensors"]
        tensors = {name: records[name] for name in names}
        if chosen:
            tensors[chosen] = records[homes[chosen]]["parts"][chosen] if chosen in homes else records[chosen]
        if chosen and not self._layers_in(chosen):
            raise InputError(
                f"{chosen} is not quantized ({tensors[chosen]['reason']}), so it has no scales. "
                "Inspect the source for its ranges."
            )
        channels = _channel_scales(chosen, self._layers_in(chosen)) if chosen else {}
        return {"kind": "quantized", **self._quantized, "tensors": tensors, **channels}

    def channel_ranges(self, name: str) -> np.ndarray:
        """The least and greatest scale of each channel, or of a float tensor each channel's peak, twice."""
        if not (parts := [np.abs(intact_scales(layer).values) for layer in self._layers_in(name)]):
            ranges = _channel_ranges(self._checkpoint.tensors[name], self._roles[name])
            parts = [np.abs(ranges).max(axis=1, keepdims=True)]
        return np.concatenate([np.stack([part.min(axis=1), part.max(axis=1)], axis=1) for part in parts])

    def _layers_in(self, name: str) -> list[StoredLayer]:
        names = self._stacks[name].parts if name in self._stacks else (name,)
        return [self._layers[each] for each in names if each in self._layers]

    @cached_property
    def _roles(self) -> dict[str, Role]:
        tensors = self._checkpoint.tensors
        return (known_graph(self._checkpoint.config or {}, tensors) or guess_graph(tensors, False)).roles


def _channel_scales(name: str, layers: list[StoredLayer]) -> Document:
    """The scales, zero points and outliers by channel. A stack's channels run on from one expert to the next."""
    document: Document = {"tensor": name, "scales": [], "zero_points": []}
    peaks = []
    for layer in layers:
        block = layer.scheme.block
        scales = intact_scales(layer).take(np.arange(layer.shape[0]) // block.size(layer.shape)[0])
        for key, values in (("scales", scales.values), ("zero_points", scales.zero_points)):
            document[key] += [] if values is None else (values if block.columns else values[:, 0]).tolist()
        peaks.append(np.abs(scales.values).max(axis=1))
    if len(document["zero_points"]) < len(document["scales"]):
        del document["zero_points"]
    return document | {"outliers": outliers(np.concatenate(peaks))}


def _float_document(checkpoint: Checkpoint, roles: dict[str, Role], names: list[str], chosen: str | None) -> Document:
    tensors = checkpoint.tensors
    summary = {"bytes": checkpoint.nbytes, "weights": sum(tensor.size for tensor in tensors.values())}
    document: Document = {"kind": "float", "summary": summary, "tensors": {}}
    floats = [name for name in names if tensors[name].dtype in WEIGHT_DTYPES and tensors[name].size]
    measurable = [name for name in floats if len(tensors[name].shape) > 1 or chosen]
    with ThreadPoolExecutor(_READERS) as pool:
        jobs = {name: pool.submit(_channel_ranges, tensors[name], roles[name]) for name in measurable}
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


def _channel_ranges(tensor: StoredTensor, role: Role) -> np.ndarray:
    """The lowest and highest weight of each output channel, as [channels, 2]."""
    matrix = as_matrix(np.atleast_1d(tensor.read()), OUTPUT_AXES.get(role.kind, 0))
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
