"""Where each tensor of a listed family goes in a GGUF file, and in which order its rows do."""

import re
from collections.abc import Container, Mapping

import gguf
import numpy as np
from gguf import MODEL_ARCH

from ptq_cli.base.errors import listing
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.formats.packing import Slot
from ptq_cli.targets.gguf.architectures import Model
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, FileTensor, Part

_BUFFER = re.compile(r".*(\.inv_freq|\.attention\.(masked_)?bias)")
_TOWER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.\d+\.(\w+)\.weight")
_ROUTER = re.compile(r"(model\.layers\.\d+)\.(block_sparse_moe|mlp)\.(gate|router(\.layer)?)\.weight")
# What an expert's matrix holds, from its first rows on.
_PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate",)),
    **dict.fromkeys(("up_proj", "w3"), ("up",)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), ("down",)),
    # Older releases of Granite have these whole.
    "input_linear": ("gate", "up"),
}


def place_tensors(model: Model, tensors: Mapping[str, Slot], ties: Container[str]) -> list[FileTensor]:
    """The file's tensors for a checkpoint's, with experts apart. `ties` are those that only repeat another one.

    Raises InputError for a tensor that the architecture has no place for.
    """
    names = gguf.get_tensor_name_map(model.architecture.arch, model.blocks)
    placed: dict[str, FileTensor] = {}
    experts: dict[str, list[Part]] = {}
    unplaced, towers = [], []
    for source in sorted(tensors, key=natural_order):
        shape, plain = tensors[source].shape, _as_in_a_language_model(source)
        if _TOWER.fullmatch(source):
            towers.append(source)
        elif (expert := _EXPERT.fullmatch(plain)) and (projections := _PROJECTIONS.get(expert[2])):
            for projection, rows in zip(projections, np.split(np.arange(shape[0]), len(projections)), strict=True):
                part = Part(source, rows if projections[1:] else None)
                experts.setdefault(f"blk.{expert[1]}.ffn_{projection}_exps.weight", []).append(part)
        elif name := names.get_name(_ROUTER.sub(r"\1.mlp.gate.weight", plain), try_suffixes=(".weight", ".bias")):
            placed |= {} if _BUFFER.fullmatch(source) else {name: _file_tensor(model, name, source, shape)}
        elif not (_BUFFER.fullmatch(source) or source in ties):
            unplaced.append(source)
    if unplaced:
        raise model.refusal(f"this model: it has no place for {listing(unplaced)}")
    if towers:
        model.notes.append("The file holds the language model alone. llama.cpp reads images with a file of its own.")
    for name, parts in experts.items():
        height, width = tensors[parts[0].source].shape
        placed[name] = FileTensor(
            name, (len(parts), height if parts[0].rows is None else height // 2, width), tuple(parts)
        )
    return list(_with_ends(model, placed, ties).values())


def _as_in_a_language_model(name: str) -> str:
    """The name that a tensor has in a model with a head and without a vision tower."""
    name = re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)
    return f"model.{name}" if re.match(r"(layers|embed_tokens|norm)\.", name) else name


def _file_tensor(model: Model, name: str, source: str, shape: tuple[int, ...]) -> FileTensor:
    architecture, (*_, layer, leaf) = model.architecture, name.split(".")
    if leaf == "bias" and layer not in architecture.biased:
        raise model.refusal(f"biases in {'attention' if 'attn' in layer else layer} ({source})")
    rows, in_order = None, np.arange(shape[0])
    if architecture.pairs_rope_rows and layer in ("attn_q", "attn_k"):
        rows = in_order.reshape(-1, 2, model.head_size // 2).swapaxes(1, 2).ravel()
    if architecture.arch == MODEL_ARCH.GPTNEOX and layer == "attn_qkv":  # it has q, k and v head by head
        rows = in_order.reshape(-1, 3, model.head_size).swapaxes(0, 1).ravel()
    return FileTensor(name, shape, (Part(source, rows),), architecture.norm_offset * layer.endswith("norm"))


def _with_ends(model: Model, placed: dict[str, FileTensor], ties: Container[str]) -> dict[str, FileTensor]:
    """The tensors with a tied head stored once, or twice for an architecture that cannot tie."""
    ends = [placed.pop(name) for name in (EMBEDDINGS, HEAD) if name in placed]
    parts = [end.parts for end in ends if end.parts[0].source not in ties]
    if not parts:
        raise model.refusal("a model without embeddings")
    if model.architecture.arch in (MODEL_ARCH.GPTNEOX, MODEL_ARCH.OLMO2):
        parts = [parts[0], parts[-1]]
    named = zip((EMBEDDINGS, HEAD), parts, strict=False)
    return {name: FileTensor(name, ends[0].shape, own) for name, own in named} | placed
