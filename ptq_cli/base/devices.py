"""The machine: its cores, its free memory and its GPUs."""

import contextlib
import ctypes
import importlib.util
import os
import re
import runpy
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ptq_cli.base.errors import InputError, MachineError, is_device_failure, message_of
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES, format_size

if TYPE_CHECKING:
    import torch

# Of a GPU's free memory. The rest is for weights, Hessians and the solver.
_ACTIVATION_SHARE = 0.4
# What ROCm opens on Linux, and under WSL.
_AMD_DEVICE_FILES = ("/dev/kfd", "/dev/dxg")
SHARE_AHEAD = 1 / 20
"""Of a GPU's memory, what one model's next block may take."""
GPU_WORKSPACE = 300_000_000
"""The bytes that cuBLAS, cuSOLVER and torch's kernels take as they are first used."""
_MEMORY_INFO, _OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and the use, and the prefix of the statistics, in cgroup v2 and v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def default_threads() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder, files in product(_cgroups("cpu"), (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        with contextlib.suppress(OSError, ValueError):  # no such version, or no limit
            quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
            cores = min(cores, max(round(quota / period), 1)) if quota > 0 else cores
    return cores


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and those above it. A container may see only the topmost."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = _CGROUP_ROOT / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def choose_device(device: str, warn: Callable[[str], None], default_gpu: int = 0) -> str:
    """Torch's name for what `--device` means here. Only `auto` falls back to the CPU."""
    if not (named := re.fullmatch(r"auto|cpu|cuda(:(?P<index>\d{1,4}))?", device)):
        raise InputError(f"There is no device {device!r}. Choose auto, cpu, cuda or cuda:N.")
    if device == "cpu" or (device == "auto" and not (has_cuda_driver() or has_rocm())):
        return "cpu"
    index = int(named["index"] or default_gpu)
    if reason := why_no_gpu(index) or why_unusable(f"cuda:{index}"):
        if device != "auto":
            raise MachineError(f"--device {device} cannot be used: {reason}. Use --device cpu.")
        warn(f"Running on the CPU: {reason}.")
        return "cpu"
    return f"cuda:{index}"


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sets the threads of a computation in torch. Once a GPU is in use, its threads must add in a fixed order too."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with deterministic("warn") if torch.cuda.is_initialized() else contextlib.nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def deterministic(otherwise: Literal["warn", "error"]) -> Iterator[None]:
    """Has torch take its deterministic algorithms, as for `cumsum` and `index_add`, where an operation has one."""
    import torch

    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(otherwise)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


@contextlib.contextmanager
def narrow_products(device: "torch.device") -> Iterator[None]:
    """Lets float32 products round their factors, to TF32 on a GPU and to bf16 on a CPU. Sums stay in float32."""
    import torch

    backend: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    products = backend.matmul
    before = products.fp32_precision
    products.fp32_precision = "bf16" if device.type == "cpu" else "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def has_amx() -> bool:
    """Whether the CPU has tiles for bf16 products, which are several times as fast as its vectors."""
    import torch

    return bool(torch.cpu._is_amx_tile_supported())


def free_memory() -> int:
    """The bytes that the machine has available, within what a container's limit leaves."""
    # Psutil would read the same line, but importing it takes 14 ms of every run.
    if _MEMORY_INFO.exists() and (line := re.search(r"MemAvailable: *(\d+)", _MEMORY_INFO.read_text())):
        bounds = [1024 * int(line[1])]
    else:
        import psutil

        bounds = [psutil.virtual_memory().available]
    for folder, (limit, used, prefix) in product(_cgroups("memory"), _MEMORY_FILES):
        with contextlib.suppress(OSError, ValueError):  # no such version, or no limit
            left = int((folder / limit).read_text()) - int((folder / used).read_text())
            # Cached files count as used, and give way.
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M)
            bounds.append(max(left + sum(map(int, cached)), 0))
    return min(bounds)


def free_gpu_memory(device: str) -> int:
    """The bytes that this process can still take on a GPU, with those that torch keeps for reuse."""
    import torch

    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + kept)


def gpu_memory(device: str) -> int:
    """All bytes of a GPU, whether free or not. A CPU has none."""
    if device == "cpu":
        return 0
    import torch

    return int(torch.cuda.get_device_properties(device).total_memory)


def default_activation_bytes(device: str) -> int:
    return DEFAULT_ACTIVATION_BYTES if device == "cpu" else int(_ACTIVATION_SHARE * free_gpu_memory(device))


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


def why_unusable(device: str) -> str | None:
    """Why a GPU that torch sees is of no use, or None. Torch may have no code for it, or other programs may fill it."""
    import torch

    try:
        torch.ones(2, device=device).sum().item()
        free = free_gpu_memory(device)
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot compute on {device} ({message_of(error)})"
    return f"{device} is full, with {format_size(free)} free" if free < GPU_WORKSPACE else None


@contextlib.contextmanager
def device_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_device_failure(error):
            raise
        reason = message_of(error) or "out of memory"
        advice = "Try --max-memory, less --activation-memory, or in place of a GPU, --device cpu."
        raise MachineError(f"The machine failed: {reason}. {advice}") from error
