"""gptq and realign on whole models, judged by what transformers makes of the result."""

import math

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, logits, randn, relative_error, save, tiny_model, weights_of
from torch import nn

import ptq_cli
from ptq_cli import InputError, Recipe
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.rounding.feedback import FactoredHessian

TOKENS = torch.randint(4, 96, (64, 24), generator=torch.Generator().manual_seed(1))
ONE_BLOCK = {"num_hidden_layers": 1}


@pytest.fixture
def data(tmp_path):
    def keys(family="llama", **more):
        tensors = (
            {"pixel_values": randn(64, 3, 16, 16, seed=1)} if family in ("vit", "resnet") else {"input_ids": TOKENS}
        )
        tensors |= {"decoder_input_ids": TOKENS} if family == "t5" else {}
        return {"data": str(save(tmp_path / f"{family}.safetensors", tensors)), **more}

    return keys


def error(model, family="llama", **settings):
    return relative_error(logits(model), logits(tiny_model(family, **settings)))


def layers_of(folder):
    return {name: record for name, record in ptq_cli.inspect(folder)["tensors"].items() if record["quantized"]}


@pytest.mark.parametrize(
    ("family", "residuals"),
    [
        ("llama", {"o_proj", "down_proj"}),
        ("gemma3_text", set()),
        ("gpt2", {"c_proj"}),
        ("gpt_neox", {"dense_4h_to_h"}),
        ("bert", {"dense"}),
        ("t5", {"o", "wo"}),
        ("vit", {"dense"}),
        ("resnet", set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_architecture_gains_and_its_residual_stream_is_found(tiny, quantized, data, family, residuals):
    keys = {"scheme": "w3a16", "target": "ptq", "calibration": data(family, batch_size=16)}
    plain, realigned = (quantized(tiny(family), method=method, **keys) for method in ("mse", "realign"))
    assert error(ptq_cli.load(realigned), family) < 0.9 * error(ptq_cli.load(plain), family)
    layers = layers_of(realigned)
    assert {(record["rounding"]["kind"], record["fallback"]) for record in layers.values()} == {("realign", None)}
    assert {name.split(".")[-2] for name, record in layers.items() if record["rounding"]["residual"]} == residuals


def test_each_method_beats_the_one_before_and_realign_is_the_default(tiny, quantized, data):
    folders = [quantized(tiny(), scheme="w3a16", calibration=data(), method=name) for name in ("mse", "gptq", None)]
    mse, gptq, default = (error(load_in_transformers(folder)) for folder in folders)
    assert default < 0.95 * gptq < 0.9 * mse
    assert ptq_cli.inspect(folders[2])["recipe"]["method"] == "realign"


@pytest.mark.parametrize("method", ["gptq", "realign"])
@pytest.mark.parametrize(
    ("keys", "shared"),
    [
        ({"scheme": "w4a16", "asymmetric": True}, []),
        *(({"scheme": name}, []) for name in ("w8a8", "fp8-block", "mxfp4a16")),
        ({"scheme": "w8a8-static"}, ["input_scale"]),
        ({"scheme": "fp8"}, ["input_scale", "weight_scale"]),
        ({"scheme": "nvfp4"}, ["input_global_scale", "weight_global_scale"]),
        ({"scheme": "w4a16", "granularity": "tensor", "scales": {"share": "all"}}, ["weight_scale"]),
    ],
    ids=str,
)
def test_the_layout_is_the_portable_one(tiny, quantized, data, method, keys, shared):
    source = tiny(dtype=torch.bfloat16, intermediate_size=128, **ONE_BLOCK)
    folder = quantized(source, method=method, calibration=data(samples=16), **keys)
    logits(theirs := load_in_transformers(folder))  # the first pass decodes the weights
    ours = ptq_cli.load(folder).state_dict()
    assert len(layers := layers_of(folder)) == 7
    assert all(relative_error(theirs.state_dict()[name], ours[name]) < 4e-3 for name in layers)
    assert all(record["rounding"]["kind"] != "nearest" and record["sqnr_db"] > 8 for record in layers.values())
    stored = load_file(folder / "model.safetensors")
    q, k, v = (
        {
            key.rpartition(".")[2]: each.item()
            for key, each in stored.items()
            if name in key and each.shape in ((), (1,))
        }
        for name in ("q_proj", "k_proj", "v_proj")
    )
    assert sorted(q) == shared
    assert q == k == v


@pytest.mark.parametrize("keys", [{"scheme": "w8a8-static", "kv_cache": "fp8"}, {"scheme": "w4a16"}], ids=str)
def test_the_memory_budget_changes_no_byte(tmp_path, tiny, data, keys):
    recipe = Recipe(calibration=data(samples=32, batch_size=8), **keys)
    for budget in (1, 1_250_000, 10**9):
        ptq_cli.quantize(tiny(), tmp_path / str(budget), recipe, activation_memory=budget, device="cpu")
    assert len({path.read_bytes() for path in tmp_path.glob("*/ptq_manifest.json")}) == 1


@pytest.mark.parametrize("name", ["torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_back_ends_do_as_well(monkeypatch, tmp_path, tiny, quantized, data, name):
    keys = {"scheme": "w4a16", "transforms": [{"kind": "equalize"}]}
    keys["calibration"] = data(samples=32, batch_size=8)
    expected = error(ptq_cli.load(quantized(source := tiny(**ONE_BLOCK), **keys)), **ONE_BLOCK)
    if name == "torch":
        monkeypatch.setattr("ptq_cli.distributed.worker.choose_backend", lambda *_: TorchBackend())
    assert ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys), device="cuda")["backend"] == name
    assert error(ptq_cli.load(tmp_path / "out"), **ONE_BLOCK) == pytest.approx(expected, rel=0.15)


def test_several_threads_do_as_well_as_one(tmp_path, tiny, quantized, data):
    source, keys = tiny(**ONE_BLOCK), {"scheme": "w4a16", "calibration": data(batch_size=16)}
    ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys), device="cpu", threads=2)
    expected = logits(tiny_model(**ONE_BLOCK))
    one, two = (
        relative_error(logits(ptq_cli.load(f)), expected) for f in (quantized(source, **keys), tmp_path / "out")
    )
    assert two == pytest.approx(one, rel=0.15)


def test_rules_mix_roundings_in_one_block(tiny, quantized, data):
    rules = [{"match": "*.k_proj", "method": "minmax"}, {"match": "*.up_proj", "rounding": {"kind": "gptq"}}]
    folder = quantized(tiny(), scheme="w4a16", calibration=data(), rules=rules, rounding={"damping": 0.5})
    kinds = {name.split(".")[-2]: record["rounding"] for name, record in layers_of(folder).items()}
    found = [(kinds[f"{name}_proj"]["kind"], kinds[f"{name}_proj"]["damping"]) for name in ("q", "k", "up")]
    assert found == [("realign", 0.5), ("nearest", None), ("gptq", 0.5)]
    name = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(weights_of(folder)[name], weights_of(quantized(tiny(), scheme="w4a16", method="minmax"))[name])


def chain():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))


AWKWARD = {
    "fewer tokens than columns": randn(8, 2, 64),
    "one sample": randn(1, 3, 64),
    "duplicate columns": randn(16, 32, 32).repeat(1, 1, 2),
    "dead columns": randn(16, 32, 64) * (torch.arange(64) >= 40),
    "one huge channel": randn(16, 32, 64) * torch.tensor([1e4] + [1] * 63),
    "too large to square": randn(16, 32, 64) * 1e20,
}


@pytest.mark.parametrize("rounding", [{"kind": "gptq", "damping": 0}, {"kind": "realign"}], ids=str)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_inputs_factorize_or_are_reported(own, case, rounding):
    inputs = AWKWARD[case]
    _, original, plain = own(chain, inputs, scheme="w4a16", method="mse")
    document, _, model = own(chain, inputs, scheme="w4a16", rounding=rounding)
    errors = [relative_error(each(inputs), original(inputs)) for each in (plain, model)]
    assert errors[1] < 1.01 * errors[0]
    record = document["tensors"]["0.weight"]
    is_singular = rounding.get("damping") == 0 and case != "one huge channel"
    assert bool(record["fallback"]) == (is_singular or case == "too large to square")
    assert (record["rounding"]["kind"] == "nearest") == (case == "too large to square")
    assert any("A fallback was taken in 0.weight" in note for note in document["notes"]) == bool(record["fallback"])


def test_thin_data_is_reported_with_its_numbers(own):
    assert "has 64 columns and saw 16 positions, where 256" in str(own(chain, randn(8, 2, 64))[0]["notes"])
    assert "too little" not in str(own(chain, randn(8, 32, 64))[0]["notes"])


def test_a_layer_makes_up_for_the_error_of_the_one_before(own):
    inputs, fresh = randn(32, 32, 64), randn(500, 64, seed=1)
    errors = []
    for method in ("gptq", "realign"):
        _, original, model = own(chain, inputs, method=method, rules=[{"match": "0", "scheme": "w4a16"}])
        errors.append(relative_error(model(fresh), original(fresh)))
    assert errors[1] < 0.7 * errors[0]


def test_a_layer_makes_up_for_its_quantized_input(own):
    def single():
        return nn.Sequential(nn.Linear(64, 64, bias=False))

    # Every column repeats one of eight, so other columns know what clipping takes from the first eight.
    inputs = randn(32, 32, 8).repeat(1, 1, 8) * torch.tensor([4] * 8 + [1] * 56)
    keys = {"scheme": "w8a8-static", "activations": {"strategy": "percentile", "percentile": 95}}
    results = [own(single, inputs, method=method, **keys) for method in ("gptq", "realign")]
    gptq, realign = (relative_error(model(inputs), original(inputs)) for _, original, model in results)
    assert realign < 0.5 * gptq


@pytest.mark.parametrize(("gain", "samples", "seed"), [(500, 2, 1), (2000, 1, 4), (2000, 8, 0)])
@torch.no_grad()
def test_a_huge_residual_stream_swells_no_weights(tmp_path, quantized, gain, samples, seed):
    original = tiny_model()
    original.model.layers[0].input_layernorm.weight[3] = gain
    original.save_pretrained(tmp_path / "source")
    tokens = torch.randint(4, 50, (samples, 32), generator=torch.Generator().manual_seed(seed))
    calibration = {"data": str(save(tmp_path / "tokens.safetensors", {"input_ids": tokens})), "samples": samples}
    gptq, realign = (
        quantized(tmp_path / "source", scheme="w4a16", method=method, calibration=calibration)
        for method in ("gptq", "realign")
    )
    unseen = torch.randint(50, 96, (16, 32), generator=torch.Generator().manual_seed(0))
    errors = [
        relative_error(load_in_transformers(each)(unseen).logits, original(unseen).logits) for each in (gptq, realign)
    ]
    assert errors[1] < 1.1 * errors[0]
    layers = layers_of(realign).values()
    assert min(record["sqnr_db"] for record in layers) > 8
    assert any(record["rounding"]["shrunk_rows"] for record in layers)


def test_a_single_sample_holds_back_positions_to_judge_the_correction(own):
    def damping(positions):
        document = own(chain, randn(1, positions, 64), scheme="w4a16")[0]
        return document["tensors"]["1.weight"]["rounding"]["correction_damping"] or math.inf

    assert damping(2000) < 0.5
    assert damping(16) > 1


def test_swamped_rows_are_noted_after_error_feedback_too(own):
    def build():
        model = chain()
        model[2].weight.data[5, 7] = 6e4
        return model

    document = own(build, randn(16, 32, 64), scheme="fp8")[0]
    assert document["tensors"]["2.weight"]["rounding"]["kind"] == "realign"
    assert "swamp the rows that share their scale in 2.weight:" in str(document["notes"])
    assert "swamp" not in str(own(chain, randn(16, 32, 64), scheme="fp8")[0]["notes"])


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.never, self.last = (nn.Linear(32, 32) for _ in range(3))
        self.grouped = nn.Conv1d(32, 32, 3, groups=4)

    def forward(self, x):
        return self.last(self.grouped(self.twice(self.twice(x)).mT).mT)


def test_layers_that_feedback_cannot_take_say_why(own):
    document, *_ = own(Unusual, randn(16, 32, 32), target="ptq")
    fallbacks = {name: record["fallback"] for name, record in document["tensors"].items() if record["quantized"]}
    assert fallbacks == {
        "twice.weight": "nearest rounding: it runs more than once in a pass",
        "grouped.weight": "nearest rounding: it is not one matrix product",
        "never.weight": "nearest rounding, without importance: calibration gave it no input",
        "last.weight": None,
    }


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        *(
            ("llama", {"method": name, "calibration": None}, "needs data")
            for name in ("gptq", "realign", "awq", "distill")
        ),
        (
            "llama",
            {"distillation": {"fresh": 1}, "calibration": {"data": "self", "samples": 1}},
            "2 samples are too few",
        ),
        ("llama", {"rules": [{"match": "*.q_proj", "method": "distill"}]}, "acts on the whole model"),
        ("resnet", {"method": "awq"}, "Equalization acts on linear layers"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_while_planning(tiny, planned, data, family, keys, message):
    with pytest.raises(InputError, match=message):
        planned(tiny(family), **{"calibration": data(family)} | keys)


@torch.no_grad()
def test_computing_in_bf16_does_as_well(monkeypatch, tiny, quantized, data):
    source, keys = tiny(dtype=torch.bfloat16), {"scheme": "w4a16", "calibration": data(batch_size=16)}
    # The two runs round differently, which moves the error on a few tokens by more than the bound.
    unseen = torch.randint(4, 96, (256, 24), generator=torch.Generator().manual_seed(0))
    errors, expected = [], tiny_model()(unseen).logits
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("ptq_cli.calibration.data.compute_dtype", lambda *_, dtype=dtype: dtype)
        model = load_in_transformers(folder := quantized(source, **keys))
        errors.append(relative_error(model(unseen).logits, expected))
        assert any(record["rounding"]["residual"] for record in layers_of(folder).values())
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


def test_running_a_block_again_fills_no_cache(tmp_path, tiny, data):
    # LLaVA's forward pass has no use_cache argument, and its text model caches by default.
    recipe = Recipe(scheme="w4a16", calibration=data(samples=16), ignore=["*vision*", "*projector*"])
    for budget in (1, 10**9):
        ptq_cli.quantize(tiny("llava"), tmp_path / str(budget), recipe, activation_memory=budget, device="cpu")
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(index): nn.Linear(32, 32) for index in range(3)})

    def forward(self, x):
        # The first batch skips the first expert.
        return sum(expert(x) for name, expert in self.experts.items() if name != "0" or x[0, 0, 0] < 9)


def test_an_expert_sees_every_batch_that_reaches_it(own):
    inputs = randn(16, 8, 32)
    inputs[0, 0, 0] = 10
    records = own(Routed, inputs)[0]["tensors"]
    assert [records[f"experts.{index}.weight"]["inputs"]["positions"] for index in range(3)] == [96, 128, 128]


def test_each_input_is_factorized_once_at_its_full_width(monkeypatch, own):
    widths, factorize = [], FactoredHessian.of
    monkeypatch.setattr("ptq_cli.rounding.fit._TRIAL_COLUMNS", 24)
    monkeypatch.setattr(
        FactoredHessian, "of", lambda x, *rest, **keys: widths.append(len(x)) or factorize(x, *rest, **keys)
    )
    document = own(chain, randn(16, 64, 64), scheme="w4a16", rounding={"end_loss": False})[0]
    layers = [each["rounding"] for each in document["tensors"].values() if each["quantized"]]
    assert len([each for each in widths if each > 24]) == len(layers) and layers[-1]["correction_step"] > 0


def test_the_plan_estimates_more_time_for_more_work(ptq, monkeypatch, tiny, calibration):
    monkeypatch.setattr("ptq_cli.calibration.duration.product_rate", lambda *_: 1e5)
    flags = ("quantize", tiny(), "--calib", calibration["data"], "--seq-len", 32, "--samples")
    plans = [ptq(*flags, *more, "--dry-run", "--json") for more in ([4, "--method", "gptq"], [4], [16])]
    few, corrected, many = (each.json["estimated_seconds"] for each in plans)
    assert 0 < few < corrected < many < 4 * corrected
    assert "This will take roughly" in ptq(*flags, 4).err
    assert ptq("quantize", tiny(), "-o", "other", "--dry-run", "--json").json["estimated_seconds"] is None
