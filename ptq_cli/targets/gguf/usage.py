"""The metadata for how a model is used: how it samples and where it stops, or how it pools an embedding."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from gguf import Keys, PoolingType

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.modules import pooling_modes, sentence_modules
from ptq_cli.models.usage import predicts_text
from ptq_cli.targets.gguf.layout import GgufLayout
from ptq_cli.targets.gguf.tokenizer_files import optional_json

_SAMPLING = {
    "temperature": gguf.GGUFWriter.add_sampling_temp,
    "top_p": gguf.GGUFWriter.add_sampling_top_p,
    "min_p": gguf.GGUFWriter.add_sampling_min_p,
    "repetition_penalty": gguf.GGUFWriter.add_sampling_penalty_repeat,
}
_POOLINGS = {"cls": PoolingType.CLS, "mean": PoolingType.MEAN, "lasttoken": PoolingType.LAST}
_KEYS = Keys.Tokenizer
# llama.cpp stops at the token of each of these keys. It also puts the last two into prompts for infilling.
_STOPS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID, _KEYS.FIM_PAD_ID, _KEYS.FIM_REP_ID, _KEYS.FIM_SEP_ID)
_INFILLING = re.compile(r"<.*(fim.|PRE\b|prefix).*>")


def with_usage(layout: GgufLayout, source: Checkpoint) -> GgufLayout:
    """The layout with what the source's generation_config.json or modules.json say, where it does not say so itself."""
    writer, notes = gguf.GGUFWriter(None, layout.architecture), list(layout.notes)
    generation = optional_json(source.folder / "generation_config.json")
    _add_sampling(writer, generation)
    if lost := _add_stops(writer, layout, [(each or {}).get("eos_token_id") for each in (source.config, generation)]):
        notes.append(f"GGUF has no place left for the stop tokens {listing(map(str, lost))}, so they may not stop it.")
    is_pooled = Keys.LLM.POOLING_TYPE.format(arch=layout.architecture) in layout.metadata
    if not is_pooled and (pooling := _pooling(source.folder)):
        writer.add_pooling_type(pooling)
        is_pooled = True
    metadata = {key: each for key, each in writer.kv_data[0].items() if key != Keys.General.ARCHITECTURE}
    metadata = {**layout.metadata, **metadata, **layout.metadata}
    # A prompt that ends with EOS is finished, and llama.cpp's programs abort on a model that asks for one.
    if predicts_text(source.config) and not is_pooled and _KEYS.ADD_EOS in metadata:
        metadata[_KEYS.ADD_EOS] = replace(metadata[_KEYS.ADD_EOS], value=False)
    return replace(layout, metadata=metadata, notes=notes)


def _add_sampling(writer: gguf.GGUFWriter, generation: dict[str, Any]) -> None:
    usable = {key: value for key, value in generation.items() if type(value) in (int, float) and 0 <= value < 2**31}
    for key in (key for key in _SAMPLING if key in usable):
        _SAMPLING[key](writer, float(usable[key]))
    if "top_k" in usable:
        writer.add_sampling_top_k(int(usable["top_k"]))


def _add_stops(writer: gguf.GGUFWriter, layout: GgufLayout, stated: list[Any]) -> list[int]:
    """Gives each stop token a key that is free. Returns those for which none is."""
    listed = layout.metadata[_KEYS.LIST].value if _KEYS.LIST in layout.metadata else []
    taken = [layout.metadata[key].value for key in _STOPS if key in layout.metadata]
    flat = (index for each in stated for index in (each if isinstance(each, list) else [each]))
    stops = list(dict.fromkeys(i for i in flat if isinstance(i, int) and 0 <= i < len(listed) and i not in taken))
    texts = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in listed)
    keys = _STOPS[:-2] if stops and any(map(_INFILLING.fullmatch, texts)) else _STOPS
    free = [key for key in keys if key not in layout.metadata]
    for key, index in zip(free, stops, strict=False):
        writer.add_uint32(key, index)
    return stops[len(free) :]


def _pooling(folder: Path) -> PoolingType | None:
    """That of a SentenceTransformer. llama.cpp normalizes by default, and has no other step."""
    pooling = None
    for kind, path in sentence_modules(folder):
        if kind == "Pooling":
            modes = pooling_modes(path)
            pooling = _POOLINGS.get(" and ".join(modes))
            if pooling is None or (
                modes != ["lasttoken"] and not optional_json(path / CONFIG).get("include_prompt", 1)
            ):
                how = "without the prompt" if pooling else f"by {' and '.join(modes)}"
                raise InputError(f"llama.cpp cannot pool {how}, as {path} does. Use another format.")
        elif kind not in ("Normalize", "Dropout"):
            raise InputError(f"llama.cpp would leave out the {kind} module in {path}. Use another format.")
    return pooling
