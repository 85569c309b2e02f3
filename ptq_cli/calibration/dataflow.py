"""Learning a block's wiring from one run of it: which layers share an input, and which add to a residual stream."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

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
_LEAST_GAIN = 0.01

Port = tuple[str, bool]
"""A module's path within its block, and whether its output is meant or its first input."""


class Residual(NamedTuple):
    """The tensors that a block adds to a layer's output, once it has multiplied that by `gain`, as Granite does."""

    ports: tuple[Port, ...]
    gain: float = 1.0


Residuals = Mapping[str, Residual]


@dataclass
class Dataflow:
    siblings: dict[str, list[str]] = field(default_factory=dict)
    """For each layer that ran, those that were given the same tensor, itself included."""
    repeated: set[str] = field(default_factory=set)
    residuals: dict[str, Residual] = field(default_factory=dict)
    """For each layer whose output joins a residual stream, where the other terms of that sum are found."""
    growth: float = 1.0
    """The memory of a pass inside the block, over that of the block's arguments."""


@dataclass(frozen=True)
class _Snapshot:
    port: Port
    tensor: Tensor
    version: int
    tail: Tensor


def trace_dataflow(call: Call, layers: Mapping[str, nn.Module], mixtures: Mapping[str, nn.Module]) -> Dataflow:
    """Runs `call` aside once, and gives the wiring of its block's `layers`, and the residuals of its `mixtures`."""
    snapshots: list[_Snapshot] = []
    runs: list[tuple[str, _Snapshot, int, list[_Snapshot]]] = []
    names = {module: name for name, module in layers.items()}
    given: dict[nn.Module, _Snapshot] = {}
    mixed: dict[nn.Module, tuple[int, list[_Snapshot]]] = {}

    def intact() -> list[_Snapshot]:
        # The block's own hooks have already run for the passes that wait before it.
        return [each for each in snapshots if each.tensor._version == each.version and each.port[0] != ""]

    def see(path: str, is_output: bool, module: nn.Module, *passed: object) -> None:
        tensor = next(tensors_in(passed[-1] if is_output else passed), None)
        if tensor is None or not tensor.is_floating_point() or not tensor.numel():
            return
        snapshot = _Snapshot((path, is_output), tensor, tensor._version, tensor.flatten()[-_TAIL:].float().clone())
        if not is_output:
            given[module] = snapshot
        elif module in names and module in given:
            is_plain = _is_plain_product(module, given[module].tensor, tensor)
            runs.append((names[module], given[module], len(snapshots), intact() if is_plain else []))
        elif module in mixtures.values():
            mixed[module] = len(snapshots), intact()
        snapshots.append(snapshot)

    modules = list(call.block.named_modules())
    before = (module.register_forward_pre_hook(partial(see, path, False), with_kwargs=True) for path, module in modules)
    with hooked(before), hooked(module.register_forward_hook(partial(see, path, True)) for path, module in modules):
        call.run_on_copy()

    counts = Counter(name for name, *_ in runs)
    dataflow = Dataflow(repeated={name for name, count in counts.items() if count > 1})
    for name, inputs, position, earlier in runs:
        siblings = [other for other, its, *_ in runs if its.tensor is inputs.tensor and its.version == inputs.version]
        dataflow.siblings[name] = siblings
        if len(siblings) == 1 and (found := _residual(snapshots[position], earlier, snapshots[position + 1 :])):
            dataflow.residuals[name] = found
    for name, (position, earlier) in ((name, mixed[each]) for name, each in mixtures.items() if each in mixed):
        if found := _mixtures_residual(snapshots[position], earlier, snapshots[position + 1 :]):
            dataflow.residuals[name] = found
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


def _nearby(snapshots: list[_Snapshot], is_alike: Callable[[Tensor], bool]) -> list[_Snapshot]:
    alike: dict[tuple[int, int], _Snapshot] = {}
    for snapshot in snapshots:
        if is_alike(snapshot.tensor):
            alike.setdefault((id(snapshot.tensor), snapshot.version), snapshot)
    return list(alike.values())


def _tolerance(output: _Snapshot) -> float:
    return _FLOAT32_TOLERANCE if output.tensor.dtype == torch.float32 else _TOLERANCE


def _residual(output: _Snapshot, earlier: list[_Snapshot], later: list[_Snapshot]) -> Residual | None:
    """The one or two earlier tensors that, with `output`, add up to a later one."""
    earlier, later = (_nearby(each, lambda tensor: tensor.shape == output.tensor.shape) for each in (earlier, later))
    earlier, later, margin = earlier[-_NEARBY:], later[:_NEARBY], float(output.tail.norm()) * _tolerance(output)
    if not (rests := [rest for each in later if (rest := each.tail - output.tail).norm() > 2 * margin]):
        return None
    for count in (1, 2):
        misses = {}
        for terms in itertools.combinations(earlier, count):
            differences = torch.stack(rests) - sum(term.tail for term in terms)
            misses[tuple(term.port for term in terms)] = float(differences.norm(dim=1).min())
        if misses and min(misses.values()) < margin:
            return Residual(min(misses, key=misses.__getitem__))
    return _scaled_residual([output.tail], earlier, later, _tolerance(output))


def _mixtures_residual(output: _Snapshot, earlier: list[_Snapshot], later: list[_Snapshot]) -> Residual | None:
    """The stream that a layer's experts join. They get their tokens flattened, and a shared expert may join too."""
    size = output.tensor.numel(), output.tensor.shape[-1:]
    earlier, later = (_nearby(each, lambda one: (one.numel(), one.shape[-1:]) == size) for each in (earlier, later))
    later, tolerance = later[-_NEARBY:], _tolerance(output)
    returned = (each.tail for each in later if each.port[1] and output.port[0].startswith(f"{each.port[0]}."))
    shared = [each.tail for each in (*earlier, *later) if each.port[1] and "shared" in each.port[0]]
    wholes = [each for each in returned if any(_multiple(each - output.tail, one)[1] < tolerance for one in shared)]
    return _scaled_residual([output.tail, *wholes], earlier, later, tolerance)


def _multiple(values: Tensor, of: Tensor) -> tuple[float, float]:
    """The factor that takes `of` nearest to `values`, and the relative error that is left."""
    factor = float(values @ of / (of @ of))
    return factor, float((values - factor * of).norm() / values.norm())


def _scaled_residual(
    outputs: list[Tensor], earlier: list[_Snapshot], later: list[_Snapshot], tolerance: float
) -> Residual | None:
    """The earlier tensor that, with a multiple of one of the `outputs`, adds up to a later one."""
    misses = {}
    for output, term, total in itertools.product(outputs, earlier, later):
        gain, miss = _multiple(total.tail - term.tail, output)
        if gain > _LEAST_GAIN and miss < tolerance:
            misses[Residual((term.port,), gain)] = miss
    return min(misses, key=misses.__getitem__, default=None)
