"""transformers keeps a layer's experts in 3-D parameters. Here each gets modules of its own, which hooks can see."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ptq_cli.models.graph import ExpertPlace, expert_place

# What checkpoints call an expert's projections, in the order gate, up, down.
_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"), ("up_proj", "down_proj"))


class SeparateExperts(nn.Module):
    def __init__(self, fused: nn.Module, leaves: tuple[str, ...], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self._leaves, self._fused = leaves, (fused,)  # in a tuple, to keep its parameters out of the model
        for number in range(len(fused.get_parameter("down_proj"))):
            layers = {leaf: nn.Linear(shapes[leaf][1], shapes[leaf][0], bias=False, device="meta") for leaf in leaves}
            self.add_module(str(number), nn.ModuleDict(layers))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        activate = getattr(self._fused[0], "_apply_gate" if len(self._leaves) > 2 else "act_fn")
        for number, expert in enumerate(self.children()):
            # One with no tokens runs too, so that every batch takes the same path.
            tokens, ranks = torch.where(top_k_index == number)
            *inner, outer = (expert.get_submodule(leaf) for leaf in self._leaves)
            inputs = hidden_states[tokens]
            outputs = outer(activate(torch.cat([layer(inputs) for layer in inner], dim=-1)))
            total.index_add_(0, tokens, (outputs * top_k_weights[tokens, ranks, None]).float())
        return total.to(hidden_states.dtype)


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
        if (fused := modules.get(path)) is None or not _is_usual(fused):
            continue
        found = {place.leaf: shapes[name] for name, place in places.items()}
        leaves = next((each for each in _LEAVES if set(each) == found.keys()), ())
        size = sum(shapes[name][0] * shapes[name][-1] for name in places)
        if len(leaves) == 2 + bool(fused.has_gate) and size == sum(each.numel() for each in fused.parameters()):
            model.set_submodule(path, SeparateExperts(fused, leaves, found).eval())
            separated |= {name: f"{path}.{place.number}.{place.leaf}.weight" for name, place in places.items()}
    return separated


def _is_usual(module: nn.Module) -> bool:
    """Whether `module` holds plain experts, by the attributes that transformers sets where it knows the arithmetic."""
    extras = (getattr(module, name, False) for name in ("has_bias", "has_post_expert_norm"))
    return getattr(module, "is_concatenated", False) and not any(extras)
