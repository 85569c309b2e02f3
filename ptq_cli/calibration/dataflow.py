"""Learning a block's wiring from one run of it: which layers share an input, and which add to a residual stream."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ptq_cli.models.matrices import matrix_of
from ptq_cli.models.spill import tensors_in
from ptq_cli.replay.replay import Call
from ptq_cli.replay.taps import hooked

_TAIL = 256
_NEARBY = 12
_TOLERANCE = 0.05
_FLOAT32_TOLERANCE = 1e-3

Port = tuple[str, bool]
"""A module's path within its block, and whether its output is meant or its first input."""
Residuals = Mapping[str, tuple[Port, ...]]


@dataclass
class Dataflow:
    siblings: dict[str, list[str]] = field(default_factory=dict)
    """For each layer that ran, those that were given the same tensor, itself included."""
    repeated: set[str] = field(default_factory=set)
    residuals: dict[str, tuple[Port, ...]] = field(default_factory=dict)
    """For each layer whose output joins a residual stream, where the other terms of that sum are found."""
    growth: float = 1.0
    """The memory of a pass inside the block, over that of the block's arguments."""


@dataclass(frozen=True)
class _Snapshot:
    port: Port
    tensor: Tensor
    version: int
    tail: Tensor


def trace_dataflow(call: Call, layers: Mapping[str, nn.Module]) -> Dataflow:
    """Runs `call` aside once, and gives the wiring of `layers`, which are in its block."""
    snapshots: list[_Snapshot] = []
    runs: list[tuple[str, _Snapshot, int, list[_Snapshot]]] = []
    names = {module: name for name, module in layers.items()}
    given: dict[nn.Module, _Snapshot] = {}

    def see(path: str, is_output: bool, module: nn.Module, *passed: object) -> None:
        tensor = next(tensors_in(passed[-1] if is_output else passed), None)
        if tensor is None or not tensor.is_floating_point() or not tensor.numel():
            return
        snapshot = _Snapshot((path, is_output), tensor, tensor._version, tensor.flatten()[-_TAIL:].float().clone())
        if not is_output:
            given[module] = snapshot
        elif module in names and module in given:
            # The block's own hooks have already run for the passes that wait before it.
            intact = [each for each in snapshots if each.tensor._version == each.version and each.port[0] != ""]
            is_plain = _is_plain_product(module, given[module].tensor, tensor)
            runs.append((names[module], given[module], len(snapshots), intact if is_plain else []))
        snapshots.append(snapshot)

    modules = list(call.block.named_modules())
    before = (module.register_forward_pre_hook(partial(see, path, False), with_kwargs=True) for path, module in modules)
    with hooked(before), hooked(module.register_forward_hook(partial(see, path, True)) for path, module in modules):
        call.run_aside()

    counts = Counter(name for name, *_ in runs)
    dataflow = Dataflow(repeated={name for name, count in counts.items() if count > 1})
    for name, inputs, position, earlier in runs:
        siblings = [other for other, its, *_ in runs if its.tensor is inputs.tensor and its.version == inputs.version]
        dataflow.siblings[name] = siblings
        if len(siblings) == 1 and (ports := _residual(snapshots[position], earlier, snapshots[position + 1 :])):
            dataflow.residuals[name] = ports
    widest = max((inputs.tensor.nbytes for _, inputs, *_ in runs), default=0)
    dataflow.growth = 3 + widest / max(call.nbytes, 1)
    return dataflow


def _is_plain_product(module: nn.Module, inputs: Tensor, outputs: Tensor) -> bool:
    weight = matrix_of(module)
    if (outputs.shape[-1], inputs.shape[-1]) != weight.shape or inputs.shape[:-1] != outputs.shape[:-1]:
        return False
    last = (-1,) * (inputs.ndim - 1)
    bias = getattr(module, "bias", None)
    expected = weight @ inputs[last].float() + (0 if bias is None else bias)
    return bool((outputs[last] - expected).norm() <= _TOLERANCE * expected.norm())


def _residual(output: _Snapshot, earlier: list[_Snapshot], later: list[_Snapshot]) -> tuple[Port, ...] | None:
    """The one or two earlier tensors that, with `output`, add up to a later one."""

    def nearby(snapshots: list[_Snapshot]) -> list[_Snapshot]:
        alike: dict[tuple[int, int], _Snapshot] = {}
        for snapshot in snapshots:
            if snapshot.tensor.shape == output.tensor.shape:
                alike.setdefault((id(snapshot.tensor), snapshot.version), snapshot)
        return list(alike.values())

    margin = float(output.tail.norm()) * (_FLOAT32_TOLERANCE if output.tensor.dtype == torch.float32 else _TOLERANCE)
    rests = [snapshot.tail - output.tail for snapshot in nearby(later)[:_NEARBY]]
    if not (rests := [rest for rest in rests if rest.norm() > 2 * margin]):
        return None
    for count in (1, 2):
        misses = {}
        for terms in itertools.combinations(nearby(earlier)[-_NEARBY:], count):
            differences = torch.stack(rests) - sum(term.tail for term in terms)
            misses[tuple(term.port for term in terms)] = float(differences.norm(dim=1).min())
        if misses and min(misses.values()) < margin:
            return min(misses, key=misses.__getitem__)
    return None
