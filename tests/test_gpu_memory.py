"""Large models on small cards, at a sixteenth of each length. The stand-in device fails past its free memory."""

import pytest

import ptq_cli

pytestmark = pytest.mark.gpu


@pytest.fixture
def peaks(pytestconfig):
    if not pytestconfig.pluginmanager.has_plugin("stand_in_gpu.plugin"):
        pytest.skip("needs the stand-in device")
    from stand_in_gpu import peaks

    return peaks


def test_q2_k_fits_a_small_card(tmp_path, peaks):
    estimate, steps = peaks.measured(tmp_path, *peaks.CASES["8B, Q2_K"], blocks=1)
    assert estimate / 3 < max(steps.values()) < estimate < 8


@pytest.mark.parametrize("case", ["8B, Q8_0", "8B, Q4_K_M", "Mixtral, calibrated"])
def test_other_jobs_keep_within_their_estimate_and_card(tmp_path, peaks, case):
    model, gigabytes, samples, keys = peaks.CASES[case]
    estimate, steps = peaks.measured(tmp_path, model, gigabytes, min(samples, 4), keys)
    assert 0 < max(steps.values()) < estimate < gigabytes


def test_calibration_fits_a_small_card_with_the_bytes_of_an_empty_one(tmp_path, peaks):
    model, gigabytes, _, keys = peaks.CASES["8B, calibrated"]
    estimate, steps = peaks.measured(tmp_path, model, gigabytes, 4, keys)
    assert estimate / 2 < max(steps.values()) < estimate < 12
    source, recipe = peaks.job(tmp_path, model, 4, keys)
    with peaks.small_card(gigabytes, free_gigabytes=100):
        ptq_cli.quantize(source, tmp_path / "roomy", recipe, device="cuda")
    assert len({(tmp_path / each / "ptq_manifest.json").read_bytes() for each in ("out", "roomy")}) == 1


@pytest.mark.parametrize("flags", [["--scheme", "w4a16"], ["--bits-per-weight", "5"]], ids=["plain", "budget"])
def test_too_small_cards_give_the_cpu_unless_they_were_named(ptq, peaks, tiny, calibration, cache, flags):
    data = ["--calib", calibration["data"], "--samples", 4, "--seq-len", 16]
    with peaks.small_card(8, free_gigabytes=0.5):
        plan = ptq("quantize", tiny(), *flags, *data, "--dry-run", "--json").json
        done = ptq("quantize", tiny(), *flags, *data, "--json")
        named = ptq("quantize", tiny(), *flags, *data, "-o", "named", "--device", "cuda", "--json")
    assert (plan["device"], plan["needs"]["gpu_memory_bytes"]) == ("cpu", 0)
    assert any("Running on the CPU" in note and "needs about" in note for note in plan["notes"])
    assert done.code == 0 and done.json["backend"] != "cuda" and done.err.count("Running on the CPU") == 1
    assert named.code == 3 and "--device cpu" in named.json["error"]["message"]
