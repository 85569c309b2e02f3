"""A budget keeps to the rules of its target, as a run with one scheme does."""

import pytest
from support import read_json

import ptq_cli


def groups_of(folder):
    return read_json(folder / "config.json")["quantization_config"]["config_groups"].values()


@pytest.mark.parametrize("target", ["auto", "vllm"])
@pytest.mark.parametrize("bits", [4.3, 5.3, 8.3])
def test_experts_get_groups(tiny, quantized, target, bits):
    folder = quantized(tiny("qwen3_moe"), target=target, budget={"bits_per_weight": bits})
    manifest = read_json(folder / "ptq_manifest.json")
    assert manifest["summary"]["bits_per_weight"] <= bits
    [experts] = (
        each for each in groups_of(folder) if "experts" in each["targets"][-1] or each["targets"] == ["Linear"]
    )
    assert experts["weights"]["strategy"] == "group"


def test_the_plan_says_what_hardware_runs_the_widths(tiny, planned):
    def notes(**budget):
        return str(planned(tiny(), target="vllm", budget={"bits_per_weight": 5.3, **budget})["notes"])

    assert "only with its Humming kernel, on NVIDIA GPUs" in notes()
    assert "kernels of 4 and 8 bits for NVIDIA and AMD GPUs" in notes(schemes=["w4a16", "w8a16"])


@pytest.mark.parametrize(("target", "bits", "widths"), [("onnx", 5.5, {2, 4, 8}), ("mlx", 7.3, {2, 3, 4, 5, 6, 8})])
def test_an_export_stores_just_the_bits_that_were_counted(tiny, quantized, target, bits, widths):
    from ptq_cli.release.reader import open_release

    folder = quantized(tiny("llama", num_hidden_layers=1), target=target, budget={"bits_per_weight": bits})
    schemes = [layer.scheme for layer in open_release(folder).layers]
    assert {each.element.bits for each in schemes} <= widths
    assert all(each.block.columns for each in schemes)
    assert ptq_cli.inspect(folder)["summary"]["bits_per_weight"] <= bits
