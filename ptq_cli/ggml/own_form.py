"""The form of a model of a listed family, from its config and its tokenizer."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import GGUFValue

from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.ggml.architectures import Model
from ptq_cli.ggml.form import FileTensor, GgufForm
from ptq_cli.ggml.placement import place_tensors
from ptq_cli.ggml.tokenizer import GgufTokenizer
from ptq_cli.ggml.tokenizer_files import optional_json

_SAMPLING = {
    "temperature": gguf.GGUFWriter.add_sampling_temp,
    "top_p": gguf.GGUFWriter.add_sampling_top_p,
    "min_p": gguf.GGUFWriter.add_sampling_min_p,
    "repetition_penalty": gguf.GGUFWriter.add_sampling_penalty_repeat,
}


def own_form(checkpoint: Checkpoint, ties: Container[str]) -> GgufForm:
    """Raises InputError for whatever llama.cpp would compute unlike transformers. `ties` only repeat other tensors."""
    model = Model(checkpoint)
    writer = gguf.GGUFWriter(None, model.name)
    writer.add_type(gguf.GGUFType.MODEL)
    model.add_to(writer)
    tensors = place_tensors(model, checkpoint.tensors, ties)
    tokenizer = GgufTokenizer(checkpoint.folder, model.settings)
    writer.add_name(_name(checkpoint.name, tokenizer.strips_like_phi3))
    tokenizer.add_to(writer)
    constants = [FileTensor(name, each.shape, constant=(Type.F32, each)) for name, each in model.constants.items()]
    return GgufForm(model.name, writer.kv_data[0], constants + tensors, model.notes + tokenizer.notes)


def sampling_settings(folder: Path) -> Mapping[str, GGUFValue]:
    """The metadata for the defaults in a model's generation_config.json."""
    stated, writer = optional_json(folder / "generation_config.json"), gguf.GGUFWriter(None, "")
    usable = {key: value for key, value in stated.items() if type(value) in (int, float) and 0 <= value < 2**31}
    for key in (key for key in _SAMPLING if key in usable):
        _SAMPLING[key](writer, float(usable[key]))
    if "top_k" in usable:
        writer.add_sampling_top_k(int(usable["top_k"]))
    return {key: value for key, value in writer.kv_data[0].items() if key.startswith("general.sampling.")}


def _name(title: str, strips_like_phi3: bool) -> str:
    """llama.cpp changes the tokenizer of any model with one of two names, and fails if it lacks that model's tokens."""
    if strips_like_phi3:
        return title if re.search("(?i)phi-?3", title) else f"{title} (Phi-3)"
    return re.sub(r"(?i)(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", " ", title)
