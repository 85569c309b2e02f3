"""The modules by which sentence-transformers turns a transformer's hidden states into one embedding."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq_cli.base.errors import InputError
from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.checkpoint import CONFIG, read_json_object
from ptq_cli.models.usage import encoder_class

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, states.shape[1] + 1).to(states)
    return weights @ states / weights.sum()


# By their names in `pooling_mode`, with their older keys, in the order in which those are joined.
_MODES: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda states: states[:, 0]),
    "max": ("max_tokens", lambda states: states.amax(dim=1)),
    "mean": ("mean_tokens", lambda states: states.mean(dim=1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(dim=1) / states.shape[1] ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[:, -1]),
}


@dataclass(frozen=True)
class Embedder:
    """From hidden states [batch, tokens, channels] with no padding, to embeddings [batch, channels]."""

    steps: list[Step]

    @classmethod
    def of(cls, folder: Path) -> "Embedder | None":
        """None unless the folder is a SentenceTransformer's. Raises InputError for a module that ptq cannot run."""
        if encoder_class(folder) != "SentenceTransformer":
            return None
        with blaming(f"Reading the modules of {folder}"):
            entries = json.loads((folder / "modules.json").read_bytes())
            kinds = [(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in entries[1:]]
            if unknown := [kind for kind, _ in kinds if kind not in _MODULES]:
                raise InputError(f"ptq cannot run the module {unknown[0]} of sentence-transformers.")
            return cls([_MODULES[kind](path) for kind, path in kinds]) if kinds else None

    def __call__(self, states: Tensor) -> Tensor:
        for step in self.steps:
            states = step(states.float())
        return states


def _pooling(folder: Path) -> Step:
    config = read_json_object(folder / CONFIG)
    named = config.get("pooling_mode") or [
        name for name, (key, _) in _MODES.items() if config.get(f"pooling_mode_{key}")
    ]
    modes = [_MODES[name][1] for name in ([named] if isinstance(named, str) else named)]
    return lambda states: torch.cat([mode(states) for mode in modes], dim=-1)


def _tensors(folder: Path) -> dict[str, Any]:
    state = load_file(folder / "model.safetensors")
    return {name.rpartition(".")[2]: each.float() for name, each in state.items()}


def _dense(folder: Path) -> Step:
    name = read_json_object(folder / CONFIG).get("activation_function", "Tanh").rpartition(".")[2]
    activation, tensors = getattr(nn, name)(), _tensors(folder)
    return lambda pooled: activation(
        nn.functional.linear(pooled, **{key: each.to(pooled) for key, each in tensors.items()})
    )


def _layer_norm(folder: Path) -> Step:
    tensors = _tensors(folder)
    return lambda x: nn.functional.layer_norm(x, x.shape[-1:], **{key: each.to(x) for key, each in tensors.items()})


_MODULES: dict[str, Callable[[Path], Step]] = {
    "Pooling": _pooling,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda _: partial(nn.functional.normalize, dim=-1),
    "Dropout": lambda _: nn.Identity(),
}
