"""The machine: its cores, its free memory and its GPUs.

Not psutil: it adds 20 ms to the start of every run, and does not know a container's limits.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path

from ptq_cli.base.errors import InputError, MachineError, is_device_failure, message_of
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES

# Of a GPU's free memory. The rest is for weights, Hessians and the solver.
_ACTIVATION_SHARE = 0.4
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


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def free_memory() -> int:
    """The bytes available, within a container's limit. Where the system does not say, a bound that is never reached."""
    bounds = [1 << 62]
    for file, start, unit in (("/proc/meminfo", "MemAvailable:", 1024), ("/sys/fs/cgroup/memory.max", "", 1)):
        lines = Path(file).read_text().splitlines() if Path(file).is_file() else []
        words = (word for line in lines if line.startswith(start) for word in line.split())
        bounds += [int(word) * unit for word in words if word.isdigit()]
    return min(bounds)


def gpu_memory(device: str) -> int:
    """All bytes of a GPU, whether free or not. A CPU has none."""
    if device == "cpu":
        return 0
    import torch

    return int(torch.cuda.get_device_properties(device).total_memory)


def default_activation_bytes(device: str) -> int:
    if device == "cpu":
        return DEFAULT_ACTIVATION_BYTES
    import torch

    return int(_ACTIVATION_SHARE * torch.cuda.mem_get_info(device)[0])


def has_cuda_driver() -> bool:
    """Whether NVIDIA's driver loads, which is far quicker to find out than importing torch."""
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
    """The reason why torch cannot use GPU `index`, or None if it can. ROCm's GPUs go by the name of CUDA too."""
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
        reason = message_of(error) or "out of memory"
        raise MachineError(f"The machine failed: {reason}. Try --max-memory, or less --activation-memory.") from error
