"""Smoothing, equalization and rotation: exact without rounding, and a gain with it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, read_json, relative_error, save, save_inputs, tiny_model

import ptq_cli
from ptq_cli import InputError
from ptq_cli.calibration.transforms.hadamard import orthogonal_factors
from ptq_cli.checkpoint.edited import Rotate
from ptq_cli.pipeline.units import quantize_units

HADAMARD = {"kind": "hadamard"}


@pytest.fixture
def unrounded(monkeypatch, tmp_path, quantized):
    """Checks the model that rounding is given, as transformers runs it, and returns the release's transforms."""

    def check(family, steps, **settings):
        model, source = tiny_model(family, **settings), tmp_path / "model"
        for index, parameter in enumerate(model.parameters()):
            if parameter.ndim == 1:
                parameter.data += 0.3 * randn(len(parameter), seed=index)
        model.save_pretrained(source)
        changed = {}

        def recording(job, edited, *others):
            changed.update({name: torch.tensor(edited.read(name)) for name in edited.tensors})
            return quantize_units(job, edited, *others)

        monkeypatch.setattr("ptq_cli.pipeline.write.quantize_units", recording)
        data = None if steps == [HADAMARD] else {"data": str(save_inputs(tmp_path / "inputs.safetensors", model))}
        folder = quantized(source, scheme="w8a8", calibration=data, transforms=steps)
        original = load_file(source / "model.safetensors")
        assert max(relative_error(changed[name], original[name]) for name in original) > 0.05
        save(source / "model.safetensors", changed)
        config = read_json(folder / "config.json")
        del config["quantization_config"]
        (source / "config.json").write_text(json.dumps(config))
        assert relative_error(logits(load_in_transformers(source)), logits(model)) < 1e-5
        loaded = ptq_cli.load(folder) if family in ("gpt2", "mixtral", "deepseek_v3") else load_in_transformers(folder)
        assert relative_error(logits(loaded), logits(model)) < 0.05
        return ptq_cli.inspect(folder)["transforms"]

    return check


FOLDS = {"llama": 4, "gemma2": 4, "phi3": 4, "qwen2": 4, "gpt2": 3, "vit": 3, "bert": 1, "qwen3_next": 4}


@pytest.mark.parametrize(
    ("family", "kind"),
    # The kinds differ in their factors, and the families in what those fold into.
    [
        *((family, "smooth") for family in ("llama", "gemma2", "qwen2", "gpt2", "bert")),
        *((family, "equalize") for family in ("llama", "phi3", "qwen3_next", "gpt2", "vit")),
    ],
)
def test_rescaling_leaves_the_logits_where_they_were(unrounded, family, kind):
    # Qwen3-Next has gated attention, and like Gemma norms that multiply by 1 + w. All have grouped queries.
    settings = {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1]} if family == "qwen3_next" else {}
    assert len(unrounded(family, [{"kind": kind, "strength": 0.6}], **settings)) == 2 * FOLDS[family]


@pytest.mark.parametrize(
    ("family", "settings", "rotates_residual"),
    [
        ("llama", {"hidden_size": 96, "head_dim": 24, "attention_bias": True, "mlp_bias": True}, True),
        ("llama", {"tie_word_embeddings": True}, True),
        *((name, {}, True) for name in ("mistral", "qwen2", "qwen3", "gemma", "phi3", "granite", "smollm3")),
        *((name, {}, False) for name in ("gemma2", "gemma3_text", "olmo2")),
    ],
    ids=str,
)
def test_rotation_leaves_the_logits_where_they_were(unrounded, family, settings, rotates_residual):
    spaces = [record["space"] for record in unrounded(family, [HADAMARD], **settings)]
    assert spaces == ["residual"] * rotates_residual + ["values"] * 2


def test_steps_follow_each_other(unrounded):
    steps = [HADAMARD, {"kind": "smooth", "strength": 0.5}, {"kind": "equalize", "strength": 0.5}]
    kinds = [record["kind"] for record in unrounded("gemma", steps)]
    assert kinds == ["hadamard"] * 3 + (["smooth"] * 4 + ["equalize"] * 4) * 2


@pytest.mark.parametrize("size", [1, 24, 576, 512])
def test_a_rotation_is_orthogonal_and_spreads_an_outlier(size):
    matrix = torch.tensor(Rotate(1, torch.ones(size).numpy(), orthogonal_factors(size)).apply(torch.eye(size).numpy()))
    assert relative_error(matrix.double() @ matrix.double().T, torch.eye(size)) < 1e-6
    assert matrix.abs().max() <= (2 / size) ** 0.5


def test_the_plan_states_what_untying_costs(tiny, planned):
    source = tiny(tie_word_embeddings=True)
    plain, rotated, free = (
        planned(source, transforms=steps) for steps in ([], [HADAMARD], [HADAMARD | {"residual": False}])
    )
    assert rotated["summary"]["bytes"] - 96 * 128 * 4 == plain["summary"]["bytes"] == free["summary"]["bytes"]
    assert "adds 49.2 KB" in str(rotated["notes"])


def test_a_methods_own_step_follows_those_of_the_recipe(tiny, planned, calibration):
    recipe = planned(tiny(), method="awq", transforms=[HADAMARD], calibration=calibration)["recipe"]
    assert [step["kind"] for step in recipe["transforms"]] == ["hadamard", "equalize"]


@pytest.mark.parametrize(
    ("family", "steps", "message"),
    [
        ("gpt2", [HADAMARD], "does not know how"),
        ("vit", [HADAMARD], "does not know how"),
        ("gemma2", [HADAMARD | {"residual": True}], "norms after its attention"),
        ("llama", [{"kind": "smooth"}, HADAMARD], "must come first"),
        ("llama", [HADAMARD | {"strength": 0.5}], "no key 'strength'"),
    ],
    ids=str,
)
def test_a_step_that_cannot_be_taken_is_refused_while_planning(tiny, planned, family, steps, message):
    with pytest.raises(InputError, match=message):
        planned(tiny(family), transforms=steps)


def test_awq_protects_the_columns_with_large_inputs(tmp_path, quantized):
    model = tiny_model()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[::8] *= 32
        for linear in (layer.mlp.up_proj, layer.mlp.gate_proj):
            linear.weight.data[:, ::8] /= 8
    model.save_pretrained(tmp_path / "model")
    keys = {"scheme": "w4a16", "calibration": {"data": str(save_inputs(tmp_path / "inputs.safetensors", model))}}
    folders = (quantized(tmp_path / "model", method=method, **keys) for method in ("mse", "awq"))
    plain, equalized = (relative_error(logits(load_in_transformers(folder)), logits(model)) for folder in folders)
    assert equalized < 0.6 * plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_smoothing_rescues_a_model_with_outlier_channels(tmp_path, quantized, dtype):
    model = tiny_model(dtype=dtype)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[:3] *= 128
        for linear in (layer.mlp.up_proj, layer.mlp.gate_proj):
            linear.weight.data[:, :3] /= 128
    model.save_pretrained(tmp_path / "model")
    keys = {"scheme": "w8a8-static", "calibration": {"data": str(save_inputs(tmp_path / "inputs.safetensors", model))}}
    plain, smooth = (quantized(tmp_path / "model", method=method, **keys) for method in ("mse", "smoothquant"))
    inputs = ptq_cli.inspect(plain)["tensors"]["model.layers.0.mlp.up_proj.weight"]["inputs"]
    assert sorted(inputs["outlier_channels"]) == [0, 1, 2]
    errors = [relative_error(logits(load_in_transformers(folder)), logits(model)) for folder in (plain, smooth)]
    assert errors[1] < errors[0] / 4


def test_eval_takes_a_release_whose_head_was_untied(tiny, quantized, calibration):
    source = tiny(tie_word_embeddings=True)
    figures = ptq_cli.evaluate(quantized(source, transforms=[HADAMARD]), source, calibration["data"], per_layer=True)
    assert (0 < figures["kl"] < 1e-4, figures["blocks"]) == (True, {})


@pytest.mark.parametrize(("family", "kind"), [("mixtral", "smooth"), ("deepseek_v3", "equalize")])
def test_a_mixtures_input_and_each_experts_inner_one_are_rescaled(monkeypatch, unrounded, family, kind):
    monkeypatch.setattr("ptq_cli.calibration.statistics.inputs._FEWEST_TOKENS", 2)
    records = [
        each for each in unrounded(family, [{"kind": kind, "strength": 0.5}]) if ".layers.1." in each["producer"]
    ]
    [shared] = [each["layers"] for each in records if "post_attention_layernorm" in each["producer"]]
    assert sum(name.endswith(".gate.weight") for name in shared) == 1
    assert sum(".experts." in name for name in shared) == 2 * 4
    inner = [each for each in records if ".experts." in each["producer"]]
    assert len(inner) >= 3 and all(each["producer"].endswith(("w3.weight", "up_proj.weight")) for each in inner)
