"""Mixtures of experts, with one matrix for each expert or 3-D tensors for all, judged by transformers."""

import contextlib
import re
import shutil

import families
import pytest
import torch
from safetensors.torch import load_file
from support import TOKENS, load_in_transformers, logits, randn, read_json, relative_error, save, tiny_model

import ptq_cli
from ptq_cli import InputError
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.checkpoint.stacks import unstacked
from ptq_cli.models.code import ModelCode
from ptq_cli.models.graph import expert_place
from ptq_cli.models.streamed import StreamedModel, weights_of

FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3"]
STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture
def stacked(tiny, tmp_path):
    def folder(family):
        source = shutil.copytree(tiny(family), tmp_path / "stacked")
        save(source / "model.safetensors", tiny_model(family).state_dict())
        return source

    return folder


def exported(ptq, folder):
    assert ptq("export", folder, "--to", "float", "-o", f"{folder}-float").code == 0
    return folder.with_name(f"{folder.name}-float")


@pytest.mark.parametrize(
    ("family", "is_stacked", "calibrated"),
    # Every pair of values meets.
    [
        (family, is_stacked, is_stacked != (family == "qwen3_moe"))
        for family in FAMILIES
        for is_stacked in (False, True)
    ],
)
def test_transformers_gives_the_logits_of_the_dequantized_weights(
    ptq, tiny, stacked, quantized, calibration, family, is_stacked, calibrated
):
    source = stacked(family) if is_stacked else tiny(family)
    folder = quantized(source, scheme="w4a16", target="transformers", calibration=calibration if calibrated else None)
    expected, original = logits(load_in_transformers(exported(ptq, folder))), logits(tiny_model(family))
    assert relative_error(logits(load_in_transformers(folder)), expected) < 1e-5
    assert relative_error(logits(ptq_cli.load(folder)), expected) < 1e-5
    assert 0.01 < relative_error(expected, original) < 0.35
    records = read_json(folder / "ptq_manifest.json")["tensors"]
    assert records.keys() == load_file(source / "model.safetensors").keys()
    assert all(record["quantized"] for name, record in records.items() if ".experts." in name)
    assert {record["reason"] for name, record in records.items() if name.endswith(".gate.weight")} == {"expert router"}
    ptq_cli.verify(folder, against=source, target="transformers")


def test_both_forms_give_the_same_tensors(tiny, stacked, quantized):
    first, second = (quantized(source, scheme="w3a16") for source in (tiny("qwen3_moe"), stacked("qwen3_moe")))
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_scales_run_along_each_experts_outputs(ptq, quantized, is_transposed):
    sizes = torch.logspace(-4, 0, 3 * 128).view(3, 128, 1)
    tensors = {"mlp.experts.gate_up_proj": randn(3, 128, 64) * sizes, "mlp.experts.down_proj": randn(3, 64, 64)}
    folder = quantized({name: each.mT if is_transposed else each for name, each in tensors.items()})
    restored = load_file(exported(ptq, folder) / "model.safetensors")["mlp.experts.gate_up_proj"]
    assert relative_error((restored.mT if is_transposed else restored) / sizes, randn(3, 128, 64)) < 0.01
    assert len(ptq_cli.inspect(folder, tensor="gate_up_proj")["scales"]) == 3 * 128
    assert len(ptq_cli.inspect(folder, tensor="experts.2.up_proj")["scales"]) == 64


def test_every_command_takes_a_release_of_stacks(ptq, stacked, quantized, calibration):
    source = stacked("qwen3_moe")
    old, new = (quantized(source, scheme=scheme) for scheme in ("w8a16", "w4a16"))
    assert "3.up_proj" in ptq("inspect", new, "--filter", "experts", "--experts").out
    assert ptq("inspect", new, "--html", "a.html", "--csv", "a.csv").code == 0
    assert ptq("diff", old, new, "--max-sqnr-drop", 3).code == 1
    assert ptq("quantize", source, "--dry-run", "--json").json["tensors"][STACK]["quantized"]
    figures = ptq_cli.evaluate(new, source, calibration["data"], samples=2, seq_len=32, per_layer=True)
    assert 15 < figures["layers"]["model.layers.0.mlp.experts.1.up_proj.weight"]["sqnr_db"] < 25


def test_ignored_stacks_stay_as_they_are(stacked, quantized):
    source = stacked("qwen3_moe")
    folder = quantized(source, ignore=["*.experts.*"], target="transformers")
    assert torch.equal(load_file(folder / "model.safetensors")[STACK], load_file(source / "model.safetensors")[STACK])
    assert relative_error(logits(load_in_transformers(folder)), logits(tiny_model("qwen3_moe"))) < 0.05


def test_experts_that_no_runtime_takes_apart_need_our_layout(tiny, quantized, calibration):
    folder = quantized(tiny("gpt_oss"), calibration=calibration)
    manifest = read_json(folder / "ptq_manifest.json")
    assert manifest["layout"] == "ptq" and not any(each.get("fallback") for each in manifest["tensors"].values())
    assert manifest["tensors"][STACK]["rounding"]["end_loss"] == "kl"
    found, original = ptq_cli.load(folder).state_dict(), tiny_model("gpt_oss").state_dict()
    assert 1e-4 < relative_error(found[STACK], original[STACK]) < 0.1
    with pytest.raises(InputError, match="as separate matrices"):
        quantized(tiny("gpt_oss"), target="vllm")


@pytest.mark.parametrize("rule", ["*.experts.*", "*.self_attn.*"])
def test_experts_get_their_own_scheme_in_a_mixture(tiny, quantized, rule):
    folder = quantized(tiny("deepseek_v3"), scheme="w8a16", rules=[{"match": rule, "scheme": "w4a16"}])
    assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5
    ptq_cli.verify(folder, target="transformers")


@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES,
        *("gpt_oss", "granitemoe", "llama4_text", "aria_text", "jetmoe", "param2moe", "muse_spark", "dbrx"),
        *("inkling_mm_model", "inkling2_text", "ernie4_5_vl_moe"),
    ],
)
@torch.no_grad()
def test_separate_experts_compute_what_transformers_does(tmp_path, family):
    model = families.build(family)
    for weight in (each for name, each in model.named_parameters() if re.search("experts|_linear", name)):
        weight.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    source = unstacked(whole := open_checkpoint(tmp_path), whole.tensors)
    stream, inputs = StreamedModel(source, ModelCode(), weights_of(source)), families.inputs(model)
    stream.prepare("cpu", torch.float32)
    assert stream.is_whole == (family in ("param2moe", "inkling2_text", "ernie4_5_vl_moe"))
    assert len(stream.aliases) == sum(expert_place(name) is not None for name in source.tensors) > 0
    with contextlib.ExitStack() as held:
        for block in stream.blocks:
            held.enter_context(stream.holding(block))
        assert relative_error(stream.model(**inputs).logits, model(**inputs).logits) < 1e-4


def test_each_expert_sees_the_tokens_that_the_router_sends(tmp_path, tiny, quantized):
    tokens = TOKENS.repeat(4, 1).roll(5) + torch.arange(8)[:, None]
    data = save(tmp_path / "tokens.safetensors", {"input_ids": tokens})
    folder = quantized(tiny("mixtral"), method="mse", calibration={"data": str(data)})
    routed = tiny_model("mixtral")(tokens, output_router_logits=True).router_logits
    expected = [each.topk(2).indices.flatten().bincount().tolist() for each in routed]
    assert list(read_json(folder / "ptq_manifest.json")["expert_tokens"].values()) == expected


@pytest.mark.parametrize(
    "keys",
    [{"method": "mse"}, {}, {"scheme": "fp8", "target": "vllm"}],
    ids=str,
)
def test_an_expert_that_the_router_never_picks(tmp_path, tiny, quantized, calibration, keys):
    source = shutil.copytree(tiny("deepseek_v3"), tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][2] = -100
    save(source / "model.safetensors", tensors)
    folder = quantized(source, calibration=calibration, **keys)
    manifest = read_json(folder / "ptq_manifest.json")
    fallen = {name: record["fallback"] for name, record in manifest["tensors"].items() if record.get("fallback")}
    names = [f"model.layers.1.mlp.experts.2.{leaf}_proj.weight" for leaf in ("down", "gate", "up")]
    if keys.get("method") == "mse":
        assert list(fallen) == names and all("saw 0 tokens" in fallback for fallback in fallen.values())
    else:
        assert not fallen and "fitted on others' tokens" in str(manifest["notes"])
        assert all(manifest["tensors"][name]["inputs"]["borrowed"] > 64 for name in names)
    assert manifest["expert_tokens"]["model.layers.1.mlp.experts"][2] == 0
    assert "saw from 0 to" in str(manifest["notes"])
    ptq_cli.verify(folder, against=source)
    if keys.get("method") == "mse":
        ours, plain = (load_file(each / "model.safetensors") for each in (folder, quantized(source)))
        name = "model.layers.1.mlp.experts.2.up_proj.weight_packed"
        assert (ours[name] == plain[name]).float().mean() > 0.2


def test_error_feedback_reaches_the_experts(tiny, quantized, calibration):
    def experts_sqnr(method):
        keys = {"scheme": "w3a16", "method": method, "calibration": calibration | {"samples": 32}}
        folder = quantized(source := tiny("mixtral", num_hidden_layers=1), **keys)
        layers = ptq_cli.evaluate(folder, source, calibration["data"], seq_len=32, per_layer=True)["layers"]
        return torch.tensor([each["sqnr_db"] for name, each in layers.items() if "experts" in name]).mean()

    assert experts_sqnr("realign") > experts_sqnr("mse") + 1


@pytest.mark.parametrize(
    ("keys", "refusing"),
    [
        ({"scheme": "w4a16"}, []),
        ({"scheme": "fp8-dynamic"}, []),
        *(({"scheme": name}, ["transformers"]) for name in ("nvfp4a16",)),
        *(({"scheme": name}, ["transformers", "sglang"]) for name in ("w8a8", "mxfp8")),
        ({"scheme": "w4a16", "asymmetric": True}, ["transformers", "sglang"]),
        ({"scheme": "w8a8", "granularity": "tensor"}, ["transformers", "sglang", "vllm"]),
        ({"rules": [{"match": "*.1.mlp.experts.*", "scheme": "w4a16"}]}, ["transformers", "sglang", "vllm"]),
    ],
    ids=str,
)
def test_the_plan_knows_what_each_target_misreads(tiny, planned, keys, refusing):
    for target in refusing:
        with pytest.raises(InputError, match="experts"):
            planned(tiny("qwen3_moe"), target=target, **keys)
    for target in {"transformers", "sglang", "vllm"} - set(refusing):
        assert (
            "transformers will not load" in str(planned(tiny("qwen3_moe"), target=target, **keys)["notes"])
        ) == bool(refusing)


@pytest.mark.parametrize("shape", [(64, 128), None])
def test_experts_of_unequal_shape_are_refused(tmp_path, tiny, planned, shape):
    source = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    del tensors[name := "model.layers.0.mlp.experts.3.up_proj.weight"]
    save(source / "model.safetensors", tensors | ({name: randn(*shape)} if shape else {}))
    with pytest.raises(InputError, match=r"equal shape.*experts\.3\.up_proj is (\[64, 128\]|missing)"):
        planned(source)
    with pytest.raises(InputError, match="does not fit"):
        planned({"experts.gate_up_proj": randn(4, 64, 32), "experts.down_proj": randn(3, 32, 32)})


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_vision_tower_is_kept_unless_asked_for(tmp_path, tiny, quantized, calibration, family):
    source = shutil.copytree(tiny(family), tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    folder = quantized(source, scheme="w4a16", calibration=calibration)
    assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5
    stored = load_file(folder / "model.safetensors")
    assert all(torch.equal(stored[name], each) for name, each in tensors.items() if "language_model" not in name)
    assert not any("language_model" in name and name.endswith("proj.weight") for name in stored)

    save(source / "model.safetensors", tensors | {"mtp.fc.weight": randn(8, 8)})
    stored = load_file(quantized(source, quantize_vision=True) / "model.safetensors")
    assert any("vision_tower" in name and name.endswith("weight_scale") for name in stored)
    assert torch.equal(stored["mtp.fc.weight"], randn(8, 8))


def test_dbrxs_flat_stacks_are_split_unless_a_runtime_is_named(ptq, tmp_path, quantized):
    families.build("dbrx").save_pretrained(source := tmp_path / "dbrx")
    name, folder = "transformer.blocks.1.ffn.experts.mlp.w2", quantized(source)
    original, restored = (load_file(each / "model.safetensors")[name] for each in (source, exported(ptq, folder)))
    assert 0 < relative_error(restored, original) < 0.01
    ptq_cli.verify(folder, against=source)
    assert not ptq_cli.inspect(quantized(source, target="transformers"))["tensors"][name]["quantized"]
