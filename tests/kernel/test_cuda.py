"""Caching the CUDA body, choosing a device, and the whole job on torch tensors."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import relative_error, weights_of

import ptq_cli
from ptq_cli.base import devices
from ptq_cli.base.progress import Progress
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.worker import Worker
from ptq_cli.formats.elements import IntFormat
from ptq_cli.kernel import cuda, nvrtc
from ptq_cli.kernel.choose import choose_backend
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


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    results = iter([b"first", b"second", b"other"])
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda _: (next(results), ""))
    assert [nvrtc.cached_image("sm_90") for _ in range(2)] == [b"first", b"first"]
    (entry,) = (tmp_path / "ptq").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (nvrtc.cached_image("sm_90"), nvrtc.cached_image("sm_80")) == (b"second", b"other")


@pytest.mark.parametrize("device", ["cuda:99", *([] if torch.cuda.is_available() else ["cuda"])])
def test_a_missing_gpu_is_exit_3_even_for_a_plan(ptq, tiny, device):
    result = ptq("quantize", tiny(), "--device", device, "--dry-run", "--json")
    assert (result.code, result.json["error"]["kind"]) == (3, "machine")


class Wrong(TorchBackend):
    def __init__(self, index):
        super().__init__()

    def quantize_error(self, *arguments, **options):
        return 1.01 * super().quantize_error(*arguments, **options)


@pytest.fixture(params=["failed their self-check", "cuda-bindings package", "cannot compile", "no libnvrtc", "ROCm"])
def cause(request, monkeypatch, cache):
    """Torch sees one GPU, on which the CUDA kernels cannot run. This is a phrase from the reason."""

    def without_nvrtc(index):
        raise LookupError("no libnvrtc\nin these places")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "why_unusable", lambda _: None)
    monkeypatch.setattr(devices, "has_rocm" if request.param == "ROCm" else "has_cuda_driver", lambda: True)
    cuda.checked_cuda_backend.cache_clear()
    if request.param == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.1")
    elif request.param == "cuda-bindings package":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    elif request.param == "cannot compile":
        pytest.importorskip("cuda.bindings")
        monkeypatch.setattr(nvrtc, "_MAIN", b"not C++")
        monkeypatch.setattr(cuda, "CudaBackend", lambda _: nvrtc.cached_image("sm_90"))
    else:
        monkeypatch.setattr(cuda, "CudaBackend", without_nvrtc if request.param == "no libnvrtc" else Wrong)
    return request.param


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_without_the_kernels_the_torch_body_runs_on_the_gpu(cause, device):
    warnings = []
    assert choose_backend(device, 1, warnings.append) == TorchBackend("cuda:0")
    assert [(cause in warning, "\n" in warning) for warning in warnings] == [(True, False)]


def test_doctor_names_the_cause_and_runs_the_torch_body_instead(ptq, monkeypatch, cause):
    monkeypatch.setattr("ptq_cli.report.doctor.TorchBackend", lambda *_: TorchBackend())
    result = ptq("doctor", "--json")
    kernels, instead = result.json["backends"][-2:]
    assert (kernels["status"], result.code) == (("unavailable", 0) if cause == "ROCm" else ("failed", 1))
    assert (cause in kernels["detail"], instead["name"], instead["status"]) == (True, "torch:0", "ok")


def test_a_job_with_gates_says_it_once(ptq, monkeypatch, tmp_path, tiny, calibration):
    monkeypatch.setattr(devices, "why_no_gpu", lambda _: None)
    monkeypatch.setattr(devices, "why_unusable", lambda _: None)
    monkeypatch.setattr(cuda, "checked_cuda_backend", cuda.checked_cuda_backend.__wrapped__)
    monkeypatch.setattr(cuda, "CudaBackend", Wrong)
    # The CPU stands in for the GPU, for the job and for its gate.
    monkeypatch.setattr("ptq_cli.kernel.reference.TorchBackend", lambda _: TorchBackend())
    monkeypatch.setattr(
        "ptq_cli.pipeline.evaluate.choose_device", lambda _, warn: devices.choose_device("cuda", warn) and "cpu"
    )
    (tmp_path / "r.yaml").write_text(f"gates: {{max_kl: 1, data: {calibration['data']}, samples: 2, seq_len: 16}}")
    result = ptq("quantize", tiny(), "--config", "r.yaml", "--device", "cuda", "--json")
    assert (result.code, result.json["backend"], result.err.count("slower torch operations")) == (0, "torch", 1)


def test_the_leader_says_once_what_other_workers_fell_back_to():
    class Three(ProcessGroup):
        def all_gather(self, value):
            return [value, *[{"No kernels.": None}] * 2] if value == {} else [value]

    class Heard(Progress):
        warn = (warnings := []).append

    Worker.of(Three(), 1, "cpu", None, None, None, Heard())
    assert Heard.warnings == ["No kernels."]


def test_rocm_is_found_without_importing_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('imported')")
    script = (
        "from pathlib import Path; from ptq_cli.base import devices\n"
        "for file, hip in (('absent', '7.1'), ('torch', None), ('torch', '7.1')):\n"
        "    Path('torch/version.py').write_text(f'hip = {hip!r}'); devices._AMD_DEVICE_FILES = [file]\n"
        "    print(devices.has_rocm())"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.split() == ["False", "False", "True"]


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
    source = tiny(dtype=torch.bfloat16, num_hidden_layers=1, intermediate_size=128)
    expected = weights_of(quantized(source, **keys))
    if name == "torch":
        monkeypatch.setattr("ptq_cli.distributed.worker.choose_backend", lambda *_: TorchBackend())
    assert ptq_cli.quantize(source, tmp_path / "out", ptq_cli.Recipe(**keys), device="cuda")["backend"] == name
    original = load_file(source / "model.safetensors")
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
