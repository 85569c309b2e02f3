"""Back to float, and the manifest's figures against what comes back."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, read_json, relative_error

import ptq_cli


@pytest.mark.parametrize("family", ["llama", "gpt2", "resnet"])
def test_the_export_is_the_source_with_the_errors_that_the_manifest_states(ptq, tmp_path, tiny, quantized, family):
    folder = quantized(tiny(family), scheme="w5a16", asymmetric=True)
    assert ptq("export", folder, "--to", "float", "-o", "out", "--json").json["output"] == "out"
    source, exported = (load_file(path / "model.safetensors") for path in (tiny(family), tmp_path / "out"))
    assert {k: (v.shape, v.dtype) for k, v in source.items()} == {k: (v.shape, v.dtype) for k, v in exported.items()}
    for name, record in ptq_cli.inspect(folder)["tensors"].items():
        if record["quantized"]:
            assert 10 ** (-record["sqnr_db"] / 20) == pytest.approx(relative_error(exported[name], source[name]), 1e-3)
        else:
            assert torch.equal(exported[name], source[name])
    assert read_json(tmp_path / "out" / "config.json") == read_json(tiny(family) / "config.json")
    assert torch.equal(logits(load_in_transformers(tmp_path / "out")), logits(ptq_cli.load(folder)))


def test_the_share_clipped_and_the_scale_figures(quantized):
    weight = randn(16, 4096)
    folder = quantized({"a.weight": weight}, scheme="w3a16", granularity="channel", scales={"signed": False})
    document = ptq_cli.inspect(folder, tensor="a")
    scales, record = torch.tensor(document["scales"]), document["tensors"]["a.weight"]
    ratios = weight / scales[:, None]
    assert 0 < record["clipped"] == pytest.approx(((ratios > 3.5) | (ratios < -4.5)).float().mean().item(), 1e-4)
    stated = [record[f"scale_{end}"] for end in ("min", "median", "max")]
    assert stated == pytest.approx(scales.quantile(torch.tensor([0, 0.5, 1])).tolist())
    assert sum(record["scale_histogram"]) == 16


def test_a_corrupt_release_is_neither_exported_nor_loaded(ptq, tmp_path, tiny, quantized):
    folder = quantized(tiny())
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    assert ptq("export", folder, "--to", "float", "-o", "out").code == 2
    assert not (tmp_path / "out").exists()
    with pytest.raises(ptq_cli.InputError, match="SHA-256"):
        ptq_cli.load(folder)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade ptq"), ({"tensors": {"a": {}}}, "is damaged")]
)
def test_a_manifest_that_cannot_be_read(tiny, quantized, change, message):
    path = quantized(tiny()) / "ptq_manifest.json"
    path.write_text(json.dumps(read_json(path) | change))
    with pytest.raises(ptq_cli.InputError, match=message):
        ptq_cli.inspect(path)
