"""Results as their users load and use them, and `verify` asking transformers itself."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import TOKENS, as_printed, edit_json, logits, randn, read_json, save

import ptq_cli
from ptq_cli import CheckError, InputError
from ptq_cli.base.files import sha256

MIXED = "rules: [{match: 're:.*\\.0\\..*', scheme: w4a16}]"


def failures(folder, **options):
    with pytest.raises(CheckError) as caught:
        ptq_cli.verify(folder, **options)
    return {check["name"]: check["message"] for check in caught.value.document["checks"] if check["status"] == "failed"}


def as_foreign(folder):
    """With no manifest, so that no hash stands between an edit and the check under test."""
    (folder / "ptq_manifest.json").unlink()
    save(folder / "model.safetensors", load_file(folder / "model.safetensors"))
    return folder


def edit_quantization(folder, **changes):
    section = read_json(folder / "config.json")["quantization_config"]
    edit_json(folder / "config.json", quantization_config=section | changes)


@pytest.mark.parametrize("recipe", ["scheme: w4a16", MIXED])
def test_a_family_whose_modules_are_renamed_gives_the_logits_of_its_float_export(ptq, tiny, tmp_path, recipe):
    assert "backbone.layers.0.mixer.in_proj.weight" in load_file(tiny("nemotron_h") / "model.safetensors")
    (tmp_path / "recipe.yaml").write_text(recipe)
    printed = ptq("quantize", tiny("nemotron_h"), "--config", "recipe.yaml", "--target", "transformers", "-o", "q").out
    ptq("export", "q", "--to", "float", "-o", "float")
    assert torch.equal(logits(as_printed(printed)), logits(transformers.AutoModelForCausalLM.from_pretrained("float")))
    assert ptq("verify", "q", "--target", "transformers", "--run").code == 0


@pytest.mark.parametrize(("recipe", "lines"), [("scheme: w8a16", 2), ("scheme: w3a16", 2), (MIXED, 4)])
def test_generate_works_where_it_calls_the_encoder_first(ptq, tiny, tmp_path, recipe, lines):
    (tmp_path / "recipe.yaml").write_text(recipe)
    printed = ptq("quantize", tiny("whisper"), "--config", "recipe.yaml", "-o", "q", "--json").json["load_with"]
    assert len(printed) == lines
    assert "transformers.WhisperForConditionalGeneration" in printed[1]
    theirs, ours = (m.generate(randn(2, 8, 24), max_new_tokens=4) for m in (as_printed(printed), ptq_cli.load("q")))
    assert torch.equal(theirs, ours)


@pytest.mark.parametrize("keys", [{}, {"scheme": "w8a8"}, {"scheme": "fp8-dynamic"}, {"scheme": "nvfp4a16"}], ids=str)
def test_t5_generates_by_the_printed_line(tiny, tmp_path, keys):
    document = ptq_cli.quantize(tiny("t5", torch.bfloat16), tmp_path / "q", ptq_cli.Recipe(**keys))
    assert as_printed(document["load_with"]).generate(TOKENS, min_new_tokens=3, max_new_tokens=3).shape == (2, 4)
    assert ptq_cli.verify(tmp_path / "q", run=True)["checks"][-1]["message"].startswith("`generate` gave")


@pytest.mark.parametrize(
    ("family", "recipe"), [("bert", "scheme: w8a8"), ("bert", MIXED), ("qwen3", "scheme: w8a16"), ("qwen3", MIXED)]
)
def test_sentence_transformers_encodes(ptq, tiny, tmp_path, family, recipe):
    from sentence_transformers import SentenceTransformer

    original = SentenceTransformer(str(tiny(family)))
    original.save(str(tmp_path / "embedder"), create_model_card=False)
    (tmp_path / "recipe.yaml").write_text(recipe)
    model = as_printed(ptq("quantize", "embedder", "--config", "recipe.yaml", "-o", "q").out)
    texts = ["w1 w2 w3", "w4 w5"]
    assert 0.98 < original.similarity_pairwise(original.encode(texts), model.encode(texts)).min() < 1
    assert "`encode` gave" in ptq("verify", "q", "--run").out


def test_a_cross_encoder_predicts_with_no_word_from_us(tiny, quantized):
    from sentence_transformers import CrossEncoder

    source = tiny("bert", num_labels=1)
    before, after = (CrossEncoder(str(each)).predict([("w1 w2", "w3")]) for each in (source, quantized(source)))
    assert after == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "needs model.layers.2."),
        ({"num_hidden_layers": 1}, "has no place for model.layers.1."),
        ({"vocab_size": 100}, "has other shapes for lm_head.weight"),
        ({"intermediate_size": 128}, "has other shapes for model.layers.0.mlp.down_proj"),
        ({"model_type": "homemade"}, "no model of type 'homemade'"),
    ],
)
def test_the_loader_check_fails_on_what_transformers_would_invent_or_drop(tiny, quantized, changes, message):
    folder = as_foreign(quantized(tiny()))
    assert ptq_cli.verify(folder, target="transformers")["passed"]
    edit_json(folder / "config.json", **changes)
    assert message in failures(folder, target="transformers")["loader"]


def test_targets_by_the_files_names_fail_the_loader_check(tiny, quantized):
    folder = as_foreign(quantized(tiny("nemotron_h"), scheme="w4a16"))
    group = read_json(folder / "config.json")["quantization_config"]["config_groups"]["group_0"]
    edit_quantization(folder, config_groups={"group_0": group | {"targets": [r"re:backbone\.layers.*_proj"]}})
    assert "needs model.layers.0.mixer.in_proj.weight" in failures(folder, target="transformers")["loader"]


@pytest.mark.parametrize("bits", [3, 4])
def test_the_loader_check_takes_packed_experts(tiny, quantized, bits):
    checks = ptq_cli.verify(quantized(tiny("mixtral"), scheme=f"w{bits}a16"), target="transformers", run=True)["checks"]
    assert [check["status"] for check in checks[-3:]] == ["passed"] * 3


def test_the_loader_check_takes_widths_that_fill_no_whole_word_and_prints_nothing(ptq, tiny):
    assert ptq("quantize", tiny("bert", intermediate_size=70), "-o", "q").err == "Quantizing...\n"
    assert ptq("verify", "q", "--target", "transformers", "--run").code == 0


def test_running_finds_a_model_that_loads_with_wrong_weights(tiny, quantized):
    folder = quantized(tiny("qwen3_moe", torch.bfloat16), scheme="nvfp4a16", target="vllm")
    edit_quantization(folder, quantization_status="compressed")  # which no longer stops transformers
    config = {"sha256": sha256(folder / "config.json"), "bytes": (folder / "config.json").stat().st_size}
    edit_json(manifest := folder / "ptq_manifest.json", files=read_json(manifest)["files"] | {"config.json": config})
    assert "run" in failures(folder, run=True)


def test_running_finds_a_model_that_overflows(tiny, quantized, tmp_path):
    source = shutil.copytree(tiny(dtype=torch.float16), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.post_attention_layernorm.weight"] *= 60_000
    save(source / "model.safetensors", tensors)
    assert "computes NaN or Inf" in failures(quantized(source), run=True)["run"]


def test_running_takes_the_ptq_layout_and_says_when_it_cannot_call_a_model(tiny, quantized):
    assert ptq_cli.verify(quantized(tiny("gpt2")), run=True)["checks"][-1]["status"] == "passed"
    with pytest.raises(InputError, match=r"does not know how to call this model .*image processor"):
        ptq_cli.verify(quantized(tiny("vit")), run=True)


def test_a_plan_that_the_rules_pass_and_the_loader_fails_is_not_written_as_portable(tiny, planned, monkeypatch):
    monkeypatch.setattr("ptq_cli.models.meta._needing_weight", lambda model: frozenset())
    monkeypatch.setattr("ptq_cli.targets.compressed.config.starts_with_forward", lambda config, folder: True)
    plan = planned(tiny("t5"))
    assert plan["layout"] == "ptq"
    assert "T5ForConditionalGeneration fails to load it" in plan["notes"][-1]
    with pytest.raises(InputError, match="--target transformers cannot run this"):
        planned(tiny("t5"), target="transformers")
