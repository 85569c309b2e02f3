"""Layers that serving runtimes fuse into one matrix, and the work units that follow from that."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ptq_cli.base.errors import InputError, listing
from ptq_cli.formats.schemes import TENSOR
from ptq_cli.models.graph import module_of
from ptq_cli.plan.plan import Layer, Unit

# Layers of one parent that servers multiply as one matrix, and the usual name for that.
FUSED: dict[tuple[str, ...], str] = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("wq", "wk", "wv"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
}
_SET_OF = {member: members for members in FUSED for member in members}


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """`names` in sets, each in its runtime order. A weight that fuses with nothing is a set of one."""
    sets: dict[object, dict[int, str]] = {}
    for name in names:
        parent, _, leaf = module_of(name).rpartition(".")
        if members := _SET_OF.get(leaf):
            sets.setdefault((parent, members), {})[members.index(leaf)] = name
        else:
            sets[name] = {0: name}
    return [[found[position] for position in sorted(found)] for found in sets.values()]


def work_units(layers: list[Layer]) -> list[Unit]:
    """The layers in units that share a scale. A tensor's spans its fused set, or the runtime would round again."""
    by_name = {layer.name: layer for layer in layers}
    units: dict[object, list[Layer]] = {}
    for index, names in enumerate(fused_sets(by_name)):
        members = [by_name[name] for name in names]
        labels = sorted({layer.settings.share for layer in members if layer.settings.share})
        if len(labels) > 1:
            raise InputError(f"{listing(names)} are fused, so they cannot have the share labels {listing(labels)}.")
        for layer in members:
            key: object = (index, layer.scheme, layer.scale_dtype, layer.shape[1])
            if labels and layer.scheme.block == TENSOR:
                key = ("share", labels[0])
            units.setdefault(key if layer.scheme.shares_scale else layer.name, []).append(layer)
    return [_as_one(unit) for unit in units.values()]


def _as_one(layers: list[Layer]) -> Unit:
    """The layers as one unit, all with the first one's strategy for their shared scale."""
    first = layers[0]
    if odd := [layer for layer in layers if (layer.scheme, layer.scale_dtype) != (first.scheme, first.scale_dtype)]:
        raise InputError(f"{first.name} and {odd[0].name} cannot share a scale: their schemes or dtypes differ.")
    chooser: dict[str, Any] = {"strategy": first.settings.strategy, "shaping": first.settings.shaping}
    return tuple(replace(layer, settings=replace(layer.settings, **chooser)) for layer in layers)
