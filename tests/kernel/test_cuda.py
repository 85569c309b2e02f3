"""Compiling the CUDA body, choosing a device, and the whole job on torch tensors."""

import re

import pytest
import torch
from support import relative_error, weights_of

import ptq_cli
from ptq_cli import MachineError, devices
from ptq_cli.formats.elements import IntFormat
from ptq_cli.kernel import cuda, nvrtc
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.scales.registry import BUILT_IN

RECIPES = [
    *({"scheme": name} for name in ("w3a16", "w8a16", "w8a8", "fp8-block", "fp8-e5m2", "nvfp4a16", "mxfp4a16")),
    *({"scheme": "w4a16", "method": name} for name in ("adaptive", "hqq", "sigma")),
    {"scheme": "w4a16", "asymmetric": True},
    *(
        {"scheme": "w7a16", "granularity": "tile", "tile_size": (2, 6), "scales": {"strategy": name}}
        for name in sorted(BUILT_IN - {"adaptive"})
    ),
]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_it_compiles_without_spills_or_local_memory(architecture):
    pytest.importorskip("cuda.bindings")
    cubin, log = nvrtc.compile_kernel(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert all(f"'{kernel}' for '{architecture}'" in log for kernel in ("quantize_error", "sweep"))
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}
    assert "warning" not in log


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    results = iter([b"first", b"second", b"other"])
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda _: (next(results), ""))
    assert [nvrtc.cached_cubin("sm_90") for _ in range(2)] == [b"first", b"first"]
    (entry,) = (tmp_path / "ptq").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (nvrtc.cached_cubin("sm_90"), nvrtc.cached_cubin("sm_80")) == (b"second", b"other")


@pytest.mark.parametrize("device", ["cuda:99", *([] if torch.cuda.is_available() else ["cuda"])])
def test_a_missing_gpu_is_exit_3_even_for_a_plan(ptq, tiny, device):
    result = ptq("quantize", tiny(), "--device", device, "--dry-run", "--json")
    assert (result.code, result.json["error"]["kind"]) == (3, "machine")


def test_a_wrong_kernel_stops_cuda_and_makes_auto_use_torch(monkeypatch):
    class Wrong(TorchBackend):
        def __init__(self, index):
            super().__init__()

        def quantize_error(self, *arguments, **options):
            return 1.01 * super().quantize_error(*arguments, **options)

    monkeypatch.setattr(devices, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(devices, "why_no_gpu", lambda _: None)
    monkeypatch.setattr(cuda, "CudaBackend", Wrong)
    monkeypatch.setattr(cuda, "checked_cuda_backend", cuda.checked_cuda_backend.__wrapped__)
    warnings = []
    assert devices.choose_backend("auto", 1, warnings.append) == TorchBackend("cuda:0")
    assert "failed its self-check" in warnings[0]
    with pytest.raises(MachineError, match="failed its self-check"):
        devices.choose_backend("cuda", 1, pytest.fail)


def test_doctor_runs_every_body_and_fails_on_a_wrong_one(ptq, monkeypatch):
    result = ptq("doctor", "--json")
    statuses = {backend["name"]: backend["status"] for backend in result.json["backends"]}
    assert (result.code, [statuses[body] for body in cpu_bodies()]) == (0, ["ok"] * len(cpu_bodies()))
    assert statuses.get("cuda:0", statuses.get("cuda")) == ("ok" if torch.cuda.is_available() else "unavailable")
    correct = CpuBackend.quantize_error
    monkeypatch.setattr(CpuBackend, "quantize_error", lambda *arguments, **options: 2 * correct(*arguments, **options))
    result = ptq("doctor")
    assert (result.code, "portable  failed" in result.out) == (1, True)


@pytest.mark.parametrize("name", ["torch", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("keys", RECIPES, ids=str)
def test_the_job_on_torch_tensors_matches_the_one_on_numpy(monkeypatch, tmp_path, tiny, quantized, name, keys):
    source = tiny(dtype=torch.bfloat16, num_hidden_layers=1)
    expected = weights_of(quantized(source, **keys))
    if name == "torch":
        monkeypatch.setattr("ptq_cli.pipeline.choose_backend", lambda *_: TorchBackend())
    assert ptq_cli.quantize(source, tmp_path / "out", ptq_cli.Recipe(**keys), device="cuda")["backend"] == name
    original = weights_of(quantized(source, scheme="w8a16"))
    for key, weight in weights_of(tmp_path / "out").items():
        # Near ties may fall either way, so the errors are compared and not the codes.
        assert relative_error(weight, original[key]) == pytest.approx(
            relative_error(expected[key], original[key]), 0.01
        )


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_repeats_its_bits():
    backend = cuda.checked_cuda_backend(0)
    values, scales = torch.randn(999, 9001, device="cuda"), 0.2 + torch.rand(999, 33, device="cuda")
    expected = backend.quantize_error(values * 2, scales, IntFormat(4))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert torch.equal(backend.quantize_error(values * 2, scales, IntFormat(4)), expected)
