"""`pytest -p stand_in_gpu.plugin` runs every job that does not ask for the CPU on the device in device.cpp.

That takes ptq's branches for an 80 GB GPU, and finds tensors on the wrong device. The kernels are the CPU's, and there
is only one stream.
"""

import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.cpp_extension import include_paths, library_paths

from ptq_cli.kernel.backend import Backend, Swept
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies

DEVICE, MEMORY = "standin:0", 80_000_000_000
STREAM = SimpleNamespace(synchronize=lambda: None)
OVERRIDES = torch.library.Library("aten", "IMPL")


class StandInBackend(Backend):
    name, device, host = "cuda", DEVICE, CpuBackend(cpu_bodies()[0])

    def _quantize_error(self, inputs, *rules):
        return torch.as_tensor(self.host._quantize_error(downloaded(inputs), *rules)).to(DEVICE)

    def _sweep(self, inputs, element):
        return Swept(*(each.to(DEVICE) for each in self.host._sweep(downloaded(inputs), element)))


def downloaded(inputs):
    assert not any(each.is_cpu for each in inputs if each is not None)
    return type(inputs)(*(None if each is None else each.cpu() for each in inputs))


def chosen(device, *_):
    return "cpu" if device == "cpu" else DEVICE


def install_device():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{include_paths()[0]}", f"-L{library_paths()[0]}"]
        source, library = Path(__file__).with_name("device.cpp"), f"{folder}/device.so"
        subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
        ctypes.CDLL(library).install()
    torch.utils.rename_privateuse1_backend("standin")
    torch._register_device_module("standin", torch.utils.backend_registration._DummyBackendModule())
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # as CUDA's tensors may take a CPU's `data`
        OVERRIDES.impl("_has_compatible_shallow_copy_type", lambda *both: not any(t.is_meta for t in both), key)


def pytest_configure():
    install_device()
    patch = pytest.MonkeyPatch()
    for name, value in {
        "torch.Tensor.is_cuda": property(lambda tensor: str(tensor.device) == DEVICE),
        "torch.Tensor.record_stream": lambda *_: None,
        "torch.cuda.current_stream": lambda _: STREAM,
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.mem_get_info": lambda _: (MEMORY, MEMORY),
        "torch.cuda.get_device_properties": lambda _: SimpleNamespace(total_memory=MEMORY),
        "torch.cuda.get_device_capability": lambda _: (9, 0),
        "ptq_cli.models.uploads._side_stream": lambda _: STREAM,
        "ptq_cli.calibration.duration._SIDES": {"cpu": 768, "standin": 64},
        "ptq_cli.evaluation.run.choose_device": chosen,
        "ptq_cli.kernel.choose.choose_device": lambda device, *_: "cpu" if device == "cpu" else "cuda:0",
        "ptq_cli.kernel.cuda.checked_cuda_backend": lambda _: StandInBackend(),
    }.items():
        patch.setattr(name, value)
