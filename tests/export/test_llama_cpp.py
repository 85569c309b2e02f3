"""Exported files in the real llama.cpp, against transformers on the release that they came from."""

import json

import pytest
import sentencepiece
import torch
from llama_cpp import distance, needs_llama_cpp, token_ids
from support import SMOL, load_in_transformers
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

import ptq_cli
from ptq_cli.export import gguf_model

pytestmark = needs_llama_cpp

# llama.cpp rounds activations to 8 bits, which leaves a KL of about 0.001 in these models.
MOST_KL = 0.004
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **keys}}


def measured(file, folder, text):
    tokens = AutoTokenizer.from_pretrained(folder)("a").input_ids
    model = ptq_cli.load(folder, dtype=torch.float32)
    return distance(file, model, text, first_token=1 if tokens[0] == 1 else None)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "tie_word_embeddings": True}),
        ("llama", rope("llama3", **LLAMA3)),
        ("llama", rope("linear")),
        ("mistral", {"head_dim": 64}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", rope("yarn", original_max_position_embeddings=64) | {"max_position_embeddings": 256}),
        ("qwen3", {"head_dim": 64, "rms_norm_eps": 0.01}),
    ],
)
def test_each_family(talker, quantized, exported, texts, family, settings):
    folder = quantized(talker(family, **settings), scheme="w4a16", group_size=32)
    file, _ = exported(folder)
    assert token_ids(file, texts["prose"]) == AutoTokenizer.from_pretrained(folder)(texts["prose"]).input_ids
    kl, ratio = measured(file, folder, texts["prose"])
    assert kl < MOST_KL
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


def test_the_measure_sees_rows_in_the_wrong_order(talker, quantized, exported, texts, monkeypatch):
    expected = gguf_model.Expected
    monkeypatch.setattr(gguf_model, "Expected", lambda name, shape, _: expected(name, shape, None))
    folder = quantized(talker())
    assert measured(exported(folder)[0], folder, texts["prose"])[0] > 20 * MOST_KL


@pytest.mark.parametrize(
    "kind", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken", "pieces", "older pieces"]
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
