"""transformers keeps a layer's experts in 3-D parameters. Here each gets modules of its own, which hooks can see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def _as_the_module_says(fused: Any, inner: Tensor) -> Any:
    return fused._apply_gate(inner) if getattr(fused, "has_gate", True) else fused.act_fn(inner)


@dataclass(frozen=True)
class Arithmetic:
    """How one family's experts compute."""

    leaves: tuple[str, ...]
    """What its checkpoints call an expert's projections, in the order in which they run."""
    activate: Callable[[Any, Tensor], Tensor] = _as_the_module_says
    """From the fused module and the outputs of the first projections, side by side, to the last one's input."""
    weighs_inputs: bool = False
    """Whether the router's weights multiply an expert's inputs, and not its outputs."""


class SeparateExperts(nn.Module):
    """Has the fused module's biases and norm under their own names, and a child for each expert."""

    def __init__(self, fused: Any, arithmetic: Arithmetic, count: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self._fused = (fused,)  # in a tuple, to keep its stacks out of the model
        self._arithmetic, self.leaves, self.count = arithmetic, arithmetic.leaves, count
        self.is_linear = not getattr(fused, "has_post_expert_norm", False)
        """Whether an expert's output is linear in its last projection."""
        for name, each in (*fused.named_children(), *fused.named_parameters(recurse=False)):
            if isinstance(each, nn.Module) or not holds_experts(name, each):
                setattr(self, name, each)
            else:
                setattr(fused, name, nn.Parameter(each.to("meta")))  # it has values in a model that is held whole
        for number in range(count):
            self.add_module(str(number), nn.ModuleDict({leaf: empty_linear(shapes[leaf]) for leaf in self.leaves}))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        # One with no tokens runs too, so that every batch takes the same path.
        for number in range(self.count):
            tokens, ranks = torch.where(top_k_index == number)
            inputs, gains = self.weighed(hidden_states[tokens], top_k_weights[tokens, ranks, None])
            outputs = self.finished(number, self.projection(number, -1)(self.activations(number, inputs)))
            total.index_add_(0, tokens, (outputs * gains).float())
        return total.to(hidden_states.dtype)

    def projection(self, number: int, index: int) -> nn.Module:
        return self.get_submodule(f"{number}.{self.leaves[index]}")

    def weighed(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From tokens and their router weights to an expert's inputs, and the factors for its outputs."""
        if self._arithmetic.weighs_inputs:
            return rows * weights.to(rows.dtype), torch.ones_like(weights)
        return rows, weights

    def activations(self, number: int, inputs: Tensor) -> Tensor:
        """The input of an expert's last projection."""
        inner = torch.cat([self.projection(number, index)(inputs) for index in range(len(self.leaves) - 1)], dim=-1)
        stack = "gate_up_proj" if getattr(self._fused[0], "has_gate", True) else "up_proj"
        return self._arithmetic.activate(self._fused[0], self._biased(inner, stack, number))

    def finished(self, number: int, projected: Tensor) -> Tensor:
        """An expert's output, from that of its last projection."""
        outputs: Tensor = self._biased(projected, "down_proj", number)
        if not self.is_linear:
            numbers = torch.full((len(outputs),), number, device=outputs.device)
            outputs = self._fused[0]._apply_post_expert_norm(outputs, numbers)
        return outputs

    def _biased(self, values: Tensor, stack: str, number: int) -> Tensor:
        biases: Tensor | None = getattr(self, f"{stack}_bias", None)
        return values if biases is None else values + biases[number]


class SeparateProjections(nn.ModuleList):
    """One projection of all experts, for rows that come sorted by expert, as in JetMoE."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return torch.cat([layer(rows) for layer, rows in zip(self, inputs.split(expert_size), strict=True)])


class SeparateSharedExperts(SeparateExperts):
    """Inkling's experts that take every token, each with a weight."""

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        tokens, gains = hidden_states.flatten(0, -2), gammas.reshape(-1, self.count, 1).unbind(dim=1)
        outputs = (self.projection(n, -1)(self.activations(n, tokens) * gains[n]) for n in range(self.count))
        return torch.stack(list(outputs)).float().sum(dim=0).to(tokens.dtype).view_as(hidden_states)


def mixtures_in(model: nn.Module) -> dict[nn.Module, tuple[SeparateExperts, int]]:
    """For each projection of a separated, routed expert, its layer's experts and its number among them."""
    return {
        projection: (mixture, number)
        for mixture in model.modules()
        if type(mixture) is SeparateExperts
        for number in range(mixture.count)
        for projection in mixture.get_submodule(str(number)).children()
    }


def holds_experts(name: str, parameter: Tensor) -> bool:
    """Whether a fused module's parameter is a stack of its experts' weights. DBRX's are 2-D."""
    return parameter.ndim == 3 or name in ("w1", "v1", "w2")


def empty_linear(shape: tuple[int, ...]) -> nn.Linear:
    return nn.Linear(shape[1], shape[0], bias=False, device="meta")
