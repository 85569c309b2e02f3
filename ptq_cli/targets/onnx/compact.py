"""Making a traced graph smaller, without changing any value that it computes."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir

# Below this, the node that widens a tensor again takes more bytes than it saves.
_LEAST_NARROWED = 64
_NARROWER = {onnx_ir.DataType.FLOAT: (np.float16, ml_dtypes.bfloat16), onnx_ir.DataType.INT64: (np.int16,)}


def compact(graph: onnx_ir.Graph) -> None:
    """Names the dynamic axes, narrows tensors, and drops the exporter's notes, which hold this machine's paths."""
    _name_axes(graph)
    for value in list(graph.initializers.values()):
        _narrow(graph, value)
    nodes = list(graph.all_nodes())
    inner = [each for node in nodes for each in node.outputs if not each.is_graph_output()]
    for number, value in enumerate(inner):
        value.name, value.shape, value.type = f"_{number}", None, None
    for value in graph.initializers.values():
        if not value.is_graph_output():
            value.shape, value.type = None, None  # its tensor has both
    for number, node in enumerate(nodes):
        node.name = str(number)
    noted: list[Any] = [graph, *nodes, *inner, *graph.inputs, *graph.outputs, *graph.initializers.values()]
    for each in noted:
        each.metadata_props.clear()


def _name_axes(graph: onnx_ir.Graph) -> None:
    names: dict[object, str] = {}
    for value in (*graph.inputs, *graph.outputs):
        value.shape = value.shape and onnx_ir.Shape(
            size
            if isinstance(size, int)
            else names.setdefault(size.value, f"{value.name}_{axis}" if axis else "batch_size")
            for axis, size in enumerate(value.shape)
        )


def _narrow(graph: onnx_ir.Graph, value: onnx_ir.Value) -> None:
    """Stores a tensor in 16 bits if those hold it exactly. ONNX Runtime widens it once, on loading."""
    stored = value.const_value
    if stored is None or stored.dtype not in _NARROWER or stored.size < _LEAST_NARROWED:
        return
    with np.errstate(over="ignore"):
        narrowed = (stored.numpy().astype(dtype) for dtype in _NARROWER[stored.dtype])
        exact = next((each for each in narrowed if np.array_equal(each, stored.numpy())), None)
    if exact is not None and not value.is_graph_output():
        users, cast = list(value.uses()), onnx_ir.node("Cast", [value], {"to": stored.dtype})
        graph.insert_before(graph[0], cast)
        for node, index in users:
            node.replace_input_with(index, cast.outputs[0])
        value.const_value = onnx_ir.tensor(exact, name=value.name)
