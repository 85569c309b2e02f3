"""Choosing where the kernel runs, and on how many threads."""

import contextlib
import ctypes
import importlib.util
import os
import re
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path

from ptq_cli.errors import InputError, MachineError, is_device_failure
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend, best_cpu_backend

# What ROCm opens on Linux, and under WSL.
_AMD_DEVICE_FILES = ("/dev/kfd", "/dev/dxg")


def default_threads() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


def choose_device(device: str, warn: Callable[[str], None], default_gpu: int = 0) -> str:
    """Torch's name for what `--device` means here. Only `auto` falls back to the CPU."""
    if not (named := re.fullmatch(r"auto|cpu|cuda(:(?P<index>\d{1,4}))?", device)):
        raise InputError(f"There is no device {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if device == "cpu" or (device == "auto" and not (has_cuda_driver() or has_rocm())):
        return "cpu"
    index = int(named["index"] or default_gpu)
    if reason := why_no_gpu(index):
        if device != "auto":
            raise MachineError(f"--device {device} cannot be used: {reason}. Use --device cpu.")
        warn(f"Running on the CPU: {reason}.")
        return "cpu"
    return f"cuda:{index}"


def choose_backend(device: str, threads: int, warn: Callable[[str], None], default_gpu: int = 0) -> Backend:
    """The fastest body that works on the device. On a GPU that cannot run the CUDA kernels it is torch's, and warns."""
    if (device := choose_device(device, warn, default_gpu)) == "cpu":
        return best_cpu_backend(threads, warn)

    from ptq_cli.kernel.cuda import checked_cuda_backend
    from ptq_cli.kernel.reference import TorchBackend

    try:
        return checked_cuda_backend(int(device.removeprefix("cuda:")))
    except MachineError as error:
        warn(f"{error} The job goes on with slower torch operations on the GPU.")
        return TorchBackend(device)


def on_threads(backend: Backend, count: int) -> Backend:
    return CpuBackend(backend.body, max(count, 1)) if isinstance(backend, CpuBackend) else backend


@contextlib.contextmanager
def all_threads(count: int, backend: Backend) -> Iterator[Backend]:
    """For work that runs in one Python thread: torch gets `count` threads, and so does the back end that is yielded."""
    from ptq_cli.models.replay import torch_threads

    with torch_threads(count):
        yield on_threads(backend, count)


def has_cuda_driver() -> bool:
    """Far quicker than importing torch to ask."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def has_rocm() -> bool:
    """Whether torch is built for ROCm and may find a GPU. It reads torch's version file, and does not import torch."""
    if os.name != "nt" and not any(Path(file).exists() for file in _AMD_DEVICE_FILES):
        return False
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("hip"))


def why_no_gpu(index: int) -> str | None:
    """None if torch can use that GPU. ROCm's GPUs go by the name of CUDA too."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < count:
        return None
    if torch.version.hip:
        return f"torch sees {count} ROCm devices"
    if not has_cuda_driver():
        return "there is no NVIDIA driver"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return f"torch sees {count} CUDA devices"


@contextlib.contextmanager
def device_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_device_failure(error):
            raise
        reason = str(error).partition("\n")[0] or "out of memory"
        raise MachineError(f"The machine failed: {reason}. Try --max-memory, or less --activation-memory.") from error
