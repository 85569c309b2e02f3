"""The families that ptq can state in llama.cpp's terms: each one's settings, and what llama.cpp would get wrong."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import CONFIG, Checkpoint
from ptq_cli.models.modules import sentence_modules
from ptq_cli.models.usage import architecture_of
from ptq_cli.targets.gguf.architectures import GELU, SCALED, Architecture, Model, yarn_gain

# A factor that keeps a pair of channels from turning.
_NEVER = 1e30


def model_of(checkpoint: Checkpoint) -> Model:
    """Raises InputError for a family that is not listed."""
    config = checkpoint.config or {}
    kind, name = str(config.get("model_type")), architecture_of(checkpoint.config)
    if name and sentence_modules(checkpoint.folder):  # which saves the model without its head
        name = re.sub("(Text)?Model$", "ForCausalLM", name)
    found = ARCHITECTURES.get((kind, name))
    if (kind, name) in _AROUND_A_FAMILY and isinstance(text := config.get("text_config"), dict):
        inner = text.get("model_type", _AROUND_A_FAMILY[kind, name])
        found = next((each for (own, _), each in ARCHITECTURES.items() if own == inner), None)
    if found is None:
        what = f"{name} (model type {kind})" if checkpoint.config else f"a model with no {CONFIG}"
        raise InputError(
            f"ptq has no GGUF form of its own for {what}. "
            "Convert the model to a float GGUF with llama.cpp, and give that as --gguf-template."
        )
    return Model(checkpoint, found)


def _gpt_neox(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    writer.add_parallel_residual(model.settings["use_parallel_residual"])
    writer.add_layer_norm_eps(model.settings["layer_norm_eps"])
    if model.settings.stated.get("attention_bias") is False:
        yield "attention without biases"


def _gemma(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings, is_third = model.settings, model.architecture.arch == MODEL_ARCH.GEMMA3
    period, blocks_of_27b = (6, 62) if is_third else (2, 46)
    divisor = settings["hidden_size"] // model.heads if model.blocks == blocks_of_27b else model.head_size
    if settings["query_pre_attn_scalar"] != divisor:
        yield f"a query_pre_attn_scalar other than {divisor}"
    is_full = [each == "full_attention" for each in settings["layer_types"]]
    if is_full != _every(period, model.blocks) or not any(is_full):
        yield f"any pattern but full attention in one layer of {period}"
    if settings.stated.get("use_bidirectional_attention"):
        yield "bidirectional attention"
    writer.add_sliding_window(settings["sliding_window"])
    if final := settings["final_logit_softcapping"]:
        writer.add_final_logit_softcapping(final)
    if is_third:
        local = settings.rope["sliding_attention"]
        writer.add_rope_freq_base_swa(local["rope_theta"])
        if local["rope_type"] != "default" or settings["attn_logit_softcapping"]:
            yield "scaled rope in the sliding layers, or capped attention"
    elif None in (settings.stated.get(f"{each}_logit_softcapping", True) for each in ("attn", "final")):
        yield "logits or attention without a cap"
    else:
        writer.add_attn_logit_softcapping(settings["attn_logit_softcapping"])


def _smollm3(model: Model, _: gguf.GGUFWriter) -> Iterator[str]:
    if [not has_rope for has_rope in model.settings["no_rope_layers"][: model.blocks]] != _every(4, model.blocks):
        yield "any pattern but no rope in every fourth layer"


def _granite(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    writer.add_attention_scale(model.settings["attention_multiplier"])
    writer.add_embedding_scale(model.settings["embedding_multiplier"])
    writer.add_residual_scale(model.settings["residual_multiplier"])
    writer.add_logit_scale(model.settings["logits_scaling"])
    if model.architecture.arch == MODEL_ARCH.GRANITE_MOE:
        yield from _experts(model, writer)


def _experts(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings = model.settings
    stated = filter(None, map(settings.stated.get, ("num_experts", "n_routed_experts")))
    writer.add_expert_count(next(stated, None) or settings["num_local_experts"])
    writer.add_expert_used_count(settings.stated.get("top_k_experts") or settings["num_experts_per_tok"])
    if model.architecture.arch not in (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE_MOE):
        writer.add_expert_feed_forward_length(settings["moe_intermediate_size"] or settings["intermediate_size"])
    if model.architecture.arch in (MODEL_ARCH.QWEN3MOE, MODEL_ARCH.QWEN3VLMOE):
        if model.architecture.arch == MODEL_ARCH.QWEN3MOE and not settings["norm_topk_prob"]:
            yield "router weights that are not normalized"
        if settings.stated.get("mlp_only_layers") or settings["decoder_sparse_step"] != 1:
            yield "layers without experts"


def _rope_sections(model: Model, writer: gguf.GGUFWriter, default: list[int]) -> Iterator[str]:
    """M-RoPE: how many pairs of channels follow a picture's time, height and width."""
    writer.add_rope_dimension_sections([*model.rope.get("mrope_section", default), 0][:4])
    if model.rope.get("mrope_interleaved") is False:
        yield "M-RoPE that is not interleaved"


def _qwen3_vl(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    yield from _rope_sections(model, writer, [24, 20, 20])
    writer.add_num_deepstack_layers(len(model.settings.vision.deepstack_visual_indexes))
    yield from _experts(model, writer) if model.architecture.arch == MODEL_ARCH.QWEN3VLMOE else ()


def _qwen3_5(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings = model.settings
    is_full = [each == "full_attention" for each in settings["layer_types"]]
    if not any(is_full) or is_full != _every(period := is_full.index(True) + 1, model.blocks):
        yield "layer_types in which full attention does not recur evenly"
    if (size := settings["linear_key_head_dim"]) != settings["linear_value_head_dim"]:
        yield "a linear_value_head_dim other than linear_key_head_dim"
    yield from _rope_sections(model, writer, [11, 11, 10])
    writer.add_full_attention_interval(period)
    writer.add_ssm_conv_kernel(settings["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(size)
    writer.add_ssm_group_count(settings["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(settings["linear_num_value_heads"])
    writer.add_ssm_inner_size(size * settings["linear_num_value_heads"])
    if model.architecture.arch == MODEL_ARCH.QWEN35MOE:
        writer.add_expert_shared_feed_forward_length(settings["shared_expert_intermediate_size"])
        yield from _experts(model, writer)


def _gemma4(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings, is_sliding = model.settings, [each == "sliding_attention" for each in model.settings["layer_types"]]

    def rows(block: int, layer: str) -> int:
        """Versions of the config state these in different ways."""
        return model.shapes.get(f"model.layers.{block}.{layer}.weight", (0,))[0]

    if settings["use_bidirectional_attention"] == "all":
        yield "use_bidirectional_attention for all tokens"
    if (local := settings.rope["sliding_attention"])["rope_type"] != "default" or model.rope.get("factor", 1) != 1:
        yield "scaled rope"
    firsts = {kind: is_sliding.index(kind) if kind in is_sliding else 0 for kind in (False, True)}
    sizes = {kind: rows(block, "self_attn.q_norm") for kind, block in firsts.items()}
    if any(rows(block, "self_attn.q_norm") != sizes[kind] or not sizes[kind] for block, kind in enumerate(is_sliding)):
        yield "heads of several sizes in one kind of layer"
    writer.add_head_count_kv([rows(firsts[kind], "self_attn.k_proj") // sizes[kind] for kind in is_sliding])
    writer.add_feed_forward_length([rows(block, "mlp.up_proj") for block in range(model.blocks)])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(sizes[False])
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(sizes[True])
    writer.add_rope_freq_base_swa(local["rope_theta"])
    turning = int(sizes[False] * model.rope.get("partial_rotary_factor", 1) // 2)
    model.constants["rope_freqs.weight"] = np.where(np.arange(sizes[False] // 2) < turning, 1, _NEVER).astype("f4")
    writer.add_sliding_window(settings["sliding_window"])
    writer.add_sliding_window_pattern(is_sliding)
    writer.add_shared_kv_layers(settings["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(settings["hidden_size_per_layer_input"] or 0)
    writer.add_final_logit_softcapping(settings["final_logit_softcapping"] or 0)
    yield from _experts(model, writer) if settings["enable_moe_block"] else ()


def _mistral3(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    if beta := model.rope.get("llama_4_scaling_beta"):
        writer.add_attn_temperature_scale(beta)
        writer.add_rope_scaling_orig_ctx_len(model.rope["original_max_position_embeddings"])
    yield from ()


def _gpt_oss(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    settings = model.settings
    if [each == "full_attention" for each in settings["layer_types"]] != _every(2, model.blocks):
        yield "any layer_types but full attention in every second layer"
    for key, fixed in {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}.items():
        if settings.stated.get(key, fixed) != fixed:
            yield f"a {key} other than {fixed}"
    if model.rope.get("truncate") is False:
        model.notes.append("llama.cpp rounds the ends of YaRN's ramp, which moves a few slow frequencies a little.")
    writer.add_sliding_window(settings["sliding_window"])
    yield from _experts(model, writer)


def _deepseek(model: Model, writer: gguf.GGUFWriter) -> Iterator[str]:
    """Latent attention, which llama.cpp runs on the compressed keys and values."""
    settings, rope = model.settings, model.rope
    turning, rank = settings["qk_rope_head_dim"], settings["kv_lora_rank"]
    is_dense = [f"model.layers.{block}.mlp.up_proj.weight" in model.shapes for block in range(model.blocks)]
    if is_dense != sorted(is_dense, reverse=True):
        yield "dense layers after those with experts"
    for key, fixed in {"rope_interleave": True, "scoring_func": "sigmoid"}.items():
        if settings.stated.get(key, fixed) != fixed:
            yield f"{key} {settings.stated[key]}"
    writer.add_leading_dense_block_count(sum(is_dense))
    writer.add_q_lora_rank(model.shapes.get("model.layers.0.self_attn.q_a_proj.weight", (0,))[0])
    writer.add_kv_lora_rank(rank)
    writer.add_head_count_kv(1)
    writer.add_key_length(rank + turning)
    writer.add_value_length(rank)
    writer.add_key_length_mla(settings["qk_nope_head_dim"] + turning)
    writer.add_value_length_mla(settings["v_head_dim"])
    writer.add_rope_dimension_count(turning)
    writer.add_expert_shared_count(settings["n_shared_experts"])
    writer.add_expert_weights_scale(settings["routed_scaling_factor"])
    writer.add_expert_weights_norm(bool(settings["norm_topk_prob"]))
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_group_count(settings["n_group"] or 1)
    writer.add_expert_group_used_count(settings["topk_group"] or 1)
    if rope["rope_type"] == "yarn":
        overall = rope.get("mscale_all_dim") or 0
        if not math.isclose(yarn_gain(rope) * (1 + 0.1 * math.log(rope["factor"])), 1) or overall != 1:
            yield "YaRN with an mscale or an mscale_all_dim other than 1"
        writer.add_rope_scaling_attn_factors(1)
        writer.add_rope_scaling_yarn_log_mul(0.1 * overall)
    if model.architecture.arch == MODEL_ARCH.GLM_DSA:
        writer.add_indexer_head_count(settings["index_n_heads"])
        writer.add_indexer_key_length(settings["index_head_dim"])
        writer.add_indexer_top_k(settings["index_topk"])
    yield from _experts(model, writer)


def _every(period: int, blocks: int) -> list[bool]:
    return [(block + 1) % period == 0 for block in range(blocks)]


_QKV = ("attn_q", "attn_k", "attn_v")
_LLAMA = Architecture(
    MODEL_ARCH.LLAMA,
    pairs_rope_rows=True,
    ropes=("default", "linear", "llama3", "yarn"),
    biased=(*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
)
_GRANITE = replace(_LLAMA, arch=MODEL_ARCH.GRANITE, own_settings=_granite, ropes=SCALED)
_GEMMA2 = Architecture(
    MODEL_ARCH.GEMMA2,
    _gemma,
    ropes=("default",),
    activations=GELU,
    activation_key="hidden_activation",
    norm_offset=1.0,
    has_window=True,
)
_GEMMA3 = replace(_GEMMA2, arch=MODEL_ARCH.GEMMA3, ropes=("default", "linear"))
_PARTIAL: dict[str, Any] = {"free_in_rope": ("partial_rotary_factor",), "has_any_head_size": False}
_QWEN3_5 = Architecture(
    MODEL_ARCH.QWEN35, _qwen3_5, norm_offset=1.0, free_in_rope=("partial_rotary_factor",), has_drafts=True
)
_QWEN3_5_MOE = replace(_QWEN3_5, arch=MODEL_ARCH.QWEN35MOE)
_GEMMA4 = replace(
    _GEMMA2,
    arch=MODEL_ARCH.GEMMA4,
    own_settings=_gemma4,
    ropes=("default", "proportional"),
    free_in_rope=("partial_rotary_factor",),
    norm_offset=0.0,
)
_GPT_OSS = Architecture(
    MODEL_ARCH.GPT_OSS,
    _gpt_oss,
    free_in_rope=("truncate",),
    biased=(*_QKV, "attn_output", "ffn_gate_inp"),
    has_window=True,
)
_DEEPSEEK = Architecture(MODEL_ARCH.DEEPSEEK2, _deepseek, ropes=("default", "yarn"), biased=("exp_probs_b", "k_norm"))

# By the config's model type and class.
ARCHITECTURES: dict[tuple[str, str | None], Architecture] = {
    ("llama", "LlamaForCausalLM"): _LLAMA,
    ("mistral", "MistralForCausalLM"): _LLAMA,
    ("mixtral", "MixtralForCausalLM"): replace(_LLAMA, own_settings=_experts),
    ("qwen2", "Qwen2ForCausalLM"): Architecture(MODEL_ARCH.QWEN2, biased=_QKV, has_any_head_size=False),
    ("qwen3", "Qwen3ForCausalLM"): Architecture(MODEL_ARCH.QWEN3),
    ("qwen3_moe", "Qwen3MoeForCausalLM"): Architecture(MODEL_ARCH.QWEN3MOE, _experts),
    ("gemma2", "Gemma2ForCausalLM"): _GEMMA2,
    ("gemma3_text", "Gemma3ForCausalLM"): _GEMMA3,
    ("gemma3", "Gemma3ForConditionalGeneration"): _GEMMA3,
    ("phi3", "Phi3ForCausalLM"): Architecture(MODEL_ARCH.PHI3, ropes=("default", "longrope"), **_PARTIAL),
    ("gpt_neox", "GPTNeoXForCausalLM"): Architecture(
        MODEL_ARCH.GPTNEOX,
        _gpt_neox,
        activations=GELU,
        biased=("attn_qkv", "attn_output", "ffn_up", "ffn_down", "attn_norm", "ffn_norm", "output_norm"),
        **_PARTIAL,
    ),
    ("granite", "GraniteForCausalLM"): _GRANITE,
    ("granitemoe", "GraniteMoeForCausalLM"): replace(_GRANITE, arch=MODEL_ARCH.GRANITE_MOE),
    ("smollm3", "SmolLM3ForCausalLM"): Architecture(MODEL_ARCH.SMOLLM3, _smollm3, pairs_rope_rows=True),
    ("olmo2", "Olmo2ForCausalLM"): Architecture(MODEL_ARCH.OLMO2, has_any_head_size=False),
    ("qwen3_5_text", "Qwen3_5ForCausalLM"): _QWEN3_5,
    ("qwen3_5", "Qwen3_5ForConditionalGeneration"): _QWEN3_5,
    ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"): _QWEN3_5_MOE,
    ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"): _QWEN3_5_MOE,
    ("qwen3_vl", "Qwen3VLForConditionalGeneration"): Architecture(MODEL_ARCH.QWEN3VL, _qwen3_vl),
    ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"): Architecture(MODEL_ARCH.QWEN3VLMOE, _qwen3_vl),
    ("gemma4_text", "Gemma4ForCausalLM"): _GEMMA4,
    ("gemma4", "Gemma4ForConditionalGeneration"): _GEMMA4,
    ("ministral3", "Ministral3ForCausalLM"): Architecture(MODEL_ARCH.MISTRAL3, _mistral3, pairs_rope_rows=True),
    ("gpt_oss", "GptOssForCausalLM"): _GPT_OSS,
    ("deepseek_v3", "DeepseekV3ForCausalLM"): _DEEPSEEK,
    ("glm4_moe_lite", "Glm4MoeLiteForCausalLM"): _DEEPSEEK,
    ("glm_moe_dsa", "GlmMoeDsaForCausalLM"): replace(_DEEPSEEK, arch=MODEL_ARCH.GLM_DSA, has_drafts=True),
}
# Models that see, whose language model is of any listed family, with the model type of its default.
_AROUND_A_FAMILY: dict[tuple[str, str | None], str] = {
    ("mistral3", "Mistral3ForConditionalGeneration"): "mistral",
    ("idefics3", "Idefics3ForConditionalGeneration"): "llama",
    ("smolvlm", "SmolVLMForConditionalGeneration"): "llama",
}
