"""transformers keeps a layer's experts in 3-D parameters. Here each gets modules of its own, which hooks can see."""

from collections.abc import Mapping
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from ptq_cli.models.graph import ExpertPlace, expert_place

# What checkpoints call an expert's projections, in the order in which they run.
_LEAVES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("fc1", "fc2"),
)
_LLAMA_4, _JET = "Llama4TextExperts", "JetMoeParallelExperts"


class SeparateExperts(nn.Module):
    """Has the fused module's biases and norm under their own names, and a child for each expert."""

    def __init__(self, fused: Any, leaves: tuple[str, ...], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.leaves, self._fused = leaves, (fused,)  # in a tuple, to keep its stacks out of the model
        self.count = len(fused.down_proj)
        self.is_linear = not getattr(fused, "has_post_expert_norm", False)
        """Whether an expert's output is linear in its last projection."""
        self._weighs_inputs = type(fused).__name__ == _LLAMA_4
        self._has_gate = getattr(fused, "has_gate", True)
        for name, each in (*fused.named_children(), *fused.named_parameters(recurse=False)):
            if isinstance(each, nn.Module) or each.ndim < 3:
                setattr(self, name, each)
            else:
                setattr(fused, name, nn.Parameter(each.to("meta")))  # it has values in a model that is held whole
        for number in range(self.count):
            self.add_module(str(number), nn.ModuleDict({leaf: _empty_linear(shapes[leaf]) for leaf in leaves}))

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
        return (rows * weights.to(rows.dtype), torch.ones_like(weights)) if self._weighs_inputs else (rows, weights)

    def activations(self, number: int, inputs: Tensor) -> Tensor:
        """The input of an expert's last projection."""
        inner = torch.cat([self.projection(number, index)(inputs) for index in range(len(self.leaves) - 1)], dim=-1)
        fused, inner = self._fused[0], self._biased(inner, "gate_up_proj" if self._has_gate else "up_proj", number)
        if self._weighs_inputs:
            gate, up = inner.chunk(2, dim=-1)
            found = fused.act_fn(gate) * up
        else:
            found = fused._apply_gate(inner) if self._has_gate else fused.act_fn(inner)
        return cast(Tensor, found)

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


def separate_experts(
    model: nn.Module, keys: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Replaces fused experts in `model`. Takes each source tensor's `state_dict` key, and returns the changed ones."""
    layers: dict[str, dict[str, ExpertPlace]] = {}
    for name, key in keys.items():
        if place := expert_place(name):
            layers.setdefault(key.rpartition(".")[0], {})[name] = place
    modules = dict(model.named_modules())
    separated: dict[str, str] = {}
    for path, places in layers.items():
        fused, found = modules.get(path), {place.leaf: shapes[name] for name, place in places.items()}
        size = sum(shapes[name][0] * shapes[name][-1] for name in places)
        if fused is None or size != sum(each.numel() for each in fused.parameters(recurse=False) if each.ndim == 3):
            continue
        if type(fused).__name__ == _JET:
            model.set_submodule(path, SeparateProjections(_empty_linear(shapes[name]) for name in places))
            separated |= {name: f"{path}.{place.number}.weight" for name, place in places.items()}
        elif leaves := _leaves_of(fused, found):
            model.set_submodule(path, SeparateExperts(fused, leaves, found).eval())
            separated |= {name: f"{path}.{place.number}.{place.leaf}.weight" for name, place in places.items()}
            if type(fused).__name__ == _LLAMA_4:
                parent = modules[path.rpartition(".")[0]]
                vars(parent)["forward"] = MethodType(_route_sparsely, parent)
    return separated


def mixtures_in(model: nn.Module) -> dict[nn.Module, tuple[SeparateExperts, int]]:
    """For each projection of a separated expert, its layer's experts and its number among them."""
    return {
        projection: (mixture, number)
        for mixture in model.modules()
        if isinstance(mixture, SeparateExperts)
        for number in range(mixture.count)
        for projection in mixture.get_submodule(str(number)).children()
    }


def _leaves_of(fused: Any, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, ...]:
    """The projections in order, or none unless the attributes that transformers sets give the module's arithmetic."""
    leaves = next((each for each in _LEAVES if set(each) == shapes.keys()), ())
    if not leaves or not (hasattr(fused, "is_concatenated") or type(fused).__name__ == _LLAMA_4):
        return ()
    down = tuple(fused.down_proj.shape[1:])
    is_oriented = shapes[leaves[-1]] == (down[::-1] if getattr(fused, "is_transposed", True) else down)
    return leaves if is_oriented and (len(leaves) == 2 or getattr(fused, "is_concatenated", True)) else ()


def _empty_linear(shape: tuple[int, ...]) -> nn.Linear:
    return nn.Linear(shape[1], shape[0], bias=False, device="meta")


def _route_sparsely(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """In place of Llama 4's own forward pass, which gives every expert every token, most of them times zero."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = mixture.router(tokens)
    weights, chosen = scores.topk(mixture.top_k)
    return mixture.shared_expert(tokens) + mixture.experts(tokens, chosen, weights), logits
