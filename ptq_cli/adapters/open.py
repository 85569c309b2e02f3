"""Opening a SOURCE: a checkpoint as it is, or merged with the adapter that lies beside it or that names it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.base.scratch import Scratch, remove_abandoned
from ptq_cli.checkpoint import hub
from ptq_cli.checkpoint.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    Checkpoint,
    config_in,
    folder_name,
    locate,
    open_checkpoint,
    read_checkpoint,
)
from ptq_cli.checkpoint.dequantize import dequantized
from ptq_cli.checkpoint.header import PICKLE_ADVICE, read_header
from ptq_cli.checkpoint.stamps import Stamp

_LORA_FACTOR = re.compile(r"\.lora_(A|B|up|down)\.")
# transformers turns their adapter on only for the inputs that hold sound.
_SWITCHING_MODELS = ("granite_speech", "granite_speech_plus")


def open_source(source: str | os.PathLike[str]) -> Checkpoint:
    """Takes what `open_checkpoint` takes, or an adapter's folder, weights or Hugging Face id."""
    return read_source(*locate(source), os.fspath(source))


def read_source(path: Path, name: str | None, given: str) -> Checkpoint:
    """As `read_checkpoint`, but merged with any adapter."""
    remove_abandoned()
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


def _merged(path: Path, folder: Path, given_name: str | None) -> Checkpoint:
    from ptq_cli.adapters.config import AdapterConfig, NeedsPeftError
    from ptq_cli.adapters.files import gather_files, tuned_config
    from ptq_cli.adapters.merge import as_trained, merge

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
    base = read_checkpoint(path, given_name, str(path)) if is_beside else _named_base(folder, named, adapter.revision)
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
    name = base.name
    if not is_beside:
        name, own = given_name or folder_name(folder), config_in(folder)
        base = replace(base, notes=(*base.notes, f"The adapter's base is {base.name}."))
        base = replace(base, config=tuned_config(config, own)) if config and own else base
    weight_files = (*base.weight_files, files[ADAPTER_WEIGHTS])
    base = replace(base, weight_files=weight_files, files=base.files | files, stamps=base.stamps + stamps)
    try:
        merged = merge(base, adapter, tensors)
    except NeedsPeftError as cause:
        from ptq_cli.adapters.with_peft import merged_by_peft

        merged = merged_by_peft(as_trained(base, adapter, tensors), folder, tensors, str(cause))
    if not merged.owns_folder:
        return merged
    gather_files(merged, folder, (scratch := Scratch()).folder)
    return replace(merged, name=name, folder=scratch.folder, scratch=(merged.scratch, scratch))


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
