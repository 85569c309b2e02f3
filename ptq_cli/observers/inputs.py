"""What follows from the observers of a layer's input: its record, its columns' importance and any static scale."""

import numpy as np

from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.static import input_stem, store_static
from ptq_cli.observers.ranges import observers_for, static_scales
from ptq_cli.observers.recorder import ObserverFactories, ObserverSet
from ptq_cli.observers.statistics import SecondMoment
from ptq_cli.plan.plan import Layer
from ptq_cli.release.figures import figure, outliers
from ptq_cli.release.findings import Findings
from ptq_cli.release.manifest import InputRecord

# A column that calibration found silent may not be silent in use.
_IMPORTANCE_FLOOR = 0.01
_MOST_OUTLIERS = 8


def observers_of(layer: Layer) -> ObserverFactories:
    return {SecondMoment: SecondMoment, **(observers_for(layer.settings.activations) if layer.is_static else {})}


def conclude_input(layer: Layer, observed: ObserverSet, findings: Findings) -> Scales | None:
    """Adds to `findings`, and returns the static scale if there is one."""
    findings.inputs[layer.name] = record = input_record(observed)
    if (importance := _importance(observed, layer)) is not None:
        findings.importance[layer.name] = importance
    if not layer.is_static or (scheme := layer.scheme.activations) is None:
        return None
    scales = static_scales(observed, scheme, layer.settings.activations, layer.scale_dtype)
    findings.scale_tensors |= store_static(input_stem(layer.name), scales, layer.scale_dtype)
    findings.inputs[layer.name] = record.model_copy(
        update={"strategy": layer.settings.activations.strategy, "scale": scales.values.item()}
    )
    return scales


def _importance(observed: ObserverSet, layer: Layer) -> np.ndarray | None:
    """Each column's mean square input. A grouped convolution has none, since its rows read different channels."""
    squares = to_numpy(observed.get(SecondMoment, SecondMoment).mean)
    if len(squares) != layer.tensor.shape[1 - layer.output_axis] or not 0 < squares.mean() < np.inf:
        return None
    floor = _IMPORTANCE_FLOOR * np.median(squares[squares > 0])
    return np.repeat((squares + floor) / squares.mean(), layer.shape[1] // len(squares)).astype(np.float32)


def input_record(observed: ObserverSet) -> InputRecord:
    peaks = to_numpy(observed.range.peaks)
    channels = sorted(outliers(peaks), key=lambda channel: -peaks[channel])
    return InputRecord(
        minimum=figure(float(observed.range.low.min())),
        maximum=figure(float(observed.range.high.max())),
        median_peak=figure(np.median(peaks.astype(np.float64))),
        positions=observed.get(SecondMoment, SecondMoment).count,
        outlier_count=len(channels),
        outlier_channels=channels[:_MOST_OUTLIERS],
    )
