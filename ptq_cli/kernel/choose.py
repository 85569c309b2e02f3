"""Choosing the back end that runs the kernels."""

from collections.abc import Callable

from ptq_cli.base.devices import choose_device
from ptq_cli.base.errors import MachineError
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import CpuBackend, best_cpu_backend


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
    return CpuBackend(backend.name, max(count, 1)) if isinstance(backend, CpuBackend) else backend
