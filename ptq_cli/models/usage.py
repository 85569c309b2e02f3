"""What a model is used for, by its config and its folder."""

import re
from pathlib import Path
from typing import Any

from ptq_cli.checkpoint.checkpoint import read_json_object

_ENCODER_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")


def architecture_of(config: dict[str, Any] | None) -> str | None:
    architectures = (config or {}).get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else None


def encoder_class(folder: Path) -> str | None:
    """The class of sentence-transformers that saved this folder, if one did."""
    if not (folder / "modules.json").is_file():
        return None
    settings = folder / "config_sentence_transformers.json"
    stated = read_json_object(settings).get("model_type") if settings.is_file() else None
    return next((name for name in _ENCODER_CLASSES if name == stated), _ENCODER_CLASSES[0])


def starts_with_forward(config: dict[str, Any] | None, folder: Path) -> bool:
    """Whether the model's usual use begins by calling its top module, which is when compressed-tensors unpacks it.

    Whisper's and T5's `generate` call the encoder first, and sentence-transformers goes round the hooks.
    """
    return not encoder_class(folder) and predicts_text(config)


def predicts_text(config: dict[str, Any] | None) -> bool:
    """Whether the config is that of a causal language model."""
    return re.search("CausalLM$|LMHeadModel$", str(architecture_of(config))) is not None
