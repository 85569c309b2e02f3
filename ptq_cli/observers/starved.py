"""Experts that the router picked too seldom for their statistics to mean anything."""

from collections.abc import Iterable

import torch

from ptq_cli.base.errors import InputError
from ptq_cli.formats.quantized import Scales
from ptq_cli.formats.static import input_stem, store_static
from ptq_cli.models.graph import expert_place
from ptq_cli.observers.inputs import input_record
from ptq_cli.observers.ranges import static_scales
from ptq_cli.observers.recorder import ObserverSet
from ptq_cli.observers.statistics import SecondMoment
from ptq_cli.plan.plan import Layer
from ptq_cli.recipe.model import ActivationKeys
from ptq_cli.release.findings import Findings
from ptq_cli.release.manifest import InputRecord

_FEWEST_TOKENS = 32
_NOTHING = InputRecord(minimum=0, maximum=0, median_peak=0, positions=0, outlier_count=0, outlier_channels=[])


def is_starved(name: str, observed: ObserverSet | None) -> bool:
    return expert_place(name) is not None and (
        observed is None or not observed.is_live or _tokens(observed) < _FEWEST_TOKENS
    )


def conclude_starved(layer: Layer, observed: ObserverSet | None, findings: Findings) -> Scales | None:
    """Call it after the other experts of its layer: a static scale covers all that they saw."""
    record = (
        input_record(observed)
        if observed and observed.is_live
        else _NOTHING.model_copy(update={"positions": _tokens(observed)})
    )
    findings.inputs[layer.name] = record
    findings.fallbacks[layer.name] = f"nearest rounding, without importance: its expert saw {record.positions} tokens"
    if not layer.is_static or (scheme := layer.scheme.activations) is None:
        return None
    ends = [end for each in _alike(layer.name, findings) for end in (each.minimum, each.maximum)]
    if not any(ends):
        raise InputError(f"No expert beside {layer.name} saw any input. A static scale needs one; use other data.")
    pooled = ObserverSet(layer.name)
    pooled.update(torch.tensor(ends)[:, None], 1)
    scales = static_scales(pooled, scheme, ActivationKeys(strategy="minmax"), layer.scale_dtype)
    findings.scale_tensors |= store_static(input_stem(layer.name), scales, layer.scale_dtype)
    findings.inputs[layer.name] = record.model_copy(update={"strategy": "minmax", "scale": scales.values.item()})
    return scales


def _tokens(observed: ObserverSet | None) -> int:
    return observed.get(SecondMoment, SecondMoment).count if observed else 0


def _alike(name: str, findings: Findings) -> Iterable[InputRecord]:
    own = expert_place(name)
    assert own is not None
    for other, record in findings.inputs.items():
        if other.startswith(own.layer) and (place := expert_place(other)) and place.leaf == own.leaf:
            yield record
