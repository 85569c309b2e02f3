"""The layout of a model of a listed family, from its config and its tokenizer."""

import re
from collections.abc import Container

import gguf
from gguf import GGMLQuantizationType as Type

from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.targets.gguf.families import model_of
from ptq_cli.targets.gguf.layout import FileTensor, GgufLayout
from ptq_cli.targets.gguf.placement import place_tensors
from ptq_cli.targets.gguf.projector import projector_layout
from ptq_cli.targets.gguf.tokenizer import GgufTokenizer


def own_layout(checkpoint: Checkpoint, ties: Container[str]) -> GgufLayout:
    """Raises InputError for whatever llama.cpp would compute unlike transformers. `ties` only repeat other tensors."""
    model = model_of(checkpoint)
    writer = gguf.GGUFWriter(None, model.name)
    writer.add_type(gguf.GGUFType.MODEL)
    model.add_to(writer)
    tensors = place_tensors(model, checkpoint.tensors, ties)
    tokenizer = GgufTokenizer(checkpoint.folder, model.settings)
    writer.add_name(safe_name(checkpoint.name, tokenizer.strips_like_phi3))
    tokenizer.add_to(writer)
    constants = [FileTensor(name, each.shape, constant=(Type.F32, each)) for name, each in model.constants.items()]
    projector = projector_layout(model, checkpoint.tensors, checkpoint.name)
    return GgufLayout(model.name, writer.kv_data[0], constants + tensors, model.notes + tokenizer.notes, projector)


def safe_name(title: str, strips_like_phi3: bool) -> str:
    """llama.cpp changes the tokenizer of any model with one of two names, and fails if it lacks that model's tokens."""
    if strips_like_phi3:
        return title if re.search("(?i)phi-?3", title) else f"{title} (Phi-3)"
    return re.sub(r"(?i)(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", " ", title)
