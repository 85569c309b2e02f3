"""Exported files in the real llama.cpp, against transformers on the release that they came from."""

import json

import llama_cpp
import numpy as np
import pytest
import sentencepiece
import torch
from llama_cpp import distance, measured, needs_llama_cpp, tensors_in, token_ids
from support import SMOL, load_in_transformers
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

import ptq_cli
from ptq_cli.formats.block_types import BLOCK_TYPES
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.formats.mixes import MIXES, WIDE_MIXES, gguf_name
from ptq_cli.targets.gguf import placement

pytestmark = needs_llama_cpp

# llama.cpp rounds activations to 8 bits, which leaves a KL of about 0.001 in these models.
MOST_KL = 0.004
SCALAR_TYPES = [name for name in BLOCK_TYPES if name not in CODEBOOKS]
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **keys}}


def yarn(**keys):
    return rope("yarn", original_max_position_embeddings=64, **keys) | {"max_position_embeddings": 256}


GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA3_ROPES = {
    "full_attention": rope("linear")["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
FACTORS = {"short_factor": [1.0] * 16, "long_factor": [1.0 + n for n in range(16)]}
LONG_ROPE = rope("longrope", **FACTORS) | {"original_max_position_embeddings": 32, "max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "tie_word_embeddings": True}),
        ("llama", rope("llama3", **LLAMA3)),
        ("llama", rope("linear")),
        ("mistral", {"head_dim": 64}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", yarn()),
        ("qwen3", yarn(attn_factor=0.8)),
        ("llama", yarn(attention_factor=0.8)),
        ("olmo2", yarn(mscale=1.0, mscale_all_dim=3.0)),
        ("gpt_neox", yarn()),
        ("granite", GRANITE | yarn()),
        ("qwen3", {"head_dim": 64, "rms_norm_eps": 0.01}),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
        ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPES}),
        ("phi3", {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
        ("phi3", LONG_ROPE),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
        ("granite", GRANITE),
        ("smollm3", {"num_hidden_layers": 4}),
        ("olmo2", {"tie_word_embeddings": True}),
        ("mixtral", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("granitemoe", GRANITE | {"num_local_experts": 4}),
    ],
)
def test_each_family(talker, quantized, exported, texts, family, settings):
    folder = quantized(talker(family, **settings), scheme="w4a16", group_size=32)
    file, _ = exported(folder)
    assert token_ids(file, texts["prose"]) == AutoTokenizer.from_pretrained(folder)(texts["prose"]).input_ids
    kl, ratio = measured(file, folder, texts["prose"])
    assert kl < MOST_KL * (2 if "moe" in family or family == "mixtral" else 1)  # that rounding changes a few routes
    assert ratio == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    "keys",
    [
        {"scheme": "w4a16", "asymmetric": True},
        {"scheme": "w5a16", "group_size": 64, "ignore": ["*.o_proj"]},
        {"scheme": "w5a16", "method": "hqq"},
        {"scheme": "w8a16", "transforms": [{"kind": "hadamard"}]},
        {"scheme": "mxfp4a16"},
    ],
    ids=str,
)
def test_each_type(talker, quantized, exported, texts, keys):
    folder = quantized(talker(tie_word_embeddings=True), **keys)
    assert measured(exported(folder)[0], folder, texts["prose"])[0] < MOST_KL


@pytest.mark.parametrize("kind", SCALAR_TYPES)
def test_each_of_ggufs_types(talker, quantized, to_gguf, texts, kind):
    source = talker(hidden_size=256, num_hidden_layers=1, initializer_range=0.05)
    keys = {"scheme": kind, "rules": [{"match": "*_proj", "scheme": kind}]}
    assert measured(to_gguf(source, **keys)[0], quantized(source, **keys), texts["prose"])[0] < MOST_KL


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 32}),
        ("gpt_neox", {"num_hidden_layers": 8, "intermediate_size": 256}),
        ("mixtral", {"num_hidden_layers": 1, "num_local_experts": 8, "tie_word_embeddings": True}),
    ],
)
def test_a_mix_is_as_large_as_llama_quantizes(talker, float_gguf, tmp_path, family, settings):
    source = talker(family, hidden_size=256, **settings)
    template = float_gguf(source)
    wide = ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"]
    # llama-quantize makes Q2_K_S only with a matrix.
    for mix in [*SCALAR_TYPES, *(gguf_name(name) for name in MIXES if name[0] == "q" and name != "q2-k-s")]:
        plan = ptq_cli.quantize(source, tmp_path / "planned.gguf", ptq_cli.Recipe(scheme=mix), dry_run=True)
        theirs = llama_cpp.quantize(template, WIDE_MIXES.get(mix, mix), *wide * (mix in WIDE_MIXES))
        assert (mix, plan["summary"]["bytes"]) == (mix, theirs.stat().st_size)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_S", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_without_data_no_tensor_loses_more_than_in_llama_quantize(talker, float_gguf, to_gguf, kind):
    source = talker(hidden_size=256, num_hidden_layers=1)
    files = (template := float_gguf(source)), llama_cpp.quantize(template, kind), to_gguf(source, scheme=kind)[0]
    original, theirs, ours = map(tensors_in, files)
    alike = [name for name, (found, values) in ours.items() if found == theirs[name][0] and values.ndim == 2]
    assert len(alike) >= 5
    for name in alike:
        errors = [np.square(each[name][1] - original[name][1]).sum() for each in (ours, theirs)]
        assert errors[0] < 1.03 * errors[1], name  # the default minimizes cubes


def test_phi_3s_tokens_take_the_spaces_after_them(talker, to_gguf):
    tokenizer = Tokenizer.from_file(
        file := str((source := talker("phi3", tokenizer="older pieces")) / "tokenizer.json")
    )
    stripping = (AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<think>", "<|user|>"))
    tokenizer.add_special_tokens([*stripping, "<|endoftext|>"])
    tokenizer.save(file)
    text = "<|user|>\n and so</s>  on"
    assert token_ids(to_gguf(source)[0], text) == tokenizer.encode(text).ids


def test_verify_runs_a_file(ptq, talker, to_gguf):
    file, _ = to_gguf(talker())
    assert ptq("verify", file, "--run", "--json").json["checks"][-1]["message"] == "llama.cpp loads it and generates."
    (other := file.with_stem("other")).write_bytes(file.read_bytes().replace(b"blk.1.ffn_up", b"blk.1.ffn_in"))
    done = ptq("verify", other, "--run")
    assert done.code == 1 and "blk.1.ffn_up" in done.err


def test_the_measure_sees_rows_in_the_wrong_order(talker, quantized, exported, texts, monkeypatch):
    part = placement.Part
    monkeypatch.setattr(placement, "Part", lambda source, *_: part(source))
    folder = quantized(talker())
    assert measured(exported(folder)[0], folder, texts["prose"])[0] > 20 * MOST_KL


@pytest.mark.parametrize(
    "kind",
    [
        "gpt-2",
        "smollm",
        "llama-bpe",
        "smaug-bpe",
        "qwen2",
        "tekken",
        "removing",
        "pieces",
        "older pieces",
        "gemma pieces",
    ],
)
def test_each_tokenizer(talker, quantized, exported, texts, kind):
    folder = quantized(talker(tokenizer=kind))
    text = texts["awkward"] * 2 + texts["prose"]
    # After a special token llama.cpp always adds SentencePiece's space, as Llama 2 did.
    text += "" if kind == "pieces" else "</s>And<think>so<s>on"
    assert token_ids(exported(folder)[0], text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def with_sentencepiece_alone(source, text, config, **settings):
    (source / "tokenizer.json").unlink()
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "eos_token": "</s>"} | config
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    usual = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2}
    usual |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (source / "tokenizer.model").open("wb") as file:
        lines = iter(text.splitlines())
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **usual | settings)
    return sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {"add_prefix_space": True}, {}),
        ("llama", {"add_prefix_space": False}, {"add_dummy_prefix": False}),
        ("mistral", {"legacy": True}, {}),
        ("mistral", {}, {"add_dummy_prefix": False, "user_defined_symbols": ["[REF]"]}),
    ],
    ids=str,
)
def test_a_sentencepiece_model_alone(talker, quantized, exported, texts, family, config, settings):
    judge = with_sentencepiece_alone(source := talker(family), texts["prose"], config, **settings)
    text = texts["awkward"] + "[REF]" + texts["prose"]
    assert token_ids(exported(quantized(source))[0], text) == judge.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"model_type": "unigram", "vocab_size": 320}, "of type Unigram"), ({"remove_extra_whitespaces": True}, "spaces")],
)
def test_one_that_llama_cpp_would_split_otherwise(ptq, talker, quantized, texts, settings, words):
    with_sentencepiece_alone(source := talker("mistral"), texts["prose"], {}, **settings)
    result = ptq("export", quantized(source), "--to", "gguf", "-o", "m.gguf")
    assert (result.code, words in result.err) == (2, True)


@pytest.mark.parametrize("added", [["\u2581\u2581", "  "], ["  ", "\u2581\u2581"], ["[PAD519]"]], ids=ascii)
def test_no_two_ids_get_one_text(talker, quantized, exported, added):
    tokenizer = Tokenizer.from_file(file := str((source := talker(tokenizer="pieces")) / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.save(file)
    ids = token_ids(exported(quantized(source))[0], "a  b[PAD519]")
    assert [tokenizer.token_to_id(text) in ids for text in added] == ["\u2581" not in text for text in added]


def test_a_name_that_llama_cpp_takes_for_another_model(tmp_path, talker, quantized, exported):
    folder = quantized(talker().rename(tmp_path / "llama-Phi-3-distilled"))
    assert token_ids(exported(folder)[0], "a b") == AutoTokenizer.from_pretrained(folder)("a b").input_ids


@pytest.mark.hub
def test_smollm(quantized, exported, texts):
    folder = quantized(SMOL, scheme="w4a16", group_size=32)
    file, document = exported(folder)
    assert document["bytes"] <= 92e6
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": texts["prose"]}], tokenize=False)
    assert token_ids(file, chat) == tokenizer(chat).input_ids
    kl, ratio = distance(file, load_in_transformers(folder, dtype=torch.float32), texts["prose"] * 4, 128, 3)
    assert kl < 0.01
    assert ratio == pytest.approx(1, abs=0.02)
