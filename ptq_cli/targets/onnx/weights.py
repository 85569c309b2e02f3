"""A release's weights as the arrays that ONNX Runtime's operators take."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.errors import InputError
from ptq_cli.formats.packing import pack
from ptq_cli.models.graph import module_of
from ptq_cli.release.manifest import QuantizedRecord
from ptq_cli.release.reader import Release
from ptq_cli.targets.integers.matrix import Integers, rounded_table
from ptq_cli.targets.onnx.target import TARGET

_TABLE_GROUP, _HEAD_GROUPS = 32, TARGET.group_sizes
# Tables of positions and token types are added to every token, and are small.
_LEAST_ROWS_FOR_4_BITS = 4096
_MOST_TABLE_ERROR = 1e-3


class InputGrid(NamedTuple):
    """The static scale of an activation, and its zero point as a uint8."""

    scale: float
    zero_point: int


def grid_over(low: float, high: float) -> InputGrid:
    scale = max((high - low) / 255, 2.0**-126)
    return InputGrid(scale, round(-low / scale))


@dataclass(frozen=True)
class OnnxWeight:
    name: str
    """In the source. Its `arrays` are stored under this name, a dot and their keys."""
    module: str
    shape: tuple[int, ...]
    """As a matrix of outputs and inputs."""
    bits: int
    group: int
    arrays: dict[str, np.ndarray]
    inputs: InputGrid | Literal["batch", "token"] | None = None
    """How they are rounded: on a grid, by a scale for each batch or token, or not at all."""
    output_axis: int = 0
    kernel: tuple[int, ...] = ()


@dataclass(frozen=True)
class OnnxWeights:
    by_path: dict[str, OnnxWeight] = field(default_factory=dict)
    """By each name that the model has for the parameter."""
    floats: dict[str, np.ndarray] = field(default_factory=dict)
    """The model's vectors, such as those of batch norms, which tracing would hide."""
    output_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)


def onnx_weights(release: Release, model: nn.Module, table_bits: int | None, is_unsigned: bool) -> OnnxWeights:
    """The quantized weights of `model`, which holds the release. Rounds its embeddings, in the model too."""
    paths = dict(model.named_parameters(remove_duplicate=False))
    found: dict[torch.Tensor, OnnxWeight] = {}
    for name, record in release.manifest.stored.items():
        if isinstance(record, QuantizedRecord):
            if (parameter := paths.get(f"{record.module}.weight", paths.get(name))) is None:
                raise InputError(f"The model has no module {record.module}, which this release quantizes.")
            found[parameter] = _layer(release, name, record, is_unsigned)
    for path, module in model.named_modules():
        if table_bits and isinstance(module, nn.Embedding) and module.weight not in found and not module.max_norm:
            found |= {module.weight: table} if (table := _table(f"{path}.weight", module.weight, table_bits)) else {}
    floats = {path: to_numpy(each) for path, each in model.state_dict().items() if each.ndim == 1}
    by_path = {path: found[each] for path, each in paths.items() if each in found}
    return OnnxWeights(by_path, floats, release.manifest.output_ranges)


def _layer(release: Release, name: str, record: QuantizedRecord, is_unsigned: bool) -> OnnxWeight:
    layer, quantized, kernel = release.layer(name, record), release.quantized(name, record), tuple(record.shape[2:])
    scheme = layer.scheme.activations
    group = layer.scheme.block.columns if kernel or scheme else TARGET.stored_group(layer)
    matrix = Integers.of(quantized, (8,) if kernel else TARGET.widths, group)
    weight = OnnxWeight(
        name, record.module, layer.shape, matrix.bits, matrix.group, {}, None, layer.output_axis, kernel
    )
    if scheme is None:
        return replace(weight, arrays=_by_group(matrix) if kernel else _packed(matrix))
    inputs: InputGrid | Literal["batch", "token"] = "batch" if scheme.spans_batch else "token"
    if static := release.input_scale(name, record):
        inputs = InputGrid(
            static.values.item(), 128 + (0 if static.zero_points is None else int(static.zero_points.item()))
        )
    # ConvInteger has no kernel for signed weights.
    codes = matrix.codes if is_unsigned or (kernel and not static) else (matrix.codes ^ 128).view(np.int8)
    codes = codes.reshape(record.shape) if kernel else np.ascontiguousarray(codes.T)
    return replace(weight, inputs=inputs, arrays={"codes": codes, "scales": matrix.scales[:, 0]})


def _packed(matrix: Integers) -> dict[str, np.ndarray]:
    """For MatMulNBits."""
    arrays = {"codes": matrix.packed().reshape(*matrix.scales.shape, -1), "scales": matrix.scales}
    if not matrix.is_symmetric:
        arrays["zero_points"] = pack(matrix.zero_points.astype(np.uint8), matrix.bits, word_bytes=1)
    return arrays


def _by_group(matrix: Integers) -> dict[str, np.ndarray]:
    codes = np.pad(matrix.codes, ((0, 0), (0, -matrix.codes.shape[1] % matrix.group)))
    arrays = {"codes": codes.reshape(len(codes), -1, matrix.group), "scales": matrix.scales[..., None]}
    return arrays | {"zero_points": matrix.zero_points[..., None]}


def _table(name: str, parameter: torch.Tensor, bits: int) -> OnnxWeight | None:
    """None for a table whose rows lose too much in 8 bits, as beside a huge row or column. It stays in float."""
    rows, width = parameter.shape
    is_narrow = bits == 4 and rows >= _LEAST_ROWS_FOR_4_BITS and width % _TABLE_GROUP == 0
    matrix = rounded_table(to_numpy(parameter), *((4, _TABLE_GROUP, "BF16") if is_narrow else (8, None, "U8")))
    rounded = torch.from_numpy(matrix.values())
    shares = (rounded - parameter.data).square().sum(1) / parameter.data.square().sum(1)
    if not is_narrow and shares.nanmedian() > _MOST_TABLE_ERROR:
        return None
    parameter.data = rounded
    # A tied head reads the same codes, in groups.
    group = matrix.group if is_narrow else next((size for size in _HEAD_GROUPS if width % size == 0), _HEAD_GROUPS[-1])
    arrays = {"codes": replace(matrix, group=group).packed(), "scales": matrix.scales}
    if not is_narrow:
        unit = matrix.scales.max(keepdims=True)[0] / np.float32(255)
        arrays |= {"scales": np.round(matrix.scales / unit).astype(np.uint8), "unit": unit}
    return OnnxWeight(name, module_of(name), (rows, width), matrix.bits, group, arrays)
