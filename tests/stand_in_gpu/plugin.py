"""`pytest -p stand_in_gpu.plugin` runs every job that does not ask for the CPU on the device in device.cpp.

That takes ptq's branches for an 80 GB GPU, finds tensors on the wrong device and counts their bytes. The kernels are
the CPU's, and there is only one stream.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.cpp_extension import include_paths, library_paths

from ptq_cli.base.devices import choose_device, why_unusable
from ptq_cli.kernel.backend import Backend, Found, Swept
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies

DEVICE = "standin:0"
STREAM = SimpleNamespace(synchronize=lambda: None)
OVERRIDES = torch.library.Library("aten", "IMPL")


class StandInBackend(Backend):
    name, device, host = "cuda", DEVICE, CpuBackend(cpu_bodies()[0])

    def _quantize_error(self, inputs, *rules):
        return torch.as_tensor(self.host._quantize_error(downloaded(inputs), *rules)).to(DEVICE)

    def _sweep(self, inputs, element):
        return Swept(*(each.to(DEVICE) for each in self.host._sweep(downloaded(inputs), element)))

    def _search_vectors(self, inputs, codebook):
        return Found(*(each.to(DEVICE) for each in self.host._search_vectors(downloaded(inputs), codebook)))


def downloaded(inputs):
    assert not any(each.is_cpu for each in inputs if each is not None)
    return type(inputs)(*(None if each is None else each.cpu() for each in inputs))


def chosen(device, *arguments):
    return "cpu" if choose_device(device, *arguments) == "cpu" else DEVICE


class Memory(ctypes.Structure):
    """`Memory` in device.cpp. Other programs hold what lies between `limit` and `total`."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("total", "limit", "used", "peak"))


def built():
    """The library, which is kept for as long as torch and the source stay the same."""
    source = Path(__file__).with_name("device.cpp")
    key = hashlib.sha256(source.read_bytes() + f"{torch.__file__} {torch.__version__}".encode()).hexdigest()[:16]
    library = source.with_name("__pycache__") / f"device-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{include_paths()[0]}", f"-L{library_paths()[0]}"]
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(library)
    return library


@functools.cache
def install():
    """Puts the device in place of CUDA's for the rest of the process, and returns its `Memory`."""
    (library := ctypes.CDLL(built())).install()
    torch.utils.rename_privateuse1_backend("standin")
    torch._register_device_module("standin", torch.utils.backend_registration._DummyBackendModule())
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # as CUDA's tensors may take a CPU's `data`
        OVERRIDES.impl("_has_compatible_shallow_copy_type", lambda *both: not any(t.is_meta for t in both), key)
    memory, patch = Memory.in_dll(library, "memory"), pytest.MonkeyPatch()
    card = {"name": "stand-in", "major": 9, "minor": 0, "multi_processor_count": 1, "memory_bus_width": 64}
    card |= {"clock_rate": 3_000_000, "memory_clock_rate": 3_000_000}
    for name, value in {
        "torch.Tensor.is_cuda": property(lambda tensor: str(tensor.device) == DEVICE),
        "torch.Tensor.record_stream": lambda *_: None,
        "torch.cuda.is_initialized": lambda: True,
        "torch.cuda.set_device": lambda _: None,
        "torch.cuda.synchronize": lambda _: None,
        "torch.cuda.current_stream": lambda _: STREAM,
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.mem_get_info": lambda _: (memory.limit - memory.used, memory.total),
        "torch.cuda.memory_allocated": lambda _: memory.used,
        "torch.cuda.memory_reserved": lambda _: memory.used,
        "torch.cuda.max_memory_allocated": lambda _: memory.peak,
        "torch.cuda.max_memory_reserved": lambda _: memory.peak,
        "torch.cuda.reset_peak_memory_stats": lambda _: setattr(memory, "peak", memory.used),
        "torch.cuda.get_device_properties": lambda _: SimpleNamespace(total_memory=memory.total, **card),
        "torch.cuda.get_device_capability": lambda _: (9, 0),
        "ptq_cli.base.devices.has_cuda_driver": lambda: True,
        "ptq_cli.base.devices.why_no_gpu": lambda _: None,
        "ptq_cli.base.devices.why_unusable": lambda _: why_unusable(DEVICE),
        "ptq_cli.models.uploads._side_stream": lambda _: STREAM,
        "ptq_cli.calibration.duration._SIDES": {"cpu": 64, "standin": 64},
        "ptq_cli.pipeline.evaluate.choose_device": chosen,
        "ptq_cli.kernel.cuda.checked_cuda_backend": lambda _: StandInBackend(),
    }.items():
        patch.setattr(name, value)
    return memory


def pytest_configure():
    install()
