"""Recent families, their draft layers and shards, in the real llama.cpp."""

import numpy as np
import pytest
import torch
from llama_cpp import distance, fields_in, measured, needs_llama_cpp, tensors_in
from recent_families import LANGUAGE_MODELS, LATENT, QWEN3_5, yarn
from safetensors.torch import load_file, save_file
from support import edit_json, load_in_transformers, read_json

import ptq_cli

pytestmark = needs_llama_cpp

OUT = "model.layers.0.linear_attn.out_proj.weight"


def saved(talker, name):
    family, settings = LANGUAGE_MODELS[name]
    return talker(family, **settings)


def with_tensors(source, change):
    save_file(change(load_file(path := source / "model.safetensors")), path, {"format": "pt"})
    return source


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_llama_cpp_computes_what_ptq_does(talker, quantized, to_gguf, texts, name):
    file, _ = to_gguf(source := saved(talker, name), scheme="Q5_0")
    kl, _ = measured(file, quantized(source, scheme="Q5_0"), texts["prose"])
    assert kl < 0.008  # llama.cpp rounds activations, which changes a few routes
    large = {key: kind for key, (kind, values) in tensors_in(file).items() if values.size > 4000}
    assert not [key for key, kind in large.items() if not kind.startswith("Q")]
    assert ptq_cli.verify(file, against=source)["passed"]


@pytest.mark.parametrize("name", ["Qwen3.5 MoE", "Gemma 4 E2B", "gpt-oss", "DeepSeek-V3"])
def test_calibration_gains(talker, to_gguf, prose, texts, name):
    source = saved(talker, name)
    original, first = load_in_transformers(source, dtype=torch.float32), 1 if "Gemma" in name else None
    files = (to_gguf(source, scheme="Q4_K_M", **keys)[0] for keys in ({}, {"calibration": prose}))
    without, with_data = (distance(each, original, texts["prose"], first_token=first)[0] for each in files)
    assert with_data < 0.85 * without


@pytest.mark.parametrize("method", ["mse", "gptq", "awq"])
def test_columns_move_before_a_block_of_256_is_rounded(talker, to_gguf, quantized, prose, texts, method):
    source, keys = talker("qwen3_5_text", **QWEN3_5), {"scheme": "Q5_K", "method": method}
    keys |= {"calibration": prose, "rules": [{"match": "*", "scheme": "Q5_K"}]}
    file, _ = to_gguf(source, **keys)
    assert tensors_in(file)["blk.0.ssm_out.weight"][0] == "Q5_K"
    assert distance(file, load_in_transformers(source, dtype=torch.float32), texts["prose"])[0] < 0.15
    assert ptq_cli.verify(file, against=source)["passed"]


def test_a_folder_with_blocks_across_heads_is_not_exported(talker, quantized, ptq):
    folder = quantized(talker("qwen3_5_text", **QWEN3_5), scheme="Q4_K", target="ptq", ignore=["re:(?!.*out_proj).*"])
    assert "--target gguf" in ptq("export", folder, "--to", "gguf", "-o", "a.gguf").err


@pytest.mark.parametrize("name", ["Qwen3.5", "DeepSeek-V3"])
def test_a_template_shows_moved_columns_and_transposes(talker, float_gguf, to_gguf, name):
    template = str(float_gguf(source := saved(talker, name)))
    ours, found = (tensors_in(to_gguf(source, scheme="Q4_1", **x)[0]) for x in ({}, {"gguf_template": template}))
    for key, (kind, values) in ours.items():
        assert found[key][0] == kind, key
        np.testing.assert_allclose(found[key][1], values, atol=1e-6, err_msg=key)


def test_experts_in_mxfp4_pass_through(talker, to_gguf, prose):
    generator, expected = torch.Generator().manual_seed(0), {}
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, width, height = tensors.pop(name).shape
            codes = torch.randint(16, (count, height, width // 32, 32), generator=generator, dtype=torch.uint8)
            powers = torch.randint(120, 123, codes.shape[:3], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": powers}
            expected[name] = (levels[codes.long()] * 2.0 ** (powers[..., None] - 127.0)).flatten(2).numpy()
        return tensors

    source = with_tensors(saved(talker, "gpt-oss"), packed)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    for keys in ({}, {"calibration": prose}):
        file, document = to_gguf(source, scheme="Q4_K_M", **keys)
        kind, values = tensors_in(file)["blk.1.ffn_up_exps.weight"]
        assert kind == "MXFP4" and any("keep their values" in note for note in document["notes"])
        assert np.array_equal(values, expected["model.layers.1.mlp.experts.gate_up_proj"][:, 1::2])
    assert ptq_cli.verify(file, run=True)["passed"]
    template, _ = to_gguf(source, scheme="Q8_0", ignore=["re:(?!.*experts).*"])
    again = tensors_in(to_gguf(source, scheme="Q5_0", gguf_template=str(template))[0])
    assert np.array_equal(again["blk.1.ffn_up_exps.weight"][1], values)


def with_draft(talker, name):
    """A copy of the last block, with what joins it to the model."""
    is_qwen = "Qwen" in name
    block = "mtp.layers.0." if is_qwen else "model.layers.2."
    norms = (
        ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] if is_qwen else ["enorm", "hnorm", "shared_head.norm"]
    )

    def add(tensors):
        prefix, last = "mtp." if is_qwen else block, "model.layers.1."
        draft = {key.replace(last, block): each.clone() for key, each in tensors.items() if key.startswith(last)}
        draft |= {f"{prefix}{norm}.weight": torch.ones(128).bfloat16() for norm in norms}
        return tensors | draft | {f"{prefix}{'fc' if is_qwen else 'eh_proj'}.weight": torch.eye(128, 256).bfloat16()}

    source = with_tensors(saved(talker, name), add)
    edit_json(source / "config.json", **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})
    return source, block


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE", "GLM-5"])
def test_draft_layers_are_kept_and_quantized(talker, to_gguf, quantized, prose, name):
    source, block = with_draft(talker, name)
    file, document = to_gguf(source, scheme="Q4_K_M", calibration=prose)
    assert any("draft layers" in note for note in document["notes"])
    assert tensors_in(file)["blk.2.attn_output.weight"][0] == "Q8_0"
    assert [value for key, value in fields_in(file).items() if key.endswith("nextn_predict_layers")] == [1]
    assert ptq_cli.verify(file, against=source, run=True)["passed"]
    folder = quantized(source, scheme="w4a16", group_size=32, calibration=prose)
    assert read_json(folder / "ptq_manifest.json")["tensors"][f"{block}self_attn.o_proj.weight"]["scheme"] == "w8a16"
    assert ptq_cli.verify(folder, against=source, run=True)["passed"]


def test_draft_layers_that_llama_cpp_would_not_load_are_left_out(talker, to_gguf):
    file, document = to_gguf(with_draft(talker, "DeepSeek-V3")[0])
    assert any("no place for this architecture's draft" in note for note in document["notes"])
    assert ptq_cli.verify(file, run=True)["passed"]


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3_5_text", QWEN3_5 | {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("deepseek_v3", LATENT | {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", LATENT | yarn(mscale=0.7, mscale_all_dim=0.7), "mscale"),
    ],
)
def test_what_gguf_cannot_state_is_refused_while_planning(talker, planned, family, settings, words):
    with pytest.raises(ptq_cli.InputError, match=words):
        planned(talker(family, **settings), scheme="Q4_0")


def test_shards(talker, ptq, to_gguf, tmp_path, texts):
    whole, _ = to_gguf(source := talker(), scheme="Q5_0")
    flags = ["--scheme", "Q5_0", "-o", "split.gguf", "--card"]
    done = ptq("quantize", source, *flags, "--max-shard-size", "100KB", "--json")
    first, *others = sorted(tmp_path.glob("split-*.gguf"))
    assert first.name in done.json["load_with"][0] and others
    assert max(each.stat().st_size for each in (first, *others)) <= 100_000
    original = load_in_transformers(source, dtype=torch.float32)
    assert len({distance(each, original, texts["prose"], first_token=1) for each in (whole, first)}) == 1
    assert ptq("verify", others[0], "--against", source).code == ptq("inspect", "split.gguf").code == 0
    others[0].rename(aside := tmp_path / "aside")
    assert others[0].name in ptq("inspect", first).err
    aside.rename(others[0])
    assert ptq("quantize", source, *flags, "--force").code == 0 and not list(tmp_path.glob("split-*.gguf"))
