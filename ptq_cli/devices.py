"""Choosing where the kernel runs, and on how many threads."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ptq_cli.errors import InputError, MachineError, is_device_failure
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend, best_cpu_backend


def default_threads() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


def choose_backend(device: str, threads: int, warn: Callable[[str], None], default_gpu: int = 0) -> Backend:
    """Only `auto` falls back, and it says so."""
    if not (named := re.fullmatch(r"auto|cpu|cuda(:(?P<index>\d{1,4}))?", device)):
        raise InputError(f"There is no device {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if device == "cpu" or (device == "auto" and not has_cuda_driver()):
        return best_cpu_backend(threads, warn)
    index = int(named["index"] or default_gpu)
    if reason := why_no_gpu(index):
        if device != "auto":
            raise MachineError(f"--device {device} cannot be used: {reason}. Use --device cpu.")
        warn(f"Running on the CPU: {reason}.")
        return best_cpu_backend(threads, warn)

    from ptq_cli.kernel.cuda import checked_cuda_backend
    from ptq_cli.kernel.reference import TorchBackend

    try:
        return checked_cuda_backend(index)
    except MachineError as error:
        if device != "auto":
            raise
        warn(f"{error} Slower torch operations are used instead.")
        return TorchBackend(f"cuda:{index}")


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


def why_no_gpu(index: int) -> str | None:
    if not has_cuda_driver():
        return "there is no NVIDIA driver"
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return None if index < count else f"torch sees {count} CUDA devices"


@contextlib.contextmanager
def device_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_device_failure(error):
            raise
        reason = str(error).partition("\n")[0] or "out of memory"
        raise MachineError(f"The machine failed: {reason}. Try --max-memory, or less --activation-memory.") from error
