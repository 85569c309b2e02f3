"""Telling layers from everything else: by the family table, on the meta device, and by names and shapes."""

import json
import shutil

import pytest
import torch
from support import randn, save, tiny_model

import ptq_cli
from ptq_cli import InputError
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.models.code import ModelCode
from ptq_cli.models.families import FAMILIES, known_graph
from ptq_cli.models.graph import OUTPUT_AXES, guess_graph
from ptq_cli.models.meta import ask_transformers


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_agrees_with_the_real_model(tiny, family):
    source = open_checkpoint(tiny(family))
    asked = ask_transformers(source, ModelCode())
    assert known_graph(source.config, source.tensors).roles == asked.roles
    assert FAMILIES[family].ties_by_default == tiny_model(family).config.tie_word_embeddings
    assert not asked.unpackable


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "bert", "vit", "resnet", "t5", "mixtral"])
def test_names_and_shapes_find_the_layers_that_the_real_model_has(tiny, family):
    source = open_checkpoint(tiny(family))

    def layers(graph):
        return {name: role.kind for name, role in graph.roles.items() if role.kind in OUTPUT_AXES}

    assert layers(guess_graph(source.tensors, False)) == layers(ask_transformers(source, ModelCode()))


@pytest.mark.parametrize("has_config", [True, False])
def test_gpt2_scales_run_along_the_true_outputs_even_when_square(tmp_path, quantized, has_config):
    model = tiny_model("gpt2")
    model.transformer.h[0].attn.c_proj.weight.data[:, 5] *= 100
    model.save_pretrained(tmp_path / "model")
    if not has_config:
        (tmp_path / "model" / "config.json").unlink()
    folder = quantized(tmp_path / "model")
    assert ptq_cli.inspect(folder, tensor="h.0.attn.c_proj")["outliers"] == [5]
    assert len(ptq_cli.inspect(folder, tensor="h.0.attn.c_attn")["scales"]) == 192


def test_every_tensor_has_an_entry_and_every_kept_one_a_reason(planned):
    tensors = {
        "embed.weight": randn(10, 8),
        "block.fc1.weight": randn(8, 8),
        "block.fc1.bias": randn(8),
        "block.norm.weight": randn(8),
        "block.mlp.gate.weight": randn(2, 8),
        "block.mlp.experts.0.up.weight": randn(8, 8),
        "block.steps": torch.arange(4),
        "block.temperature": torch.tensor(1.0),
        "block.hollow.weight": randn(0, 8),
        "block.wide.weight": randn(8, 8).double(),
        "lm_head.weight": randn(10, 8),
    }
    records = planned(tensors)["tensors"]
    assert [records[name].get("reason") for name in tensors] == [
        *("embedding", None, "bias", "norm", "expert router", None, "integer buffer"),
        *("not a linear or convolution weight", "empty tensor", "not fp32, fp16 or bf16", "output head"),
    ]


def test_an_unbuildable_config_goes_by_names_and_its_code_is_never_run(tmp_path, tiny, quantized):
    source = shutil.copytree(tiny(), tmp_path / "model")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (source / "config.json").write_text(json.dumps(config))
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    document = ptq_cli.inspect(quantized(source))
    assert document["summary"]["quantized_tensors"] == 14
    assert "--trust-remote-code" in document["notes"][0]
    assert not (tmp_path / "ran").exists()


def test_a_tensor_that_the_table_does_not_know_is_asked_about(tmp_path, tiny, planned):
    source = shutil.copytree(tiny(), tmp_path / "model")
    save(source / "model.safetensors", tiny_model().state_dict() | {"mtp.fc.weight": randn(8, 8)})
    plan = planned(source)
    assert plan["layers_found_by"] == "meta device"
    assert plan["tensors"]["mtp.fc.weight"]["reason"] == "not loaded by the model's class"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight": randn(8, 8).to(torch.int8)}, "already quantized: it holds a.weight as I8"),
        ({"a.qweight": torch.zeros(8, 8, dtype=torch.int32)}, "already quantized: it holds a.qweight"),
    ],
)
def test_what_ptq_cannot_take_is_refused_by_name(planned, tensors, message):
    with pytest.raises(InputError, match=message):
        planned(tensors | {"b.weight": randn(8, 8)})


def test_our_own_output_is_refused(tiny, quantized):
    with pytest.raises(InputError, match="already quantized"):
        quantized(quantized(tiny()))
