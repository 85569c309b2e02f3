"""Families that ptq has no table for, from a float GGUF that the gguf package wrote as llama.cpp's converter would."""

import gguf
import pytest
import torch
from llama_cpp import distance, fields_in, needs_llama_cpp, tensors_in
from safetensors.numpy import load_file
from support import load_in_transformers

import ptq_cli


@pytest.fixture
def converted(talker, float_gguf):
    """A GPT-2 or a Gemma, and its template in fp16."""

    def convert(family, **settings):
        source = talker(family, dtype=torch.float32, tokenizer="gpt-2", **settings)
        config, path = load_in_transformers(source).config, source.with_suffix(".gguf")
        writer = gguf.GGUFWriter(path, family)
        for key, field in gguf.GGUFReader(float_gguf(talker(tokenizer="gpt-2"))).fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        writer.add_block_count(2)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(256)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_eps(1e-5)
        writer.add_layer_norm_rms_eps(1e-6)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
        for name, values in load_file(source / "model.safetensors").items():
            values = values.T if ".c_" in name else values + (family == "gemma" and "norm" in name)
            values = values.astype("f2" if values.ndim == 2 and "wpe" not in name else "f4", order="C")
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return source, str(path)

    return convert


@needs_llama_cpp
@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_llama_cpp_runs_the_result(converted, to_gguf, prose, texts, family):
    source, template = converted(family)
    with pytest.raises(ptq_cli.InputError, match="--gguf-template"):
        to_gguf(source)
    file, _ = to_gguf(source, gguf_template=template, calibration=prose)
    assert {tensors_in(file)[f"{name}.weight"][0] for name in ("blk.1.ffn_up", "token_embd")} == {"Q8_0"}
    assert fields_in(file)["tokenizer.ggml.merges"] == fields_in(template)["tokenizer.ggml.merges"]
    assert distance(file, load_in_transformers(source), texts["prose"])[0] < 0.004
    gates = {"max_kl": 0.002, "data": prose["data"], "samples": 2, "seq_len": 32}
    assert ptq_cli.verify(file, against=source, gguf_template=template, gates=gates)["passed"]


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "granitemoe"])
def test_reordered_split_and_merged_rows_are_found(talker, float_gguf, to_gguf, family):
    def prune(model):
        for matrix in (each for each in model.parameters() if each.ndim > 1):
            matrix[..., 3, :] = 0

    source = talker(family, edit=prune)
    ours, found = (
        to_gguf(source, scheme="Q4_1", **keys)[0] for keys in ({}, {"gguf_template": str(float_gguf(source))})
    )
    assert found.read_bytes() == ours.read_bytes()


@pytest.mark.parametrize("changed", ["model.layers.1.self_attn.v_proj.weight", "model.norm.weight"])
def test_a_template_of_a_fine_tune_is_refused(converted, to_gguf, changed):
    source, _ = converted("gemma")
    _, template = converted("gemma", edit=lambda model: model.get_parameter(changed)[5].add_(0.01))
    with pytest.raises(ptq_cli.InputError, match=r"not a conversion of .* the values of (blk.1.attn_v|output_norm)"):
        to_gguf(source, gguf_template=template)


def test_other_templates_that_are_refused(talker, float_gguf, to_gguf, prose):
    def drop_a_block(model):
        del model.model.layers[1]
        model.config.num_hidden_layers = 1

    source = talker()
    cases = [
        ({"gguf_template": str(float_gguf(talker(edit=drop_a_block)))}, "it lacks model.layers.1"),
        ({"gguf_template": str(to_gguf(source)[0])}, "is quantized"),
        ({"gguf_template": str(source / "config.json")}, "not a GGUF file"),
        ({"gguf_template": str(float_gguf(source)), "method": "awq", "calibration": prose}, "change norms"),
    ]
    for keys, words in cases:
        with pytest.raises(ptq_cli.InputError, match=words):
            to_gguf(source, **keys)
