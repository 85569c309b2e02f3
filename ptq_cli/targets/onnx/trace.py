"""Tracing one graph of a model to an ONNX file."""

import contextlib
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir
import torch
from torch import Tensor, nn

from ptq_cli.base.errors import InputError, first_line, is_device_failure
from ptq_cli.base.version import __version__
from ptq_cli.models.architecture import quietly
from ptq_cli.targets.onnx.compact import compact
from ptq_cli.targets.onnx.graphs import Graph
from ptq_cli.targets.onnx.operators import OPSET, QuantizedOperators
from ptq_cli.targets.onnx.weights import OnnxWeights

# A protobuf message holds less than 2 GiB.
_MOST_IN_ONE_FILE = 1_900_000_000
_LONGEST_CAUSE = 300


class _Traceable(nn.Module):
    """One graph of a model, with the arrays of its quantized weights as buffers."""

    def __init__(self, model: nn.Module, graph: Graph, weights: OnnxWeights) -> None:
        super().__init__()
        self.model, self._graph, self._weights = model, graph, weights
        arrays = {f"{each.name}.{key}": one for each in weights.by_path.values() for key, one in each.arrays.items()}
        self.buffer_names = {name: f"array_{index}" for index, name in enumerate(arrays)}
        for name, array in arrays.items():
            self.register_buffer(self.buffer_names[name], torch.from_numpy(np.ascontiguousarray(array)))

    def forward(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        # Only now are these the stand-ins that tracing calls with.
        tensors = chain(self.model.named_parameters(), self.model.named_buffers())
        names = {id(each): path for path, each in tensors}
        with QuantizedOperators(self._weights, names, lambda name: getattr(self, self.buffer_names[name])):
            return tuple(self._graph.run(self.model, dict(zip(self._graph.traced, given, strict=True))).values())


@contextlib.contextmanager
def _tracing(model: nn.Module) -> Iterator[None]:
    try:
        with quietly(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            yield
    except InputError:
        raise
    except Exception as error:
        if is_device_failure(error):
            raise
        cause = error.__cause__ if isinstance(error, torch.onnx.errors.OnnxExporterError) and error.__cause__ else error
        reason = first_line(cause)[:_LONGEST_CAUSE]
        raise InputError(f"{type(model).__name__} does not trace, so ONNX cannot hold it: {reason}.") from error


def traced(model: nn.Module, graph: Graph, weights: OnnxWeights) -> tuple[torch.export.ExportedProgram, dict[str, str]]:
    """The graph as a torch program, and the names of its buffers. Raises InputError if the model does not trace."""
    traceable, device = _Traceable(model, graph, weights).eval(), next(model.parameters()).device
    with _tracing(model):
        inputs = [each.to(device, copy=True) for each in graph.traced.values()]
        program = torch.export.export(traceable, (inputs,), dynamic_shapes=(graph.dynamic_axes(),), strict=False)
    return program, {buffer: name for name, buffer in traceable.buffer_names.items()}


def write_graph(model: nn.Module, graph: Graph, weights: OnnxWeights, outputs: list[str], path: Path) -> list[str]:
    """Writes the file. Returns the names of the quantized weights that the model reads in a way that needs floats."""
    program, names = traced(model, graph, weights)
    with _tracing(model):
        ends = {"input_names": list(graph.traced), "output_names": outputs}
        converted = torch.onnx.export(program, opset_version=OPSET, verbose=False, **ends)  # type: ignore[arg-type]
    assert converted is not None
    onnx = converted.model
    onnx.producer_name, onnx.producer_version = "ptq", __version__
    for value in list(onnx.graph.initializers.values()):
        value.name = names.get(value.name or "", (value.name or "").removeprefix("model."))
    floats = [each.name for key, each in weights.by_path.items() if key in onnx.graph.initializers]
    compact(onnx.graph)
    size = sum(each.const_value.nbytes for each in onnx.graph.initializers.values() if each.const_value)
    onnx_ir.save(onnx, path, external_data=f"{path.name}_data" if size > _MOST_IN_ONE_FILE else None)
    return floats
