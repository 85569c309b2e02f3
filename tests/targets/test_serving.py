"""The config that ptq writes, and what `verify --target` says of it, against vLLM's and SGLang's own matching code."""

import copy
import itertools
import json
import logging
import re
import tomllib
from pathlib import Path

import pytest
import runtimes
from packaging.requirements import Requirement
from runtimes import bits_found, needs_runtimes
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, read_json, relative_error, save

import ptq_cli
from ptq_cli import CheckError, InputError
from ptq_cli.release.declared import Declared
from ptq_cli.targets.compressed.names import SGLANG, VLLM, Naming
from ptq_cli.targets.compressed.served import ServedModel
from ptq_cli.targets.serving.lookup import ServedLookup

BLOCK = [*(f"self_attn.{each}_proj" for each in "qkvo"), *(f"mlp.{each}_proj" for each in ("gate", "up", "down"))]
FUSED_BLOCK = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
SIGLIP = [*(f"self_attn.{each}_proj" for each in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
PIXTRAL = [each.replace("self_attn", "attention").replace("mlp", "feed_forward") for each in BLOCK]
QWEN_TOWER = ["attn.qkv", "attn.proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


def under(prefix, leaves):
    return [f"{prefix}.0.{leaf}" for leaf in leaves]


def siglip(output):
    return under(
        "vision_tower.vision_model.encoder.layers", ["self_attn.qkv_proj", f"self_attn.{output}", "mlp.fc1", "mlp.fc2"]
    )


def pixtral(output):
    leaves = ["attention.qkv_proj", f"attention.{output}", "feed_forward.gate_up_proj", "feed_forward.down_proj"]
    return under("vision_tower.transformer.layers", leaves)


def qwen_tower(qkv):
    return under("visual.blocks", [f"attn.{qkv}", "attn.proj", "mlp.gate_up_proj", "mlp.down_proj"])


# For each runtime its class, the prefix of its language layers and its tower's modules, as its model files build them.
RUNTIMES = {"vllm": VLLM, "sglang": SGLANG}
LLAMA = dict.fromkeys(RUNTIMES, ("llama:LlamaForCausalLM", "model", []))
GEMMA = {
    "vllm": ("gemma3_mm:Gemma3ForConditionalGeneration", "language_model.model", siglip("out_proj")),
    "sglang": ("gemma3_mm:Gemma3ForConditionalGeneration", "language_model.model", siglip("proj")),
}
MISTRAL = {
    "vllm": ("mistral3:Mistral3ForConditionalGeneration", "language_model.model", pixtral("o_proj")),
    "sglang": ("mistral:Mistral3ForConditionalGeneration", "model", pixtral("proj")),
}
QWEN2 = {
    "vllm": ("qwen2_5_vl:Qwen2_5_VLForConditionalGeneration", "language_model.model", qwen_tower("qkv")),
    "sglang": ("qwen2_5_vl:Qwen2_5_VLForConditionalGeneration", "model", qwen_tower("qkv_proj")),
}
QWEN3 = {
    "vllm": ("qwen3_vl:Qwen3VLForConditionalGeneration", "language_model.model", qwen_tower("qkv")[:2]),
    "sglang": ("qwen3_vl:Qwen3VLForConditionalGeneration", "model.language_model", []),
}
# The model's type and that of its text, and the names in its checkpoint.
MODELS = {
    "llama": ("llama", None, "model", [], LLAMA),
    "gemma3": (
        *("gemma3", "gemma3_text", "language_model.model"),
        *(under("vision_tower.vision_model.encoder.layers", SIGLIP), GEMMA),
    ),
    "gemma3 by its loaded names": (
        *("gemma3", "gemma3_text", "model.language_model"),
        *(under("model.vision_tower.encoder.layers", SIGLIP), GEMMA),
    ),
    "mistral3": (
        *("mistral3", "mistral", "language_model.model"),
        *(under("vision_tower.transformer.layers", PIXTRAL), MISTRAL),
    ),
    "qwen2_5_vl": ("qwen2_5_vl", None, "model", under("visual.blocks", QWEN_TOWER), QWEN2),
    "qwen3_vl": ("qwen3_vl", None, "model.language_model", under("model.visual.blocks", QWEN_TOWER[:2]), QWEN3),
}
# Of the language layers, the first gets 4 bits, the second 8 and the third none.
MIXED = {
    "rules": [{"match": r"re:.*(?<!encoder)(?<!transformer)\.layers\.0\..*", "scheme": "w4a16"}],
    "scales": {"signed": False},
    "ignore": ["*.layers.2.*"],
}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A folder with a matrix for each module. Only names matter here, so transformers is not asked to build it."""

    def no_graph(*_):
        raise InputError("it is a sketch")

    monkeypatch.setattr("ptq_cli.models.meta.ask_transformers", no_graph)
    monkeypatch.setattr("ptq_cli.plan.survey.known_graph", lambda *_: None)
    monkeypatch.setattr("ptq_cli.plan.survey.checked_against_config", lambda plan, _: plan)

    def folder(modules, **config):
        save(tmp_path / "model" / "model.safetensors", {f"{name}.weight": randn(128, 128) for name in modules})
        config["architectures"] = ["SketchForConditionalGeneration"]
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))
        return tmp_path / "model"

    return folder


@pytest.fixture
def sketch(checkpoint):
    def folder(model):
        kind, text, prefix, tower, _ = MODELS[model]
        modules = [f"{prefix}.layers.{index}.{leaf}" for index in range(3) for leaf in BLOCK]
        return checkpoint(modules + tower, model_type=kind, **({"text_config": {"model_type": text}} if text else {}))

    return folder


def section_of(folder):
    return read_json(folder / "config.json")["quantization_config"]


def objections(folder, target, **options):
    try:
        ptq_cli.verify(folder, target=target, **options)
    except CheckError as error:
        failed = [check for check in error.document["checks"] if check["status"] == "failed"]
        return " ".join(each for check in failed for each in (check["message"], *check["details"]))
    return ""


def as_another_tools(folder, change):
    """A copy without the manifest and its hashes, whose config was edited."""
    other = folder.with_name("other")
    save(other / "model.safetensors", load_file(folder / "model.safetensors"))
    config = read_json(folder / "config.json")
    change(config["quantization_config"])
    (other / "config.json").write_text(json.dumps(config))
    return other


def without_runtime_names(section):
    for entries in (section["ignore"], *(group["targets"] for group in section["config_groups"].values())):
        entries[:] = [entry for entry in entries if not re.search(r"^re:|qkv_proj|gate_up_proj|\.proj$", entry)]


@needs_runtimes
@pytest.mark.parametrize("quantize_vision", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_both_runtimes_find_the_scheme_of_every_module(sketch, quantized, model, quantize_vision):
    folder = quantized(sketch(model), **MIXED, quantize_vision=quantize_vision)
    for runtime, (model_class, prefix, tower) in MODELS[model][-1].items():
        expected = {f"{prefix}.layers.{i}.{leaf}": bits for i, bits in enumerate((4, 8, None)) for leaf in FUSED_BLOCK}
        expected |= dict.fromkeys(tower, 8 if quantize_vision else None)
        assert bits_found(runtime, model_class, section_of(folder), expected) == expected, runtime
        if (model, runtime, quantize_vision) == ("qwen3_vl", "sglang", True):
            assert "only in float (model.visual." in objections(folder, runtime)
        else:
            assert objections(folder, runtime) == ""


@needs_runtimes
@pytest.mark.parametrize("model", MODELS)
def test_verify_looks_modules_up_as_the_runtimes_do_whichever_entries_a_config_has(sketch, quantized, model):
    source = sketch(model)
    whole, config = section_of(quantized(source, **MIXED)), read_json(source / "config.json")
    weights = list(load_file(source / "model.safetensors"))
    plain = copy.deepcopy(whole)
    without_runtime_names(plain)
    by_class = copy.deepcopy(plain)
    by_class["config_groups"]["group_1"]["targets"] = ["Linear"]
    ignores = [plain["ignore"], ["mlp.down_proj", r"re:.*\.k_proj$"], [r"re:^model\.language_model\.layers\.1"], []]
    for runtime, section, ignore in itertools.product(RUNTIMES, (whole, plain, by_class), ignores):
        section, served = section | {"ignore": ignore}, ServedModel(RUNTIMES[runtime], config)
        lookup = ServedLookup(served, Declared.of({"quantization_config": section}))
        for module in served.modules(name for name in weights if not served.builds_in_float(name)):
            try:
                theirs = bits_found(runtime, MODELS[model][-1][runtime][0], section, [module.name])[module.name]
            except ValueError:
                theirs = "stops"
            ignored = lookup.ignored_parts(module)
            group = None if ignored == {True} else lookup.group_of(module)
            is_unlisted = not (group or ignored == {True}) and served.runtime.refuses_unlisted
            ours = "stops" if len(ignored) > 1 or is_unlisted else group and group.weights.num_bits
            assert ours == theirs, (runtime, module.name, ignore)


@needs_runtimes
@pytest.mark.parametrize(
    ("model_type", "model_class"),
    [
        ("llama", "llama:LlamaForCausalLM"),
        ("qwen2", "qwen2:Qwen2ForCausalLM"),
        ("qwen3", "qwen3:Qwen3ForCausalLM"),
        ("qwen3_moe", "qwen3_moe:Qwen3MoeForCausalLM"),
        ("qwen3_5", "qwen3_5:Qwen3_5ForCausalLM"),
        ("gemma2", "gemma2:Gemma2ForCausalLM"),
        ("gemma3_text", "gemma3_causal:Gemma3ForCausalLM"),
        ("nemotron_h", "nemotron_h:NemotronHForCausalLM"),
    ],
)
def test_the_table_has_the_fused_modules_that_sglangs_class_declares(model_type, model_class):
    declared = runtimes.class_attribute("sglang", model_class, "packed_modules_mapping") or {}
    table = RUNTIMES["sglang"]
    assert set(table.models.get(model_type, Naming()).targeted_by_members) == set(declared)
    assert all(table.fused[tuple(members)] == name for name, members in declared.items())


def test_verify_fails_targets_that_name_only_the_members_of_a_fused_module(sketch, quantized):
    folder = as_another_tools(quantized(sketch("llama"), **MIXED), without_runtime_names)
    assert "model.layers.0.self_attn.qkv_proj has to be in targets" in objections(folder, "sglang")
    assert objections(folder, "vllm") == ""


@pytest.mark.parametrize("model", ["gemma3", "mistral3"])
def test_verify_fails_a_float_tower_that_sglang_would_build_quantized(sketch, quantized, model):
    def by_class(section):
        without_runtime_names(section)
        section["config_groups"]["group_0"]["targets"] = ["Linear"]

    folder = as_another_tools(quantized(sketch(model), scales={"signed": False}), by_class)
    assert re.search(r"module vision_tower\S+\.proj for w8a16 channel, but \S+ is float", objections(folder, "sglang"))
    assert objections(folder, "vllm") == ""


def test_verify_fails_an_ignore_entry_that_transformers_knows_by_another_name(tiny, quantized):
    def checkpoint_names(section):
        section["ignore"] = [entry for entry in section["ignore"] if not entry.startswith(("model.vision", "re:"))]

    folder = quantized(tiny("llava"))
    assert objections(folder, "transformers") == ""
    assert "build its module model.vision_tower." in objections(
        as_another_tools(folder, checkpoint_names), "transformers"
    )


@needs_runtimes
def test_a_float_tower_is_ignored_whatever_a_runtime_calls_its_parts(checkpoint, quantized):
    folder = quantized(checkpoint(["model.layers.0.mlp.fc1", "model.audio_tower.layers.0.attn.out"], model_type="new"))
    expected = {"model.layers.0.mlp.fc1": 8, "audio_tower.blocks.0.attn.proj": None}
    assert bits_found("sglang", "llama:LlamaForCausalLM", section_of(folder), expected) == expected


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_other_runtimes_names_do_not_disturb_transformers(tiny, quantized, caplog, family):
    rules = [{"match": r"re:.*(gate|up)_proj" if family == "llama" else "*.shared_experts.*", "scheme": "w4a16"}]
    folder = quantized(tiny(family), rules=rules, group_size=32, scales={"signed": False})
    with caplog.at_level(logging.WARNING):
        assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5
    assert not [message for message in caplog.messages if re.match("Could not match `(?!re:)", message)]
    assert objections(folder, "vllm") == ""


@pytest.mark.parametrize("target", ["auto", "vllm", "sglang"])
def test_the_indexer_stays_in_float(checkpoint, quantized, target):
    modules = [f"model.layers.0.self_attn.indexer.{leaf}" for leaf in ("wq_b", "wk", "weights_proj")]
    folder = quantized(checkpoint(modules, model_type="deepseek_v32"), target=target)
    records = ptq_cli.inspect(folder)["tensors"]
    assert [records[f"{name}.weight"]["quantized"] for name in modules] == [True, False, False]
    assert set(modules[1:]) <= set(section_of(folder)["ignore"])


def test_verify_fails_a_quantized_indexer(monkeypatch, checkpoint, quantized):
    with monkeypatch.context() as patch:
        patch.setattr(ServedModel, "builds_in_float", lambda *_: False)
        folder = quantized(checkpoint(["model.layers.0.self_attn.indexer.wk"]), scales={"signed": False})
    assert all("only in float" in objections(folder, runtime) for runtime in RUNTIMES)


def test_a_tower_that_sglang_builds_in_float_is_kept_for_it_alone(sketch, planned):
    source, name = sketch("qwen3_vl"), "model.visual.blocks.0.attn.qkv.weight"
    for target in ("auto", "vllm", "sglang"):
        record = planned(source, target=target, quantize_vision=True)["tensors"][name]
        assert record["quantized"] == (target != "sglang")


@needs_runtimes
def test_the_plan_refuses_just_the_shapes_that_sglangs_marlin_does(planned):
    check = runtimes.definitions("sglang")["_check_marlin_supports_padded_shape"]
    for rows, columns in itertools.product((8, 64, 72, 128, 192, 576), (96, 128, 192, 576)):
        tensors = {"o_proj.weight": randn(rows, columns)}
        try:
            check(-(-rows // 64) * 64, columns, columns, -1)
        except ValueError:
            with pytest.raises(InputError, match=f"gets {rows} x {columns}"):
                planned(tensors, target="sglang")
        else:
            assert planned(tensors, target="sglang")["layout"] == "compressed-tensors"


def test_the_widths_of_smollm2_suit_vllm_and_fp8_but_not_sglangs_integers(planned, quantized):
    attention = {f"{leaf}_proj.weight": randn(rows, 576) for leaf, rows in zip("qkv", (576, 192, 192), strict=True)}
    with pytest.raises(InputError, match="gets 960 x 576"):
        planned(attention, target="sglang")
    assert "gets 960 x 576" in objections(quantized(attention, target="vllm"), "sglang")
    assert objections(quantized(attention, scheme="fp8-dynamic", target="sglang"), "sglang") == ""
    fused_to_fit = {f"{leaf}_proj.weight": randn(192, 576) for leaf in ("gate", "up")}
    assert planned(fused_to_fit, target="sglang")["layout"] == "compressed-tensors"


def test_each_gpus_share_has_to_suit_sglangs_marlin(planned, quantized):
    tensors = {"down_proj.weight": randn(192, 384)}
    assert objections(folder := quantized(tensors, target="sglang"), "sglang", tensor_parallel=3) == ""
    assert "gets 192 x 192" in objections(folder, "sglang", tensor_parallel=2)
    assert planned(tensors, target="vllm", tensor_parallel=2)["layout"] == "compressed-tensors"
    with pytest.raises(InputError, match="gets 192 x 192"):
        planned(tensors, target="sglang", tensor_parallel=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scheme": "w8a16", "asymmetric": True}, "zero points only with 4 bits"),
        ({"scheme": "w4a16", "asymmetric": True}, None),
        ({"scheme": "mxfp8a16"}, "no kernel for mxfp8a16"),
        ({"scheme": "mxfp4a16"}, None),
    ],
    ids=str,
)
def test_the_schemes_that_sglang_has_kernels_for(planned, keys, message):
    tensors = {"o_proj.weight": randn(128, 128)}
    if message:
        with pytest.raises(InputError, match=message):
            planned(tensors, target="sglang", **keys)
    else:
        assert planned(tensors, target="sglang", **keys)["layout"] == "compressed-tensors"


@needs_runtimes
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_our_requirements_admit_the_versions_that_a_runtime_pins(runtime):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ours = {each.name.lower(): each.specifier for each in map(Requirement, project["dependencies"])}
    metadata = next(runtimes.SOURCES.glob(f"{runtime}-*/METADATA")).read_text()
    theirs = map(Requirement, re.findall(r"^Requires-Dist: (.*)", metadata, re.M))
    pins = [(each.name.lower(), pin.version) for each in theirs for pin in each.specifier if pin.operator == "=="]
    assert (shared := [(name, version) for name, version in pins if name in ours])
    assert [(name, version) for name, version in shared if version not in ours[name]] == []
