"""Weights that break naive scales, through the files and back."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import randn, relative_error, save, weights_of

import ptq_cli

METHODS = ["minmax", "mse", "sigma"]
SCHEMES = [
    *({"scheme": name} for name in ("w8a16", "w4a16", "fp8-dynamic", "fp8-e5m2", "nvfp4a16", "mxfp4a16", "mxfp8a16")),
    {"scheme": "w4a16", "asymmetric": True},
    {"scheme": "w8a16", "granularity": "tensor"},
]
each_method = pytest.mark.parametrize("method", METHODS)
each_scheme = pytest.mark.parametrize("keys", SCHEMES, ids=str)


@each_method
@each_scheme
def test_zeros_come_back_as_zeros_under_finite_scales(quantized, method, keys):
    weight = randn(8, 256)
    weight[2], weight[3, :128] = 0, 0
    folder = quantized({"a.weight": weight.half(), "b.weight": torch.zeros(8, 256).half()}, method=method, **keys)
    restored = weights_of(folder)
    assert not restored["a.weight"][weight == 0].any()
    assert not restored["b.weight"].any()
    for record in ptq_cli.inspect(folder)["tensors"].values():
        assert 0 < record["scale_min"] <= record["scale_max"] < float("inf")


@each_method
@each_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_tiny_rows_keep_a_scale_above_zero(quantized, method, keys, dtype):
    weight = (randn(5, 128) * torch.tensor([[1], [1e-6], [1e-8], [1e-30], [1]])).to(dtype)
    folder = quantized({"a.weight": weight}, method=method, **keys)
    assert torch.tensor(ptq_cli.inspect(folder, tensor="a")["scales"], dtype=torch.float64).abs().min() > 0
    errors = (weights_of(folder)["a.weight"].double() - weight.double()).norm(dim=1)
    assert (errors <= weight.double().norm(dim=1)).all()
    assert errors[0] < 0.2 * weight[0].double().norm()


@each_method
@each_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_largest_weights_do_not_come_back_infinite(quantized, method, keys, dtype):
    weight = (randn(4, 128).double().clamp(-1, 1) * torch.finfo(dtype).max).to(dtype)
    restored = ptq_cli.load(quantized({"a.weight": weight}, method=method, **keys)).state_dict()["a.weight"]
    assert relative_error(restored, weight) < 0.25


@each_method
@pytest.mark.parametrize("asymmetric", [False, True])
def test_one_sided_and_constant_groups_stay_within_a_step(quantized, method, asymmetric):
    positive = 2 + torch.linspace(0, 1, 32)
    weight = torch.stack([positive, -positive, torch.full((32,), 0.37), torch.full((32,), -5.0)])
    folder = quantized({"a.weight": weight}, method=method, scheme="w4a16", asymmetric=asymmetric)
    steps = torch.tensor(ptq_cli.inspect(folder, tensor="a")["scales"]).abs()
    assert ((weights_of(folder)["a.weight"] - weight).abs() <= steps).all()
    assert (steps[:, 0] < weight.abs().amax(dim=1) / (11 if asymmetric else 5)).all()


@pytest.mark.parametrize(
    ("keys", "suffix"), [({"scheme": "nvfp4a16"}, "global_scale"), ({"granularity": "tensor"}, "scale")]
)
def test_a_fused_set_in_different_shards_shares_its_scale(tmp_path, quantized, keys, suffix):
    sizes = {"attn.q_proj": 1, "attn.k_proj": 10, "attn.v_proj": 0.3, "mlp.gate_proj": 2, "mlp.up_proj": 20}
    for name, size in sizes.items():
        save(tmp_path / "model" / f"{name}.safetensors", {f"{name}.weight": size * randn(16, 64)})
    weight_map = {f"{name}.weight": f"{name}.safetensors" for name in sizes}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    folder = quantized(tmp_path / "model", **keys)
    stored = load_file(folder / "model.safetensors")
    q, k, v, gate, up = (stored[f"{name}.weight_{suffix}"].item() for name in sizes)
    assert q == k == v != gate == up
    for name, size in sizes.items():
        assert relative_error(weights_of(folder)[f"{name}.weight"], size * randn(16, 64)) < 0.35


def test_a_recipe_that_wipes_a_layer_out_fails(quantized):
    members = {"q_proj.weight": randn(8, 64), "k_proj.weight": 1e-4 * randn(8, 64)}
    with pytest.raises(ptq_cli.CheckError, match=r"leaves nothing of k_proj\.weight"):
        quantized(members, granularity="tensor")


SHARING_SCALES = [
    {"scheme": "w8a16", "granularity": "tensor"},
    {"scheme": "fp8-block"},
    {"scheme": "w4a16", "method": "adaptive"},
]


@pytest.mark.parametrize("keys", SHARING_SCALES, ids=str)
def test_rows_that_an_outlier_swamps_are_noted_and_the_advice_saves_them(quantized, keys):
    weight = 0.05 * randn(256, 512)
    weight[5, 7] = 6e4
    source = {"a.weight": weight, "b.weight": randn(256, 512)}
    folder = quantized(source, **keys)
    document = ptq_cli.inspect(folder)
    rows = 10 * (weight.square().sum(dim=1) / (weights_of(folder)["a.weight"] - weight).square().sum(dim=1)).log10()
    swamped = document["tensors"]["a.weight"]["swamped_rows"]
    assert swamped["lowest_sqnr_db"] == pytest.approx(float(rows.min()), abs=0.01)
    assert f"in a.weight: SQNR falls as low as {rows.min():z.1f} dB, in {swamped['count']} rows" in str(
        document["notes"]
    )
    for scheme in ("w8a16", "fp8-dynamic"):
        advised = quantized(source, scheme=scheme, method="mse")
        assert "swamp" not in str(ptq_cli.inspect(advised)["notes"])
        assert relative_error(weights_of(advised)["a.weight"][6:], weight[6:]) < 0.05


@pytest.mark.parametrize("keys", SHARING_SCALES, ids=str)
def test_dead_rows_are_not_called_swamped(quantized, keys):
    weight = 0.05 * randn(256, 512)
    weight[:40], weight[40:200] = 0, 1e-8 * weight[40:200]
    folder = quantized({"a.weight": weight, "b.weight": torch.zeros(256, 512)}, **keys)
    assert "swamp" not in str(ptq_cli.inspect(folder)["notes"])
