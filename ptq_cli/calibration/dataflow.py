"""Learning a block's wiring from one run of it: which layers share an input, and which add to a residual stream."""

import contextlib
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

_TAIL = 256
_NEARBY = 12
_TOLERANCE = 0.05
_FLOAT32_TOLERANCE = 1e-3

Port = tuple[nn.Module, bool]
"""A module's first input, or with True its output."""


@dataclass
class Dataflow:
    siblings: dict[str, list[str]] = field(default_factory=dict)
    """For each layer that ran, those that were given the same tensor, itself included."""
    repeated: set[str] = field(default_factory=set)
    residuals: dict[str, tuple[Port, ...]] = field(default_factory=dict)
    """What is added to a layer's output."""
    growth: float = 1.0
    """The memory of a pass inside the block, over that of the block's arguments."""


@dataclass(frozen=True)
class _Sight:
    port: Port
    tensor: Tensor
    version: int
    tail: Tensor


def trace_dataflow(call: Call, layers: Mapping[str, nn.Module]) -> Dataflow:
    sights: list[_Sight] = []
    runs: list[tuple[str, _Sight, int, list[_Sight]]] = []
    names = {module: name for name, module in layers.items()}
    given: dict[nn.Module, _Sight] = {}

    def see(is_output: bool, module: nn.Module, *passed: object) -> None:
        tensor = next(tensors_in(passed[-1] if is_output else passed), None)
        if tensor is None or not tensor.is_floating_point() or not tensor.numel():
            return
        sight = _Sight((module, is_output), tensor, tensor._version, tensor.flatten()[-_TAIL:].float().clone())
        if not is_output:
            given[module] = sight
        elif module in names and module in given:
            # The block's own hooks have already run for the passes that wait before it.
            intact = [
                each for each in sights if each.tensor._version == each.version and each.port[0] is not call.block
            ]
            is_plain = _is_plain_product(module, given[module].tensor, tensor)
            runs.append((names[module], given[module], len(sights), intact if is_plain else []))
        sights.append(sight)

    with contextlib.ExitStack() as hooks:
        for module in call.block.modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(see, False), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(see, True)))
        call.run_aside()

    counts = Counter(name for name, *_ in runs)
    dataflow = Dataflow(repeated={name for name, count in counts.items() if count > 1})
    for name, inputs, position, earlier in runs:
        dataflow.siblings[name] = [
            other for other, each, *_ in runs if each.tensor is inputs.tensor and each.version == inputs.version
        ]
        if len(dataflow.siblings[name]) == 1 and (
            ports := _residual(sights[position], earlier, sights[position + 1 :])
        ):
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


def _residual(output: _Sight, earlier: list[_Sight], later: list[_Sight]) -> tuple[Port, ...] | None:
    """The one or two earlier tensors that, with `output`, add up to a later one."""

    def nearby(sights: list[_Sight]) -> list[_Sight]:
        alike: dict[tuple[int, int], _Sight] = {}
        for sight in sights:
            if sight.tensor.shape == output.tensor.shape:
                alike.setdefault((id(sight.tensor), sight.version), sight)
        return list(alike.values())

    margin = float(output.tail.norm()) * (_FLOAT32_TOLERANCE if output.tensor.dtype == torch.float32 else _TOLERANCE)
    rests = [sight.tail - output.tail for sight in nearby(later)[:_NEARBY]]
    if not (rests := [rest for rest in rests if rest.norm() > 2 * margin]):
        return None
    for count in (1, 2):
        misses = {
            tuple(term.port for term in terms): float(
                (torch.stack(rests) - sum(term.tail for term in terms)).norm(dim=1).min()
            )
            for terms in itertools.combinations(nearby(earlier)[-_NEARBY:], count)
        }
        if misses and min(misses.values()) < margin:
            return min(misses, key=misses.__getitem__)
    return None
