"""Large tensors go through in slices of rows, which changes no result."""

import subprocess
import sys
import tracemalloc

import pytest
import torch
from support import randn, save

import ptq_cli


@pytest.mark.parametrize(
    "keys",
    [
        {"scheme": "w3a16", "asymmetric": True},
        {"scheme": "nvfp4a16"},
        {"scheme": "fp8-block"},
        {"granularity": "tensor"},
        {"scheme": "w4a16", "method": "adaptive"},
        {"transforms": [{"kind": "hadamard"}], "scheme": "w4a16"},
    ],
    ids=str,
)
def test_slices_give_the_same_bytes(monkeypatch, tiny, quantized, keys):
    monkeypatch.setattr("ptq_cli.formats.quantized._CPU_SLICE", 1500)
    whole = quantized(tiny(dtype=torch.bfloat16), **keys)
    for module in ("checkpoint.edited", "release.results"):
        monkeypatch.setattr(f"ptq_cli.{module}.SLICE", 5000)
    sliced = quantized(tiny(dtype=torch.bfloat16), **keys)
    assert (whole / "model.safetensors").read_bytes() == (sliced / "model.safetensors").read_bytes()


def test_no_array_is_near_the_size_of_the_tensor(tmp_path):
    source = save(tmp_path / "a.safetensors", {"a.weight": randn(64, 4096).repeat(128, 1)})
    tracemalloc.start()
    try:
        ptq_cli.quantize(source, tmp_path / "out", ptq_cli.Recipe(scheme="w4a16", method="minmax"), threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < source.stat().st_size / 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to cover mappings")
def test_a_checkpoint_several_times_the_memory_allowed(tmp_path):
    tensors = {f"{name}.weight": randn(64, 4096).repeat(192, 1) for name in ("embed", "a", "b")}
    source, limit = save(tmp_path / "a.safetensors", tensors), 200_000_000
    assert source.stat().st_size > 3 * limit
    limited = f"import resource, ptq_cli.cli as c; resource.setrlimit(resource.RLIMIT_DATA, ({limit},) * 2); c.main()"
    flags = ["--method", "minmax", "--max-memory", "110MB", "--max-shard-size", "60MB", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", limited, "quantize", source, "-o", tmp_path / "out", *flags], check=True)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 3


def test_a_limit_shrinks_what_is_held_at_once_or_is_refused(ptq, tiny, calibration):
    def needs(*flags):
        return ptq("quantize", tiny(), "--dry-run", "--json", "--threads", 4, "--device", "cpu", *flags).json

    for flags, key in (((), "units_at_once"), (("--calib", calibration["data"], "--seq-len", 32), "activation_bytes")):
        free = needs(*flags)["needs"]
        tight = needs(*flags, "--max-memory", least := free["least_memory_bytes"])["needs"]
        assert (tight[key] < free[key], tight["memory_bytes"]) == (True, least)
        assert "this needs about" in needs(*flags, "--max-memory", least - 1)["error"]["message"]


def test_a_large_embedding_waits_on_disk(monkeypatch, tiny, quantized, calibration):
    source = tiny(tie_word_embeddings=True)
    expected = quantized(source, calibration=calibration)
    monkeypatch.setattr("ptq_cli.models.streamed._LARGE_TABLE", 0)
    found = quantized(source, calibration=calibration)
    assert (found / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
