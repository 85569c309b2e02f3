"""What a sentence-transformers folder says of the modules after its transformer."""

import json
from pathlib import Path

from ptq_cli.base.user_code import blaming
from ptq_cli.checkpoint.checkpoint import CONFIG, read_json_object
from ptq_cli.models.usage import encoder_class

# The older keys, by the names in `pooling_mode`, in the order in which their results are joined.
_OLDER_KEYS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def sentence_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each. There are none unless the folder is a SentenceTransformer's."""
    if encoder_class(folder) != "SentenceTransformer":
        return []
    with blaming(f"Reading the modules of {folder}"):
        entries = json.loads((folder / "modules.json").read_bytes())
        return [(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in entries[1:]]


def pooling_modes(folder: Path) -> list[str]:
    config = read_json_object(folder / CONFIG)
    named = config.get("pooling_mode") or [
        name for name, key in _OLDER_KEYS.items() if config.get(f"pooling_mode_{key}")
    ]
    return [named] if isinstance(named, str) else named
