"""MLX exports, as mlx-lm loads and runs them."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from support import SMOL, TOKENS, logits, relative_error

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
        ("gemma2", {}, "int4", 0.3),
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
        ("gpt2", {}, "only plain linear layers"),
    ],
)
def test_what_mlx_cannot_hold_is_refused_while_planning(tiny, planned, family, keys, cause):
    with pytest.raises(InputError, match=cause):
        planned(tiny(family), target="mlx", **keys)


@pytest.mark.hub
def test_smollm_generates(ptq, quantized):
    model, tokenizer = in_mlx(ptq, quantized(SMOL, scheme="w4a16"))
    assert "Paris" in mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=2)
