"""Layers that serving runtimes fuse into one matrix, and the work units that follow from that."""

from collections.abc import Iterable

from ptq_cli.plan.families import FUSED_SETS
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.plan.roles import module_of

_SET_OF = {member: members for members in FUSED_SETS for member in members}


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
    """A scale that spans a tensor spans its fused set, or the runtime would round a second time."""
    by_name = {layer.name: layer for layer in layers}
    units: dict[object, list[Layer]] = {}
    for index, names in enumerate(fused_sets(by_name)):
        for layer in map(by_name.__getitem__, names):
            key = (index, layer.scheme, layer.scale_dtype, layer.shape[1])
            units.setdefault(key if layer.scheme.shares_scale else layer.name, []).append(layer)
    return [tuple(unit) for unit in units.values()]
