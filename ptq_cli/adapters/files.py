"""The merged model's config and other files: the fine-tune's own, and its base's where it has none."""

import json
import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ptq_cli.base.files import reading
from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, CONFIG, INDEX, Checkpoint, read_json_object

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.model.v*", "vocab.*", "merges.txt", "*.tiktoken", "tekken.json")
_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates")
_MODULE_FILES = ("[0-9]*_*", "config_sentence_transformers.json", "sentence_*_config.json")
_PROCESSOR = "processor_config.json"
# Each file, and the sections of a processor's config that transformers would read in its place.
_PROCESSOR_PARTS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}

_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
# These describe the base's tensors and code, or in a fine-tune's config only how it was loaded for training.
_BASE_KEYS = (
    *("architectures", "auto_map", "vocab_size", "tie_word_embeddings", "num_hidden_layers", "layer_types"),
    *("dtype", "torch_dtype", "quantization_config", "use_cache", "_name_or_path"),
)


def tuned_config(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The config to merge under, given the one that lies beside an adapter."""
    if own.get("model_type") != base.get("model_type"):
        return base | {key: own[key] for key in _LABEL_KEYS if key in own}
    config = {key: value for key, value in own.items() if key not in _BASE_KEYS}
    for key, value in base.items():
        if key in _BASE_KEYS:
            config[key] = value
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(own.get(key), dict):
            config[key] = tuned_config(value, own[key])
    return config


def gather_files(merged: Checkpoint, own: Path, place: Path) -> None:
    """Fills `place` with links to what lies in the adapter's folder `own` and in the base's, without the weights.

    What of that ships is decided as for any model's folder.
    """
    weights = {ADAPTER_CONFIG, CONFIG, INDEX, *(path.name for path in merged.weight_files)}
    with reading(own):
        ours, bases = ({p.name: p for p in each.iterdir() if p.name not in weights} for each in (own, merged.folder))
    superseded = list(_superseded(ours))
    origins = {name: path for name, path in bases.items() if not any(fnmatch(name, each) for each in superseded)}
    origins |= ours

    written = {} if merged.config is None else {CONFIG: json.dumps(merged.config, indent=2).encode()}
    outdated = [key for name, keys in _PROCESSOR_PARTS.items() if name in ours for key in keys]
    if outdated and _PROCESSOR in origins.keys() - ours.keys():
        sections = {key: value for key, value in read_json_object(origins[_PROCESSOR]).items() if key not in outdated}
        written[_PROCESSOR] = json.dumps(sections, indent=2).encode()

    for name, content in written.items():
        (place / name).write_bytes(content)
    for name in origins.keys() - written.keys():
        _link(origins[name].absolute(), place / name)


def _superseded(ours: dict[str, Path]) -> Iterator[str]:
    """Patterns of the base's files that must not be read together with `ours`, as half of another tokenizer."""
    if any(fnmatch(name, pattern) for name in ours for pattern in _VOCABULARY_FILES):
        yield from (*_VOCABULARY_FILES, *_TOKEN_FILES, *_TEMPLATE_FILES)
    settings = read_json_object(ours[_TOKEN_FILES[0]]) if _TOKEN_FILES[0] in ours else {}
    if settings.get("chat_template") or _TEMPLATE_FILES[0] in ours:
        yield from _TEMPLATE_FILES
    if _TEMPLATE_FILES[0] in ours:
        yield "chat_template.json"  # which a processor prefers
    if "modules.json" in ours:
        yield from _MODULE_FILES


def _link(origin: Path, link: Path) -> None:
    if os.name != "nt":
        link.symlink_to(origin)
    elif origin.is_dir():  # there a symbolic link takes a privilege, and a junction does not
        import _winapi

        _winapi.CreateJunction(str(origin), str(link))  # type: ignore[attr-defined]
    else:
        shutil.copyfile(origin, link)
