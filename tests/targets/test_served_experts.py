"""Which runtimes load a mixture of experts, and what the plan says of those that do not."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import as_printed, edit_json, load_in_transformers, logits, read_json, relative_error, save, tiny_model

import ptq_cli

MIXTURE = "model.layers.0.block_sparse_moe"
LLAMA_4 = {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 32}


def section_of(folder):
    return read_json(folder / "config.json")["quantization_config"]


@pytest.mark.parametrize("keys", [{}, {"scheme": "w4a16"}, {"scheme": "w4a16", "target": "sglang"}], ids=str)
def test_granite_is_written_for_the_servers(tmp_path, tiny, keys):
    document = ptq_cli.quantize(source := tiny("granitemoe"), folder := tmp_path / "out", ptq_cli.Recipe(**keys))
    assert document["layout"] == "compressed-tensors" and "transformers will not load" in str(document["notes"])
    stored, targets = load_file(folder / "model.safetensors"), ["sglang", keys.get("target", "vllm")]
    assert all(f"{MIXTURE}.experts.3.{leaf}_proj.weight_packed" in stored for leaf in ("gate", "up", "down"))
    assert all(ptq_cli.verify(folder, against=source, target=each)["passed"] for each in targets)
    assert relative_error(logits(as_printed(document["load_with"])), logits(tiny_model("granitemoe"))) < 0.3
    with pytest.raises(ValueError, match=r"for vLLM, SGLang or ptq_cli\.load"):
        load_in_transformers(folder)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("form", ["apart", "input_linear.weight", "experts.gate_up_proj"])
def test_transformers_loads_no_packed_form_of_granites_experts(tiny, quantized, form, dequantize):
    """Once it does, Granite needs no layout that is only for servers."""
    folder = quantized(tiny("granitemoe"), scheme="w4a16")
    settings = {"quantization_status": "compressed", "dequantize": dequantize}
    edit_json(folder / "config.json", quantization_config=section_of(folder) | settings)
    stored = load_file(folder / "model.safetensors")
    for suffix in ("packed", "scale") if form != "apart" else ():
        names = [[f"{MIXTURE}.experts.{n}.{leaf}_proj.weight_{suffix}" for leaf in ("gate", "up")] for n in range(4)]
        stored[f"{MIXTURE}.{form}_{suffix}"] = torch.stack([torch.cat(list(map(stored.pop, each))) for each in names])
    save(folder / "model.safetensors", stored)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert f"{MIXTURE}.experts.gate_up_proj" in report["missing_keys"]


def test_ignored_experts_are_ignored_under_the_name_that_servers_look_up(tiny, quantized):
    from compressed_tensors.utils.match import match_name

    folder = quantized(tiny("granitemoe"), ignore=["*put_linear*"])
    assert any(match_name(f"{MIXTURE}.experts.0.gate_proj", each) for each in section_of(folder)["ignore"])
    assert relative_error(logits(load_in_transformers(folder)), logits(tiny_model("granitemoe"))) < 0.05


def test_llama_4_is_solved_and_loads_in_transformers(tiny, quantized, calibration):
    folder = quantized(tiny("llama4_text", **LLAMA_4), scheme="w4a16", target="transformers", calibration=calibration)
    assert not any(each.get("fallback") for each in read_json(folder / "ptq_manifest.json")["tensors"].values())
    assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5


def test_with_no_flags_experts_have_groups_and_every_runtime_takes_them(tiny, quantized, planned):
    folder = quantized(source := tiny("qwen3_moe"))
    assert [each["weights"]["group_size"] for each in section_of(folder)["config_groups"].values()] == [128]
    assert all(ptq_cli.verify(folder, target=each)["passed"] for each in ("transformers", "vllm", "sglang"))
    assert "will not load" not in str(planned(source)["notes"])
    assert "group" not in str(section_of(quantized(source, granularity="channel"))["config_groups"]["group_0"])


def test_the_plan_names_the_servers_that_will_not_load_it(tiny, planned):
    notes = str(planned(tiny("qwen3_moe"), scheme="w3a16")["notes"])
    assert "sglang will not load the result: weight-only integers must have 4 or 8 bits" in notes


def test_experts_have_no_negative_scales_without_a_target(tiny, quantized):
    stored = load_file(quantized(tiny("qwen3_moe"), scheme="w4a16") / "model.safetensors")
    signed = {name for name, each in stored.items() if name.endswith("_scale") and each.min() < 0}
    assert signed and not any("experts" in name for name in signed)


@pytest.mark.parametrize("keys", [{"scheme": "nvfp4a16"}, {"scheme": "w4a16", "asymmetric": True}], ids=str)
def test_transformers_stops_at_experts_that_it_would_misread(tiny, quantized, keys):
    folder = quantized(tiny("qwen3_moe", torch.bfloat16), target="vllm", **keys)
    assert ptq_cli.verify(folder, target="vllm")["passed"]
    with pytest.raises(ValueError, match=r"for vLLM, SGLang or ptq_cli\.load"):
        load_in_transformers(folder)


def test_vllm_takes_a_scale_per_channel_for_experts_only_at_marlins_widths(tiny, planned, quantized):
    source, keys = tiny("qwen3_moe"), {"scheme": "w5a16", "granularity": "channel", "scales": {"signed": False}}
    with pytest.raises(ptq_cli.InputError, match="rejects or misreads experts"):
        planned(source, target="vllm", **keys)
    with pytest.raises(ptq_cli.CheckError, match="rejects or misreads experts"):
        ptq_cli.verify(quantized(source, **keys), target="vllm")
    assert "other than Hopper" in str(planned(source, target="vllm", granularity="channel")["notes"])


def test_a_rule_for_another_layer_leaves_the_experts_their_groups(tiny, quantized):
    folder = quantized(tiny("qwen3_moe"), rules=[{"match": "*.o_proj", "granularity": "channel"}])
    [experts] = (each for each in section_of(folder)["config_groups"].values() if "experts" in each["targets"][-1])
    assert experts["weights"]["strategy"] == "group"
