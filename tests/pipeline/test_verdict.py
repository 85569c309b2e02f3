"""Every run ends with a verdict, which the release keeps. Gates are flags, and --max-kl finds a size."""

import numpy as np
import pytest
from support import load_in_transformers, mean_kl, read_json, words

import ptq_cli
from ptq_cli.budget.search import SizeSearch

SHARP = {"initializer_range": 0.15}


@pytest.fixture
def data(calibration):
    return ["--calib", calibration["data"], "--samples", 8, "--seq-len", 32, "--effort", "fast"]


def test_without_data_it_goes_by_the_weights_and_prints_the_eval_line(ptq, tiny, tmp_path):
    fine, ruined = ptq("quantize", tiny(), "-o", "a"), ptq("quantize", tiny(), "--bits", 2, "-o", "b")
    assert "Verdict: probably near lossless" in fine.out and "Try" not in fine.out
    assert "w2a16" in ruined.out and "Verdict: probably unusable" in ruined.out and "Try --calib" in ruined.out
    (tmp_path / "held-out.txt").write_text(words(99))
    assert "Verdict " in ptq(*ruined.out.splitlines()[-1].partition(": ptq ")[2].split()).out
    assert ptq("quantize", tiny(), "--bits", 2, "--scheme", "w4a16").code == 2


def test_with_data_it_is_measured_on_held_back_samples_and_kept(ptq, tiny, data, tmp_path):
    source = tiny(**SHARP)
    assert "Verdict: near lossless: KL" in ptq("quantize", source, *data, "-o", "a").out
    document = ptq("quantize", source, *data, "--bits", 2, "-o", "b", "--json").json
    quality = read_json(tmp_path / "b" / "ptq_manifest.json")["quality"]
    assert quality == document["quality"] and document["advice"].startswith("Try")
    assert (quality["verdict"], quality["basis"], quality["samples"]) == ("unusable", "held-back samples", 8)
    assert quality["kl"] == pytest.approx(mean_kl(*map(load_in_transformers, (source, tmp_path / "b"))), rel=0.25)
    assert f"KL {quality['kl']:.3g}, top-1 agreement" in ptq("inspect", "b").out
    assert "quality.verdict: near lossless -> unusable" in ptq("diff", "a", "b").out
    assert ptq("inspect", "b", "--html", "b.html").code == 0 and "unusable" in (tmp_path / "b.html").read_text()


@pytest.mark.parametrize(
    ("calib", "basis"), [("few.txt", "calibration samples"), ("self", "held-back samples")], ids=["few", "self"]
)
def test_other_samples_to_judge_on(ptq, tiny, tmp_path, calib, basis):
    (tmp_path / "few.txt").write_text(words(70))
    flags = ["--calib", calib, "--samples", 4, "--seq-len", 32, "--method", "mse", "--json"]
    document = ptq("quantize", tiny(), *flags).json
    assert (document["quality"]["basis"], "measure_with" in document) == (basis, calib == "few.txt")


def test_a_gates_figure_is_that_of_eval_and_is_kept(ptq, tiny, tmp_path):
    (tmp_path / "test.txt").write_text(words(200, 5))
    flags = ["--data", "test.txt", "--seq-len", 32, "--json"]
    document = ptq("quantize", tiny(), "--bits", 4, "--max-kl", 1, *flags, "-o", "a").json
    kl = ptq("eval", "a", "--against", tiny(), *flags).json["kl"]
    assert document["verification"]["checks"][-1]["value"] == ptq_cli.inspect(tmp_path / "a")["quality"]["kl"] == kl


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--max-kl", 0.001], "--effort best"),
        (["--max-perplexity-increase", -90], "the next size up"),
        (["--min-sqnr", 60], "smaller groups"),
        (["--max-size", "1KB"], "--fit"),
        (["--min-coverage", "99%", "--no-fallbacks"], "--quantize-head"),
    ],
    ids=str,
)
def test_each_gate_is_a_flag_and_says_what_to_try(ptq, tiny, data, tmp_path, flags, advice):
    done = ptq("quantize", tiny(**SHARP), "--bits", 3, *data, *flags, "-o", "a")
    assert done.code == 1 and f"{flags[0][2:].replace('-', '_')} failed" in done.err and advice in done.err
    assert not (tmp_path / "a").exists()


def test_max_kl_finds_a_size_that_passes_with_little_to_spare(ptq, tiny, data, tmp_path):
    source = tiny(**SHARP)
    document = ptq("quantize", source, "--max-kl", 0.05, *data, "--json").json
    assert (document["output"], document["budget"]["max_kl"]) == ("tiny-kl0.05", 0.05)
    assert 0.03 < document["quality"]["kl"] <= 0.05 and document["quality"]["basis"] == "held-back samples"
    assert document["verification"]["passed"] and [path.name for path in tmp_path.iterdir()] == ["tiny-kl0.05"]
    assert mean_kl(*map(load_in_transformers, (source, tmp_path / "tiny-kl0.05"))) < 0.065


def test_a_quality_out_of_reach(ptq, tiny, data, tmp_path):
    done = ptq("quantize", tiny(**SHARP), "--max-kl", 1e-9, *data, "--method", "mse")
    assert done.code == 1 and "No scheme reaches a KL of 1e-09. The best was 0.00" in done.err
    assert not list(tmp_path.iterdir())
    assert "needs data" in ptq("quantize", tiny(), "--max-kl", 0.05).err


def test_a_recipes_gate_without_a_scheme_stays_a_gate(tiny, quantized, calibration):
    folder = quantized(tiny(), gates={"max_kl": 1, "data": calibration["data"], "seq_len": 32, "samples": 2})
    assert ptq_cli.inspect(folder)["recipe"]["scheme"] == "w8a16"


@pytest.mark.parametrize("per_bit", [2.5, 4, 6])
@pytest.mark.parametrize("misjudged_by", [0.2, 1, 5])
@pytest.mark.parametrize("limit", [1e-9, 0.003, 0.05, 100])
def test_the_search_ends_soon_and_near_the_smallest_size(per_bit, misjudged_by, limit):
    def kl(bits):
        return 0.06 * per_bit ** (4.25 - bits)

    sizes = np.linspace(2.1, 8.5, 641)
    search = SizeSearch(limit, sizes, kl(sizes) * misjudged_by)
    while (bits := search.next_size()) is not None:
        assert bits not in search.tried and len(search.tried) < 5
        search.tried[bits] = kl(bits)
    passing = sizes[kl(sizes) <= limit]
    assert search.best == (pytest.approx(passing[0], abs=0.2) if len(passing) else None)
