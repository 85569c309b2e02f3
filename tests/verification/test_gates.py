"""Gates in `verify` and in a recipe, and `ptq diff`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import randn, read_json, words

import ptq_cli
import ptq_cli.pipeline.units


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.txt").write_text(words(300, seed=99))
    return ("--data", "held-out.txt", "--samples", "4", "--seq-len", "32")


def test_each_gate_passes_at_the_true_figure_and_fails_just_past_it(ptq, tiny, quantized, held_out):
    folder = quantized(tiny(), scheme="w3a16", ignore=["*.1.mlp.*"])
    manifest, figures = (
        read_json(folder / "ptq_manifest.json"),
        ptq("eval", folder, "--against", tiny(), *held_out, "--json").json,
    )
    sqnr = {name: record["sqnr_db"] for name, record in manifest["tensors"].items() if record["quantized"]}
    summary, worst = manifest["summary"], min(sqnr, key=sqnr.get)
    coverage = summary["quantized_weights"] / (summary["quantized_weights"] + summary["kept_weights"])
    rise = 100 * (figures["perplexity"] / figures["original_perplexity"] - 1)
    for gate, passing, failing, blamed in (
        ("min-sqnr", sqnr[worst], sqnr[worst] + 0.01, worst),
        ("max-size", summary["bytes"], summary["bytes"] - 1, "layers.1.mlp"),
        ("min-coverage", coverage - 1e-6, f"{100 * coverage + 0.01}%", "layers.1.mlp"),
        ("max-kl", figures["kl"], figures["kl"] * 0.99, worst),
        ("max-perplexity-increase", rise + 0.01, f"{rise - 0.01}%", worst),
    ):
        more = ("--against", tiny(), *held_out) if gate in ("max-kl", "max-perplexity-increase") else ()
        assert ptq("verify", folder, f"--{gate}={passing}", *more).code == 0
        result = ptq("verify", folder, f"--{gate}={failing}", *more, "--json")
        check = result.json["checks"][-1]
        assert (result.code, check["name"], check["status"]) == (1, gate.replace("-", "_"), "failed")
        assert check["value"] != check["limit"] == pytest.approx(check["value"], 0.02, 0.02)
        assert re.search(f"the limit is .* Worst: [^;]*{blamed}", result.err)


def test_no_fallbacks(ptq, tiny, quantized, calibration):
    assert ptq("verify", quantized(tiny()), "--no-fallbacks").code == 0
    starved = quantized(tiny("mixtral"), method="mse", calibration=calibration | {"samples": 1, "seq_len": 8})
    result = ptq("verify", starved, "--no-fallbacks")
    assert (result.code, "24 layers took a fallback" in result.err, "experts.0" in result.err) == (1, True, True)


@pytest.mark.parametrize(
    "flags", ["--min-sqnr nan", "--min-coverage 90", "--max-size big", "--max-kl -1", "--data a.txt"]
)
def test_a_limit_that_means_nothing_is_refused(ptq, tiny, quantized, flags):
    assert ptq("verify", quantized(tiny()), *flags.split()).code == 2


def test_a_failed_gate_keeps_the_work_out_of_place_and_another_limit_reuses_it(
    ptq, monkeypatch, tmp_path, tiny, held_out
):
    recipe = "{scheme: w4a16, gates: {max_kl: %s, data: held-out.txt, seq_len: 32}}"
    (tmp_path / "r.yaml").write_text(recipe % "1e-9")
    command = (
        "quantize",
        tiny(),
        "--config",
        "r.yaml",
        "-o",
        "out",
        "--junit",
        "j.xml",
        "--markdown",
        "s.md",
        "--json",
    )
    failed = ptq(*command)
    assert (failed.code, Path("out").exists()) == (1, False)
    assert ptq("inspect", failed.json["kept_in"]).code == 0
    assert ElementTree.parse("j.xml").find("*/testcase[@name='max_kl']/failure") is not None
    assert "| max_kl | FAILED |" in Path("s.md").read_text()

    (tmp_path / "r.yaml").write_text(recipe % "1")
    with monkeypatch.context() as patch:
        patch.setattr(ptq_cli.pipeline.units, "quantize_unit", None)
        assert ptq(*command).json["verification"]["passed"]
    assert ElementTree.parse("j.xml").find("testsuite").get("failures") == "0"
    assert not list(tmp_path.glob(".ptq*"))
    assert ptq("quantize", tiny(), "--config", "r.yaml", "-o", "fresh").code == 0
    assert Path("out/ptq_manifest.json").read_bytes() == Path("fresh/ptq_manifest.json").read_bytes()
    assert read_json(Path("out/ptq_manifest.json"))["recipe"]["gates"]["data"] == "held-out.txt"
    assert ptq("verify", "out", "--config", "r.yaml", "--against", tiny(), "--max-kl", "1e-9").code == 1


def test_a_failed_gate_leaves_the_old_release_in_place(ptq, tmp_path, tiny):
    ptq("quantize", tiny(), "-o", "out")
    before = Path("out/model.safetensors").read_bytes()
    (tmp_path / "r.yaml").write_text("{scheme: w2a16, gates: {min_sqnr: 30}}")
    assert ptq("quantize", tiny(), "-o", "out", "--force", "--config", "r.yaml").code == 1
    assert Path("out/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("family", "gates", "message"),
    [
        ("llama", {"max_kl": 1}, "need data"),
        ("llama", {"max_kl": 1, "data": "absent.txt"}, "is not a file"),
        ("vit", {"max_perplexity_increase": 1, "data": "a.txt"}, "no language model"),
    ],
)
def test_gates_that_cannot_be_measured_are_refused_while_planning(tiny, planned, family, gates, message):
    with pytest.raises(ptq_cli.InputError, match=message):
        planned(tiny(family), gates=gates)


def test_diff_finds_the_layer_that_changed(ptq, tiny, quantized):
    old, same = (quantized(tiny(), scheme="w4a16") for _ in range(2))
    strict = ("--max-sqnr-drop", "0", "--max-scale-change", "0", "--max-size-increase", "0")
    assert (ptq("diff", old, same, *strict).code, ptq("diff", old, same, "--json").json["identical"]) == (0, True)

    new = quantized(tiny(), scheme="w4a16", rules=[{"match": "*.1.mlp.up_proj", "scheme": "w3a16"}])
    document, name = ptq("diff", old, new, "--json").json, "model.layers.1.mlp.up_proj.weight"
    assert (list(document["tensors"]), list(document["recipe"]), document["source"]) == ([name], ["rules"], {})
    change = document["tensors"][name]
    assert (change["old"]["scheme"], change["new"]["scheme"]) == ("w4a16 g128", "w3a16 g128")
    assert (4.5 < change["sqnr_drop"] < 6.5, 60 < change["scale_change"] < 110) == (True, True)
    assert document["summary"]["bytes"]["new"] < document["summary"]["bytes"]["old"]
    for limit, codes in (
        ("--max-sqnr-drop=1", (1, 0)),
        ("--max-scale-change=60", (1, 0)),
        ("--max-size-increase=0", (0, 1)),
    ):
        assert (ptq("diff", old, new, limit).code, ptq("diff", new, old, limit).code) == codes
    result = ptq("diff", old, new, "--max-sqnr-drop", "1", "--markdown", "d.md")
    assert all("1.mlp.up_proj" in text for text in (result.out, result.err, Path("d.md").read_text().replace("\\", "")))


def test_diff_shows_another_source_and_does_not_pass_a_lost_tensor(ptq, quantized):
    tensors = {"a.weight": randn(8, 32), "b.weight": randn(8, 32), "norm.weight": randn(8)}
    old, new = quantized(tensors), quantized({"a.weight": tensors["a.weight"], "norm.weight": randn(8, seed=1)})
    result = ptq("diff", old, new, "--max-sqnr-drop", "99", "--json")
    assert {name: change["status"] for name, change in result.json["tensors"].items()} == {
        "b.weight": "removed",
        "norm.weight": "changed",
    }
    assert (result.code, "files.bare.safetensors.sha256" in result.json["source"]) == (1, True)
