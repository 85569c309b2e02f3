"""transformers keeps a layer's experts in 3-D parameters. Here each gets modules of its own, which hooks can see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.models.graph import ExpertPlace, expert_place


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


def _gated(activation: str, fused: Any, inner: Tensor) -> Any:
    gate, up = inner.chunk(2, dim=-1)
    return getattr(fused, activation)(gate) * up


def _interleaved(activate: Callable[[Any, Tensor], Tensor], fused: Any, inner: Tensor) -> Tensor:
    return activate(fused, torch.cat([inner[..., ::2], inner[..., 1::2]], dim=-1))


def _route_sparsely(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """In place of Llama 4's own forward pass, which gives every expert every token, most of them times zero."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = mixture.router(tokens)
    weights, chosen = scores.topk(mixture.top_k)
    return mixture.shared_expert(tokens) + mixture.experts(tokens, chosen, weights), logits


def _route_flattened(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """In place of DBRX's, which hands its inner module one expert's weights at a time."""
    return experts.mlp(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


_LLAMA_4, _DBRX, _SHARED, _JET = "Llama4TextExperts", "DbrxExpertGLU", "InklingSharedExperts", "JetMoeParallelExperts"
_GATED = partial(_gated, "act_fn")
# For modules that describe themselves by the attributes that transformers sets.
_DESCRIBED = (
    Arithmetic(("gate_proj", "up_proj", "down_proj")),
    Arithmetic(("w1", "w3", "w2")),
    Arithmetic(("fc1", "fc3", "fc2")),
    Arithmetic(("gate_up_proj", "down_proj")),
    Arithmetic(("up_proj", "down_proj")),
    Arithmetic(("fc1", "fc2")),
    Arithmetic(("w13_weight", "w2_weight"), partial(_interleaved, Arithmetic.activate)),
)
_BY_CLASS = {
    _LLAMA_4: Arithmetic(("gate_proj", "up_proj", "down_proj"), _GATED, weighs_inputs=True),
    _DBRX: Arithmetic(("w1", "v1", "w2"), partial(_gated, "activation_fn")),
    _SHARED: Arithmetic(("shared_w13_weight", "shared_w2_weight"), partial(_interleaved, _GATED)),
}
_PARENTS_FORWARD = {_LLAMA_4: _route_sparsely, _DBRX: _route_flattened}
# Ernie 4.5 VL's checkpoints number their experts for images after those for text.
_TEXT, _VISION = ".text_moe.experts", ".vision_moe.experts"


def separate_experts(
    model: nn.Module, keys: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Replaces fused experts in `model`. Takes each source tensor's `state_dict` key, and returns the changed ones."""
    modules = dict(model.named_modules())
    separated: dict[str, str] = {}
    for path, places in _places_by_module(keys, modules).items():
        fused, found = modules.get(path), {place.leaf: shapes[name] for name, place in places.items()}
        stacks = (
            [each for name, each in fused.named_parameters(recurse=False) if holds_experts(name, each)] if fused else []
        )
        if sum(shapes[name][0] * shapes[name][-1] for name in places) != sum(each.numel() for each in stacks):
            continue
        if (kind := type(fused).__name__) == _JET:
            model.set_submodule(path, SeparateProjections(empty_linear(shapes[name]) for name in places))
            separated |= {name: f"{path}.{place.number}.weight" for name, place in places.items()}
        elif arithmetic := _arithmetic_of(fused, found):
            make = SeparateSharedExperts if kind == _SHARED else SeparateExperts
            model.set_submodule(path, make(fused, arithmetic, len(places) // len(found), found).eval())
            separated |= {name: f"{path}.{place.number}.{place.leaf}.weight" for name, place in places.items()}
            if kind in _PARENTS_FORWARD:
                parent = modules[path.rpartition(".")[0]]
                vars(parent)["forward"] = MethodType(_PARENTS_FORWARD[kind], parent)  # type: ignore[arg-type]
    return separated


def _places_by_module(keys: Mapping[str, str], modules: Mapping[str, Any]) -> dict[str, dict[str, ExpertPlace]]:
    layers: dict[str, dict[str, ExpertPlace]] = {}
    for name, key in keys.items():
        if place := expert_place(name):
            path = key.rpartition(".")[0]
            if path.endswith(_TEXT) and path in modules and place.number >= (count := modules[path].num_experts):
                path, place = path.removesuffix(_TEXT) + _VISION, place._replace(number=place.number - count)
            layers.setdefault(path, {})[name] = place
    return layers


def _arithmetic_of(fused: Any, shapes: Mapping[str, tuple[int, ...]]) -> Arithmetic | None:
    """None unless the module's class, or the attributes that transformers sets, say how its projections compute."""
    known = _BY_CLASS.get(type(fused).__name__)
    candidates = (known,) if known else _DESCRIBED if hasattr(fused, "is_concatenated") else ()
    found = next((each for each in candidates if set(each.leaves) == shapes.keys()), None)
    if known or not found:
        return found
    down = tuple(fused.down_proj.shape[1:])
    is_oriented = shapes[found.leaves[-1]] == (down[::-1] if fused.is_transposed else down)
    return found if is_oriented and (len(found.leaves) == 2 or fused.is_concatenated) else None
