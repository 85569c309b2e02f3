"""What ptq writes, loaded by transformers and compressed-tensors."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import TOKENS, load_in_transformers, logits, read_json, relative_error, save, tiny_model, weights_of

import ptq_cli
from ptq_cli import InputError
from ptq_cli.models.families import FAMILIES

WEIGHT_ONLY = [
    *({"scheme": f"w{bits}a16", "asymmetric": asymmetric} for bits in range(2, 9) for asymmetric in (False, True)),
    *(
        {"scheme": "w4a16", "granularity": granularity, "asymmetric": asymmetric}
        for granularity in ("tensor", "channel", "tile")
        for asymmetric in (False, True)
    ),
    {"scheme": "w8a16", "tile_size": (48, 80)},
    {"scheme": "w4a16", "group_size": 32, "method": "minmax"},
    {"scheme": "w4a16", "rules": [{"match": "*.down_proj", "scheme": "w8a16"}], "ignore": ["model.layers.0.mlp.*"]},
]
MICROSCALED = ["nvfp4a16", "mxfp4a16", "mxfp8a16"]


def assert_same_model(folder, dtype=torch.float32, tolerance=1e-5):
    assert read_json(folder / "ptq_manifest.json")["layout"] == "compressed-tensors"
    theirs, ours = load_in_transformers(folder, dtype=dtype), ptq_cli.load(folder, dtype=dtype)
    assert relative_error(logits(theirs), logits(ours)) <= tolerance


@pytest.mark.parametrize("keys", WEIGHT_ONLY, ids=str)
def test_integer_schemes_give_the_logits_of_our_weights(tiny, quantized, keys):
    assert_same_model(quantized(tiny(num_hidden_layers=2 if "ignore" in keys else 1), **keys))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("keys", [{"scheme": "w4a16"}, {"scheme": "w8a16", "asymmetric": True}], ids=str)
def test_half_precision_models_match_exactly(tiny, quantized, dtype, keys):
    assert_same_model(quantized(tiny(dtype=dtype), **keys), dtype, tolerance=0)


@pytest.mark.parametrize("scheme", MICROSCALED)
def test_microscaled_schemes_give_the_logits_of_our_weights(tiny, quantized, scheme):
    assert_same_model(quantized(tiny(dtype=torch.bfloat16), scheme=scheme), torch.bfloat16, tolerance=0)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8-dynamic", "fp8-block", "mxfp4", "mxfp8", "w4afp8", "mxfp4xfp8"])
def test_schemes_with_activations_hold_our_weights(tiny, quantized, scheme):
    folder = quantized(tiny(dtype=torch.bfloat16), scheme=scheme)
    theirs = load_in_transformers(folder)
    assert logits(theirs).isfinite().all()
    for name, weight in ptq_cli.load(folder).state_dict().items():
        assert torch.equal(theirs.state_dict()[name], weight), name


def test_formats_can_be_mixed(tiny, quantized):
    rules = [{"match": "*.down_proj", "scheme": "nvfp4a16"}, {"match": "*.o_proj", "scheme": "mxfp4a16"}]
    folder = quantized(tiny(dtype=torch.bfloat16), scheme="w3a16", rules=rules)
    assert read_json(folder / "config.json")["quantization_config"]["format"] == "mixed-precision"
    assert_same_model(folder, torch.bfloat16, tolerance=0)


@pytest.mark.parametrize("family", [*sorted(FAMILIES.keys() - {"gpt2"}), "gpt_neox", "bert", "vit"])
def test_families_load(tiny, quantized, family):
    assert_same_model(quantized(tiny(family), scheme="w4a16"))


@pytest.mark.parametrize("family", ["gpt_neox", "bert", "vit"])
def test_an_ignored_layer_is_found_under_its_loaded_name(tiny, quantized, family):
    assert_same_model(quantized(tiny(family), ignore=[r"re:.*\.0\..*"]))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_load_and_routers_stay_float(tiny, quantized, family):
    folder = quantized(tiny(family, torch.bfloat16), scheme="w4a16")
    reasons = [record.get("reason") for record in ptq_cli.inspect(folder)["tensors"].values()]
    assert reasons.count("expert router") == 2
    assert reasons.count(None) == 2 * (4 + 4 * 3)
    assert_same_model(folder, torch.bfloat16, tolerance=0)


@pytest.mark.parametrize(
    ("family", "scheme"), [("t5", "w8a16"), ("falcon", "w8a16"), ("gemma3", "w8a16"), ("gemma3", "w4a16")]
)
def test_models_whose_loading_reaches_for_a_weight(tiny, quantized, family, scheme):
    assert_same_model(quantized(tiny(family), scheme=scheme))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_ignored_layers_and_rules_hold_when_the_head_is_left_off(tiny, quantized, family):
    folder = quantized(
        tiny(family), ignore=["*.0.*"], rules=[{"match": r"re:.*\.1\.(mlp|output).*", "scheme": "w4a16"}]
    )
    theirs, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert relative_error(theirs(TOKENS)[0].detach(), ptq_cli.load(folder).base_model(TOKENS)[0].detach()) < 1e-5


def test_scales_of_a_float32_file_fit_the_dtype_of_its_config(tmp_path, quantized):
    model = tiny_model(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    save(tmp_path / "model" / "model.safetensors", model.float().state_dict())
    assert_same_model(quantized(tmp_path / "model", scheme="w4a16"), torch.bfloat16, tolerance=0)


def test_a_ramp_over_every_code_decodes_exactly_with_the_zero_point_at_each_end(tmp_path, quantized):
    model = tiny_model()
    ramp = torch.arange(16.0).repeat(8) / 64
    model.model.layers[0].mlp.up_proj.weight.data = torch.stack([ramp, -ramp]).repeat(128, 1)
    model.save_pretrained(tmp_path / "model")
    folder = quantized(tmp_path / "model", scheme="w4a16", asymmetric=True)
    assert ptq_cli.inspect(folder, tensor="0.mlp.up_proj")["zero_points"][:2] == [[-8], [7]]
    logits(theirs := load_in_transformers(folder))
    assert torch.equal(theirs.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("stores_head", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_tied_embeddings_stay_tied_and_are_stored_once(tmp_path, quantized, family, stores_head):
    model = tiny_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    if stores_head:
        save(tmp_path / "model" / "model.safetensors", {k: v.clone() for k, v in model.state_dict().items()})
    folder = quantized(tmp_path / "model")
    stored = load_file(folder / "model.safetensors").values()
    assert sum(tensor.shape == model.get_input_embeddings().weight.shape for tensor in stored) == 1
    theirs = load_in_transformers(folder)
    assert theirs.get_output_embeddings().weight is theirs.get_input_embeddings().weight
    assert_same_model(folder)


def test_a_stored_head_that_differs_from_its_tied_embedding_is_not_lost(tmp_path, quantized):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    head = model.lm_head.weight.detach() + 1
    save(tmp_path / "model" / "model.safetensors", model.state_dict() | {"lm_head.weight": head})
    assert torch.equal(load_file(quantized(tmp_path / "model") / "model.safetensors")["lm_head.weight"], head)


def test_the_ignore_list_and_the_tensors_agree(tiny, quantized):
    folder = quantized(tiny(), ignore=["model.layers.1.self_attn.o_proj"])
    stored = load_file(folder / "model.safetensors")
    linears = [name for name, module in tiny_model().named_modules() if isinstance(module, torch.nn.Linear)]
    ignored = read_json(folder / "config.json")["quantization_config"]["ignore"]
    assert ignored == ["layers.1.self_attn.o_proj", "lm_head", "model.layers.1.self_attn.o_proj"]
    assert sorted(name for name in linears if f"{name}.weight" in stored) == ignored[1:]
    assert all(f"{name}.weight_packed" in stored for name in linears if name not in ignored)


@pytest.mark.parametrize(
    ("family", "keys"), [("gpt2", {}), ("resnet", {}), ("llama", {"scheme": "fp8-e5m2"}), ("llama", {"target": "ptq"})]
)
def test_the_ptq_layout_fails_loudly_in_transformers_and_loads_in_ptq(tiny, quantized, family, keys):
    folder = quantized(tiny(family), **keys)
    assert ptq_cli.inspect(folder)["layout"] == "ptq"
    with pytest.raises(ValueError, match=r"ptq_cli\.load"):
        transformers.AutoModel.from_pretrained(folder)
    assert 0 < relative_error(logits(ptq_cli.load(folder)), logits(tiny_model(family))) < 0.2


def test_shards_in_and_shards_out(tmp_path, tiny, quantized):
    tiny_model().save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    one_shard = sorted((tmp_path / "sharded").glob("*.safetensors"))[1]
    ptq_cli.quantize(one_shard, tmp_path / "out", max_shard_size=100_000)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert_same_model(tmp_path / "out")
    whole = weights_of(quantized(tiny()))
    assert all(torch.equal(weight, whole[name]) for name, weight in weights_of(tmp_path / "out").items())


def test_load_fills_a_given_module_and_names_what_does_not_fit(tiny, quantized):
    folder = quantized(tiny(tie_word_embeddings=True))
    model = tiny_model(tie_word_embeddings=True)
    assert ptq_cli.load(folder, model) is model
    assert torch.equal(logits(model), logits(ptq_cli.load(folder)))
    with pytest.raises(InputError, match=r"also needs lm_head\.weight"):
        ptq_cli.load(folder, tiny_model(tie_word_embeddings=False))
