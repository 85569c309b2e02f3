"""MLX exports, as mlx-lm loads and runs them."""

import json

import mlx.core as mx
import mlx_lm
import mlx_sweep
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import SMOL, TOKENS, edit_json, logits, randn, read_json, relative_error, save

import ptq_cli
from ptq_cli import InputError

EVERY_WIDTH = [
    {"match": "*.q_proj", "scheme": "w2a16", "asymmetric": True},
    {"match": "*.k_proj", "scheme": "w3a16", "group_size": 32},
    {"match": "*.v_proj", "scheme": "w5a16"},
    {"match": "*.o_proj", "scheme": "w6a16", "group_size": 64},
    {"match": "*.gate_proj", "scheme": "w7a16"},
    {"match": "*.up_proj", "scheme": "w8a16", "granularity": "channel"},
]


def in_mlx(ptq, release, *flags):
    done = ptq("export", release, "--to", "mlx", "-o", "mlx", *flags)
    assert done.code == 0, done.err
    return mlx_lm.load("mlx")


@pytest.mark.parametrize(
    ("family", "keys", "embeddings", "error"),
    [
        ("llama", {"rules": EVERY_WIDTH, "ignore": ["*.0.mlp.down_proj"]}, "float", 1e-4),
        ("qwen3", {"quantize_head": True}, "int8", 0.03),
        ("mixtral", {"rules": [{"match": "*_proj", "scheme": "w8a16"}]}, "float", 1e-4),
        ("qwen3_moe", {}, "float", 1e-4),
        ("gemma", {}, "int4", 0.3),
    ],
)
def test_mlx_gives_the_releases_logits(ptq, tiny, quantized, family, keys, embeddings, error):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "initializer_range": 0.05}
    release = quantized(tiny(family, **rope), scheme="w4a16", target="mlx", **keys)
    model, _ = in_mlx(ptq, release, "--embeddings", embeddings)
    assert (type(model.model.embed_tokens).__name__ == "QuantizedEmbedding") == (embeddings != "float")
    assert type(model.layers[1].self_attn.q_proj).__name__ == "QuantizedLinear"
    found = torch.tensor(np.array(model(mx.array(TOKENS.numpy()))))
    assert relative_error(found, logits(ptq_cli.load(release))) < error


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("llama", {"scheme": "w8a8"}, "does not quantize activations"),
        ("llama", {"scheme": "w4a16", "group_size": 16}, "its groups have 32"),
        ("llama", {"scheme": "nvfp4a16"}, "it has no nvfp4a16"),
        ("bert", {}, "only causal language models"),
        ("gpt2", {}, "has no gpt2 that is known"),
        ("gpt_oss", {}, "has no gpt_oss that is known"),
        ("gemma2", {}, "does not follow sliding_window = 4096"),
    ],
)
def test_what_mlx_cannot_hold_is_refused_while_planning(tiny, planned, family, keys, cause):
    with pytest.raises(InputError, match=cause):
        planned(tiny(family), target="mlx", **keys)


@pytest.mark.parametrize(
    ("family", "rope"), [("gemma3_text", "linear"), ("gpt_neox", None), ("qwen3_next", None), ("deepseek_v3", "yarn")]
)
def test_a_sample_of_the_sweep(family, rope):
    config = mlx_sweep.base_config(family)
    config = dict(mlx_sweep.rope_configs(config))[rope] if rope else config
    assert mlx_sweep.outcome(mlx_sweep.built(config)) == mlx_sweep.SAME


def test_each_setting_of_a_family_is_followed_or_refused():
    found = dict(mlx_sweep.outcomes("qwen3", ropes=["yarn with attention_factor"]))
    assert not any(each.startswith("FAILED") for each in found.values()), found
    assert {found[name] for name in ("plain", "tie_word_embeddings", "rope_theta")} == {mlx_sweep.SAME}
    for name in ("sliding_window", "attention_bias", "hidden_act", "yarn with attention_factor"):
        assert found[name].startswith("Refused")


def test_a_config_of_transformers_4_gets_its_defaults_and_stale_tensors_stay_behind(tmp_path):
    mlx_sweep.built(mlx_sweep.base_config("qwen2")).save_pretrained(tmp_path)
    config = read_json(tmp_path / "config.json") | {
        "rope_theta": 50.0,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    }
    left_out = ("rope_parameters", "tie_word_embeddings", "layer_types")
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in left_out}))
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": randn(16), "model.layers.2.norm.weight": randn(64)}
    save(tmp_path / "model.safetensors", load_file(tmp_path / "model.safetensors") | stale)
    assert mlx_sweep.outcome(tmp_path) == mlx_sweep.SAME


def test_a_head_that_differs_from_the_embeddings_is_not_tied_to_them(tmp_path):
    mlx_sweep.built(mlx_sweep.base_config("llama")).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert mlx_sweep.outcome(tmp_path) == mlx_sweep.SAME


@pytest.mark.hub
def test_smollm_generates(ptq, quantized):
    model, tokenizer = in_mlx(ptq, quantized(SMOL, scheme="w4a16"))
    assert "Paris" in mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=2)
