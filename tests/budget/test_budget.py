"""--bits-per-weight and --fit."""

import functools
import re

import pytest
import torch
from support import (
    load_in_transformers,
    logits,
    randn,
    read_json,
    relative_error,
    save_inputs,
    save_tokenizer,
    tiny_model,
)

import ptq_cli
from ptq_cli.calibration import teacher
from ptq_cli.calibration.sensitivity import Measurements

pytestmark = pytest.mark.usefixtures("cache")
SMALLER = {
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2},
    "t5": {"num_layers": 1},
}
MLP = ("gate_proj", "up_proj")


def schemes(document):
    return {
        name.removesuffix(".weight"): (record["scheme"], record["storage"]["block"][1])
        for name, record in document["tensors"].items()
        if record["quantized"]
    }


def divergence(model, other, tokens):
    p, q = (each(tokens).logits.detach().double().log_softmax(-1) for each in (model, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.fixture
def lopsided(tmp_path):
    """The second block barely reaches the output, which its weights' own errors cannot show."""
    model = tiny_model(initializer_range=0.06)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        model.get_parameter(f"model.layers.1.{name}.weight").data *= 0.05
    model.save_pretrained(tmp_path / "lopsided")
    save_tokenizer(tmp_path / "lopsided")
    return tmp_path / "lopsided"


def test_budgets_are_met_and_a_larger_one_loses_less(tiny, quantized):
    source, errors = tiny(), []
    for bits in (2.6, 3.5, 4.3, 6):
        folder = quantized(source, budget={"bits_per_weight": bits})
        assert 0.98 * bits <= ptq_cli.inspect(folder)["summary"]["bits_per_weight"] <= bits
        assert ptq_cli.verify(folder, target="transformers")["passed"]
        found = logits(load_in_transformers(folder))
        assert relative_error(found, logits(ptq_cli.load(folder))) < 1e-5
        errors.append(relative_error(found, logits(load_in_transformers(source))))
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("shard", ["5GB", "50kB"])
def test_a_size_is_met_to_the_byte(ptq, tmp_path, tiny, shard):
    done = ptq("quantize", tiny(), "--fit", "280kB", "--max-shard-size", shard, "--json")
    size = sum(path.stat().st_size for path in (tmp_path / done.json["output"]).glob("*.safetensors"))
    assert 0.98 * 280_000 <= size <= 280_000
    assert "weight error alone" in done.err


def test_bits_go_where_the_output_needs_them(lopsided, quantized, calibration):
    tokens, original = torch.randint(4, 96, (8, 32), generator=torch.manual_seed(1)), load_in_transformers(lopsided)
    keys = {"method": "mse", "calibration": calibration}
    mixed = quantized(lopsided, budget={"bits_per_weight": 4.25}, **keys)
    uniform = quantized(lopsided, scheme="w4a16", group_size=128, **keys)
    chosen = schemes(ptq_cli.inspect(mixed))
    assert chosen["model.layers.0.mlp.down_proj"][0] > "w4a16" > chosen["model.layers.1.mlp.down_proj"][0]
    losses = [divergence(original, load_in_transformers(each), tokens) for each in (mixed, uniform)]
    assert losses[0] < 0.4 * losses[1]


def test_sensitivity_predicts_the_divergence_that_noise_causes(tmp_path, lopsided, planned, calibration):
    budget = {"bits_per_weight": 4, "sensitivity": str(tmp_path / "s.bin")}
    planned(lopsided, budget=budget, granularity="channel", calibration=calibration | {"samples": 32})
    measured, original = Measurements.read(tmp_path / "s.bin").layers, load_in_transformers(lopsided)
    tokens = torch.randint(4, 96, (16, 32), generator=torch.manual_seed(1))
    for name in ("0.self_attn.k_proj", "0.mlp.down_proj", "1.mlp.up_proj"):
        noisy, found = load_in_transformers(lopsided), measured[f"model.layers.{name}.weight"]
        weight = noisy.get_parameter(f"model.layers.{name}.weight").data
        weight += 0.003 * randn(*weight.shape)
        predicted = 0.003**2 * found.rows.sum() * found.columns.sum()
        assert predicted == pytest.approx(divergence(original, noisy, tokens), rel=0.25)


def test_measurements_serve_other_budgets_and_no_other_data(tiny, planned, quantized, calibration, cache, monkeypatch):
    planned = functools.partial(planned, granularity="channel")  # which leaves few options to try
    quantized = functools.partial(quantized, tiny(), granularity="channel", budget={"bits_per_weight": 4})
    unmeasured = planned(tiny(), budget={"bits_per_weight": 4}, calibration=calibration)
    assert "by measuring" in unmeasured["notes"][0] and not list(cache.glob("*"))
    quantized(calibration=calibration)
    first = planned(tiny(), budget={"bits_per_weight": 4}, calibration=calibration)
    (saved,) = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(teacher, "BackwardReplay")
        assert planned(tiny(), budget={"bits_per_weight": 4}, calibration=calibration) == first
        assert planned(tiny(), budget={"bits_per_weight": 5}, calibration=calibration)["budget"] != first["budget"]
        assert planned(tiny(), budget={"fit": "300kB", "sensitivity": str(saved)})["budget"]["basis"] == "calibration"
    with pytest.raises(ptq_cli.InputError, match="another model"):
        planned(tiny("qwen2"), budget={"bits_per_weight": 4, "sensitivity": str(saved)})
    other = calibration | {"samples": 4}
    with pytest.raises(ptq_cli.InputError, match="other data"):
        planned(tiny(), budget={"bits_per_weight": 4, "sensitivity": str(saved)}, calibration=other)
    saved.write_bytes(saved.read_bytes()[:-9])
    quantized(calibration=calibration)
    assert planned(tiny(), budget={"bits_per_weight": 4}, calibration=calibration) == first
    quantized(calibration=other)
    assert len(list(cache.iterdir())) == 2


def test_a_file_of_the_users_is_never_replaced(tmp_path, tiny, planned, calibration):
    for path in (tiny() / "model.safetensors", tiny() / "config.json"):
        before = path.read_bytes()
        with pytest.raises(ptq_cli.InputError, match=path.name):
            planned(tiny(), budget={"bits_per_weight": 4, "sensitivity": str(path)}, calibration=calibration)
        assert path.read_bytes() == before


@pytest.mark.parametrize("has_data", [False, True])
def test_the_saved_recipe_gives_the_same_tensors(ptq, tmp_path, tiny, calibration, has_data):
    data = ["--calib", calibration["data"]] if has_data else []
    sizes = ["--samples", 8, "--seq-len", 32] if has_data else []
    source = tiny(num_hidden_layers=1)
    assert ptq("quantize", source, "--bits-per-weight", 3.7, "--ignore", "*.0.mlp.down_proj", *data, *sizes).code == 0
    first = tmp_path / "tiny-3.7bpw"
    assert "budget" not in (first / "ptq_recipe.yaml").read_text()
    assert ptq("quantize", source, "--config", first / "ptq_recipe.yaml", "-o", "again", *data).code == 0
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()
    other = ptq("quantize", source, "--config", first / "ptq_recipe.yaml", "--method", "mse", *data, "--json")
    assert "rounding" not in other.json["recipe"]
    assert re.search(r"budget of 3.7 bits per weight, by .*w3a16", ptq("inspect", first).out, re.DOTALL)


@pytest.mark.parametrize(("target", "allowed"), [("sglang", (4, 8)), ("vllm", range(2, 9))])
def test_fused_sets_move_together_within_what_the_target_runs(lopsided, quantized, calibration, target, allowed):
    folder = quantized(lopsided, method="mse", budget={"bits_per_weight": 5.5}, target=target, calibration=calibration)
    chosen = schemes(ptq_cli.inspect(folder))
    assert len(used := {scheme for scheme, _ in chosen.values()}) > 1
    assert used <= {f"w{bits}a16" for bits in allowed}
    for block in ("model.layers.0", "model.layers.1"):
        assert len({chosen[f"{block}.self_attn.{each}_proj"] for each in "qkv"}) == 1
        assert len({chosen[f"{block}.mlp.{each}"] for each in MLP}) == 1
    assert ptq_cli.verify(folder, target=target)["passed"]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt2", "bert", "t5", "resnet", "vit", "gemma3"])
def test_other_families(tmp_path, tiny, quantized, family):
    source = tiny(family, **SMALLER.get(family, {}))
    data = save_inputs(tmp_path / "inputs.safetensors", load_in_transformers(source))
    keys = {"method": "mse", "budget": {"bits_per_weight": 5.5, "schemes": ["w4a16", "w6a16", "w8a16"]}}
    keys |= {"asymmetric": False, "calibration": {"data": str(data)}}
    if family == "t5":
        with pytest.raises(ptq_cli.InputError, match="--target ptq"):
            quantized(source, **keys)
        keys["target"] = "ptq"
    folder = quantized(source, **keys)
    manifest = read_json(folder / "ptq_manifest.json")
    assert 5 < manifest["summary"]["bits_per_weight"] <= 5.5
    assert not any("did not reach" in note for note in manifest["notes"])
    assert len({scheme for name, scheme in schemes(manifest).items() if "experts" in name}) == (
        family in ("mixtral", "qwen3_moe")
    )
    if manifest["layout"] != "ptq":
        assert relative_error(logits(load_in_transformers(folder)), logits(ptq_cli.load(folder))) < 1e-5


def test_the_recipe_narrows_the_choice(tiny, planned):
    budget = {"bits_per_weight": 5.2, "schemes": ["w4a16", "w5a16"]}
    plan = planned(tiny(), budget=budget, group_size=64, rules=[{"match": "*.0.*.o_proj", "scheme": "w8a16"}])
    chosen = schemes(plan)
    assert chosen.pop("model.layers.0.self_attn.o_proj")[0] == "w8a16"
    assert set(chosen.values()) == {("w4a16", 64), ("w5a16", 64)}
    assert plan["summary"]["bits_per_weight"] <= 5.2


@pytest.mark.parametrize(("flag", "pattern"), [("--bits-per-weight", r"([\d.]+) bits"), ("--fit", r"(\d+) bytes")])
def test_too_small_a_budget_names_the_least_that_works(ptq, tmp_path, tiny, calibration, flag, pattern):
    source = tiny(num_hidden_layers=1)
    done = ptq("quantize", source, flag, 1, "--calib", calibration["data"], "--json")
    assert done.code == 2 and not list(tmp_path.iterdir())
    least = float(re.search(pattern, done.json["error"]["message"])[1])
    assert ptq("quantize", source, flag, f"{least - (1 if flag == '--fit' else 0.002):g}", "--dry-run").code == 2
    assert ptq("quantize", source, flag, f"{least:g}").code == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--bits-per-weight", 4, "--fit", "1MB"], "exactly one"),
        (["--sensitivity", "s.bin"], "exactly one"),
        (["--bits-per-weight", 4, "--scheme", "w4a16"], "chooses the schemes"),
        (["--bits-per-weight", "nan"], "bits_per_weight"),
        (["--fit", "large"], "large"),
        (["--bits-per-weight", 4, "--sensitivity", "s.bin"], "does not exist"),
        (["--bits-per-weight", 4, "--sensitivity", "out/s.bin", "-o", "out"], "inside the output folder"),
        (["--bits-per-weight", 4, "--calib", "self", "--max-memory", "100MB"], "--max-memory"),
    ],
)
def test_bad_budgets(ptq, tmp_path, tiny, flags, words):
    done = ptq("quantize", tiny(), *flags, "--json")
    assert done.code == 2 and words in done.json["error"]["message"]
    assert not list(tmp_path.iterdir())


def test_a_budget_beyond_the_largest_scheme_says_so(tiny, planned):
    assert any("takes only" in note for note in planned(tiny(), budget={"bits_per_weight": 16})["notes"])


def test_the_least_size_works_when_two_schemes_tie(tiny, planned):
    source, schemes = tiny(dtype=torch.bfloat16), ["mxfp4a16", "w4a16"]
    with pytest.raises(ptq_cli.InputError) as error:
        planned(source, budget={"fit": 1, "schemes": schemes}, group_size=64)
    least = int(re.search(r"(\d+) bytes", str(error.value))[1])
    assert planned(source, budget={"fit": least, "schemes": schemes}, group_size=64)["summary"]["bytes"] <= least


def test_only_chosen_schemes_are_held_against_the_target(tiny, planned):
    keys = {"budget": {"bits_per_weight": 5}, "target": "vllm"}
    assert (
        planned(tiny("qwen3_moe", **SMALLER["qwen3_moe"]), asymmetric=True, **keys)["summary"]["bits_per_weight"] <= 5
    )
    chosen = schemes(planned(tiny(), rules=[{"match": "*.0.*.q_proj", "scheme": "w4a16"}], **keys))
    assert chosen["model.layers.0.self_attn.k_proj"] == ("w4a16", 128)
    with pytest.raises(ptq_cli.InputError, match="cannot run this"):
        planned(tiny(), rules=[{"match": "*.o_proj", "scheme": "fp8-e5m2"}], **keys)
    with pytest.raises(ptq_cli.InputError, match="a scheme"):
        planned(tiny(), rules=[{"match": "*.o_proj", "method": "minmax"}], **keys)


def test_zero_points_are_chosen_for_weights_that_need_them(planned):
    source = {"plain.weight": randn(64, 256), "shifted.weight": randn(64, 256) + 2}
    budget = {"bits_per_weight": 4.3, "schemes": ["w3a16", "w4a16", "w5a16"]}
    assert planned(source, budget=budget)["tensors"]["shifted.weight"]["storage"]["zero_points"] == "integer"
    for keys in ({"asymmetric": False}, {"group_size": 128}, {"scales": {"strategy": "signed_absmax"}}):
        assert planned(source, budget=budget, **keys)["tensors"]["shifted.weight"]["storage"]["zero_points"] == "none"


def test_without_data_small_layers_do_not_starve_large_ones(planned):
    source = {"large.weight": randn(256, 128)} | {f"small{seed}.weight": randn(32, 128, seed=seed) for seed in range(8)}
    bits = planned(source, scheme="w4a16", group_size=64)["summary"]["bits_per_weight"]
    assert set(schemes(planned(source, budget={"bits_per_weight": bits}, group_size=64)).values()) == {("w4a16", 64)}


def test_a_column_that_dwarfs_the_rest_does_not_take_the_budget(tmp_path, lopsided, planned, calibration):
    budget = {"bits_per_weight": 4.25, "sensitivity": str(path := tmp_path / "s.bin")}
    before = planned(lopsided, budget=budget, calibration=calibration)["tensors"]
    saved, name = Measurements.read(path), "model.layers.1.mlp.down_proj.weight"
    saved.layers[name].columns[7] *= 1e6
    saved.save(path)
    after = planned(lopsided, budget=budget, calibration=calibration)["tensors"]
    assert after[name]["bits_per_weight"] < before[name]["bits_per_weight"] + 1
