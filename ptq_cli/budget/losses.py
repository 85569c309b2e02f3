"""The loss that each option is predicted to cause, from really rounding a sample of each layer's rows."""

import statistics
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ptq_cli.base.dtypes import LIMITS, widen
from ptq_cli.base.progress import Progress
from ptq_cli.budget.options import Option
from ptq_cli.calibration.sensitivity import Sensitivity
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.layout import as_matrix
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.plan import Layer
from ptq_cli.scales.choose import choose_scales
from ptq_cli.scales.codebooks import nearest_vectors

_SAMPLED_ROWS, _SAMPLED_EXPERT_ROWS = 64, 4
_MOST_OVER_MEDIAN = 20
_IMPORTANCE_FLOOR = 0.01


def predicted_losses(
    menus: list[list[Option]], measured: Mapping[str, Sensitivity], backend: Backend, threads: int, progress: Progress
) -> list[np.ndarray]:
    """Each menu's predicted loss by option. Without measurements it is the relative squared error times the size."""
    variants = [(i, each) for i, menu in enumerate(menus) for each in zip(*(o.layers for o in menu), strict=True)]
    progress.start("Trying schemes", len(variants))
    found = []
    with ThreadPoolExecutor(threads) as pool:
        try:
            for result in pool.map(lambda job: _errors(job[1], measured.get(job[1][0].name), backend), variants):
                found.append(result)
                progress.advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
    # A layer that the data did not reach may matter in use, so it is taken to be a typical one.
    worths = [(is_expert(layers[0].name), worth) for (_, layers), (_, worth) in zip(variants, found, strict=True)]
    known = {kind: [w for each, w in worths if w is not None and each == kind] for kind in (False, True)}
    typical = {kind: statistics.median(own or [w for _, w in worths if w] or [1.0]) for kind, own in known.items()}
    losses = [np.zeros(len(menu)) for menu in menus]
    for (index, layers), (errors, _), (kind, worth) in zip(variants, found, worths, strict=True):
        guess = typical[kind] if measured else layers[0].tensor.size
        losses[index] += errors * (guess if worth is None else worth)
    return losses


@np.errstate(all="ignore")
def _errors(
    variants: tuple[Layer, ...], sensitivity: Sensitivity | None, backend: Backend
) -> tuple[np.ndarray, float | None]:
    """Each variant's relative error, and the loss that a relative error of 1 would cause."""
    layer = variants[0]
    height, width = layer.shape
    rows, columns = np.ones(height), np.ones(width)
    if is_measured := sensitivity is not None and sensitivity.rows.any():
        assert sensitivity is not None
        rows, columns = sensitivity.rows.astype(np.float64), sensitivity.columns.astype(np.float64)
        columns = columns * sensitivity.pivot_ratios if layer.uses_hessian else columns
        # A scale is fitted to a column that dwarfs the rest, so more bits do little for it and it would only add noise.
        columns = columns.clip(max=max(_MOST_OVER_MEDIAN * np.median(columns), np.quantile(columns, 0.99)) or np.inf)
    # Rows are drawn in proportion to their sensitivity, so a plain mean over the sample is the weighted one.
    count = min(height, _SAMPLED_EXPERT_ROWS if is_expert(layer.name) else _SAMPLED_ROWS)
    sample = _read_rows(layer, np.searchsorted(np.cumsum(rows) / rows.sum(), (np.arange(count) + 0.5) / count))
    energy = float((np.square(sample, dtype=np.float64) @ columns).mean())
    floored = columns + _IMPORTANCE_FLOOR * np.median(columns)
    importance = backend.place((floored / floored.mean()).astype(np.float32)) if is_measured else None
    errors = []
    for variant in variants:
        if kind := variant.scheme.codebook_type:
            scales, levels = nearest_vectors(sample, importance, kind, backend)
        else:
            scales, levels = choose_scales(sample, variant.settings, variant.scale_dtype, backend, importance)[0], None
        quantized, _ = round_to_nearest(sample, scales, variant.scheme, LIMITS["F32"].largest, levels)
        errors.append((np.square(quantized.dequantize("F32") - sample, dtype=np.float64) @ columns).mean())
    return np.array(errors) / (energy or 1), energy * float(rows.sum()) if is_measured else None


def _read_rows(layer: Layer, rows: np.ndarray) -> np.ndarray:
    name, source = layer.name, EditedCheckpoint({layer.name: layer.tensor})
    if layer.output_axis or not source.is_sliced(name):
        return widen(as_matrix(source.read(name), layer.output_axis)[rows])
    return np.concatenate([widen(source.read(name, slice(row, row + 1))).reshape(1, -1) for row in rows.tolist()])
