"""The document of `ptq doctor`: every back end, run beside the torch reference."""

import platform
from typing import Any

import torch

from ptq_cli.base.devices import why_no_gpu
from ptq_cli.base.errors import MachineError, message_of
from ptq_cli.base.version import __version__
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.cuda import checked_cuda_backend
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.kernel.selfcheck import mismatch


def examine() -> dict[str, Any]:
    backends = [_verdict(body, mismatch(CpuBackend(body), TorchBackend())) for body in cpu_bodies()]
    if reason := why_no_gpu(0):
        backends.append({"name": "cuda", "status": "unavailable", "detail": reason})
    else:
        backends += [row for index in range(torch.cuda.device_count()) for row in _gpu_verdicts(index)]
    versions = {"ptq": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    return {"versions": versions, "backends": backends}


def _gpu_verdicts(index: int) -> list[dict[str, str]]:
    """One GPU's rows: the CUDA back end's, and if that cannot run, also that of the torch one that replaces it."""
    device = f"cuda:{index}"
    try:
        checked_cuda_backend(index)
        return [_verdict(device, None)]
    except MachineError as error:
        cause = {"name": device, "status": "unavailable" if torch.version.hip else "failed", "detail": str(error)}
    try:
        problem = mismatch(TorchBackend(device), TorchBackend())
    except RuntimeError as error:
        problem = message_of(error) or type(error).__name__
    return [cause, _verdict(f"torch:{index}", problem)]


def _verdict(name: str, problem: str | None) -> dict[str, str]:
    return {"name": name, "status": "failed" if problem else "ok", "detail": problem or "agrees with the reference"}
