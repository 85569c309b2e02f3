"""FP8 sources, against torch's own float8 and transformers' loader."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, read_json, relative_error, save, tiny_model

import ptq_cli
from ptq_cli import InputError
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.checkpoint.dequantize import dequantized


def in_tiles(weight, tile, dtype=torch.float8_e4m3fn):
    """The codes, their scales, and the weight that they stand for."""
    *_, height, width = weight.shape
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    scales = torch.exp2((peaks / 448).log2().ceil())
    spread = scales.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)[..., :height, :width]
    codes = (weight / spread).to(dtype)
    return codes, scales, codes.float() * spread


@pytest.mark.parametrize(
    ("shape", "tile", "suffix", "store"),
    [
        ((200, 300), (128, 128), "weight_scale_inv", lambda s: s),
        ((200, 300), (128, 128), "scale", lambda s: s.to(torch.float8_e8m0fnu)),
        ((200, 300), (200, 300), "weight_scale", lambda s: s.reshape(())),
        ((200, 300), (1, 300), "weight_scale", lambda s: s.bfloat16()),
        ((200, 300), (1, 300), "weight_scale", lambda s: s[:, 0]),
        ((200, 64), (1, 32), "weight_scale", lambda s: s.to(torch.float8_e8m0fnu).view(torch.uint8)),
        ((256, 384), (128, 128), "weight_scale", lambda s: s[:, None, :, None]),
        ((200, 300), (200, 300), "qscale_weight", lambda s: s.reshape(1)),
        ((3, 200, 300), (128, 128), "weight_scale_inv", lambda s: s),
        ((3, 200, 300), (200, 300), "weight_scale", lambda s: s.flatten()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_form_of_scale(tmp_path, shape, tile, suffix, store, dtype):
    weight = randn(*shape) * torch.logspace(-3, 0, shape[-1]) * randn(*shape[:-1], 1, seed=1).mul(2).exp()
    codes, scales, expected = in_tiles(weight, tile, dtype)
    tensors = {"a.weight": codes, f"a.{suffix}": store(scales), "a.bias": randn(4)}
    view = dequantized(open_checkpoint(save(tmp_path / "a.safetensors", tensors))).tensors["a.weight"]
    assert torch.equal(torch.from_numpy(view.read()), expected)
    assert torch.equal(torch.from_numpy(view.read_flat(8_001, 4_000)), expected.flatten()[8_001:12_001])


def test_every_code_of_amds_fp8(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fnuz).reshape(2, -1)
    file = save(tmp_path / "a.safetensors", {"a.weight": codes, "a.weight_scale": torch.ones(1), "a.bias": randn(2)})
    found = torch.from_numpy(dequantized(open_checkpoint(file)).tensors["a.weight"].read())
    torch.testing.assert_close(found, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("family", "is_stacked"), [("deepseek_v3", False), ("qwen3_moe", True)])
def test_a_block_scaled_model_equals_its_float_twin(ptq, tmp_path, tiny, quantized, calibration, family, is_stacked):
    fp8, twin = (shutil.copytree(tiny(family, torch.bfloat16), tmp_path / name) for name in ("fp8", "twin"))
    tensors = tiny_model(family, torch.bfloat16).state_dict() if is_stacked else load_file(fp8 / "model.safetensors")
    coded = dict(tensors)
    for name in (name for name in tensors if "_proj" in name):
        coded[name], coded[f"{name}_scale_inv"], weight = in_tiles(tensors[name].float(), (48, 32))
        tensors[name] = weight.bfloat16()
    save(fp8 / "model.safetensors", coded), save(twin / "model.safetensors", tensors)
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 32]}}
    (fp8 / "config.json").write_text(json.dumps(read_json(fp8 / "config.json") | settings))

    keys = {"scheme": "w4a16", "ignore": ["*.o_proj"], "calibration": calibration}
    folder, expected = quantized(fp8, **keys), quantized(twin, **keys)
    for file in ("model.safetensors", "config.json"):
        assert (folder / file).read_bytes() == (expected / file).read_bytes()
    records = read_json(folder / "ptq_manifest.json")["tensors"]
    assert records.keys() == coded.keys()
    skipped = "model.layers.0.self_attn.o_proj.weight"
    assert records[skipped]["dequantized_from"] == "F8_E4M3"
    assert torch.equal(load_file(folder / "model.safetensors")[skipped], tensors[skipped])
    ptq_cli.verify(folder, against=fp8, gates={"max_kl": 0.1, "data": calibration["data"], "seq_len": 32, "samples": 2})
    assert [ptq(*each).code for each in (("inspect", fp8), ("inspect", folder))] == [0, 0]
    assert ptq("export", folder, "--to", "float", "-o", "float").code == 0
    assert load_file(tmp_path / "float" / "model.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize("scheme", ["fp8", "fp8-dynamic", "fp8-block"])
def test_a_compressed_tensors_source_is_read_as_transformers_reads_it(tiny, quantized, calibration, scheme):
    source = quantized(tiny(), scheme=scheme, method="mse", calibration=calibration, kv_cache="fp8")
    theirs = load_in_transformers(source)
    logits(theirs)  # the first pass decodes the weights
    ours = load_in_transformers(quantized(source, rules=[], ignore=["*.mlp.*"]))
    assert relative_error(*(each.model.layers[1].mlp.up_proj.weight.data for each in (ours, theirs))) < 1e-6


CODES = randn(8, 200).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight": CODES}, r"no scales beside them: a\.weight"),
        ({"a.weight": CODES, "a.weight_scale": torch.ones(3, 3)}, r"a\.weight_scale is F32 \[3, 3\]"),
        ({"a.weight": CODES, "a.weight_scale": torch.tensor([torch.nan])}, r"a\.weight.*NaN"),
        ({"a.weight": CODES.float().fill_(torch.nan).to(CODES.dtype), "a.weight_scale": torch.ones(1)}, "NaN"),
        ({"a.weight": CODES, "a.weight_scale": torch.ones(1), "b.weight_packed": torch.ones(2, 2).int()}, "already"),
    ],
)
def test_bad_fp8_is_refused_by_name(quantized, tensors, message):
    with pytest.raises(InputError, match=message):
        quantized(tensors)


def test_modelopts_statement_of_fp8_is_left_behind(tmp_path, tiny, quantized):
    source = shutil.copytree(tiny(), tmp_path / "source")
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert not (quantized(source) / "hf_quant_config.json").exists()
