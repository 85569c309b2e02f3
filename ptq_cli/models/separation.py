"""Which modules of fused experts can be taken apart, and putting separate ones in their place."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ptq_cli.models.experts import (
    Arithmetic,
    SeparateExperts,
    SeparateProjections,
    SeparateSharedExperts,
    empty_linear,
    holds_experts,
)
from ptq_cli.models.graph import ExpertPlace, expert_place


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
