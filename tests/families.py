"""A tiny random model, and inputs for it, of every text, speech and vision-language family in transformers.

`shrink` cuts a family's default config down by rules on the names of its keys. `OVERRIDES` has what the rules miss.
"""

import copy
import inspect
import re

import torch
import transformers
from huggingface_hub.errors import StrictDataclassClassValidationError
from transformers.models.auto import modeling_auto

TASKS = """IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC
    SEQUENCE_CLASSIFICATION AUDIO_CLASSIFICATION TEXT_TO_WAVEFORM TEXT_TO_SPECTROGRAM ZERO_SHOT_IMAGE_CLASSIFICATION
    VISUAL_QUESTION_ANSWERING"""
CLASSES: dict[str, str] = {}
for task in TASKS.split():
    for family, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
        CLASSES.setdefault(family, names if isinstance(names, str) else names[0])
for family, name in modeling_auto.MODEL_MAPPING_NAMES.items():  # Text encoders that have no task's head.
    if re.fullmatch("embedding_.*|.*_text_model|dpr", family):
        CLASSES.setdefault(family, name)
CLASSES |= {  # The mappings' classes for these two cannot be built from their family's config.
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

BATCH, TOKENS, VOCABULARY, WIDTH, HEADS, HEAD = 2, 16, 256, 64, 2, 32
MOST_PARAMETERS = 20_000_000

# The first pattern that matches a whole key gives its largest value. None leaves the key alone.
LIMITS = {
    r".*(position_embeddings|mel_vocab_size|type_vocab_size|sinkhorn.*)|feature_projection_input_dim": None,
    r"(?!patch_embed).*patch_dim|mel_dim|input_dim|model_in_dim|rope_theta": None,
    r"upsample_groups|ngram_vocab_size_base": WIDTH,
    r"num_res_blocks|depths|num_block_repeats|channel_multiplier": 1,
    r"num_filters": 2,
    r".*vocab(_size.*)?|num_embeddings|codebook_size|num_hash_buckets": VOCABULARY,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_?dim|head_size)|d_kv|d_head|dim_head|.*_d_head|.*_dim_head|kv_channels": HEAD,
    r".*(experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts|num_selected_experts)": 2,
    r"n_groups?|topk_group|num_expert_group|.*shared_experts|first_k_dense_replace|num_dense_layers": 1,
    r".*(num|n)_.*experts|zero_expert_num": 4,
    r".*(key_value|kv)_heads|num_query_groups|.*heads|n_head|o_groups": HEADS,
    r".*(_period|_interval|sparse_step|window_pattern)|layer_group_size|global_attn_every_n_layers": 2,
    r".*_layer_offset|max_window_layers": 1,
    r".*(d_state|state_size)": 16,
    r".*(_rank|lowrank)|(mamba_)?chunk_size": 32,
    r".*(intermediate_(size|dim).*|ffn_dim|ffn_hidden_size|linear_units|mlp_dim)|d_ff|dff|dim_ff|d_inner": 2 * WIDTH,
    r"feed_forward_size|n_inner|mamba_d_ssm": 2 * WIDTH,
    r".*(hidden_size.*|_dim|_dims|_dimension|embedding_size|proj(ection)?_size|_channels?|_units|_width)": WIDTH,
    r"d_model|n_embd|dim|d_latents|d_embed|hidden_sizes|intra_bottleneck_size|flow_size|prediction_head_size": WIDTH,
}
DEPTHS = re.compile(r"(.*_)?(layers|depth|num_blocks)|n_layer|num_layers_per_stack|num_self_attends_per_block")
LAYER_NUMBERS = re.compile(r".*(_layers|_indexes|_idxs|_indices|_layer_ids|feature_layer)")
TOKEN_IDS = re.compile(r".*(_ids?|token_index|_tokens?_idx|suppress_tokens)")

# Applied after the rules. "a.b" is the key b of the sub-config a.
MROPE = {"text_config.rope_parameters.mrope_section": [4, 6, 6]}
HALF_MROPE = {"text_config.rope_parameters.mrope_section": [2, 3, 3]}
COMPASS = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 8}
INDEXER |= {"indexer_compress_ratio": 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
MIXED = ["linear_attention", "full_attention"]
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
IMAGE_VOCABULARY = {
    "vocabulary_map": {"<image>": 250, "<|extra_200|>": 251, "IMGIMGBZ": 252, "<|visual token 000000|>": 253}
}
ZAMBA = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]}
ZAMBA |= {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH}


def under(section, overrides):
    return {f"{section}.{key}": value for key, value in overrides.items()}


OVERRIDES = {
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl"), MROPE),
    **dict.fromkeys(("glm4v_moe", "hy_v4_vl"), HALF_MROPE),
    **{family: {"head_dim": HEAD} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("chameleon", "emu3"), IMAGE_VOCABULARY),
    **dict.fromkeys(("deepseek_v2", "dots1"), EXPERTS),
    "gemma4_unified_assistant": under("text_config", ASSISTANT),
    **{family: {"adapter_config.vision_feature_layer": [1, 0]} for family in ("molmo2", "molmo3")},
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), MROPE | {"vision_start_token_id": 200}),
    "align": {
        "vision_config.image_size": 64,
        "vision_config.width_coefficient": 1.0,
        "vision_config.depth_coefficient": 1.0,
    },
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 512, "text_config.vocab_size": 768},
    "audio-spectrogram-transformer": {"max_length": 32},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 4},
    "blt": {"use_cache": False},
    "cohere_asr_v2": under("alignment_head_config", {"word_timestamp_layer": 0, "word_boundary_layer": 1}),
    "cohere_compass": under("text_config", COMPASS),
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": under("text_config", {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2}),
    "diffusion_gemma": under("text_config", {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH}),
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 2 + ["full_attention", "mlp"]},
    "dots3_note": {"audio_config.adapter_input_size": WIDTH},
    "ernie4_5_vl_moe": {"text_config.rope_parameters.mrope_section": [6, 6, 4]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_head": HEAD},
    "fun_asr_nano": {
        "text_config.hidden_size": 128,
        "adaptor_config.hidden_size": 128,
        "adaptor_config.intermediate_size": 32,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": MIXED},
    "hrm_text": {"num_hidden_layers": 16},
    "hunyuan_vl": {"text_config.head_dim": HEAD, "text_config.rope_parameters.mrope_section": [4, 4, 4, 4]},
    "instructblip": {"image_token_index": 4},
    "instructblipvideo": {"video_token_index": 4},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 192, "channel_shrink_ratio": 2},
    "mamba2": {"num_heads": 4},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    **{family: {"decoder.num_codebooks": 1} for family in ("musicgen", "musicgen_melody")},
    "nemotron": {"num_key_value_heads": 1},
    "qwen3_omni_moe": {"enable_audio_output": False, "thinker_config.vision_start_token_id": 200},
    "qwen4_exp": under("text_config", INDEXER),
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p7": {"text_config.sliding_window": 8},
    "tipsv2": under("vision_config", {"out_features": ["stage2"], "out_indices": [2]}),
    "whisper": {"max_source_positions": 32},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"n_mamba_heads": 4},
}


class Unbuildable(Exception):
    """transformers cannot build this family with the packages that are installed."""


def limited(key, value):
    """A number, or each number of a list, cut to the limit for its key."""
    if isinstance(value, list | tuple):
        return [limited(key, item) for item in value]
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, key)), None)
    return min(value, limit) if limit and type(value) is int else value


def cut_layers(config):
    """Keeps two or more layers, one of each kind that the per-layer lists name, and renumbers the lists of layers."""
    depths = {key: n for key, n in config.items() if DEPTHS.fullmatch(str(key)) and type(n) is int}
    depths.pop("num_feat_extract_layers", None)  # Its convolutions set how many samples make a frame.
    lists = {key: items for key, items in config.items() if isinstance(items, list | tuple) and items}
    main = next((key for key in ("num_hidden_layers", "num_layers", "depth", "n_layer") if key in depths), None)
    config.update({key: min(n, 2) for key, n in depths.items()})
    depth = depths.get(main) or len(lists.get("layers_block_type", ()))
    if depth <= 2:
        return
    numbers = {key for key, items in lists.items() if LAYER_NUMBERS.fullmatch(key) and type(items[0]) is int}
    numbers -= {"no_rope_layers", "kv_source_layers"}
    per_layer = {key for key, items in lists.items() if len(items) == depth and key not in numbers}
    per_layer = {key for key in per_layer if not re.search("conv_|tdnn|mrope|sampl|token", key)}
    counting = per_layer & {"kv_source_layers"}
    columns = [lists[key] for key in per_layer - counting] + [
        [i in lists[key] for i in range(depth)] for key in numbers
    ]
    kinds = [[column[i] for column in columns] for i in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:5]
    kept = kept if len(kept) > 1 else [0, 1]
    if main:
        config[main] = len(kept)
    if exceptions := config.get("per_layer_config"):
        config["per_layer_config"] = {str(kept.index(int(i))): own for i, own in exceptions.items() if int(i) in kept}
    for key in per_layer:
        config[key] = list(range(len(kept))) if key in counting else [lists[key][i] for i in kept]
    for key in numbers:
        config[key] = [kept.index(i) if i in kept else i for i in lists[key] if i in kept or i < 0]


def small_id(token, ids):
    """A special token's id inside the small vocabulary. `ids` has those already moved, to keep them distinct."""
    if isinstance(token, list | tuple):
        return [small_id(item, ids) for item in token[:4]]
    return ids.setdefault(token, VOCABULARY - 1 - len(ids)) if type(token) is int and token >= 128 else token


def shrink(default, ids):
    """A tiny version of a config, both as dictionaries."""
    config = dict(default)
    cut_layers(config)
    for key, value in config.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            config[key] = shrink(value, ids)
        elif TOKEN_IDS.fullmatch(str(key)):
            config[key] = small_id(value, ids)
        elif key == "mrope_section" and value:
            config[key] = [4, 6, 6]
        elif key == "vocab_size" and value is None:
            config[key] = VOCABULARY
        else:
            config[key] = limited(str(key), value)
    if config.get("is_encoder_decoder") and config.get("decoder_start_token_id") is None:
        config["decoder_start_token_id"] = 0
    if "kv_lora_rank" in config:  # Latent attention rotates a part of each head, and shares no heads.
        if config.get("head_dim") and default["head_dim"] == default.get("qk_rope_head_dim"):
            config["head_dim"] = config["qk_rope_head_dim"]
    elif "num_attention_heads" in config and default.get("num_key_value_heads"):
        config["num_key_value_heads"] = HEADS if default["num_key_value_heads"] == default["num_attention_heads"] else 1
    for key in ("mamba_n_heads", "mamba_num_heads"):  # Mamba's heads span twice the width.
        if key in config:
            config[key] = 2 * HEADS
    return config


def tiny_config(family):
    config_class = transformers.CONFIG_MAPPING[family]
    try:
        default = config_class()
    except StrictDataclassClassValidationError as error:
        raise Unbuildable(f"transformers rejects its own default config of {family}.") from error
    config = shrink(default.to_dict(), {})
    for path, value in OVERRIDES.get(family, {}).items():
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        section[key] = copy.deepcopy(value)
    return config_class.from_dict(config)


def build(family):
    """A seeded float32 model of a family of `CLASSES`, in eval mode. Raises `Unbuildable` if there can be none."""
    try:
        model_class = getattr(transformers, CLASSES[family])
        config = tiny_config(family)
        if model_class.config_class is type(getattr(config, "text_config", None)):  # The class is the text model.
            config = config.text_config
        with torch.device("meta"):
            size = sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters())
    except ImportError as error:
        raise Unbuildable(" ".join(str(error).split())[:200]) from error
    if size > MOST_PARAMETERS:
        raise Unbuildable(f"{family} still has {size:,} parameters. Give it an entry in OVERRIDES.")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return model_class(config).float().eval()


def setting(config, *keys, default=None):
    """The first value of one of the keys in a config dictionary, or else in its sub-configs."""
    values = [config.get(key) for key in keys]
    values += [setting(section, *keys) for section in config.values() if isinstance(section, dict)]
    return next((value for value in values if value), default)


def candidates(model):
    """Inputs that the model's signature suggests, the plainest first. Signatures do not say which are required."""
    generator = torch.Generator().manual_seed(0)
    config, accepted = model.config.to_dict(), inspect.signature(model.forward).parameters

    def noise(*shape):
        return torch.randn(BATCH, *shape, generator=generator)

    def tokens(*shape):
        top = min(100, setting(config, "vocab_size", default=100))
        return torch.randint(min(5, top // 2), top, (BATCH, *shape), generator=generator)

    def ones(*shape):
        return torch.ones(BATCH, *shape, dtype=torch.long)

    text = {"input_ids": tokens(TOKENS), "attention_mask": ones(TOKENS)}
    if "classification" in type(model).__name__.lower() and type(end := config.get("eos_token_id")) is int:
        text["input_ids"][:, -1] = end
    mels = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    mels, frames = mels or 80, 2 * min(setting(config, "max_source_positions", default=32), 32)
    sounds = [{"input_values": noise(5120)}, {"input_values": noise(1, 5120)}]
    sounds += [{"input_features": noise(mels, frames)}, {"input_features": noise(frames, mels)}]
    side = setting(config, "image_size", default=32)
    side = side if isinstance(side, int) else side[0]
    pictures = [text | {"pixel_values": noise(3, side, side)}, {"pixel_values": noise(3, side, side)}]
    decoder = {"decoder_input_ids": tokens(TOKENS)} if "decoder_input_ids" in accepted else {}

    def prompt(token, count):  # Text that starts with placeholders for an image.
        ids = torch.cat([ones(count) * token, text["input_ids"]], dim=1)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    match model.config.model_type:
        case "blip-2":
            yield pictures[0] | prompt(config["image_token_index"], config["num_query_tokens"])
        case "instructblip":
            queries = prompt(config["image_token_index"], config["num_query_tokens"])
            yield pictures[0] | queries | {"qformer_input_ids": tokens(TOKENS)}
        case "instructblipvideo":
            queries = prompt(config["video_token_index"], config["num_query_tokens"])
            yield queries | {"pixel_values": noise(1, 3, side, side), "qformer_input_ids": tokens(TOKENS)}
        case "idefics":
            yield text | {"pixel_values": noise(1, 3, side, side), "image_attention_mask": ones(TOKENS, 1)}
        case "kosmos-2":
            queries = prompt(4, config["latent_query_num"])
            yield pictures[0] | queries | {"image_embeds_position_mask": (queries["input_ids"] == 4).long()}
        case "pix2struct":
            patches = torch.cat([tokens(TOKENS, 2), noise(TOKENS, setting(config, "patch_embed_hidden_size"))], dim=2)
            yield decoder | {"flattened_patches": patches, "attention_mask": ones(TOKENS)}
        case "udop":
            yield text | decoder | {"bbox": tokens(TOKENS, 4).sort().values / 100}
        case "siglip2":
            shapes = {"pixel_attention_mask": ones(16), "spatial_shapes": 4 * ones(2)}
            yield text | shapes | {"pixel_values": noise(16, 3 * setting(config, "patch_size") ** 2)}
        case "pi0" | "pi05":
            robot = {"state": noise(config["max_state_dim"])} if "state" in accepted else {}
            robot |= {
                "actions": noise(config["chunk_size"], config["max_action_dim"]),
                "pixel_attention_mask": ones(1) > 0,
            }
            queries = prompt(setting(config, "image_token_index"), (side // setting(config, "patch_size")) ** 2)
            yield queries | robot | {"pixel_values": noise(1, 3, side, side)}
        case "videoprism":
            yield text | {"pixel_values_videos": noise(setting(config, "num_frames"), 3, side, side)}
        case "dia":
            yield text | {"decoder_input_ids": tokens(TOKENS, setting(config, "num_channels"))}
        case "kyutai_speech_to_text":
            yield text | {"input_ids": tokens(TOKENS, 1 + config["num_codebooks"])}
        case "voxtral_realtime":
            yield text | {"input_features": noise(mels, 8 * TOKENS)}
        case "granite_speech5_ctc":
            yield {"input_features": noise(frames, 4 * mels)}
        case "audio-spectrogram-transformer":
            yield {"input_values": noise(config["max_length"], mels)}
    for candidate in (text, *sounds, *pictures):
        if candidate.keys() - {"attention_mask"} <= accepted.keys():
            yield {key: value for key, value in (candidate | decoder).items() if key in accepted}


def inputs(model):
    """Seeded keyword arguments for `model(**inputs)`, each with the batch on its first axis."""
    errors = []
    for candidate in candidates(model):
        try:
            with torch.no_grad():
                model(**candidate)
        except Exception as error:
            errors.append(error)
        else:
            return candidate
    raise ValueError(f"No inputs are known for {type(model).__name__}: {errors}") from (errors or [None])[0]
