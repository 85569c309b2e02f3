"""A source against its config, from the headers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import edit_json, load_in_transformers, logits, randn, read_json, save

import ptq_cli
from ptq_cli import InputError
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.models.families import FAMILIES, fits_table


@pytest.fixture
def altered(tiny, tmp_path):
    """A copy of a tiny model without the tensors that end so, with more tensors, and with another config."""

    def folder(family, without=(), tensors=None, **config):
        copy = shutil.copytree(tiny(family), tmp_path / "altered")
        kept = {name: t for name, t in load_file(copy / "model.safetensors").items() if not name.endswith(without)}
        save(copy / "model.safetensors", kept | (tensors or {}))
        edit_json(copy / "config.json", **config)
        return copy

    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_accepts_what_transformers_saves_and_nothing_less(tiny, family):
    source = open_checkpoint(tiny(family))
    assert fits_table(source.config, source.tensors)
    for lost in source.tensors:
        assert not fits_table(source.config, {name: t for name, t in source.tensors.items() if name != lost}), lost


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"without": "model.norm.weight"}, r"needs model\.norm\.weight"),
        ("llama", {"without": "1.mlp.down_proj.weight"}, r"needs model\.layers\.1\.mlp\.down_proj\.weight"),
        ("llama", {"without": "lm_head.weight"}, r"needs lm_head\.weight"),
        ("llama", {"num_hidden_layers": 3}, r"needs model\.layers\.2\."),
        ("llama", {"attention_bias": True}, r"needs .*k_proj\.bias"),
        ("llama", {"vocab_size": 100}, r"other shapes for lm_head\.weight \(\[100, 128\], not \[96, 128\]\)"),
        ("llama", {"hidden_size": "wide"}, "rejects its config .*hidden_size"),
        ("llama", {"without": "model.norm.weight", "architectures": ["LLaMAForCausalLM"]}, r"needs model\.norm"),
        ("gpt2", {"without": "ln_f.bias"}, r"needs transformer\.ln_f\.bias"),
        ("gpt_neox", {"without": "final_layer_norm.weight"}, r"needs gpt_neox\.final_layer_norm\.weight"),
        ("gpt_neox", {"intermediate_size": 64}, "other shapes for .*dense_4h_to_h"),
        ("mixtral", {"num_local_experts": 5}, "other shapes for .*experts"),
        ("resnet", {"without": "embedder.normalization.running_mean"}, "needs .*running_mean"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(altered, planned, calibration, family, changes, message, has_data):
    with pytest.raises(InputError, match=message):
        planned(altered(family, **changes), **{"calibration": calibration} if has_data else {})


def test_surplus_blocks_are_named_and_kept(altered, quantized):
    folder = quantized(altered("llama", num_hidden_layers=1))
    document = ptq_cli.inspect(folder)
    assert "does not load model.layers.1." in document["notes"][0]
    assert document["summary"]["quantized_tensors"] == 7
    assert "does not load 9 tensors" in ptq_cli.verify(folder, target="transformers")["notes"][0]


def test_an_encoder_may_lack_its_pooler_but_a_classifier_may_not(altered, planned, quantized, calibration):
    source = altered("bert", without=("pooler.dense.weight", "pooler.dense.bias"))
    with pytest.raises(InputError, match=r"needs bert\.pooler"):
        planned(source)
    edit_json(source / "config.json", architectures=["BertModel"])
    assert "lacks pooler.dense.bias" in ptq_cli.inspect(quantized(source, calibration=calibration))["notes"][0]


def test_a_class_that_ships_with_the_model_is_not_held_to_the_one_in_transformers(altered, planned):
    source = altered("gpt_neox", without="final_layer_norm.weight", auto_map={"AutoModel": "own.Model"})
    assert "Only the model's own class" in planned(source)["notes"][0]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("head", ["score", "preference.mlp"])
def test_a_head_of_two_layers_in_an_unknown_class_is_kept(altered, planned, family, head):
    tensors = {f"{head}.0.weight": randn(128, 128), f"{head}.2.weight": randn(1, 128)}
    records = planned(altered(family, tensors=tensors, architectures=["RewardModel"]), scheme="w4a16")["tensors"]
    assert [records[name].get("reason") for name in tensors] == ["output head"] * 2
    assert sum(record["quantized"] for record in records.values()) == (14 if family == "llama" else 8)


def test_a_config_with_an_infinite_float_is_read_and_calibrates(tiny, quantized, calibration):
    source = tiny("nemotron_h")
    assert {"__float__": "Infinity"} in read_json(source / "config.json")["time_step_limit"]
    folder = quantized(source, scheme="w4a16", calibration=calibration)
    assert torch.equal(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder)))
