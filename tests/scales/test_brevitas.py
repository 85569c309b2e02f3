"""Statistics, searches and scale shaping against Brevitas."""

import pytest
import torch
from brevitas.core import restrict_val
from brevitas.core.stats import stats_op
from brevitas.nn import QuantLinear
from brevitas.quant.scaled_int import Int8WeightPerChannelFloat, Int8WeightPerChannelFloatHQO
from brevitas.quant.scaled_int import Int8WeightPerChannelFloatMSE as GridMSE
from brevitas.quant.shifted_scaled_int import ShiftedUint8WeightPerChannelFloatHQO
from support import randn

import ptq_cli

WEIGHT = randn(12, 300) * (1 + randn(12, 300, seed=1).abs()) + 0.2
PER_CHANNEL = {"scheme": "w4a16", "granularity": "channel"}


@pytest.fixture
def channels(quantized):
    def inspected(scales, weight=WEIGHT, **keys):
        folder = quantized({"a.weight": weight}, **PER_CHANNEL | keys, scales=scales)
        return {
            key: torch.tensor(value)
            for key, value in ptq_cli.inspect(folder, tensor="a").items()
            if key in ("scales", "zero_points")
        }

    return inspected


def their_weight(weight, quantizer, **options):
    layer = QuantLinear(*weight.shape[::-1], bias=False, weight_quant=quantizer, weight_bit_width=4, **options)
    layer.weight.data = weight.clone()
    return layer.quant_weight()


@pytest.mark.parametrize(
    ("scales", "oracle"),
    [
        ({"strategy": "absmax"}, stats_op.AbsMax(1)),
        ({"strategy": "signed_absmax"}, stats_op.SignedAbsMax(1)),
        ({"strategy": "negative_min"}, lambda x: -stats_op.NegativeMinOrZero(1)(x)),
        ({"strategy": "percentile", "percentile": 97.3}, stats_op.AbsPercentile(97.3, 1)),
        ({"strategy": "percentile", "percentile": 100}, stats_op.AbsPercentile(100, 1)),
        (
            {"strategy": "negative_percentile", "percentile": 2.1},
            lambda x: -stats_op.NegativePercentileOrZero(2.1, 1)(x),
        ),
        ({"strategy": "mean_abs"}, stats_op.AbsAve(1)),
        ({"strategy": "sigma", "k": 2.5}, stats_op.MeanSigmaStd(2.5, 1)),
        ({"strategy": "l2_norm"}, stats_op.L2Norm(1)),
    ],
    ids=lambda value: value["strategy"] if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("narrow", [False, True])
def test_thresholds(channels, scales, oracle, narrow):
    if narrow and scales["strategy"] == "signed_absmax":
        with pytest.raises(ptq_cli.InputError, match="needs signed scales"):
            channels(scales | {"narrow": True})
        return
    found = channels(scales | {"narrow": narrow}, scheme="w7a16")["scales"]
    torch.testing.assert_close(found * (64 - narrow), oracle(WEIGHT).ravel())


def test_l1_norm(channels):
    found = channels({"strategy": "l1_norm"}, WEIGHT[:, :9], scheme="w8a16")["scales"]
    torch.testing.assert_close(found * 128, stats_op.L1Norm(1)(WEIGHT[:, :9]).ravel())


@pytest.mark.parametrize(
    ("strategy", "oracle"), [("channel_max_mean", stats_op.AbsMaxAve(1)), ("channel_max_l2", stats_op.AbsMaxL2(1))]
)
def test_statistics_of_channel_maxima(channels, strategy, oracle):
    torch.testing.assert_close(channels({"strategy": strategy}, granularity="tensor")["scales"][0] * 8, oracle(WEIGHT))


@pytest.mark.parametrize(
    ("scales", "width", "low"),
    [
        ({"strategy": "minmax"}, stats_op.AbsMinMax(1), stats_op.NegativeMinOrZero(1)),
        (
            {"strategy": "percentile_interval", "low": 1.1, "high": 98.2},
            stats_op.PercentileInterval(1.1, 98.2, 1),
            stats_op.NegativePercentileOrZero(1.1, 1),
        ),
    ],
    ids=["minmax", "percentile_interval"],
)
def test_asymmetric_ranges(channels, scales, width, low):
    found = channels(scales, asymmetric=True)
    torch.testing.assert_close(found["scales"] * 15, width(WEIGHT))
    assert torch.equal(found["zero_points"] + 8, (-low(WEIGHT) / found["scales"]).round())


def test_per_channel_weights(round_trip):
    ours = round_trip(WEIGHT, **PER_CHANNEL, method="minmax", scales={"narrow": True})
    torch.testing.assert_close(ours, their_weight(WEIGHT, Int8WeightPerChannelFloat).value)


def test_the_grid_search(channels):
    found = channels({"strategy": "grid", "narrow": True})["scales"]
    torch.testing.assert_close(found, their_weight(WEIGHT, GridMSE).scale.ravel())


@pytest.mark.parametrize("bipolar", [False, True])
@pytest.mark.parametrize(
    ("strategy", "search"), [("grid", stats_op.mse_grid_search), ("fibonacci", stats_op.mse_fib_search)]
)
def test_line_searches(channels, strategy, search, bipolar):
    def loss(threshold):
        step = threshold[:, None] / 8
        return ((WEIGHT / step).round().clamp(-8, 7) * step - WEIGHT).square().sum(1)

    peak = WEIGHT.abs().amax(1)
    best, least = search(peak / 12, peak, loss, 6 if bipolar else 12)
    if bipolar:
        negative, negative_loss = search(-peak, -peak / 12, loss, 6)
        best, least = torch.where(least <= negative_loss, best, negative), least.minimum(negative_loss)
    min_max = 8 * channels({"strategy": "minmax"})["scales"]
    found = 8 * channels({"strategy": strategy, "points": 12, "bipolar": bipolar})["scales"]
    # Brevitas's answer stands unless min-max, which it never tries, is better.
    stands = least <= loss(min_max)
    assert stands.sum() >= 6
    torch.testing.assert_close(found, torch.where(stands, best, min_max))


# Brevitas stops on one loss for the whole tensor, and its beta is in absolute units. So each case is one row, and
# beta is converted to steps.
@pytest.mark.parametrize("row", range(2))
def test_the_half_quadratic_scale(channels, row):
    weight = WEIGHT[row, None]
    beta = 1e5 * float(weight.abs().max() / 7) ** 1.3
    found = channels({"strategy": "hqq", "narrow": True, "beta": beta, "rounds": 1000}, weight)["scales"]
    # The last steps are so small that rounding in the loss decides when each loop stops.
    torch.testing.assert_close(
        found, their_weight(weight, Int8WeightPerChannelFloatHQO).scale.ravel(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("row", range(6))
@pytest.mark.parametrize("size", [1, 4])
def test_the_half_quadratic_zero_point(channels, row, size):
    weight = size * WEIGHT[row, None]
    beta = float((weight.max() - weight.min()) / 15) ** 1.5
    options = {"optimize": "zero_point", "norm": 0.5, "beta": beta, "rounds": 1000}
    found = channels(options, weight, method="hqq")
    theirs = their_weight(weight, ShiftedUint8WeightPerChannelFloatHQO)
    torch.testing.assert_close(found["scales"], theirs.scale.ravel())
    torch.testing.assert_close(found["zero_points"] + 8, theirs.zero_point.ravel(), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("shaping", "restriction"),
    [
        ({"format": "power_of_two", "round": "nearest"}, restrict_val.PowerOfTwoRestrictValue()),
        ({"format": "integer", "round": "nearest"}, restrict_val.IntRestrictValue()),
        ({"domain": "log", "rescale": 1.1, "shift": -0.5}, restrict_val.LogFloatRestrictValue()),
        ({"rescale": 0.9, "shift": 0.25}, restrict_val.FloatRestrictValue()),
    ],
    ids=["power_of_two", "integer", "log", "affine"],
)
def test_restrictions(channels, shaping, restriction):
    weight = WEIGHT * torch.linspace(2, 9, 12)[:, None]
    before = restriction.restrict_init_tensor(weight.abs().amax(1) / 8)
    expected = restriction(before * shaping.get("rescale", 1) + shaping.get("shift", 0))
    torch.testing.assert_close(channels({"strategy": "absmax", **shaping}, weight)["scales"], expected)
