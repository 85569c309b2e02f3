"""Calibrated runs, judged by transformers and by plain hooks on the whole model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import (
    TOKENS,
    load_in_transformers,
    logits,
    randn,
    read_json,
    relative_error,
    save,
    save_inputs,
    tiny_model,
    weights_of,
    words,
)
from torch import nn

import ptq_cli
from ptq_cli import InputError, Recipe


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gpt2", "gpt_neox", "bert", "t5", "vit", "resnet", "mixtral"]
)
def test_the_ranges_are_those_that_hooks_see_in_the_whole_model(tmp_path, tiny, quantized, family):
    model, expected = tiny_model(family), {}
    data = save_inputs(tmp_path / "inputs.safetensors", model)
    records = ptq_cli.inspect(quantized(tiny(family), method="mse", calibration={"data": str(data), "batch_size": 1}))[
        "tensors"
    ]
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, args, name=name: expected.update({name: args[:1]}))
    logits(model)
    layers = [record for name, record in records.items() if record["quantized"] and ".experts." not in name]
    assert len(layers) >= 8
    for record in layers:
        found = [record["inputs"]["minimum"], record["inputs"]["maximum"]]
        assert found == pytest.approx([end.item() for end in expected[record["module"]][0].aminmax()], 1e-3, 1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        *({"scheme": name} for name in ("w8a8", "w8a8-static", "fp8", "fp8-dynamic", "fp8-block", "w4afp8")),
        *({"scheme": name, "activations": {"asymmetric": True}} for name in ("w8a8", "w8a8-static")),
        {"scheme": "w8a16", "kv_cache": "fp8"},
        {"scheme": "fp8", "kv_cache": "fp8", "method": "smoothquant"},
        *({"scheme": name} for name in ("nvfp4", "mxfp4", "mxfp8", "mxfp4xfp8")),
    ],
    ids=str,
)
def test_load_simulates_activations_as_transformers_does(tiny, quantized, calibration, keys):
    is_microscaled = keys["scheme"][:2] in ("nv", "mx")
    dtype = torch.bfloat16 if is_microscaled else torch.float32
    folder = quantized(tiny(dtype=dtype, num_hidden_layers=1), calibration=calibration, **keys)
    logits(theirs := load_in_transformers(folder))  # the first pass decodes the weights
    ours, weights_only = ptq_cli.load(folder).float(), tiny_model(num_hidden_layers=1)
    weights_only.load_state_dict(ours.state_dict())
    if is_microscaled:
        nn.Module.float(theirs).model.rotary_emb = ours.model.rotary_emb
    effect = relative_error(logits(weights_only), logits(theirs))
    # A value on the edge between two codes may round either way.
    assert relative_error(logits(ours), logits(theirs)) < 0.25 * effect


def test_a_quantized_cache_generates_what_a_full_pass_predicts(tiny, quantized, calibration):
    model = ptq_cli.load(quantized(tiny(), calibration=calibration, kv_cache="fp8"))
    with torch.no_grad():
        cache = model(TOKENS[:, :-1]).past_key_values
        assert len(cache.layers[0].keys.unique()) < 256
        assert relative_error(model(TOKENS[:, -1:], past_key_values=cache).logits[:, 0], logits(model)[:, -1]) < 1e-3


def test_fused_layers_get_one_input_scale(tiny, quantized, calibration):
    stored = load_file(quantized(tiny(), calibration=calibration, scheme="nvfp4") / "model.safetensors")
    q, k, v, o = (stored[f"model.layers.1.self_attn.{name}_proj.input_global_scale"] for name in "qkvo")
    assert q == k == v != o


def test_a_checkpoint_with_no_head_is_calibrated(tmp_path, quantized):
    tiny_model().model.save_pretrained(tmp_path / "model")
    data = {"data": str(save(tmp_path / "inputs.safetensors", {"input_ids": TOKENS}))}
    records = ptq_cli.inspect(quantized(tmp_path / "model", calibration=data))["tensors"].values()
    assert [record["inputs"]["positions"] for record in records if record["quantized"]] == [48] * 14


def test_only_the_language_part_gets_cache_scales(tiny, quantized, calibration):
    folder = quantized(tiny("gemma3"), calibration=calibration, kv_cache="fp8", ignore=["*vision_tower*"])
    assert len(ptq_cli.inspect(folder)["kv_cache"]) == 2
    assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-3


def test_padding_never_counts(tmp_path, tiny, quantized):
    tokens = torch.randint(4, 96, (2, 200), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = 1
    mask = torch.ones_like(tokens)
    mask[0, 5:] = 0
    texts = [" ".join(f"w{token - 4}" for token in row) for row in (tokens[0, 1:5], tokens[1, 1:])]
    (tmp_path / "text.json").write_text(json.dumps(texts))
    save(tmp_path / "right.safetensors", {"input_ids": tokens * mask, "attention_mask": mask})
    left = torch.stack([tokens[0].roll(-5), tokens[1]])
    save(tmp_path / "left.safetensors", {"input_ids": left, "attention_mask": mask.flip(1)})
    keys = [
        {"data": str(tmp_path / name), "batch_size": size, "self_written": 0}
        for name, size in (("text.json", 1), ("text.json", 2), ("right.safetensors", 2), ("left.safetensors", 2))
    ]
    manifests = [ptq_cli.inspect(quantized(tiny(), scheme="w8a8-static", calibration=each)) for each in keys]
    assert all(manifest["tensors"] == manifests[0]["tensors"] for manifest in manifests)
    assert manifests[0]["tensors"]["model.layers.1.mlp.down_proj.weight"]["inputs"]["positions"] == 205


class Handwritten(nn.Module):
    """No repeated blocks, and a branch that depends on the data."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.never = (nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, features):
        hidden = self.first(features)
        return self.left(hidden) if features.sum() > 0 else self.right(hidden)


@pytest.fixture
def handwritten(tmp_path):
    def run(inputs, **keys):
        torch.manual_seed(0)
        source = save(tmp_path / "handwritten.safetensors", Handwritten().state_dict())
        data = {"data": str(save(tmp_path / "inputs.safetensors", {"x": inputs})), "batch_size": 1}
        recipe = Recipe(calibration=data, **keys)
        return ptq_cli.quantize(source, tmp_path / "out", recipe, model_factory=Handwritten, force=True)

    return run


def test_a_branch_is_followed_and_a_layer_that_saw_nothing_is_reported(handwritten):
    inputs = randn(20, 64)
    result = handwritten(inputs)
    counts = [result["tensors"][f"{name}.weight"]["inputs"]["positions"] for name in ("first", "left", "right")]
    assert counts == [20, (inputs.sum(1) > 0).sum(), (inputs.sum(1) <= 0).sum()]
    assert "no input" in result["tensors"]["never.weight"]["fallback"]
    assert any("never.weight" in note for note in result["notes"])
    with pytest.raises(InputError, match=r"never\.weight saw no input"):
        handwritten(inputs, scheme="w8a8-static")


@pytest.mark.parametrize(
    "keys", [{"group_size": 32}, {"group_size": 32, "asymmetric": True}, {"tile_size": (8, 24)}], ids=str
)
def test_importance_lowers_the_output_error_and_a_silent_group_is_no_worse(tmp_path, handwritten, round_trip, keys):
    inputs = randn(128, 64) * randn(64, seed=1).exp()
    inputs[:, :32] = 0
    handwritten(inputs, scheme="w3a16", method="mse", **keys)
    weight = load_file(tmp_path / "handwritten.safetensors")["first.weight"]
    weighted = weights_of(tmp_path / "out")["first.weight"] - weight
    plain = round_trip(weight, scheme="w3a16", scales={"norm": 2}, **keys) - weight
    assert (inputs @ weighted.T).norm() < 0.97 * (inputs @ plain.T).norm()
    assert (
        weighted[:, : 24 if "tile_size" in keys else 32].norm()
        <= 1.002 * plain[:, : 24 if "tile_size" in keys else 32].norm()
    )


def test_nan_activations_name_the_layer(tmp_path, handwritten):
    with pytest.raises(InputError, match=r"The input of left\.weight holds NaN or Inf"):
        handwritten(torch.full((2, 64), 3e38) * (randn(2, 64) > -1))
    assert not (tmp_path / "out").exists()


def test_the_manifest_fingerprints_the_data_and_the_run_repeats(tiny, quantized, calibration):
    source = tiny(num_hidden_layers=1)
    first, again, other = (
        read_json(quantized(source, scheme="w4a16", calibration=calibration | {"seed": seed}) / "ptq_manifest.json")
        for seed in (0, 0, 1)
    )
    assert first == again
    assert first["recipe"]["calibration"]["data"] == first["calibration"]["data"] == "words.txt"
    assert first["calibration"]["data_sha256"] == other["calibration"]["data_sha256"]
    assert first["calibration"]["samples_sha256"] != other["calibration"]["samples_sha256"]


def test_a_language_model_writes_its_own_varied_text(ptq, monkeypatch, tiny):
    flags = ("--calib", "self", "--samples", "6", "--seq-len", "20", "--json", "--force", "-o", "q")
    first, again, other = (
        ptq("quantize", tiny(num_hidden_layers=1), *flags, "--seed", seed).json for seed in (0, 0, 1)
    )
    assert first["calibration"]["tokens_used"] == 120
    assert first["calibration"] == again["calibration"]
    assert first["calibration"]["samples_sha256"] != other["calibration"]["samples_sha256"]
    assert "causal language model" in ptq("quantize", tiny("bert"), *flags).err
    monkeypatch.setattr("ptq_cli.calibration.data.free_memory", lambda: 1000)
    assert ptq("quantize", tiny(), *flags).code == 3


def test_a_recipes_data_is_relative_to_it_and_inspect_shows_the_ranges(ptq, tmp_path, tiny):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "text.txt").write_text(words(500))
    (tmp_path / "recipes" / "r.yaml").write_text(
        "{scheme: fp8, calibration: {data: text.txt, seq_len: 50, samples: 9}}"
    )
    assert (
        "150 tokens used, 353 not drawn"
        in ptq("quantize", tiny(), "--config", "recipes/r.yaml", "--samples", "3", "-o", "q").out
    )
    lines = ptq("inspect", "q", "--activations").out.splitlines()
    assert sum("_proj" in line for line in lines) == 14
    assert max(map(len, lines)) <= 80
    assert "Input from -" in ptq("inspect", "q", "--tensor", "0.mlp.up_proj").out
    assert ptq("inspect", tiny(), "--activations").code == 2


def test_shipped_code_runs_only_when_trusted(ptq, monkeypatch, tmp_path, tiny, calibration):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = shutil.copytree(tiny(), tmp_path / "model")
    (source / "homemade.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'homemade'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
    changes = {"model_type": "homemade", "architectures": ["Model"], "auto_map": auto_map}
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | changes))
    command = ("quantize", source, "--calib", calibration["data"], "-o", "q")
    refused = ptq(*command)
    assert (refused.code, "--trust-remote-code" in refused.err, (tmp_path / "ran").exists()) == (2, True, False)
    assert ptq(*command, "--trust-remote-code").code == 0
    assert type(ptq_cli.load("q", trust_remote_code=True)).__name__ == "Model"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--model-factory FILE.py:NAME"),
        (("--model-factory", "mine.py"), "FILE.py:NAME"),
        (("--model-factory", "mine.py:biuld"), "Did you mean 'build'"),
        (("--model-factory", "mine.py:dict_of"), "must return a torch.nn.Module"),
        (("--model-factory", "mine.py:build"), "it needs 0.weight, 0.bias; it has no place for proj.weight"),
    ],
)
def test_a_bare_checkpoint_needs_a_factory_that_fits(ptq, tmp_path, flags, message):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(8, 8))\ndict_of = dict"
    )
    save(tmp_path / "m.safetensors", {"proj.weight": randn(8, 8)})
    result = ptq("quantize", "m.safetensors", "--calib", save(tmp_path / "d.safetensors", {"x": randn(2, 8)}), *flags)
    assert (result.code, message in result.err, "Calibrating" in result.err) == (2, True, False)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"method": "smoothquant", "calibration": None}, "Smoothing needs data"),
        ("llama", {"kv_cache": "fp8", "calibration": {"samples": 3}}, "kv_cache needs data"),
        ("bert", {"kv_cache": "fp8"}, "kv_cache needs self_attn modules"),
        ("llama", {"scheme": "fp8", "activations": {"asymmetric": True}}, "have no zero point"),
        ("llama", {"scheme": "fp8", "activations": {"strategy": "kl"}}, "evenly spaced"),
    ],
    ids=str,
)
def test_what_calibration_cannot_do_is_caught_while_planning(tiny, planned, calibration, family, keys, message):
    with pytest.raises(InputError, match=message):
        planned(tiny(family), **{"calibration": calibration} | keys)


def test_static_scales_are_refused_for_experts_that_cannot_be_watched(monkeypatch, tiny, planned, calibration):
    assert planned(tiny("gpt_oss"), scheme="w8a8-static", calibration=calibration)["layout"] == "ptq"
    monkeypatch.setattr("ptq_cli.models.streamed.separate_experts", lambda model, keys, shapes: {})
    with pytest.raises(InputError, match="no modules of their own"):
        planned(tiny("gpt_oss"), scheme="w8a8-static", calibration=calibration)
