"""Tiny models with the settings that set their published relatives apart."""

TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 520, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def yarn(**keys):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
    return {"rope_parameters": rope | keys, "max_position_embeddings": 128}


def m_rope(*sections, **keys):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_parameters": rope | keys}


QWEN3_5 = TEXT | m_rope(2, 1, 1, partial_rotary_factor=0.25) | {"layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA4 = TEXT | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"sliding_window": 16, "global_head_dim": 64, "final_logit_softcapping": 4.0, "initializer_range": 0.05}
GEMMA4_EDGE = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EDGE |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 520}
GEMMA4_MOE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
LATENT = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5, "kv_lora_rank": 64}
LATENT |= {"num_key_value_heads": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "q_lora_rank": 64}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 32, "first_k_dense_replace": 1}

LANGUAGE_MODELS = {
    "Qwen3.5": ("qwen3_5_text", QWEN3_5),
    "Qwen3.5 MoE": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "Gemma 4 E2B": ("gemma4_text", GEMMA4_EDGE),
    "Gemma 4 MoE": ("gemma4_text", GEMMA4_MOE),
    "Ministral 3": ("ministral3", yarn(llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0)),
    "gpt-oss": ("gpt_oss", {"sliding_window": 16, "head_dim": 64}),
    "DeepSeek-V3": ("deepseek_v3", LATENT | yarn(mscale=1.0, mscale_all_dim=1.0)),
    "GLM-5": ("glm_moe_dsa", LATENT | {"index_n_heads": 2, "index_head_dim": 64}),
    "GLM-4.7-Flash": ("glm4_moe_lite", LATENT),
}

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "patch_size": 8, "out_hidden_size": 128}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_QWEN_TOKENS = {"image_token_id": 510, "video_token_id": 511, "vision_start_token_id": 512, "vision_end_token_id": 513}
_GEMMA3 = TEXT | {"query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6}
_GEMMA4_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_GEMMA4_TOWER |= {"patch_size": 8, "position_embedding_size": 32}
_QWEN3_VL = TEXT | m_rope(6, 5, 5) | {"num_hidden_layers": 3}
_STACKED = {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}} | _QWEN_TOKENS

MODELS_THAT_SEE = {
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": _QWEN_TOWER} | _QWEN_TOKENS,
    "qwen3_vl": {"text_config": _QWEN3_VL} | _STACKED,
    "qwen3_vl_moe": {"text_config": _QWEN3_VL | EXPERTS} | _STACKED,
    "idefics3": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": _VIT, "pad_token_id": 0},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": _VIT | {"head_dim": 32}},
    "gemma3": {"text_config": _GEMMA3, "vision_config": _VIT, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": GEMMA4_EDGE, "vision_config": _GEMMA4_TOWER | {"standardize": True}},
}
