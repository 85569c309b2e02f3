"""SmoothQuant (Xiao et al., 2023): moving the size of outlying input channels into the weights."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ptq_cli.arrays import to_numpy
from ptq_cli.calibrate.findings import Findings
from ptq_cli.calibrate.folds import Fold, Prober, run_aside
from ptq_cli.calibrate.observers import Rows
from ptq_cli.calibrate.watch import Seen, Watcher
from ptq_cli.formats.activations import simulate
from ptq_cli.formats.dtypes import LIMITS, narrow, widen
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.storable import Fp8Scales
from ptq_cli.models.replay import Replay
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.release.manifest import TransformRecord
from ptq_cli.scales.grid import Grid

_STRENGTHS = (0.3, 0.45, 0.6, 0.75, 0.9)
_ROWS = 768
_WIDEST_RATIO = 1000.0


@dataclass(frozen=True)
class Smoother:
    plan: Plan
    stream: StreamedModel
    replay: Replay
    strength: float | None
    """None searches it for each input."""
    findings: Findings

    def __call__(self, block: nn.Module) -> None:
        """Runs the waiting batches through `block` aside, and edits its weights before they really pass."""
        members = {self.stream.path(module): module for module in block.modules()}
        layers = {
            layer.name: (layer, members[layer.role.module])
            for layer in self.plan.layers
            if "linear" in layer.role.kind and layer.role.module in members
        }
        if not layers or not layers.keys().isdisjoint(self.findings.edits):
            return
        watcher = Watcher(lambda: self.replay.batch.size)
        with watcher.watching({name: (module, {Rows: partial(Rows, _ROWS)}) for name, (_, module) in layers.items()}):
            for call in self.replay.calls(block):
                run_aside(call)
        for call in self.replay.calls(block):
            prober = Prober(call, self.stream.model)
            for seen in {id(seen): seen for seen in watcher.inputs.values()}.values():
                fold = prober.find([layers[name][1] for name in seen.layers])
                if fold and self._is_editable(fold):
                    self._smooth(fold, [layers[name][0] for name in seen.layers], seen)
                    prober = Prober(call, self.stream.model)
            break

    def _is_editable(self, fold: Fold) -> bool:
        """Its tensors are in the source, and serve no other module."""
        names = [
            self.stream.source_of(module, name) for module, name, _ in fold.edits(np.ones(len(fold.rows), np.float32))
        ]
        uses = list(self.stream.sources.values())
        return all(name and uses.count(name) == 1 and self.plan.source.tensors[name].dtype in LIMITS for name in names)

    def _smooth(self, fold: Fold, layers: list[Layer], seen: Seen) -> None:
        weights = [
            module.get_parameter("weight").movedim(layer.output_axis, 0)
            for module, layer in zip(fold.consumers, layers, strict=True)
        ]
        input_peaks = _pooled(to_numpy(seen.range.peaks), fold.rows)
        weight_peaks = _pooled(to_numpy(torch.stack([w.abs().amax(dim=0) for w in weights]).amax(dim=0)), fold.rows)
        options: dict[float | None, np.ndarray] = {
            strength: self._storable(fold, _factors(input_peaks, weight_peaks, strength))
            for strength in (_STRENGTHS if self.strength is None else (self.strength,))
        }
        if self.strength is None:
            options = {None: np.ones_like(input_peaks)} | options
        rows = seen.get(Rows, Rows).rows
        assert rows is not None
        exact = [rows @ weight.T for weight in weights]

        def error(strength: float | None) -> float:
            factors = torch.from_numpy(options[strength]).to(rows.device)
            outputs = (
                _rounded_inputs(rows / factors, seen.range.peaks / factors, layer) @ _rounded(weight * factors, layer).T
                for weight, layer in zip(weights, layers, strict=True)
            )
            return sum(float((found - wanted).square().sum()) for found, wanted in zip(outputs, exact, strict=True))

        best = min(options, key=error) if len(options) > 1 else self.strength
        if best is None:
            return
        for module, name, edit in fold.edits(options[best]):
            parameter = module.get_parameter(name)
            parameter.data = edit.apply(parameter.data)
            self.findings.edits.setdefault(self.stream.source_of(module, name) or "", []).append(edit)
        producer = self.stream.source_of(fold.producer, "weight") or ""
        self.findings.transforms.append(
            TransformRecord(kind="smooth", strength=best, producer=producer, layers=seen.layers)
        )

    def _storable(self, fold: Fold, factors: np.ndarray) -> np.ndarray:
        """Moves the factors so that a norm's new weight is exact in its dtype, and no weight overflows it."""
        weight = to_numpy(fold.producer.get_parameter("weight"))
        dtype = self.plan.source.tensors[self.stream.source_of(fold.producer, "weight") or ""].dtype
        largest = max(float(parameter.abs().max()) for parameter in fold.producer.parameters(recurse=False))
        factors = factors.clip(4 * (largest + fold.offset) / LIMITS[dtype].largest, None)
        if weight.ndim != 1:
            return factors
        before = weight + np.float32(fold.offset)
        after = widen(narrow(before / factors - np.float32(fold.offset), dtype)) + np.float32(fold.offset)
        return np.where(before * after > 0, before / np.where(after == 0, 1, after), np.float32(1))


def _pooled(peaks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The largest peak among the channels that come from the same row of the producer."""
    largest = np.zeros(rows.max() + 1, np.float32)
    np.maximum.at(largest, rows, peaks)
    return np.asarray(largest[rows].clip(max(float(peaks.max()), 1e-30) * 1e-5))


def _factors(input_peaks: np.ndarray, weight_peaks: np.ndarray, strength: float) -> np.ndarray:
    logs = strength * np.log(input_peaks) - (1 - strength) * np.log(weight_peaks)
    return np.asarray(np.exp(logs - np.median(logs)).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO), np.float32)


def _rounded(weight: Tensor, layer: Layer) -> Tensor:
    """Min-max with plain float scales, which ranks the strengths as the real search would."""
    scheme = layer.scheme
    values = (
        weight.reshape(-1, scheme.block.columns or weight.shape[1]) if scheme.block.rows == 1 else weight.reshape(1, -1)
    )
    grid = Grid(scheme.element, zero_points=scheme.zero_points, signed=scheme.signed_scales)
    scales = grid.fit(values.amin(dim=1, keepdim=True).clamp(max=0), values.amax(dim=1, keepdim=True).clamp(min=0))
    rounded: Tensor = grid.levels(values, scales) * scales.values
    return rounded.reshape(weight.shape)


def _rounded_inputs(rows: Tensor, peaks: Tensor, layer: Layer) -> Tensor:
    if (scheme := layer.scheme.activations) is None:
        return rows
    scale = (peaks.max() / scheme.element.highest).clamp(min=2.0**-126)
    return simulate(rows, scheme, Scales(scale, outer=float(Fp8Scales.divisor_for(float(scale))[0])))
