"""Where each tensor of a listed family goes in a GGUF file, and in which order its rows and columns do."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import gguf
import numpy as np
from gguf import MODEL_ARCH

from ptq_cli.base.errors import listing
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.checkpoint.columns import columns_of
from ptq_cli.formats.packing import Slot
from ptq_cli.plan.drafts import draft_tensors
from ptq_cli.targets.gguf.architectures import Model, as_in_a_language_model
from ptq_cli.targets.gguf.layout import EMBEDDINGS, HEAD, FileTensor, Part

TOWER = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|multi_modal_projector|connector|embed_(vision|audio))\..*"
)
_BUFFER = re.compile(r".*(\.inv_freq|\.attention\.(masked_)?bias)")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?experts\.(?:\d+\.(\w+)\.weight|(\w+)_bias)")
# What an expert's matrix holds, from its first rows on.
_PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate",)),
    **dict.fromkeys(("up_proj", "w3"), ("up",)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), ("down",)),
    # Older releases of Granite have these whole, and gpt-oss has their rows in turn.
    **dict.fromkeys(("input_linear", "gate_up_proj"), ("gate", "up")),
}
# To names that the gguf package knows.
_RENAMED = {
    r"\.(block_sparse_moe|mlp)\.(gate|router(\.layer)?)\.(weight|bias)$": r".mlp.gate.\4",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}
_DRAFT_ENDS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_SUFFIXES = (".weight", ".bias", ".scale")


def place_tensors(model: Model, tensors: Mapping[str, Slot], ties: Container[str]) -> list[FileTensor]:
    """The file's tensors for a checkpoint's, with experts apart. `ties` are those that only repeat another one.

    Raises InputError for a tensor that the architecture has no place for.
    """
    names = gguf.get_tensor_name_map(model.architecture.arch, model.blocks + model.drafts)
    placed: dict[str, FileTensor] = {}
    experts: dict[str, list[Part]] = {}
    unplaced, left_out = [], set() if model.drafts else set(draft_tensors(model.checkpoint))
    model.notes += ["llama.cpp has no place for this architecture's draft layers."] * bool(left_out)
    for source in sorted(tensors.keys() - left_out, key=natural_order):
        shape, plain = tensors[source].shape, _known_name(source, model.blocks)
        if TOWER.fullmatch(source) or _BUFFER.fullmatch(source):
            continue
        if (expert := _EXPERT.fullmatch(plain)) and (projections := _PROJECTIONS.get(expert[2] or expert[3])):
            for projection, rows in _expert_rows(model, projections, shape[-1 if expert[3] else 0]).items():
                stem = f"blk.{expert[1]}.ffn_{projection}_exps"
                if expert[3]:
                    placed[f"{stem}.bias"] = _columns(f"{stem}.bias", source, shape, rows)
                else:
                    experts.setdefault(f"{stem}.weight", []).append(Part(source, rows if projections[1:] else None))
        elif name := _draft_end(plain) or names.get_name(plain, try_suffixes=_SUFFIXES):
            placed |= {each.name: each for each in _file_tensors(model, name, source, shape)}
        elif source not in ties:
            unplaced.append(source)
    if unplaced:
        raise model.refusal(f"this model: it has no place for {listing(unplaced)}")
    for name, parts in experts.items():
        (height, width), count = tensors[parts[0].source].shape, len(parts) // (2 if "gate_up" in name else 1)
        height = height if parts[0].rows is None else len(parts[0].rows)
        placed[name] = FileTensor(name, (count, height * len(parts) // count, width), tuple(parts))
    return list(_with_ends(model, placed, ties).values())


def _known_name(source: str, blocks: int) -> str:
    name = as_in_a_language_model(source)
    if draft := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.(.*)|(\w+)\.weight)", name):
        inner = draft[2] or f"{_DRAFT_ENDS.get(draft[3])}.weight"
        name = f"model.layers.{blocks + int(draft[1] or 0)}.{inner}"
    for pattern, known in _RENAMED.items():
        name = re.sub(pattern, known, name)
    return name


def _draft_end(name: str) -> str | None:
    """The gguf package has these names for only some of the architectures that load them."""
    found = re.fullmatch(
        r"model\.layers\.(\d+)\.(eh_proj|embed_tokens|[eh]norm|shared_head\.(head|norm))\.weight", name
    )
    return found and f"blk.{found[1]}.nextn.{found[2].replace('.', '_')}.weight"


def _expert_rows(model: Model, projections: tuple[str, ...], height: int) -> dict[str, np.ndarray]:
    rows, arch = np.arange(height), model.architecture.arch
    if arch == MODEL_ARCH.GEMMA4 and projections != ("down",):
        return {"gate_up": rows}
    by_projection = rows.reshape(-1, len(projections)).T if arch == MODEL_ARCH.GPT_OSS else rows
    return dict(zip(projections, by_projection.reshape(len(projections), -1), strict=True))


def _columns(name: str, source: str, shape: tuple[int, ...], columns: np.ndarray) -> FileTensor:
    return FileTensor(name, (shape[0], len(columns)), (Part(source),), arrange=lambda values: values[:, columns])


def paired_rows(height: int, head_size: int) -> np.ndarray:
    """llama.cpp's plain rope turns neighbouring rows together, where transformers pairs a head's halves."""
    return np.arange(height).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def _file_tensors(model: Model, name: str, source: str, shape: tuple[int, ...]) -> Iterator[FileTensor]:
    architecture, layer = model.architecture, re.sub(r"\.(weight|bias|scale)$", "", name).rpartition(".")[2]
    if name.endswith("bias") and layer not in (*architecture.biased, "ssm_dt"):
        raise model.refusal(f"biases in {'attention' if 'attn' in layer else layer} ({source})")
    tensor = FileTensor(name, shape, (Part(source),))
    if ".linear_attn." in source:
        yield _in_linear_attention(model, tensor, layer)
    elif layer == "attn_kv_b":
        yield from _latent_halves(model, tensor)
    elif architecture.pairs_rope_rows and layer in ("attn_q", "attn_k"):
        yield replace(tensor, parts=(Part(source, paired_rows(shape[0], model.head_size)),))
    elif architecture.arch == MODEL_ARCH.GPTNEOX and layer == "attn_qkv":  # it has q, k and v head by head
        rows = np.arange(shape[0]).reshape(-1, 3, model.head_size).swapaxes(0, 1).ravel()
        yield replace(tensor, parts=(Part(source, rows),))
    else:
        yield replace(tensor, offset=architecture.norm_offset * layer.endswith("norm"))


def _in_linear_attention(model: Model, tensor: FileTensor, layer: str) -> FileTensor:
    """transformers has each key head's value heads together. llama.cpp has the first of each, then the second."""
    keys, values, size = (
        model.settings[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "key_head_dim")
    )
    heads, source = np.arange(values).reshape(keys, -1).T.ravel(), tensor.parts[0].source
    if layer == "ssm_norm" or (keys == values and layer not in ("ssm_a", "ssm_conv1d")):
        return tensor
    if layer == "ssm_out":
        return replace(tensor, parts=(Part(source, None, tuple(heads.tolist())),))
    first = 2 * keys * size if layer in ("attn_qkv", "ssm_conv1d") else 0
    rows = np.concatenate([np.arange(first), first + columns_of(heads.tolist(), tensor.shape[0] - first)])
    if layer == "ssm_conv1d":
        return replace(tensor, shape=tensor.shape[::2], arrange=lambda weight: weight[rows, 0])
    return replace(tensor, parts=(Part(source, rows),), is_decay=layer == "ssm_a")


def _latent_halves(model: Model, tensor: FileTensor) -> Iterator[FileTensor]:
    """llama.cpp multiplies each head's queries by the transpose of its keys' half, and so never expands the keys."""
    keys, (height, rank) = model.settings["qk_nope_head_dim"], tensor.shape
    heads, values = model.heads, height // model.heads - keys
    halves = {
        "k_b": ((heads, rank, keys), lambda weight: weight.reshape(heads, -1, rank)[:, :keys].swapaxes(1, 2)),
        "v_b": ((heads, values, rank), lambda weight: weight.reshape(heads, -1, rank)[:, keys:]),
    }
    for name, (shape, arrange) in halves.items():
        yield replace(tensor, name=tensor.name.replace("kv_b", name), shape=shape, arrange=arrange)


def _with_ends(model: Model, placed: dict[str, FileTensor], ties: Container[str]) -> dict[str, FileTensor]:
    """The tensors with a tied head stored once, or twice for an architecture that cannot tie."""
    ends = [placed.pop(name) for name in (EMBEDDINGS, HEAD) if name in placed]
    parts = [end.parts for end in ends if end.parts[0].source not in ties]
    if not parts:
        raise model.refusal("a model without embeddings")
    if model.architecture.arch in (MODEL_ARCH.GPTNEOX, MODEL_ARCH.OLMO2, MODEL_ARCH.GPT_OSS):
        parts = [parts[0], parts[-1]]
    named = zip((EMBEDDINGS, HEAD), parts, strict=False)
    return {name: FileTensor(name, ends[0].shape, own) for name, own in named} | placed
