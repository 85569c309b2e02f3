"""`--method distill`, judged by what transformers makes of the result."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import load_in_transformers, mean_kl, randn, relative_error, save, tiny_model

import ptq_cli
from ptq_cli import CheckError, InputError, MachineError, Recipe
from ptq_cli.calibration.distillation.descent import Descent

ONE_BLOCK = {"num_hidden_layers": 1}
STILL = {"learning_rate": 1e-12}


@pytest.fixture
def keys(tmp_path):
    tokens = torch.randint(4, 96, (128, 24), generator=torch.Generator().manual_seed(1))
    data = {"data": str(save(tmp_path / "tokens.safetensors", {"input_ids": tokens})), "samples": 16, "batch_size": 4}
    return {"method": "distill", "scheme": "w3a16", "group_size": 32, "calibration": data, "distillation": {"fresh": 7}}


def distilling(keys, **more):
    return keys | {"distillation": keys["distillation"] | more}


@pytest.mark.parametrize(("samples", "for_rounding"), [(20, 20), (64, 64), (128, 96)])
def test_rounding_keeps_its_samples_where_the_data_has_more(tiny, quantized, keys, samples, for_rounding):
    calibration = keys["calibration"] | {"samples": samples, "batch_size": 32}
    records = ptq_cli.inspect(quantized(tiny(**ONE_BLOCK), method="distill", calibration=calibration))["tensors"]
    assert {each["inputs"]["positions"] for each in records.values() if each["quantized"]} == {for_rounding * 24}


def test_it_lowers_the_kl_on_unseen_tokens_and_moves_only_scales_and_norms(tiny, quantized, keys):
    start, tuned = (quantized(tiny(), **distilling(keys, **each)) for each in (STILL, {"epochs": 3}))
    before, after = (mean_kl(tiny_model(), load_in_transformers(each)) for each in (start, tuned))
    assert after < 0.97 * before
    record = ptq_cli.inspect(tuned)["distillation"]
    assert (record["before"], record["after"]) == pytest.approx((before, after), rel=0.15)
    assert (record["loss"], record["stopped"], len(record["norms"])) == ("kl", None, 5)
    old, new = (load_file(each / "model.safetensors") for each in (start, tuned))
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {name for name in old if name.endswith(("norm.weight", "weight_scale"))}
    assert load_in_transformers(tuned).generate(torch.tensor([[5]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", {"scheme": "w4a16", "asymmetric": True, "transforms": [{"kind": "equalize", "strength": 0.3}]}),
        ("llama", {"scheme": "nvfp4", "group_size": None}),
        ("llama", {"method": "mse"}),
        ("gpt2", {}),
        ("qwen3_moe", {}),
        ("vit", {}),
    ],
    ids=str,
)
def test_the_files_hold_the_state_that_was_judged_best(tmp_path, tiny, quantized, keys, family, more):
    if family == "vit":
        keys["calibration"]["data"] = str(save(tmp_path / "x.safetensors", {"pixel_values": randn(64, 3, 16, 16)}))
    source = tiny(family, **ONE_BLOCK)
    # Every fourth sample is for rounding, and every eighth of the rest is held back. Those are made alike.
    ((name, samples),) = load_file(keys["calibration"]["data"]).items()
    spare = [index for index in range(64) if index % 4]
    samples[spare[4::8]] = samples[spare[4]].clone()
    keys["calibration"]["data"] = str(save(tmp_path / "alike.safetensors", {name: samples[:64]}))
    folder = quantized(source, **distilling(keys | more, epochs=2))
    record, held = ptq_cli.inspect(folder)["distillation"], samples[spare[4]][None]
    assert record["after"] <= record["before"]
    original, model = tiny_model(family, **ONE_BLOCK), ptq_cli.load(folder)
    with torch.no_grad():
        found = relative_error(model(held).logits, original(held).logits) ** 2 if family == "vit" else None
    assert (found or mean_kl(original, model, held)) == pytest.approx(record["after"], rel=0.02)
    ptq_cli.verify(folder, against=source)


def test_verify_still_notices_a_norm_that_distillation_does_not_explain(tiny, quantized, keys):
    folder = quantized(tiny(**ONE_BLOCK), **keys)
    record = ptq_cli.inspect(folder)["distillation"]
    other = shutil.copytree(tiny(**ONE_BLOCK), folder.parent / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.norm.weight"][3] *= 1.05 + 2 * record["norms"]["model.norm.weight"]
    save(other / "model.safetensors", tensors)
    with pytest.raises(CheckError) as failed:
        ptq_cli.verify(folder, against=other)
    assert "model.norm.weight differs from the source's" in str(failed.value.document)


@pytest.mark.parametrize("cause", ["diverged", "not finite"])
def test_trouble_keeps_the_start_and_says_so(monkeypatch, tiny, quantized, keys, cause):
    still = quantized(source := tiny(**ONE_BLOCK), **distilling(keys, **STILL))
    if cause == "not finite":
        monkeypatch.setattr(
            "ptq_cli.calibration.distillation.descent.output_error", lambda wanted, *_: (1.0, wanted / 0)
        )
    wild = quantized(source, **distilling(keys, learning_rate=300))
    assert (wild / "model.safetensors").read_bytes() == (still / "model.safetensors").read_bytes()
    assert any(note.startswith("Distillation stopped") and cause in note for note in ptq_cli.inspect(wild)["notes"])


@pytest.mark.parametrize("damage", [None, "state", "rewriting"])
def test_a_killed_run_goes_on_to_the_same_bytes(monkeypatch, tmp_path, tiny, quantized, keys, damage):
    step, steps = Descent._step, []
    monkeypatch.setattr(Descent, "_step", lambda *arguments: steps.append(1) or step(*arguments))
    unbroken = quantized(source := tiny(**ONE_BLOCK), **keys)
    total, recipe = len(steps), Recipe(**keys)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if damage == "rewriting":
            patch.setattr("ptq_cli.release.writer.write_kept", interrupt)
        else:
            patch.setattr(
                Descent, "_step", lambda *a: (interrupt if len(steps) == total + 3 else step)(*a) or steps.append(1)
            )
        ptq_cli.quantize(source, tmp_path / "out", recipe, device="cpu")
    if damage == "state":
        next(tmp_path.glob(".ptq*/distillation")).write_bytes(b"cut short")
    steps.clear()
    ptq_cli.quantize(source, tmp_path / "out", recipe, device="cpu")
    assert len(steps) == {None: total - 3, "state": total, "rewriting": 0}[damage]
    assert (tmp_path / "out/ptq_manifest.json").read_bytes() == (unbroken / "ptq_manifest.json").read_bytes()


def test_the_plan_states_its_memory_and_refuses_what_will_not_fit(ptq, monkeypatch, tmp_path, tiny, planned, keys):
    source = tiny(num_hidden_layers=8)
    whole, streamed = (planned(source, **keys | each)["needs"] for each in ({}, {"method": None, "distillation": None}))
    assert whole["distillation_bytes"] > 3 * (source / "model.safetensors").stat().st_size * 0.9
    assert streamed["distillation_bytes"] == 0
    shown = ptq("quantize", source, "--effort", "best", "--calib", keys["calibration"]["data"], "--dry-run").out
    assert "Distillation holds the whole model, in about" in shown
    with pytest.raises(InputError, match="use --method realign"):
        ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys), max_memory=streamed["least_memory_bytes"])
    monkeypatch.setattr("ptq_cli.plan.resources.free_memory", lambda: whole["least_memory_bytes"] // 2)
    with pytest.raises(MachineError, match="--method realign"):
        ptq_cli.quantize(source, tmp_path / "out", Recipe(**keys))
    assert not list(tmp_path.glob("*out*"))
