"""What is in a GGUF file, as the gguf package and transformers read it; and what is refused."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from llama_cpp import fields_in, tensors_in
from support import logits, read_json, relative_error, save_tokenizer, weights_of

import ptq_cli
from ptq_cli.targets.gguf import writer as gguf_writer

DOWN, Q = "model.layers.1.mlp.down_proj.weight", "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"scheme": "w4a16", "group_size": 32}, "Q4_0"),
        ({"scheme": "w4a16", "group_size": 128}, "Q4_0"),
        ({"scheme": "w4a16", "method": "adaptive"}, "Q4_0"),
        ({"scheme": "w4a16", "asymmetric": True}, "Q4_1"),
        ({"scheme": "w5a16", "granularity": "channel"}, "Q5_0"),
        ({"scheme": "w5a16", "group_size": 64, "asymmetric": True}, "Q5_1"),
        ({"scheme": "w8a16"}, "Q8_0"),
        ({"scheme": "w8a16", "granularity": "tensor"}, "Q8_0"),
        ({"scheme": "w8a16", "granularity": "tile", "tile_size": [48, 96]}, "Q8_0"),
        ({"scheme": "w8a8"}, "Q8_0"),
        ({"scheme": "mxfp4a16"}, "MXFP4"),
    ],
    ids=str,
)
def test_codes_are_carried_over(talker, quantized, exported, keys, kind):
    folder = quantized(talker(), **keys)
    file, document = exported(folder)
    found, values = tensors_in(file)["blk.1.ffn_down.weight"]
    assert found == kind
    assert document["types"][kind] >= 14
    error = relative_error(torch.tensor(values), weights_of(folder)[DOWN])
    # Only an offset, the product of a scale and a zero point, can need more digits than fp16 has.
    assert bool(error) == (DOWN in document["inexact_scales"]) and (error == 0 or keys.get("asymmetric"))
    assert error == pytest.approx(document["inexact_scales"].get(DOWN, {}).get("relative_error", 0), rel=0.01)
    assert any("activations" in note for note in document["notes"]) == (keys["scheme"] == "w8a8")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_transformers_reads_the_same_model_back(talker, quantized, exported, family):
    # Its importer takes no head size from a Qwen3 file.
    folder = quantized(talker(family, head_dim=128 if family == "qwen3" else 32), scheme="w5a16")
    file, _ = exported(folder, "--embeddings", "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    assert relative_error(logits(model), logits(ptq_cli.load(folder, dtype=torch.float32))) < 1e-5


def test_slices_of_rows_give_the_same_bytes(talker, quantized, exported, monkeypatch):
    folder = quantized(talker(attention_bias=True), scheme="w5a16", asymmetric=True)
    file, _ = exported(folder)
    whole = file.read_bytes()
    file.unlink()
    monkeypatch.setattr(gguf_writer, "_SLICE", 50)
    assert exported(folder)[0].read_bytes() == whole


@pytest.mark.parametrize(("flags", "kind"), [([], "Q8_0"), (["--embeddings", "float"], "BF16")])
@pytest.mark.parametrize("is_tied", [False, True])
def test_what_was_kept(talker, quantized, exported, flags, kind, is_tied):
    folder = quantized(talker(tie_word_embeddings=is_tied), ignore=["*.1.mlp.down_proj"])
    tensors, weights = tensors_in(exported(folder, *flags)[0]), weights_of(folder)
    assert ("output.weight" in tensors) != is_tied
    assert {tensors[name][0] for name in ("token_embd.weight", "output.weight") if name in tensors} == {kind}
    assert relative_error(torch.tensor(tensors["token_embd.weight"][1]), weights["model.embed_tokens.weight"]) < 0.007
    assert (tensors["output_norm.weight"][0], tensors["blk.1.ffn_down.weight"][0]) == ("F32", "BF16")
    assert np.array_equal(tensors["blk.1.ffn_down.weight"][1], weights[DOWN])


def test_the_metadata(talker, quantized, exported, texts):
    source = talker("mistral", sliding_window=100)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool-use.jinja").write_text("tools")
    file, document = exported(quantized(source, scheme="w4a16"))
    fields = fields_in(file)
    assert fields["general.name"] == source.name
    assert fields["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    assert fields["llama.context_length"] == 100 and "sliding window" in document["notes"][0]
    assert fields["tokenizer.chat_template"] == texts["template"]
    assert fields["tokenizer.chat_template.tool_use"] == "tools"
    assert [fields[f"tokenizer.ggml.{each}_token_id"] for each in ("unknown", "bos", "eos", "eot")] == [0, 1, 2, 7]
    types = dict(zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"], strict=True))
    assert len(types) == 520
    kinds = [gguf.TokenType(types[token]).name for token in ("<unk>", "<s>", "<0x0A>", "e", "<think>", "[PAD519]")]
    assert kinds == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "USER_DEFINED", "UNUSED"]


def test_float32_scales_are_reported(ptq, talker, quantized):
    done = ptq("export", quantized(talker(dtype=torch.float32), scheme="w4a16"), "--to", "gguf", "-o", "a/b.gguf")
    assert done.code == 0 and "14 Q4_0" in done.out
    assert "fp16 cannot hold" in done.err


@pytest.fixture
def refusal(ptq, tmp_path):
    def message(folder):
        done = ptq("export", folder, "--to", "gguf", "-o", "new/model.gguf", "--json")
        assert done.code == 2, done.out
        assert not (tmp_path / "new").exists()
        return done.json["error"]["message"]

    return message


@pytest.mark.parametrize(
    ("keys", "label"),
    [
        ({"scheme": "w3a16"}, "w3a16 g128"),
        ({"scheme": "w4a16", "group_size": 16}, "w4a16 g16"),
        ({"asymmetric": True}, "w8a16 channel asym"),
        ({"scheme": "nvfp4a16"}, "nvfp4a16"),
        ({"scheme": "mxfp8a16"}, "mxfp8a16"),
        ({"rules": [{"match": "*.down_proj", "scheme": "fp8-dynamic"}]}, "fp8-dynamic"),
    ],
    ids=str,
)
def test_a_scheme_with_no_form(talker, quantized, refusal, keys, label):
    message = refusal(quantized(talker(), **keys))
    assert label in message and "or w4a16, w5a16" in message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"family": "gemma"}, "GemmaForCausalLM .* --gguf-template"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rope of type dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "beta_fast": 8}}, "beta_fast 8"),
        ({"family": "qwen2", "head_dim": 64}, "heads that do not add up"),
        ({"family": "qwen3", "attention_bias": True}, "biases in attention"),
        ({"family": "gemma2", "query_pre_attn_scalar": 64}, "query_pre_attn_scalar other than 32"),
        ({"family": "gemma2", "query_pre_attn_scalar": 32, "tie_word_embeddings": False}, "no place for lm_head"),
        ({"family": "gemma3_text", "query_pre_attn_scalar": 32, "layer_types": ["full_attention"] * 2}, "pattern"),
        ({"family": "smollm3", "no_rope_layer_interval": 2}, "every fourth layer"),
        ({"family": "qwen3_moe"}, "not normalized"),
        ({"intermediate_size": 200}, "rows of 200 weights"),
        ({"tokenizer": "odd"}, "splits text in a way .* Llama 3"),
        ({"vocab_size": 400}, "beyond the model's 400 embeddings"),
        ({"edit": lambda model: model.get_parameter(DOWN).mul_(1e-6)}, "down_proj.weight are beyond the range of fp16"),
        ({"edit": lambda model: model.get_parameter(Q).mul_(1e9)}, "q_proj.weight are beyond the range of fp16"),
        ({"edit": lambda model: model.lm_head.weight.mul_(1e9)}, "--embeddings float"),
        ({"edit": lambda model: model.register_buffer("extra", torch.ones(3))}, "has no place for extra"),
    ],
)
def test_a_model_with_no_form(talker, quantized, refusal, settings, words):
    assert re.search(words, refusal(quantized(talker(**settings))))


@pytest.mark.parametrize(
    ("role", "template", "words"),
    [
        ("eos_token", "{{ eos_token }}", "in its chat template"),
        ("eos_token", "<|late|>", "in its chat template"),
        ("bos_token", "plain", "around every text"),
        ("eos_token", "plain", None),
    ],
)
def test_a_token_past_the_last_embedding(talker, quantized, exported, refusal, role, template, words):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source := talker())
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), 520)])
    tokenizer.add_special_tokens({role: "<|late|>"})
    tokenizer.chat_template, tokenizer.add_bos_token = template, True
    tokenizer.save_pretrained(source)
    (message,) = [refusal(quantized(source))] if words else exported(quantized(source))[1]["notes"]
    assert (words or "leaves out") in message and "520 embeddings: <|late|>" in message


def test_tokenizers_that_are_missing_or_of_another_type(talker, quantized, refusal):
    source = talker()
    save_tokenizer(source)
    assert "is of type WordLevel" in refusal(quantized(source))
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in refusal(quantized(source))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_release_that_has_changed(talker, quantized, refusal, name):
    path = quantized(talker()) / name
    if name == "model.safetensors":
        path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    else:
        path.write_text(json.dumps(read_json(path) | {"config.json": {"num_hidden_layers": 1}}.get(name, {"model": 1})))
    assert str(path.parent) in refusal(path.parent)


def test_nothing_is_overwritten(ptq, tmp_path, talker, quantized):
    folder = quantized(talker())
    (tmp_path / "mine.gguf").write_text("mine")
    for place in ("mine.gguf", folder, "mine.gguf/below.gguf"):
        assert ptq("export", folder, "--to", "gguf", "-o", place).code == 2
    assert (tmp_path / "mine.gguf").read_text() == "mine"
    assert ptq("export", folder, "--to", "float", "-o", "out", "--embeddings", "float").code == 2
    assert not list(tmp_path.glob(".ptq*"))
