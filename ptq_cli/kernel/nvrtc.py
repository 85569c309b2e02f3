"""Compiling the CUDA bodies with NVRTC, and caching the result on disk."""

import contextlib
import hashlib
import tempfile
from pathlib import Path
from typing import Any

from ptq_cli.cache import cache_folder
from ptq_cli.errors import MachineError

KERNELS = ("quantize_error", "sweep")
THREADS, SEGMENT, BUNDLE, SWEEP_THREADS = 256, 4096, 4, 32
_SIZES = {"THREADS": THREADS, "SEGMENT": SEGMENT, "BUNDLE": BUNDLE, "SWEEP_THREADS": SWEEP_THREADS}
DEFINES = tuple(f"-DPTQ_{name}={size}" for name, size in _SIZES.items())

_BODIES = tuple(f"cuda/{kernel}.cu" for kernel in KERNELS)
_HEADERS = (*_BODIES, "lanes/cuda.h", "body.h", "inline.h", "rounding.h", "rules.h", "sweep_job.h")
_MAIN = "".join(f'#include "{body}"\n' for body in _BODIES).encode()


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, followed by any outputs. This gives the first output."""
    if int(result[0]):
        raise MachineError(f"A CUDA call failed with {result[0].name}.")
    return result[1] if len(result) > 1 else None


def compile_kernel(architecture: str) -> tuple[bytes, str]:
    """The cubin for an architecture such as "sm_90", and the compiler's log."""
    from cuda.bindings import nvrtc

    headers, names = [_source(name) for name in _HEADERS], [name.encode() for name in _HEADERS]
    program = checked(nvrtc.nvrtcCreateProgram(_MAIN, b"ptq.cu", len(headers), headers, names))
    try:
        options = [option.encode() for option in _options(architecture)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        # These calls fill the bytes object that they are given.
        log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        checked(nvrtc.nvrtcGetProgramLog(program, log) if len(log) > 1 else (0,))
        text = log.decode(errors="replace").strip("\0 \n")
        if int(status):
            raise MachineError(f"NVRTC cannot compile the kernel for {architecture}: {text[:500]}")
        cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    inputs = repr((nvrtc.nvrtcVersion()[1:], _options(architecture), [_source(name) for name in _HEADERS]))
    folder = cache_folder()
    path = folder / f"{architecture}-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}.bin"
    # The file starts with the hash of the rest, so that a damaged one is compiled again. So is an unwritable one.
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    cubin, _ = compile_kernel(architecture)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        Path(file.name).replace(path)
    return cubin


def _options(architecture: str) -> list[str]:
    # As on the CPU, only the source says where a multiply and an add fuse.
    flags = ["--std=c++17", "--fmad=false", "--prec-sqrt=false", "--ptxas-options=-v"]
    return [f"--gpu-architecture={architecture}", *flags, *DEFINES]


def _source(name: str) -> bytes:
    package = Path(__file__).parents[1]
    installed = package / "cuda_sources" / Path(name).name
    return (installed if installed.is_file() else package.parent / "kernels" / name).read_bytes()  # or a checkout
