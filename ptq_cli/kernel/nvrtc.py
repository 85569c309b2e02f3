"""Compiling the CUDA bodies with NVRTC, and caching the result on disk."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.errors import MachineError
from ptq_cli.base.files import replace_file

KERNELS = ("quantize_error", "sweep", "search_vectors")
THREADS, SEGMENT, BUNDLE = 256, 4096, 4
# With so few rows in a block, 1,024 rows give nearly each of an H100's 132 multiprocessors one.
SWEEP_THREADS, SWEEP_ROWS = 256, 8
VECTOR_THREADS = 64
_SIZES = {"THREADS": THREADS, "SEGMENT": SEGMENT, "BUNDLE": BUNDLE}
_SIZES |= {"SWEEP_THREADS": SWEEP_THREADS, "SWEEP_ROWS": SWEEP_ROWS, "VECTOR_THREADS": VECTOR_THREADS}
DEFINES = tuple(f"-DPTQ_{name}={size}" for name, size in _SIZES.items())

_BODIES = tuple(f"cuda/{kernel}.cu" for kernel in KERNELS)
_HEADERS: tuple[str, ...] = (*_BODIES, "lanes/cuda.h", "body.h", "inline.h", "rounding.h", "rules.h", "sweep_job.h")
_HEADERS += ("vector_job.h", "vector_rules.h")
_MAIN = "".join(f'#include "{body}"\n' for body in _BODIES).encode()


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, followed by any outputs. This gives the first output."""
    if int(result[0]):
        raise MachineError(f"A CUDA call failed with {result[0].name}.")
    return result[1] if len(result) > 1 else None


def nvrtc_version() -> str:
    """Of the library that is loaded, such as "12.8"."""
    from cuda.bindings import nvrtc

    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def architecture_for(capability: int) -> str:
    """What to compile for a card of a compute capability such as 90.

    It is "sm_90" if NVRTC knows the card. Otherwise it is the nearest older one as PTX, such as "compute_89",
    which the driver compiles for the card when it loads it.
    """
    from cuda.bindings import nvrtc

    known = checked(nvrtc.nvrtcGetSupportedArchs())
    if capability < min(known):
        raise MachineError(
            f"NVRTC {nvrtc_version()} compiles for sm_{min(known)} and later, and the GPU is sm_{capability}. "
            "Install a torch that is built for an older CUDA."
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(each for each in known if each < capability)}"


def compile_kernel(architecture: str) -> tuple[bytes, str]:
    """The image for an architecture, and the compiler's log. "sm_90" gives a cubin, and "compute_90" PTX."""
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
            cause = next((line for line in text.splitlines() if "error" in line), status.name).rstrip(".")
            raise MachineError(f"NVRTC {nvrtc_version()} cannot compile the kernels for {architecture}: {cause}.")
        if architecture.startswith("compute_"):
            get_size, get_image = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        else:
            get_size, get_image = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        image = b" " * checked(get_size(program))
        checked(get_image(program, image))
        return image, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_image(architecture: str) -> bytes:
    inputs = repr((nvrtc_version(), _options(architecture), [_source(name) for name in _HEADERS]))
    path = cache_folder() / f"{architecture}-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}.bin"
    # The file starts with the hash of the rest, so that a damaged one is compiled again. So is an unwritable one.
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    image, _ = compile_kernel(architecture)
    with contextlib.suppress(OSError):
        replace_file(path, hashlib.sha256(image).digest() + image)
    return image


def _options(architecture: str) -> list[str]:
    # As on the CPU, only the source says where a multiply and an add fuse.
    flags = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"]
    # Without it, NVRTC up to 13.0 takes a generic lambda for host code, and it refuses `__device__` on a lambda too.
    flags.append("--device-as-default-execution-space")
    return [f"--gpu-architecture={architecture}", *flags, *DEFINES]


def _source(name: str) -> bytes:
    package = Path(__file__).parents[1]
    installed = package / "cuda_sources" / Path(name).name
    return (installed if installed.is_file() else package.parent / "kernels" / name).read_bytes()  # or a checkout
