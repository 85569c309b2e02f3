"""Sources with 4-bit experts, against the decoders of transformers and compressed-tensors."""

import shutil

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file
from support import edit_json, randn, read_json, save
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ptq_cli
from ptq_cli import InputError


def in_mxfp4(name, weight):
    generator, (experts, inputs, outputs) = torch.Generator().manual_seed(0), weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(118, 122, blocks.shape[:3], dtype=torch.uint8, generator=generator)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def in_int4(name, weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(dim=2) / 7
    codes = (groups / scales[..., None]).round()
    parts = {"packed": pack_to_int32(codes.flatten(1).to(torch.int8), 4), "scale": scales}
    parts["shape"] = torch.tensor(weight.shape)
    return {f"{name}_{key}": each for key, each in parts.items()}, (codes * scales[..., None]).flatten(1)


@pytest.mark.parametrize(("family", "coded_as", "kind"), [("gpt_oss", in_mxfp4, "MXFP4"), ("mixtral", in_int4, "INT4")])
def test_packed_experts_equal_their_float_twin(ptq, tmp_path, tiny, quantized, family, coded_as, kind):
    packed, twin = (shutil.copytree(tiny(family, torch.bfloat16), tmp_path / name) for name in ("packed", "twin"))
    coded = dict(tensors := load_file(twin / "model.safetensors"))
    experts = [name for name in tensors if ".experts." in name and "bias" not in name]
    for name in experts:
        parts, tensors[name] = coded_as(name, coded.pop(name))
        coded |= parts
    save(packed / "model.safetensors", coded), save(twin / "model.safetensors", tensors)
    edit_json(packed / "config.json", quantization_config={"quant_method": kind.lower()})
    ours, theirs = quantized(packed), quantized(twin)
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    records = read_json(ours / "ptq_manifest.json")["tensors"]
    assert records.keys() >= coded.keys() and records[experts[0]]["dequantized_from"] == kind
    assert ptq_cli.verify(ours, against=packed)["passed"]
    assert ptq("export", ours, "--to", "float", "-o", "float").code == 0
    assert load_file(tmp_path / "float" / "model.safetensors").keys() == tensors.keys()


def test_other_packings_are_refused(planned):
    name = "mlp.experts.0.up_proj.weight"
    parts, _ = in_int4(name, randn(8, 64))
    for damaged in ({f"{name}_zero_point": torch.ones(1, 2).int()}, {f"{name}_shape": torch.tensor([8, 32])}):
        with pytest.raises(InputError, match="not as symmetric int4"):
            planned(parts | damaged)
    with pytest.raises(InputError, match="already quantized: it holds"):
        planned(parts | in_int4("mlp.up_proj.weight", randn(8, 64))[0])
    with pytest.raises(InputError, match="is not MXFP4"):
        planned({"mlp.experts.down_proj_blocks": torch.zeros(2, 8, 1, 16, dtype=torch.uint8)})
