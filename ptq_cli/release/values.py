"""The values that a release in the making gives a model to compute with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ptq_cli.base.dtypes import narrow
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.formats.layout import from_matrix
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.static import input_stem, restore_static, static_slots
from ptq_cli.plan.plan import Layer, Plan

Read = Callable[[str], np.ndarray]
"""Gives a tensor that has been written, by its name in the release."""


def float_weight(plan: Plan, source: EditedCheckpoint, name: str) -> np.ndarray:
    """A tensor under the transforms so far. A kept one is back in its dtype, as it will be stored."""
    values = source.read(name)
    return narrow(values, source.tensors[name].dtype) if name in plan.kept and name in source.edits else values


def written_matrix(layer: Layer, read: Read) -> Quantized:
    return layer.layout.restore(lambda suffix: read(layer.name + suffix))


def written_weight(layer: Layer, read: Read) -> np.ndarray:
    """A written layer in float32, in the shape of its source, with the very bits that the solver gave it."""
    matrix = written_matrix(layer, read)
    # With its terms, a GGUF type would be decoded in llama.cpp's order of operations, and differ in the last bit.
    values = replace(matrix, scales=replace(matrix.scales, terms=None)).dequantize("F32")
    return from_matrix(values, layer.tensor.shape, layer.output_axis)


def written_input_scale(layer: Layer, read: Read) -> Scales | None:
    slots = static_slots(input_stem(layer.name), layer.scheme.activations, layer.scale_dtype)
    return restore_static(slots, lambda name, _: read(name))
