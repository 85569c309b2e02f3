"""Releases of format version 1, which every later ptq has to open. frozen/README.md says what they are."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import TOKENS, read_json, relative_error, save

import ptq_cli
from ptq_cli.release.reader import open_release

FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.mark.parametrize(
    ("name", "layout"),
    [("compressed-tensors", "compressed-tensors"), ("ptq", "ptq"), ("distilled", "compressed-tensors")],
)
def test_a_frozen_release_opens_whole(ptq, tmp_path, name, layout):
    folder, expected = FROZEN / "v1" / name, load_file(FROZEN / "v1" / f"{name}.expected.safetensors")
    manifest = read_json(folder / "ptq_manifest.json")
    assert (manifest["format_version"], manifest["layout"]) == (1, layout)
    assert ptq("verify", folder, "--against", FROZEN / "source").code == 0
    shown = ptq_cli.inspect(folder)["tensors"]
    assert all(record.items() <= shown[key].items() for key, record in manifest["tensors"].items())
    assert ptq_cli.inspect(folder)["tuning"] == manifest["tuning"]
    migrated = {
        key: "realign" if each == "tune" else each for key, each in manifest["recipe"].items() if key != "tuning"
    }
    assert ptq_cli.Recipe(**manifest["recipe"]).given() == migrated

    with torch.no_grad():
        logits = ptq_cli.load(folder, dtype=torch.float32)(expected.pop("input_ids")).logits
    torch.testing.assert_close(logits, expected.pop("logits"), rtol=0, atol=2e-3)
    assert ptq("export", folder, "--to", "float", "-o", "float").code == 0
    torch.testing.assert_close(load_file(tmp_path / "float" / "model.safetensors"), expected, rtol=0, atol=0)


def test_a_frozen_gguf_file_opens_whole(ptq):
    file = FROZEN / "v1" / "gguf" / "model.gguf"
    manifest, shown = read_json(file.with_name("model.gguf.ptq_manifest.json")), ptq_cli.inspect(file)
    checks = {each["name"]: each["status"] for each in ptq("verify", file, "--json").json["checks"]}
    assert set(checks.values()) == {"passed"} and "hashes" in checks
    assert all(shown[key] == manifest[key] for key in ("recipe", "calibration", "quality", "summary"))
    for name, (source,) in manifest["gguf"]["sources"].items():
        assert shown["tensors"][name].get("sqnr_db") == manifest["tensors"][source].get("sqnr_db")
    assert ptq_cli.Recipe(**manifest["recipe"]).given() == manifest["recipe"]


def test_experts_are_split_as_their_manifest_says(ptq, tmp_path):
    folder, source = FROZEN / "v1" / "granite", FROZEN / "granite-source"
    assert "experts.0.input_linear" in ptq("inspect", folder, "--experts").out
    assert ptq("verify", folder, "--against", source).code == 0
    data = save(tmp_path / "tokens.safetensors", {"input_ids": TOKENS})
    assert 0 < ptq_cli.evaluate(folder, source, data)["kl"] < 0.01


def test_a_release_for_onnx_keeps_its_one_scale_for_a_batch(ptq):
    folder = FROZEN / "v1" / "for-onnx"
    assert ptq("verify", folder, "--against", FROZEN / "source").code == 0
    assert all(layer.scheme.activations.spans_batch for layer in open_release(folder).layers)
    model = ptq_cli.load(folder, dtype=torch.float32)
    alone, beside = (model(torch.arange(count).view(-1, 2)).logits[0] for count in (2, 16))
    assert 0.001 < relative_error(alone, beside) < 0.1


def test_a_stored_recipe_with_tuning_runs_realign():
    assert ptq_cli.Recipe(method="mse", tuning={"steps": 9}).rounding.kind == "realign"
