"""The scale search, on the native kernel and on the torch reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randn

import ptq_cli
from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.layout import WeightLayout
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.scales.blocks import least
from ptq_cli.scales.choose import choose_scales

NATIVE = CpuBackend(cpu_bodies()[0])


def row_errors(weight, backend=NATIVE, dtype="F32", norm=2, **keys):
    settings = settings_for(resolve(ptq_cli.Recipe(**keys)))
    matrix = backend.place(weight.numpy())
    scales, _ = choose_scales(matrix, settings, dtype, backend)
    quantized, _ = round_to_nearest(matrix, scales, settings.scheme, 1e30)
    layout = WeightLayout(settings.scheme, weight.shape, dtype, packed=True)
    stored = layout.store_scales(quantized.scales) | {layout.code_suffix: layout.store_codes(quantized)}
    restored = layout.restore(stored.__getitem__).dequantize("F32")
    return (np.abs(restored.astype(np.float64) - weight.numpy()) ** norm).sum(axis=1)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    scheme=st.sampled_from(["w2a16", "w3a16", "w4a16", "w8a16", "fp8-dynamic", "fp8-e5m2", "nvfp4a16", "mxfp4a16"]),
    backend=st.sampled_from([NATIVE, TorchBackend()]),
    dtype=st.sampled_from(["F32", "F16", "BF16"]),
    norm=st.sampled_from([1, 2, 2.4, 3.5]),
    candidates=st.sampled_from([1, 2, 7, 48]),
    asymmetric=st.booleans(),
    size=st.sampled_from([1e-5, 0.02, 30]),
    tails=st.sampled_from([1, 3]),
    seed=st.integers(0, 1000),
)
def test_a_search_is_never_worse_than_min_max(scheme, backend, dtype, norm, candidates, asymmetric, size, tails, seed):
    weight = size * randn(6, 128, seed=seed) ** tails
    common = {"scheme": scheme, "asymmetric": asymmetric and scheme[0] == "w", "dtype": dtype, "norm": norm}
    searched = row_errors(weight, backend, scales={"norm": norm, "candidates": candidates}, **common)
    assert (searched <= row_errors(weight, backend, method="minmax", **common) * (1 + 1e-4)).all()


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("width", [32, 512])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_the_search_comes_close_to_an_exhaustive_one(bits, width, asymmetric):
    weight = randn(24, width) * (1 + 0.5 * randn(24, width, seed=1).abs()) + 0.3 * asymmetric
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    extent = (weight.amax(1) - weight.amin(1)) / (high - low) if asymmetric else weight.abs().amax(1) / high
    best = torch.full((24,), torch.inf)
    for factor in torch.cat([torch.linspace(0.1, 0.9, 100), torch.linspace(0.9, 1.3, 100)]):
        scale = (extent * factor)[:, None]
        centre = -(weight.amax(1) + weight.amin(1))[:, None] / 2 / scale
        for turn in range(-3, 4) if asymmetric else (1, -1) if bits < 8 else (1,):
            step, zero = (scale, (centre.round() + turn).clamp(low, high)) if asymmetric else (scale * turn, 0)
            restored = ((weight / step + zero).round().clamp(low, high) - zero) * step
            best = best.minimum((restored - weight).square().sum(1))
    keys = {"scheme": f"w{bits}a16", "granularity": "channel", "asymmetric": asymmetric, "scales": {"norm": 2}}
    assert row_errors(weight, **keys).sum() < best.sum() * (1.12 if bits > 4 else 1.03)


@pytest.mark.parametrize("scheme", ["nvfp4a16", "mxfp4a16", "fp8-dynamic"])
def test_float_schemes_gain_from_the_search(scheme):
    weight = randn(64, 128)
    assert row_errors(weight, scheme=scheme).sum() < 0.97 * row_errors(weight, scheme=scheme, method="minmax").sum()


def test_the_best_scale_can_lie_above_min_max(round_trip):
    weight = torch.arange(-7.0, 8).repeat(9)[None, :128].clamp(-6, 6)
    assert (round_trip(weight, scheme="w4a16") - weight).abs().max() < 0.1
    assert (round_trip(weight, scheme="w4a16", method="minmax") - weight).abs().max() > 0.3


@pytest.mark.parametrize(
    ("keys", "has_negative"),
    [
        ({"scheme": "w4a16"}, True),
        ({"scheme": "w4a16", "method": "minmax"}, True),
        ({"scheme": "w4a16", "target": "sglang"}, True),
        ({"scheme": "w4a16", "target": "vllm"}, False),
        ({"scheme": "w4a16", "scales": {"signed": False}}, False),
        ({"scheme": "w4a16", "asymmetric": True}, False),
        *(({"scheme": name, "scales": {"signed": True}}, False) for name in ("w8a16", "w8a8", "nvfp4a16")),
    ],
    ids=str,
)
def test_which_schemes_have_negative_scales(quantized, keys, has_negative):
    scales = ptq_cli.inspect(quantized({"a.weight": randn(32, 128)}, **keys), tensor="a")["scales"]
    assert (np.min(scales) < 0) == has_negative


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_nan_error_never_wins(convert):
    errors = np.float32([[2, np.nan, 1], [np.nan, np.nan, np.nan], [1, 1, 1]])
    chosen = least(Scales(convert(np.float32([[1, 2, 3]] * 3))), convert(errors))
    assert to_numpy(chosen.values).ravel().tolist() == [3, 1, 1]
