"""What follows from the observers of a layer's input: its record, its columns' importance and any static scale."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.errors import InputError
from ptq_cli.calibration.statistics.observers import SecondMoment
from ptq_cli.calibration.statistics.ranges import observers_for, static_scales
from ptq_cli.calibration.statistics.recorder import ObserverFactories, ObserverSet
from ptq_cli.models.graph import expert_place
from ptq_cli.plan.plan import Layer
from ptq_cli.recipe.model import ActivationKeys
from ptq_cli.release.figures import figure, outliers
from ptq_cli.release.manifest import InputRecord
from ptq_cli.release.results import InputStats
from ptq_cli.scales.importance import floored_importance

_MOST_OUTLIERS = 8
_FEWEST_TOKENS = 32
_NOTHING = InputRecord(minimum=0, maximum=0, median_peak=0, positions=0, outlier_count=0, outlier_channels=[])


def observers_of(layer: Layer) -> ObserverFactories:
    return {SecondMoment: SecondMoment, **(observers_for(layer.settings.activations) if layer.is_static else {})}


def input_stats(layer: Layer, observed: ObserverSet, borrowed: int = 0) -> InputStats:
    """The record of a layer's input, the importance of its columns, and any static scale.

    Of the tokens that an expert has `observed`, so many were `borrowed`.
    """
    record = _record(observed)
    record = record.model_copy(update={"positions": record.positions - borrowed, "borrowed": borrowed or None})
    stats = InputStats(record, _importance(observed, layer))
    return _with_static_scale(stats, layer, observed, layer.settings.activations) if layer.is_static else stats


def is_starved(name: str, observed: ObserverSet | None) -> bool:
    """Whether the layer is an expert that the router picked too seldom for its statistics to mean anything."""
    has_enough = observed and observed.is_live and _tokens(observed) >= _FEWEST_TOKENS
    return expert_place(name) is not None and not has_enough


def starved_stats(layer: Layer, observed: ObserverSet | None, others: Mapping[str, InputStats]) -> InputStats:
    """The statistics of a starved expert: no importance, and a static scale that also covers the `others`' range."""
    tokens, own = _tokens(observed), expert_place(layer.name)
    record = _record(observed) if observed and observed.is_live else _NOTHING.model_copy(update={"positions": tokens})
    stats = InputStats(record, fallback=f"nearest rounding, without importance: its expert saw {tokens} tokens")
    if not layer.is_static or own is None:
        return stats
    places = {name: expert_place(name) for name in others if name.startswith(own.layer)}
    records = [others[name].record for name, place in places.items() if place and place.leaf == own.leaf]
    if not any(ends := [end for each in (*records, record) if each for end in (each.minimum, each.maximum)]):
        raise InputError(f"No expert beside {layer.name} saw any input. A static scale needs one; use other data.")
    pooled = ObserverSet(layer.name)
    pooled.update(torch.tensor(ends)[:, None], 1)
    return _with_static_scale(stats, layer, pooled, ActivationKeys(strategy="minmax"))


def _with_static_scale(stats: InputStats, layer: Layer, observed: ObserverSet, keys: ActivationKeys) -> InputStats:
    assert layer.scheme.activations is not None and stats.record is not None
    scales = static_scales(observed, layer.scheme.activations, keys, layer.scale_dtype)
    record = stats.record.model_copy(update={"strategy": keys.strategy, "scale": scales.values.item()})
    return replace(stats, record=record, static_scale=scales)


def _tokens(observed: ObserverSet | None) -> int:
    return observed.get(SecondMoment, SecondMoment).count if observed else 0


def _importance(observed: ObserverSet, layer: Layer) -> np.ndarray | None:
    """Each column's mean square input, normalized. None for a grouped convolution, whose rows read other channels."""
    squares = to_numpy(observed.get(SecondMoment, SecondMoment).mean)
    if len(squares) != layer.tensor.shape[1 - layer.output_axis] or not 0 < squares.mean() < np.inf:
        return None
    return np.repeat(floored_importance(squares), layer.shape[1] // len(squares))


def _record(observed: ObserverSet) -> InputRecord:
    peaks = to_numpy(observed.range.peaks)
    channels = sorted(outliers(peaks), key=lambda channel: -peaks[channel])
    return InputRecord(
        minimum=figure(float(observed.range.low.min())),
        maximum=figure(float(observed.range.high.max())),
        median_peak=figure(np.median(peaks.astype(np.float64))),
        positions=_tokens(observed),
        outlier_count=len(channels),
        outlier_channels=channels[:_MOST_OUTLIERS],
    )
