"""The modules by which sentence-transformers turns a transformer's hidden states into one embedding."""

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
from ptq_cli.models.modules import pooling_modes, sentence_modules

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, states.shape[1] + 1).to(states)
    return weights @ states / weights.sum()


# By their names in `pooling_mode`.
_MODES: dict[str, Step] = {
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.amax(dim=1),
    "mean": lambda states: states.mean(dim=1),
    "mean_sqrt_len_tokens": lambda states: states.sum(dim=1) / states.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[:, -1],
}


@dataclass(frozen=True)
class Embedder:
    """From hidden states [batch, tokens, channels] with no padding, to embeddings [batch, channels]."""

    steps: list[Step]

    @classmethod
    def of(cls, folder: Path) -> "Embedder | None":
        """None unless the folder is a SentenceTransformer's. Raises InputError for a module that ptq cannot run."""
        kinds = sentence_modules(folder)
        with blaming(f"Reading the modules of {folder}"):
            if unknown := [kind for kind, _ in kinds if kind not in _MODULES]:
                raise InputError(f"ptq cannot run the module {unknown[0]} of sentence-transformers.")
            return cls([_MODULES[kind](path) for kind, path in kinds]) if kinds else None

    def __call__(self, states: Tensor) -> Tensor:
        for step in self.steps:
            states = step(states.float())
        return states


def _pooling(folder: Path) -> Step:
    modes = [_MODES[name] for name in pooling_modes(folder)]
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
