"""Running a written graph in ONNX Runtime, beside the release."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.errors import CheckError, message_of
from ptq_cli.release.figures import figure, sqnr_db
from ptq_cli.release.reader import Release
from ptq_cli.release.simulate import attach_quantizers
from ptq_cli.replay.taps import hooked
from ptq_cli.targets.onnx.graphs import Graph

_FLOAT_NOISE = 1e-5
# A last bit can flip an activation's code, and later layers then round afresh. So two right results differ by
# as much as rounding the activations does, and ONNX Runtime also rounds the outputs of convolutions.
_OF_ROUNDING_NOISE = 8
_QUIET = 4


@dataclass(frozen=True)
class Expected:
    """The release's outputs for a graph's inputs, and the squared error by which each may be missed."""

    outputs: dict[str, np.ndarray]
    allowed: dict[str, float]

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, release: Release, graph: Graph) -> "Expected":
        """`model` has the release's weights, and none of its hooks."""

        def run() -> dict[str, np.ndarray]:
            inputs = {name: each.clone() for name, each in graph.checked.items()}
            return {name: to_numpy(each).astype(np.float64) for name, each in graph.run(model, inputs).items()}

        outputs = plain = run()
        if release.quantizes_activations:
            with hooked(attach_quantizers(model, release)):
                outputs = run()
        noises = {name: _OF_ROUNDING_NOISE * _energy(each - plain[name]) for name, each in outputs.items()}
        return cls(outputs, {name: noise + _FLOAT_NOISE * _energy(outputs[name]) for name, noise in noises.items()})

    def check(self, path: Path, graph: Graph, advice: str) -> float:
        """The lowest SQNR of the file's outputs against these. Raises CheckError if it does not run, or is too far."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _QUIET
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            found = session.run(list(self.outputs), {name: each.numpy() for name, each in graph.checked.items()})
        except Exception as error:  # its errors have no common base
            raise CheckError(
                f"ONNX Runtime cannot run {path.name}: {message_of(error)}. Nothing was written."
            ) from error
        ratios = []
        for (name, expected), values in zip(self.outputs.items(), found, strict=True):
            noise = _energy(values - expected) if values.shape == expected.shape else np.inf
            if not noise <= self.allowed[name]:
                error_share, most = (each / _energy(expected) for each in (noise, self.allowed[name]))
                raise CheckError(
                    f"In ONNX Runtime, {name} of {path.name} is not the release's: its relative squared error is "
                    f"{error_share:.2g}, and may be {most:.2g}. Nothing was written.{advice}"
                )
            ratios.append(sqnr_db(_energy(expected), noise))
        return figure(min(ratios))


def _energy(values: np.ndarray) -> float:
    return max(float(np.square(values).sum()), np.finfo(np.float64).tiny)
