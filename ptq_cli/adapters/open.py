"""Opening a SOURCE: a checkpoint as it is, or merged with the adapter that lies beside it or that names it."""

import os
import re
import shutil
import tempfile
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint import hub
from ptq_cli.checkpoint.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    Checkpoint,
    locate,
    open_checkpoint,
    read_checkpoint,
    read_json_object,
)
from ptq_cli.checkpoint.companions import companion_files
from ptq_cli.checkpoint.fp8 import dequantized
from ptq_cli.checkpoint.header import PICKLE_ADVICE, read_header
from ptq_cli.checkpoint.stamps import Stamp

_LORA_FACTOR = re.compile(r"\.lora_(A|B|up|down)\.")
_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.model.v*", "vocab.*", "merges.txt", "*.tiktoken", "tekken.json")
_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*")
_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
# transformers turns their adapter on only for the inputs that hold sound.
_SWITCHING_MODELS = ("granite_speech", "granite_speech_plus")


def open_source(source: str | os.PathLike[str]) -> Checkpoint:
    """Takes what `open_checkpoint` takes, or an adapter's folder, weights or Hugging Face id."""
    return read_source(*locate(source), os.fspath(source))


def read_source(path: Path, name: str | None, given: str) -> Checkpoint:
    """As `read_checkpoint`, but merged with any adapter."""
    folder = path if path.is_dir() else path.parent
    is_of_the_folder = path.is_dir() or path.name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG) or (folder / CONFIG).exists()
    if is_of_the_folder and any(os.path.lexists(folder / file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
        return _merged(folder if path.name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG) else path, folder, name)
    checkpoint = read_checkpoint(path, name, given)
    factors = sum(_LORA_FACTOR.search(each) is not None for each in checkpoint.tensors)
    if 2 * factors > len(checkpoint.tensors) and not any(".base_layer." in each for each in checkpoint.tensors):
        raise InputError(
            f"{given} holds a LoRA adapter and no model. Give a folder as peft saves it, with "
            f"{ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
        )
    return checkpoint


def _merged(path: Path, folder: Path, name: str | None) -> Checkpoint:
    from ptq_cli.adapters.config import AdapterConfig
    from ptq_cli.adapters.merge import merge

    files = {file: folder / file for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    stamps = tuple(Stamp.of(file) for file in (*files.values(), folder / CONFIG))
    if not os.path.lexists(files[ADAPTER_CONFIG]):
        raise InputError(f"{folder} has {ADAPTER_WEIGHTS}, but no {ADAPTER_CONFIG} to say how it applies. Fetch that.")
    adapter = AdapterConfig.read(files[ADAPTER_CONFIG])
    if not os.path.lexists(files[ADAPTER_WEIGHTS]):
        raise InputError(
            f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. If the model is merged already, delete the "
            f"config. If the adapter is adapter_model.bin: {PICKLE_ADVICE}"
        )
    if not (tensors := read_header(files[ADAPTER_WEIGHTS])):
        raise InputError(f"{files[ADAPTER_WEIGHTS]} holds no tensors. Save the adapter again.")

    named, weights = adapter.base_model_name_or_path, (*folder.glob("*.safetensors*"), *folder.glob("*model*.bin"))
    has_weights = any(not file.name.startswith("adapter_model.") for file in weights)
    is_beside = has_weights and ((folder / CONFIG).exists() or not named)
    base = read_checkpoint(path, name, str(path)) if is_beside else _named_base(folder, named, adapter.revision)
    base = dequantized(base)
    config = base.config or {}
    if config.get("quantization_config"):
        raise InputError(
            f"{base.name}, the adapter's base, is already quantized. Set base_model_name_or_path in "
            f"{files[ADAPTER_CONFIG]} to its float original, and keep the adapter in a folder of its own."
        )
    if config.get("model_type") in _SWITCHING_MODELS:
        raise InputError(
            f"{base.name} applies its adapter only to sound, so no weights equal it. Quantize a copy without the "
            "adapter's two files, and load the adapter on top of that."
        )
    if not is_beside:
        base = _with_adapters_files(base, folder, name)
    weight_files = (*base.weight_files, files[ADAPTER_WEIGHTS])
    merged = merge(base, adapter, tensors)
    return replace(merged, weight_files=weight_files, files=base.files | files, stamps=base.stamps + stamps)


def _named_base(folder: Path, named: str | None, revision: str | None) -> Checkpoint:
    """Opens an adapter's base. A relative path is tried from the current folder, as in peft, then from `folder`."""
    way_out = f"Set base_model_name_or_path in {folder / ADAPTER_CONFIG} to the base's folder or Hugging Face id."
    if not named:
        raise InputError(f"{folder} holds an adapter that names no base. {way_out}")
    local = next((path for path in (Path(named).expanduser(), folder / named) if os.path.isdir(path)), None)  # noqa: PTH112
    if local is None and not hub.is_model_id(named):
        raise InputError(f"{named}, the adapter's base, does not exist. {way_out}")
    try:
        base = open_checkpoint(local or (f"{named}@{revision}" if revision else named))
    except InputError as error:
        raise InputError(f"Cannot open the base that {folder / ADAPTER_CONFIG} names. {error}") from None
    if os.path.lexists(base.folder / ADAPTER_CONFIG):
        raise InputError(f"{named}, the adapter's base, has an adapter of its own. Merge that one with peft first.")
    return base


def _with_adapters_files(base: Checkpoint, folder: Path, name: str | None) -> Checkpoint:
    """`base` under the adapter's name, in a temporary folder where the adapter's tokenizer and other files win."""
    own = read_checkpoint(folder / ADAPTER_WEIGHTS, name, str(folder), owns_folder=True)
    theirs = [path for path in companion_files(own) if len(path.parts) == 1 or _is_among(path, _TEMPLATE_FILES)]
    # Half of one tokenizer must not be read with half of another.
    superseded: tuple[str, ...] = ()
    if any(_is_among(path, _VOCABULARY_FILES) for path in theirs):
        superseded = (*_VOCABULARY_FILES, *_TOKEN_FILES, *_TEMPLATE_FILES)
    elif Path(_TOKEN_FILES[0]) in theirs and read_json_object(folder / _TOKEN_FILES[0]).get("chat_template"):
        superseded = _TEMPLATE_FILES
    origins = {path: base.folder / path for path in companion_files(base) if not _is_among(path, superseded)}
    origins |= {path: folder / path for path in theirs}
    origins |= {Path(CONFIG): base.folder / CONFIG} if base.config is not None else {}

    scratch = tempfile.TemporaryDirectory(prefix="ptq-adapter-")
    place = shutil.copyfile if os.name == "nt" else os.symlink
    for path, origin in origins.items():
        (scratch.name / path).parent.mkdir(parents=True, exist_ok=True)
        place(origin.absolute(), scratch.name / path)
    labels = {key: value for key, value in (own.config or {}).items() if key in _LABEL_KEYS}
    return replace(
        base,
        name=own.name,
        folder=Path(scratch.name),
        config=base.config and base.config | labels,
        notes=(*base.notes, f"The adapter's base is {base.name}."),
        scratch=scratch,
    )


def _is_among(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.as_posix(), pattern) for pattern in patterns)
