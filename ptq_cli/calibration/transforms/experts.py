"""The two inputs of a mixture that can be rescaled: its own, and that of each expert's last projection."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ptq_cli.models.experts import SeparateExperts, mixtures_in
from ptq_cli.replay.replay import Call
from ptq_cli.replay.taps import hooked

_TRIAL_TOKENS = 4


class ExpertLayers(NamedTuple):
    """The names of the experts' last projections, and of their others."""

    firsts: list[str]
    lasts: list[str]


def expert_layers(block: nn.Module, modules: Mapping[str, nn.Module]) -> dict[SeparateExperts, ExpertLayers]:
    """Sorts those of `modules` that are experts' by their mixture."""
    homes = mixtures_in(block)
    found: dict[SeparateExperts, ExpertLayers] = {}
    for name, module in ((name, module) for name, module in modules.items() if module in homes):
        mixture, number = homes[module]
        layers = found.setdefault(mixture, ExpertLayers([], []))
        (layers.lasts if module is mixture.projection(number, -1) else layers.firsts).append(name)
    return found


def consumers_of(mixture: SeparateExperts, call: Call) -> list[nn.Module]:
    """All that reads a mixture's input in `call`, in order: the router, any shared expert, and its own experts."""
    own, inputs = set(mixture.modules()), {}
    weighted = [each for each in call.block.modules() if getattr(each._parameters.get("weight"), "ndim", 0) == 2]

    def see(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            inputs[module] = args[0].flatten()

    with hooked(each.register_forward_pre_hook(see) for each in (mixture, *(m for m in weighted if m not in own))):
        call.run_on_copy()
    if (shared := inputs.pop(mixture, None)) is None:
        return []
    others = [module for module, given in inputs.items() if torch.equal(given.to(shared.dtype), shared)]
    firsts = range(len(mixture.leaves) - 1)
    return others and others + [
        mixture.projection(number, index) for number in range(mixture.count) for index in firsts
    ]


class _Expert(nn.ModuleList):
    """One expert as a model of its own, since its whole block would take too long to run for each."""

    def __init__(self, mixture: SeparateExperts, number: int) -> None:
        super().__init__(mixture.get_submodule(str(number)).children())
        self._activations = partial(mixture.activations, number)

    def forward(self, inputs: Tensor) -> Any:
        return self[-1](self._activations(inputs))


def call_of_expert(mixture: SeparateExperts, number: int) -> Call:
    """A call of one expert, on made-up tokens."""
    expert, weight = _Expert(mixture, number), mixture.projection(number, 0).get_parameter("weight")
    tokens = torch.randn(_TRIAL_TOKENS, weight.shape[1], generator=torch.Generator().manual_seed(0))
    return Call(expert, expert, (tokens.to(weight),), {})
