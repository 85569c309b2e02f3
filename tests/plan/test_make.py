"""What the plan decides and refuses."""

import pytest
from support import randn

import ptq_cli
from ptq_cli import InputError
from ptq_cli.checkpoint.header import StoredTensor


def blocks(plan):
    return [record["storage"]["block"][1] for record in plan["tensors"].values()]


def test_planning_reads_no_weight_writes_nothing_and_predicts_the_size(monkeypatch, tmp_path, tiny, planned, quantized):
    result = ptq_cli.inspect(quantized(tiny(), scheme="w4a16"))["summary"]
    monkeypatch.setattr(StoredTensor, "read_flat", lambda *_: pytest.fail("a weight was read"))
    predicted = planned(tiny(), scheme="w4a16")["summary"]
    assert not (tmp_path / "unwritten").exists()
    assert predicted["bits_per_weight"] == result["bits_per_weight"] == 4.25
    assert 0 < result["bytes"] - predicted["bytes"] < 8000


def test_the_default_group_is_the_largest_that_divides_every_width(planned):
    plan = planned({"a.weight": randn(8, 256), "b.weight": randn(8, 192), "c.weight": randn(8, 100)}, scheme="w4a16")
    assert blocks(plan) == [64, 64, None]
    assert "The group size is 64" in plan["notes"][0]
    assert "c.weight" in plan["notes"][1]


def test_a_group_size_that_does_not_divide_names_those_that_do(planned):
    with pytest.raises(InputError, match=r"32 does not divide the 100 inputs of a\.weight.*20, 25, 50, 100"):
        planned({"a.weight": randn(8, 100)}, scheme="w4a16", group_size=32)
    with pytest.raises(InputError, match="mxfp4a16 has no other size"):
        planned({"a.weight": randn(8, 100)}, scheme="mxfp4a16")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ignore": ["*.dwon_proj"]}, r"matches nothing. Did you mean '\*.down_proj'"),
        ({"ignore": ["down_proj"]}, r"'\*down_proj\*' would match model.layers.0.mlp.down_proj"),
        ({"ignore": ["model.layers.0.mlp.dwn_proj"]}, "Did you mean 'model.layers.0.mlp.down_proj'"),
        ({"rules": [{"match": "re:.*q_prj", "scheme": "w4a16"}]}, r"rule 're:.\*q_prj' matches nothing.*q_proj"),
        ({"rules": [{"match": "lm_head", "scheme": "w4a16"}]}, "matches only tensors that ptq keeps"),
        ({"ignore": ["*"]}, "nothing to quantize"),
        ({"scheme": "fp8"}, "static activation scales"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model(tiny, planned, keys, message):
    with pytest.raises(InputError, match=message):
        planned(tiny(), **keys)


def test_ignoring_a_head_that_is_tied_and_not_stored_is_fine(tiny, planned):
    assert planned(tiny(tie_word_embeddings=True), ignore=["lm_head"])["summary"]["quantized_tensors"] == 14


@pytest.mark.parametrize("target", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "keys", [{"rules": [{"match": "q_proj", "scheme": "w8a16"}]}, {"ignore": ["k_proj.weight"]}], ids=str
)
def test_a_fused_set_needs_one_scheme_for_serving_but_not_all_its_members(planned, target, keys):
    tensors = {"q_proj.weight": randn(8, 128), "k_proj.weight": randn(8, 128)}
    assert planned(tensors, scheme="w4a16", target=target)["layout"] == "compressed-tensors"
    with pytest.raises(InputError, match="fused layers need one scheme"):
        planned(tensors, scheme="w4a16", target=target, **keys)
    assert "vLLM and SGLang cannot serve" in planned(tensors, scheme="w4a16", **keys)["notes"][0]


@pytest.mark.parametrize(
    ("family", "target", "keys", "message"),
    [
        ("gpt2", "transformers", {}, "no transposed linear layers"),
        ("resnet", "vllm", {}, "no convolution layers"),
        ("llama", "transformers", {"scheme": "fp8-e5m2"}, "no e5m2"),
        ("llama", "sglang", {"scheme": "w3a16"}, "4 or 8 bits"),
        ("llama", "vllm", {"granularity": "tensor"}, "per channel or group"),
        ("llama", "vllm", {"group_size": 16}, "groups of 32, 64, 128"),
        ("llama", "vllm", {"scheme": "w8a8", "asymmetric": True}, "symmetric weights"),
        ("llama", "vllm", {"scheme": "fp8-dynamic", "group_size": 64}, "FP8 needs"),
        ("llama", "vllm", {"scheme": "mxfp4a16"}, "would quantize the activations"),
        ("llama", "vllm", {"scheme": "fp8-block"}, "straddle the end of model.layers.0.self_attn.k_proj"),
        ("qwen3_moe", "transformers", {"scheme": "nvfp4a16"}, "misreads experts"),
        ("qwen3_moe", "transformers", {"ignore": ["*.0.mlp.experts.1.*"]}, "one scheme serves all experts"),
    ],
)
def test_a_named_target_refuses_what_it_would_reject_or_misread(tiny, planned, family, target, keys, message):
    with pytest.raises(InputError, match=message):
        planned(tiny(family), target=target, **keys)
    automatic = planned(tiny(family), **keys)
    assert (automatic["layout"] == "ptq") == (target == "transformers" or family == "resnet")


def test_a_small_convolution_stays_float_unless_the_target_is_ptq(planned):
    tensors = {"stem.weight": randn(8, 3, 3), "block.fc1.weight": randn(64, 64)}
    assert not planned(tensors)["tensors"]["stem.weight"]["quantized"]
    assert planned(tensors, target="ptq")["tensors"]["stem.weight"]["quantized"]
