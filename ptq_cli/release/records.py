"""The figures that the manifest keeps on each tensor and on the whole."""

import numpy as np

from ptq_cli.arrays import to_numpy
from ptq_cli.calibrate.findings import Findings
from ptq_cli.formats.quantized import Scales
from ptq_cli.plan.plan import Layer, Plan
from ptq_cli.release.figures import figure, scale_figures, sqnr_db
from ptq_cli.release.manifest import BiasGrid, ChannelError, KeptRecord, QuantizedRecord, Storage, Summary
from ptq_cli.rounding.nearest import Loss

_WORST_CHANNELS = 3


def quantized_record(
    layer: Layer, scales: Scales, loss: Loss, fallback: str | None, findings: Findings
) -> QuantizedRecord:
    channels = sqnr_db(loss.signal, loss.noise)
    worst = np.argsort(channels, kind="stable")[:_WORST_CHANNELS]
    return QuantizedRecord(
        quantized=True,
        shape=list(layer.tensor.shape),
        dtype=layer.tensor.dtype,
        module=layer.role.module,
        scheme=layer.scheme.name,
        strategy=layer.treatment.strategy.name,
        rounding=findings.rounding.get(layer.name),
        storage=Storage.of(layer.layout, layer.output_axis),
        bits_per_weight=figure(layer.layout.bits / layer.tensor.size),
        **scale_figures(to_numpy(scales.values)),
        sqnr_db=figure(sqnr_db(loss.signal.sum(), loss.noise.sum())),
        clipped=figure(loss.clipped / layer.tensor.size),
        worst_channels=[ChannelError(channel=int(i), sqnr_db=figure(channels[i])) for i in worst],
        transformed=layer.name in findings.edits,
        inputs=findings.inputs.get(layer.name),
        fallback="; ".join(filter(None, (fallback, findings.fallbacks.get(layer.name)))) or None,
    )


def kept_record(
    plan: Plan, name: str, tied_to: str | None, grid: BiasGrid | None = None, transformed: bool = False
) -> KeptRecord:
    tensor = plan.source.tensors[name]
    reason = f"tied to {tied_to}, and stored once" if tied_to else plan.kept[name]
    return KeptRecord(
        quantized=False,
        shape=list(tensor.shape),
        dtype=tensor.dtype,
        reason=reason,
        tied_to=tied_to,
        grid=grid,
        transformed=transformed,
    )


def summary(plan: Plan, nbytes: int, sqnr: float | None) -> Summary:
    return Summary(
        bits_per_weight=figure(plan.bits_per_weight),
        bytes=nbytes,
        source_bytes=plan.source.nbytes,
        quantized_tensors=len(plan.layers),
        kept_tensors=len(plan.kept),
        quantized_weights=sum(layer.tensor.size for layer in plan.layers),
        kept_weights=sum(plan.source.tensors[name].size for name in plan.kept),
        sqnr_db=sqnr,
    )
