"""What holds for every strategy, and the corners in which their public ancestors go wrong."""

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, relative_error, tiny_model, weights_of

import ptq_cli
from ptq_cli import InputError
from ptq_cli.scales import registry, searches

WEIGHT = randn(32, 128) * (1 + 0.5 * randn(32, 128, seed=1).abs())
SEARCHES = ["mse", "grid", "fibonacci", "hqq", "kl", "percentile", "sigma"]


@pytest.fixture(autouse=True)
def own_registries():
    before = dict(registry.STRATEGIES)
    yield
    registry.STRATEGIES.clear()
    registry.STRATEGIES.update(before)
    searches.LOSSES.clear()


@pytest.fixture
def scales_of(quantized):
    def scales(weight=WEIGHT, **keys):
        return torch.tensor(ptq_cli.inspect(quantized({"a.weight": weight}, **keys), tensor="a")["scales"])

    return scales


@pytest.mark.parametrize("strategy", SEARCHES)
@pytest.mark.parametrize("format", ["float", "power_of_two", "coded"])
@pytest.mark.parametrize("zero_point", [None, "integer", "real"])
def test_strategies_combine_with_scale_formats_and_zero_points(quantized, strategy, format, zero_point):
    weight = WEIGHT.clone()
    weight[0], weight[1], weight[2, 1:] = 0, 1e-7, 0
    scales = {"strategy": strategy, "format": format, "zero_point": zero_point}
    folder = quantized(
        {"a.weight": weight.half()}, scheme="w4a16", group_size=64, asymmetric=bool(zero_point), scales=scales
    )
    restored, stated = weights_of(folder)["a.weight"], ptq_cli.inspect(folder)["summary"]["sqnr_db"]
    assert not restored[0].any()
    assert 10 ** (-stated / 20) == pytest.approx(relative_error(restored, weight.half()), rel=1e-4)
    assert stated > 12


@pytest.mark.parametrize(
    ("scales", "norm"),
    [
        ({"strategy": "grid", "norm": 1}, 1),
        ({"strategy": "grid", "points": 1}, 2),
        ({"strategy": "fibonacci"}, 2),
        ({"strategy": "fibonacci", "points": 1}, 2),
        ({"strategy": "sigma", "k": "fitted"}, 3),
        ({"strategy": "hqq"}, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "keys",
    [{"scheme": "w8a16"}, {"scheme": "w3a16"}, {"scheme": "w4a16", "asymmetric": True}, {"scheme": "fp8-e5m2"}],
    ids=str,
)
def test_no_search_is_worse_than_min_max_in_any_row(round_trip, scales, norm, keys):
    found, plain = round_trip(WEIGHT, scales=scales, **keys), round_trip(WEIGHT, method="minmax", **keys)
    assert ((found - WEIGHT).norm(norm, dim=1) <= (plain - WEIGHT).norm(norm, dim=1) * 1.0001).all()


def test_an_fp8_grid_is_relative_to_the_weights_and_saturates(round_trip):
    weight = torch.tensor([[0.3, 5.0]]) * 1e-3
    restored = round_trip(
        weight, scheme="fp8-dynamic", scales={"strategy": "grid", "norm": 1, "points": 15, "highest": 2}
    )
    assert relative_error(restored, weight) < 0.004


def test_percentile_ranks_are_exact_and_at_least_one(scales_of):
    ramp = -torch.arange(1.0, 101)[None]
    assert scales_of(ramp, scales={"strategy": "negative_percentile", "percentile": 7}) * 128 == 94
    assert scales_of(ramp / 50 - 1, scales={"strategy": "percentile", "percentile": 0.001}) * 128 == 1.02


def test_a_single_value_has_no_deviation(scales_of):
    assert scales_of(torch.tensor([[-4.0]]), scales={"strategy": "sigma"}) * 128 == 4


def test_a_block_with_no_usable_range_falls_back_and_says_so(quantized):
    weight = torch.stack([WEIGHT[0], WEIGHT[1].abs(), 0 * WEIGHT[2]])
    folder = quantized({"a.weight": weight}, scales={"strategy": "negative_min"})
    document = ptq_cli.inspect(folder)
    assert document["tensors"]["a.weight"]["fallback"].startswith("min-max in 1 blocks")
    assert "fallback" in document["notes"][0]
    assert relative_error(weights_of(folder)["a.weight"][1], weight[1]) < 0.01


def test_hqq_treats_each_block_alone_and_in_its_own_units(round_trip):
    keys = {"method": "hqq", "scheme": "w4a16"}
    whole = round_trip(WEIGHT, **keys)
    assert torch.equal(round_trip(WEIGHT[5:6] * 1024, **keys), whole[5:6] * 1024)
    plain = round_trip(WEIGHT, method="minmax", scheme="w4a16", asymmetric=True)
    assert (whole - WEIGHT).abs().mean() < 0.96 * (plain - WEIGHT).abs().mean()


@pytest.mark.parametrize("format", ["float", "power_of_two", "coded"])
@pytest.mark.parametrize("strategy", ["minmax", "mse", "grid"])
def test_the_minimum_holds_for_the_stored_scale(scales_of, strategy, format):
    weight = (WEIGHT * torch.logspace(-4, 0, 32)[:, None]).bfloat16()
    shaping = {"minimum": 0.0123, "format": format, "round": "floor"}
    assert 0.0123 <= scales_of(weight, scheme="w4a16", scales={"strategy": strategy, **shaping}).abs().min() < 0.03


def test_powers_of_two_round_the_scale_and_not_its_parts(scales_of):
    keys = {"method": "minmax", "scales": {"format": "power_of_two", "narrow": True}}
    assert scales_of(torch.tensor([[127.0], [127.5]]), **keys).tolist() == [1, 2]
    keys["scales"] |= {"round": "floor", "rescale": 2}
    assert scales_of(torch.tensor([[127.0 * 8], [127.0 * 15]]), **keys).tolist() == [16, 16]


def test_a_narrow_grid_never_uses_the_lowest_code(quantized):
    folder = quantized({"a.weight": WEIGHT}, scheme="w8a8", scales={"strategy": "mean_abs", "narrow": True})
    assert load_file(folder / "model.safetensors")["a.weight"].min() == -127


def test_a_label_shares_one_scale_among_other_shapes_and_their_fused_sets(quantized):
    tensors = {"q_proj.weight": WEIGHT, "k_proj.weight": 3 * WEIGHT, "b.weight": randn(5, 24), "c.weight": WEIGHT}
    rules = [{"match": "re:q_proj|b", "scales": {"share": "first"}}]
    records = ptq_cli.inspect(quantized(tensors, method="minmax", granularity="tensor", rules=rules))["tensors"]
    q, k, b, c = (records[name]["scale_max"] for name in tensors)
    assert q == k == b == pytest.approx(3 * c)


def test_biases_are_rounded_on_request_and_still_load(tmp_path, quantized):
    model = tiny_model("qwen2")
    bias = model.model.layers[0].self_attn.q_proj.bias
    bias.data = randn(128)
    model.save_pretrained(tmp_path / "model")
    folder = quantized(tmp_path / "model", bias_bits=4)
    grid = ptq_cli.inspect(folder)["tensors"]["model.layers.0.self_attn.q_proj.bias"]["grid"]
    assert grid == {"bits": 4, "scale": pytest.approx(bias.abs().max().item() / 7)}
    expected = torch.fake_quantize_per_tensor_affine(bias, grid["scale"], 0, -7, 7)
    torch.testing.assert_close(load_in_transformers(folder).model.layers[0].self_attn.q_proj.bias, expected)


@pytest.mark.parametrize("method", ["percentile", "kl", "sigma", "hqq", "adaptive"])
def test_every_method_loads_in_transformers_when_that_is_the_target(tiny, quantized, method):
    folder = quantized(tiny(dtype=torch.bfloat16), method=method, scheme="w4a16", target="transformers")
    assert torch.equal(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scales": {"strategy": "percentile", "percentile": 0}}, "greater than 0"),
        ({"method": "percentile", "scales": {"percentile": 100.5}}, "less than or equal to 100"),
        ({"scales": {"strategy": "percentile_interval", "low": 60, "high": 40}}, "empty range"),
        ({"scales": {"strategy": "grid", "points": 0}}, "scales.points cannot be 0"),
        ({"scales": {"strategy": "grid", "lowest": 1.5}}, "empty range"),
        ({"scales": {"strategy": "grid", "bipolar": True}}, "needs bipolar: false"),
        ({"scales": {"strategy": "grid", "loss": "huber"}}, "no loss 'huber'"),
        ({"scales": {"strategy": "sigma", "k": "learned"}}, "scales.k"),
        ({"scales": {"strategy": "signed_absmax"}, "scheme": "w4a16", "target": "vllm"}, "needs signed scales"),
        ({"scales": {"strategy": "channel_max_mean"}}, "per tensor or tile"),
        ({"scales": {"strategy": "hqq", "optimize": "zero_point"}}, "asymmetric scheme"),
        ({"scales": {"strategy": "adaptive"}}, "format: coded"),
        ({"scales": {"share": "all"}}, "one scale per tensor"),
        ({"method": "kl", "scheme": "fp8-dynamic"}, "evenly spaced"),
        ({"method": "adaptive", "scheme": "nvfp4a16"}, "cannot store coded scales"),
        ({"method": "adaptive", "granularity": "tensor"}, "per channel or group"),
    ],
    ids=str,
)
def test_what_cannot_work_is_caught_while_planning(planned, keys, message):
    with pytest.raises(InputError, match=message):
        planned({"a.weight": WEIGHT}, **keys)


def test_a_registered_loss_steers_a_search(scales_of):
    ptq_cli.register_loss("squares")(lambda original, quantized: (original - quantized).square().sum(1))
    ptq_cli.register_loss("worst")(lambda original, quantized: (original - quantized).abs().amax(1))
    plain, squares, worst = (
        scales_of(scheme="w3a16", scales={"strategy": "grid", "loss": loss}) for loss in (None, "squares", "worst")
    )
    assert torch.equal(plain, squares)
    assert worst.abs().mean() > 1.2 * squares.abs().mean()


def test_a_registered_strategy_may_give_a_range_and_cannot_harm_the_weights(round_trip):
    @ptq_cli.register_strategy("extremes")
    def extremes(values: "Unimported"):  # noqa: F821
        ends = tuple(values.aminmax(dim=1))
        values.zero_()
        return ends

    assert torch.equal(round_trip(WEIGHT, scales={"strategy": "extremes"}), round_trip(WEIGHT, method="minmax"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def broken(:", "SyntaxError"),
        ("ptq_cli.register_strategy('mse')(lambda values: values)", "one of ptq's own"),
        ("ptq_cli.register_strategy('mine')(lambda values, *, shift=1: values)", "key of `scales`"),
        ("ptq_cli.register_strategy('mine')(lambda values: values.max())", "one number for each of"),
        ("ptq_cli.register_strategy('mine')(lambda values: 1 / 0)", "'mine' failed: ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_bad_input(ptq, tmp_path, tiny, code, message):
    (tmp_path / "mine.py").write_text(f"import ptq_cli\n{code}\n")
    (tmp_path / "mine.yaml").write_text("scales: {strategy: mine}")
    result = ptq("quantize", tiny(), "--plugin", "mine.py", "--config", "mine.yaml", "-o", "out")
    assert (result.code, message in result.err, (tmp_path / "out").exists()) == (2, True, False)
