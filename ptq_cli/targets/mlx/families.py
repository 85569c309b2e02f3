"""The families that mlx-lm 0.32 runs as transformers does, and how far. `python tests/mlx_sweep.py` checks each row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    ropes: str = ""
    """The kinds of rope scaling that mlx-lm applies."""
    fixed: Config = field(default_factory=dict)
    """The settings that it does not follow, each with the value that it assumes, or a tuple of them.

    None stands for the usual, such as a `head_dim` of the width over the heads: see `settings` in config.py.
    """
    keys: Callable[[Config], Config] = lambda _: {}
    """From transformers' config, the keys that only mlx-lm has."""
    period: str = ""
    """Its key for n, if it takes every nth layer to have full attention, whatever `layer_types` says."""
    renames: dict[str, str] = field(default_factory=dict)
    """Parts of the names of stacked experts, and what it has in their place."""
    converts: dict[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """By a regex for their names, what it does to small tensors only while the experts lie apart."""


def _constant(**keys: Any) -> Callable[[Config], Config]:
    return lambda _: keys


def _dense_first(config: Config) -> Config:
    return {"moe_layer_freq": 1, "first_k_dense_replace": config["mlp_layer_types"].count("dense")}


def _exaone4(config: Config) -> Config:
    pattern = "".join("G" if kind == "full_attention" else "L" for kind in config["layer_types"])
    return {"sliding_window_pattern": pattern if config["sliding_window"] else None}


def _exaone_moe(config: Config) -> Config:
    return {"is_moe_layer": [kind == "sparse" for kind in config["mlp_layer_types"]]}


def _gpt_neox(config: Config) -> Config:
    return {"rotary_emb_base": config["rope_theta"], "rotary_pct": config.get("partial_rotary_factor", 1.0)}


def _granite_hybrid(config: Config) -> Config:
    kinds = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
    return {"layer_types": kinds, "position_embedding_type": config["position_embedding_type"] or "nope"}


def _lfm2(config: Config) -> Config:
    attending = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    return {
        "block_dim": config["hidden_size"],
        "block_ff_dim": config["intermediate_size"],
        "full_attn_idxs": attending,
    }


def _mamba2(config: Config) -> Config:
    return {"intermediate_size": config["expand"] * config["hidden_size"]}


def _minimax(config: Config) -> Config:
    rotated = int(config["head_dim"] * config.get("partial_rotary_factor", 1))
    return {"shared_intermediate_size": 0, "rotary_dim": rotated}


def _deepseek_v2(config: Config) -> Config:
    return {"rope_scaling": config["rope_scaling"] or {"factor": 1.0}}


_ANY_ROPE = "linear dynamic llama3 yarn longrope"
_SILU: Config = {"hidden_act": ("silu", "swish")}
_GELU = ("gelu", "gelu_new", "gelu_pytorch_tanh")
_TIED: Config = {"tie_word_embeddings": True}
_UNTIED: Config = {"tie_word_embeddings": False}
_NO_BIAS: Config = {"attention_bias": False}
_NO_WINDOW: Config = {"sliding_window": None}
_GEMMA: Config = {"attention_bias": False, "use_bidirectional_attention": (None, False)}

FAMILIES = {
    "afmoe": Family(_ANY_ROPE, _SILU | _NO_BIAS | {"route_norm": True}, renames={"switch_mlp": "experts"}),
    "apertus": Family(
        _ANY_ROPE,
        _NO_BIAS | {"head_dim": None, "hidden_act": "xielu"},
        keys=_constant(mlp_bias=False, post_norm=False, qk_norm=True),
    ),
    "cohere": Family("", _SILU | _TIED | {"head_dim": None, "layer_norm_bias": False}),
    "cohere2": Family(
        "", _SILU | _TIED | {"head_dim": None, "layer_norm_bias": False}, period="sliding_window_pattern"
    ),
    "deepseek_v2": Family("yarn", _SILU | _UNTIED | {"mlp_bias": False, "moe_layer_freq": 1}, keys=_deepseek_v2),
    "deepseek_v3": Family(
        "linear dynamic llama3 yarn", _SILU | _UNTIED | {"moe_layer_freq": 1, "rope_interleave": True}
    ),
    "dots1": Family(
        _ANY_ROPE, _SILU | _NO_BIAS | {"layer_types": None, "mlp_bias": False}, renames={"switch_mlp": "experts"}
    ),
    "ernie4_5": Family("", _SILU),
    "exaone": Family(_ANY_ROPE, _SILU | {"head_dim": None}),
    "exaone4": Family(_ANY_ROPE, _SILU, keys=_exaone4),
    "exaone_moe": Family(_ANY_ROPE, _SILU, keys=_exaone_moe),
    "falcon_mamba": Family("", _SILU | {"layer_norm_epsilon": 1e-05}),
    "gemma": Family("", _GEMMA | _TIED | {"hidden_act": _GELU}),
    "gemma2": Family("", _GEMMA | _TIED | _NO_WINDOW | {"hidden_activation": _GELU}),
    "gemma3_text": Family(
        _ANY_ROPE,
        _GEMMA | {"final_logit_softcapping": None, "hidden_activation": _GELU, "sliding rope_type": "default"},
        period="sliding_window_pattern",
    ),
    "glm4": Family("", _SILU | _UNTIED),
    "glm4_moe": Family("", _SILU | _UNTIED),
    "glm4_moe_lite": Family(
        "linear dynamic llama3 yarn",
        _SILU | _UNTIED | {"mlp_layer_types": None, "rms_norm_eps": 1e-05, "rope_interleave": True},
        keys=_dense_first,
    ),
    "gpt_bigcode": Family(
        "",
        {
            "activation_function": _GELU,
            "attention_bias": True,
            "mlp_bias": True,
            "multi_query": True,
            "scale_attn_weights": True,
        },
        keys=lambda config: {"n_inner": config["n_inner"] or 4 * config["n_embd"]},
    ),
    "gpt_neox": Family(
        "",
        _UNTIED | {"attention_bias": True, "head_dim": None, "hidden_act": _GELU, "intermediate_size": None},
        keys=_gpt_neox,
    ),
    "gptj": Family("", _UNTIED | {"activation_function": _GELU, "n_inner": None}),
    "granite": Family(_ANY_ROPE, _SILU | {"head_dim": None}),
    "granitemoe": Family(_ANY_ROPE, _SILU | {"head_dim": None}),
    "granitemoehybrid": Family(_ANY_ROPE, _SILU | {"head_dim": None}, keys=_granite_hybrid),
    "helium": Family("", _SILU | _UNTIED),
    "hunyuan_v1_dense": Family("", _SILU | {"use_qk_norm": True}),
    "internlm3": Family("linear dynamic", _SILU | {"head_dim": None}),
    "iquestcoder": Family(_ANY_ROPE, _SILU),
    "laguna": Family(_ANY_ROPE, _SILU | _NO_BIAS | {"gating": True, "qkv_bias": False}),
    "lfm2": Family("", _TIED | {"head_dim": None}, keys=_lfm2),
    "lfm2_moe": Family("", _TIED | {"head_dim": None}),
    "llama": Family(_ANY_ROPE, _SILU | {"layer_types": None}),
    "mamba": Family("", _SILU | {"layer_norm_epsilon": 1e-05, "use_bcdt_rms": False}),
    "mamba2": Family("", _SILU | {"layer_norm_epsilon": 1e-05, "n_groups": 1}, keys=_mamba2),
    "mellum": Family("dynamic llama3 yarn longrope", _SILU | _NO_BIAS | {"mlp_layer_types": None}),
    "minimax_m2": Family("", _SILU | {"use_qk_norm": True}, keys=_minimax),
    "ministral3": Family(_ANY_ROPE, _SILU | _NO_WINDOW),
    "mistral": Family(_ANY_ROPE, _SILU | _NO_BIAS | _NO_WINDOW | {"mlp_bias": False}),
    "mixtral": Family("", _SILU | _NO_WINDOW | {"head_dim": None}),
    "nemotron": Family("linear", {"hidden_act": "relu2"}),
    "nemotron_h": Family(
        "",
        _NO_BIAS
        | {
            "mamba_hidden_act": "silu",
            "mamba_proj_bias": False,
            "mlp_hidden_act": "relu2",
            "n_group": 1,
            "use_bias": False,
        },
        renames={"switch_mlp.up_proj": "switch_mlp.fc1", "switch_mlp.down_proj": "switch_mlp.fc2"},
    ),
    "olmo2": Family(_ANY_ROPE, _SILU | {"mlp_bias": False}),
    "olmo3": Family(_ANY_ROPE, _SILU | {"sliding rope_theta": None, "sliding rope_type": "default"}),
    "olmoe": Family(_ANY_ROPE, _SILU | {"clip_qkv": None, "mlp_bias": False}),
    "phi": Family("", _UNTIED | {"head_dim": None, "hidden_act": _GELU, "qk_layernorm": False}),
    "phi3": Family("longrope", _SILU | _NO_WINDOW | {"head_dim": None}),
    "qwen2": Family(_ANY_ROPE, _SILU | _NO_WINDOW | {"head_dim": None}),
    "qwen2_moe": Family(
        "",
        _SILU
        | _UNTIED
        | _NO_WINDOW
        | {
            "decoder_sparse_step": 1,
            "head_dim": None,
            "mlp_only_layers": [],
            "norm_topk_prob": False,
            "qkv_bias": True,
        },
    ),
    "qwen3": Family(_ANY_ROPE, _SILU | _NO_BIAS | _NO_WINDOW),
    "qwen3_moe": Family("", _SILU | _NO_BIAS | _NO_WINDOW),
    "qwen3_next": Family(
        _ANY_ROPE,
        _SILU,
        period="full_attention_interval",
        converts={
            r"conv1d\.weight$": lambda kernel: kernel.swapaxes(1, 2),
            r"(layer|[qk]_|model\.)norm\.weight$": lambda gain: gain + 1,
        },
    ),
    "seed_oss": Family(_ANY_ROPE, _SILU),
    "smollm3": Family(_ANY_ROPE, _SILU),
    "stablelm": Family("", _SILU | _UNTIED),
    "starcoder2": Family("", _NO_WINDOW | {"head_dim": None, "hidden_act": _GELU, "use_bias": True}),
}
