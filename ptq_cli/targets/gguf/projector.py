"""The mmproj: a second file with a model's vision tower and its projector, which llama.cpp's libmtmd runs."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from gguf import VisionProjectorType as Projector

from ptq_cli.base.errors import InputError, listing
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.formats.packing import Slot
from ptq_cli.targets.gguf.architectures import GELU, Model
from ptq_cli.targets.gguf.layout import FileTensor, GgufLayout, Part
from ptq_cli.targets.gguf.placement import TOWER, paired_rows
from ptq_cli.targets.gguf.tokenizer_files import load_tokenizer, optional_json

_PROJECTORS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Projector.QWEN3VL),
    **dict.fromkeys(("idefics3", "smolvlm"), Projector.IDEFICS3),
    "mistral3": Projector.PIXTRAL,
    "gemma3": Projector.GEMMA3,
    "gemma4": Projector.GEMMA4V,
}
# To names that the gguf package knows, and for those that it does not, to the file's own.
_RENAMED = {
    r"^(model\.)?vision_tower\.encoder\.(?=layers\.\d+\.(?!layer_norm|self_attn\.out_proj))": "vision_model.model.",
    r"^(model\.)?multi_modal_projector\.linear_": "mm.",
    r"\.linear\.weight$": ".weight",
    r"\.(position_embedding_table)$": r".\1.weight",
    r"_weight$": ".weight",
    r"^(model\.)?visual\.merger\.norm": "v.post_ln",
    r"^(model\.)?visual\.merger\.linear_fc1": "mm.0",
    r"^(model\.)?visual\.merger\.linear_fc2": "mm.2",
}
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_ROPE_THETAS = {Projector.QWEN3VL: 10_000, Projector.PIXTRAL: 10_000, Projector.GEMMA4V: 100}


def projector_layout(model: Model, tensors: Mapping[str, Slot], title: str) -> GgufLayout | None:
    """None for a model that does not see. Raises InputError for a tower that llama.cpp would compute differently."""
    towers = sorted(filter(TOWER.fullmatch, tensors), key=natural_order)
    sources = [name for name in towers if "audio" not in name and ".head." not in name]
    if any("audio" in name for name in towers):
        model.notes.append("The files leave out the audio tower, so llama.cpp cannot give the model sound.")
    if not sources:
        return None
    kind, writer = _PROJECTORS[model.settings.whole.model_type], gguf.GGUFWriter(None, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_name(title)
    if problem := next(_settings(model, kind, writer), None):
        raise model.refusal(f"a vision tower with {problem}")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, _blocks(model.settings.vision))
    placed = {source: _file_name(names, source, kind) for source in sources}
    if unplaced := [source for source, name in placed.items() if name is None]:
        raise model.refusal(f"this vision tower: it has no place for {listing(unplaced)}")
    whole = (FileTensor(str(name), tensors[source].shape or (1,), (Part(source),)) for source, name in placed.items())
    file_tensors = [each for tensor in whole for each in _as_llama_cpp_has_it(tensor, model, kind)]
    file_tensors += [_row_break(model, tensors)] if kind == Projector.PIXTRAL else []
    return GgufLayout("clip", writer.kv_data[0], file_tensors)


def _blocks(vision: Any) -> int:
    return int(getattr(vision, "depth", None) or vision.num_hidden_layers)


def _settings(model: Model, kind: str, writer: gguf.GGUFWriter) -> Iterator[str]:
    """Adds the tower's settings, and yields half a sentence for each that llama.cpp would not follow."""
    whole, vision, pictures = model.settings.whole, model.settings.vision, _picture_settings(model)

    def setting(*names: str) -> Any:
        return next((value for name in names if (value := getattr(vision, name, None))), None)

    heads, activation = setting("num_heads", "num_attention_heads"), setting("hidden_act", "hidden_activation")
    if activation not in (*GELU, "silu"):
        yield f"the activation {activation}"
    if setting("head_dim") not in (None, vision.hidden_size // heads) or setting("num_key_value_heads") not in (
        None,
        heads,
    ):
        yield "heads that do not add up to its hidden size"
    if (theta := (setting("rope_parameters") or {}).get("rope_theta")) not in (None, _ROPE_THETAS.get(kind)):
        yield f"a rope_theta of {theta}"
    is_normalized = pictures.get("do_normalize", kind != Projector.GEMMA4V)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(model.settings["hidden_size"])
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(_blocks(vision))
    writer.add_vision_head_count(heads)
    writer.add_vision_attention_layernorm_eps(
        setting("layer_norm_eps", "rms_norm_eps") or (1e-5 if kind == Projector.PIXTRAL else 1e-6)
    )
    writer.add_vision_image_mean([float(each) for each in pictures["image_mean"]] if is_normalized else [0.0] * 3)
    writer.add_vision_image_std([float(each) for each in pictures["image_std"]] if is_normalized else [1.0] * 3)
    (writer.add_vision_use_silu if activation == "silu" else writer.add_vision_use_gelu)(True)
    side = math.isqrt(setting("num_position_embeddings") or 196) * vision.patch_size
    writer.add_vision_image_size(setting("image_size") or side)
    if kind == Projector.IDEFICS3:
        writer.add_vision_projector_scale_factor(whole.scale_factor)
        longest = pictures.get("size", {}).get("longest_edge") if pictures.get("do_image_splitting", True) else None
        writer.add_vision_preproc_image_size(longest or vision.image_size)
    elif kind == Projector.PIXTRAL:
        writer.add_vision_spatial_merge_size(whole.spatial_merge_size)
        if whole.vision_feature_layer != -1 or whole.projector_hidden_act not in GELU:
            yield "another vision_feature_layer than the last, or another projector_hidden_act than GELU"
    elif kind == Projector.QWEN3VL:
        writer.add_vision_spatial_merge_size(vision.spatial_merge_size)
        stacked = setting("deepstack_visual_indexes") or ()
        writer.add_vision_is_deepstack_layers([block in stacked for block in range(_blocks(vision))])
        if (vision.spatial_merge_size, vision.temporal_patch_size) != (2, 2):
            yield "a spatial_merge_size or a temporal_patch_size other than 2"
    else:
        patches = vision.image_size // vision.patch_size if kind == Projector.GEMMA3 else 0
        writer.add_vision_projector_scale_factor(
            setting("pooling_kernel_size") or patches // math.isqrt(whole.mm_tokens_per_image)
        )


def _picture_settings(model: Model) -> dict[str, Any]:
    """Those of the image processor. transformers 5 saves them inside the processor's."""
    folder = model.checkpoint.folder
    inside = optional_json(folder / "processor_config.json").get("image_processor")
    found: dict[str, Any] = inside or optional_json(folder / "preprocessor_config.json")
    if not (found.get("do_normalize") is False or (found.get("image_mean") and found.get("image_std"))):
        raise InputError(
            f"{folder} has no preprocessor_config.json with image_mean and image_std, which llama.cpp needs in order "
            "to read pictures. Copy the processor's files from the base model."
        )
    return found


def _file_name(names: gguf.TensorNameMap, source: str, kind: str) -> str | None:
    for pattern, known in _RENAMED.items():
        source = re.sub(pattern, known, source)
    if re.match(r"(v|mm)\.", source):
        return source
    bare = source.removeprefix("model.")
    # transformers 5 dropped this level from SigLIP.
    nested = bare.replace("vision_tower.", "vision_tower.vision_model.") if kind == Projector.GEMMA3 else bare
    found = (names.get_name(each, _SUFFIXES) for each in (source, bare, f"model.{bare}", nested))
    return next(filter(None, found), None)


def _as_llama_cpp_has_it(tensor: FileTensor, model: Model, kind: str) -> Iterator[FileTensor]:
    vision, name, shape, source = model.settings.vision, tensor.name, tensor.shape, tensor.parts[0].source

    def arranged(name: str, arrange: Callable[[np.ndarray], np.ndarray]) -> FileTensor:
        return replace(tensor, name=name, shape=arrange(np.empty(shape, bool)).shape, arrange=arrange)

    if name == "v.patch_embd.weight" and kind == Projector.QWEN3VL:  # one convolution for each of two frames
        yield arranged(name, lambda weight: weight[:, :, 0])
        yield arranged(f"{name}.1", lambda weight: weight[:, :, 1])
    elif name == "v.patch_embd.weight" and kind == Projector.GEMMA4V:
        yield arranged(name, lambda weight: weight.reshape(-1, *[vision.patch_size] * 2, 3).transpose(0, 3, 1, 2))
    elif len(shape) != 2 and not name.startswith("v.deepstack"):
        yield replace(arranged(name, np.atleast_1d), offset=float("soft_emb_norm" in name))
    elif stacked := re.fullmatch(r"v\.deepstack\.(\d+)(\..*)", name):  # by the block that feeds it
        yield replace(
            tensor, name=f"v.deepstack.{sorted(vision.deepstack_visual_indexes)[int(stacked[1])]}{stacked[2]}"
        )
    elif kind == Projector.PIXTRAL and re.search(r"attn_[qk]\.", name):
        yield replace(tensor, parts=(Part(source, paired_rows(shape[0], shape[0] // vision.num_attention_heads)),))
    else:
        yield tensor


def _row_break(model: Model, tensors: Mapping[str, Slot]) -> FileTensor:
    """The embedding of the token that ends each row of a picture's patches."""
    if (token := load_tokenizer(model.checkpoint.folder).backend.token_to_id("[IMG_BREAK]")) is None:
        raise model.refusal("a Pixtral tower whose tokenizer lacks [IMG_BREAK]")
    source = next(name for name in tensors if name.endswith("embed_tokens.weight"))
    return FileTensor(
        "v.token_embd.img_break", tensors[source].shape[1:], (Part(source),), arrange=lambda table: table[token]
    )
