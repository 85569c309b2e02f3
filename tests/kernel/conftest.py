"""Fixtures that run a test once for each body of the kernel, by name."""

import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from ptq_cli.kernel.backend import codebook_fields
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.cuda import CudaBackend
from ptq_cli.kernel.nvrtc import DEFINES, cached_image
from ptq_cli.kernel.reference import TorchBackend

KERNELS = Path(__file__).parents[2] / "kernels"
CUDA_HOST = Path(__file__).with_name("cuda_host")


@dataclass(frozen=True)
class Build:
    compiler: str
    source: str
    flags: tuple[str, ...]
    emulator: tuple[str, ...] = ()


BUILDS = {
    "neon-qemu": Build(
        "aarch64-linux-gnu-g++", "neon.cpp", ("-DPTQ_BODY=kNeonBody", "-O1", "-static"), ("qemu-aarch64",)
    ),
    # Plain float lanes: the portable body of compilers without generic vectors.
    "scalar": Build("c++", "portable.cpp", ("-DPTQ_BODY=kPortableBody", "-DPTQ_SCALAR_LANES", "-O0")),
}


@dataclass(frozen=True)
class DriverBackend:
    """A body that runs in another process: driver.cpp, or cuda_host/serve.py."""

    name: str
    process: subprocess.Popen
    device = "cpu"
    place = staticmethod(torch.from_numpy)

    def quantize_error(self, values, scales, element, *, zero_points=None, importance=None, norm=2.0, unit=1.0):
        rows = 0 if importance is None else len(importance)
        header = (False, *values.shape, scales.shape[1], zero_points is not None, rows)
        return self._ask((*header, *element.kernel_fields(), norm, unit), (values, scales, zero_points, importance), 1)[
            0
        ]

    def sweep(self, values, anchors, feedback, scales, element, *, zero_points=None):
        sizes = (*values.shape, values.shape[1], zero_points is not None, len(feedback) if feedback.ndim == 3 else 1)
        header = (True, *sizes, *element.kernel_fields(), 0, 0)
        return tuple(self._ask(header, (values, scales, zero_points, anchors, feedback), 3))

    def search_vectors(self, values, scales, couplings, codebook):
        groups, width, rows = values.shape
        sizes = np.array([groups, width, scales.shape[1], rows, len(couplings), *codebook_fields(codebook)])
        self.process.stdin.write(struct.pack("=6Q2f2i2d", 2, *[0] * 11))
        for array in (sizes, values, scales, couplings, codebook.vectors, codebook.tails, codebook.links):
            self.process.stdin.write(np.asarray(array).astype(np.float32).tobytes())
        self.process.stdin.flush()
        reply = torch.tensor(np.frombuffer(self.process.stdout.read(4 * groups * (width + 2) * rows), np.float32))
        return reply[: values.numel()].view_as(values), *reply[values.numel() :].view(2, groups, rows)

    def _ask(self, header, tensors, replies):
        self.process.stdin.write(struct.pack("=6Q2f2i2d", *header))
        for tensor in tensors:
            if tensor is not None:
                self.process.stdin.write(tensor.numpy().tobytes())
        self.process.stdin.flush()
        reply = self.process.stdout.read(4 * replies * tensors[1].numel())
        return torch.tensor(np.frombuffer(reply, np.float32).reshape(replies, *tensors[1].shape))


@dataclass(frozen=True)
class OnDevice:
    """Gives a GPU back end the tests' host tensors."""

    inner: CudaBackend
    name, device = "cuda", "cpu"
    place = staticmethod(torch.from_numpy)

    def quantize_error(self, values, scales, element, **options):
        moved = {key: value.cuda() if torch.is_tensor(value) else value for key, value in options.items()}
        return self.inner.quantize_error(values.cuda(), scales.cuda(), element, **moved).cpu()

    def sweep(self, *arguments, zero_points=None):
        *moved, offsets = (value.cuda() if torch.is_tensor(value) else value for value in (*arguments, zero_points))
        return tuple(output.cpu() for output in self.inner.sweep(*moved, zero_points=offsets))

    def search_vectors(self, *arguments):
        *tensors, codebook = arguments
        return tuple(each.cpu() for each in self.inner.search_vectors(*(each.cuda() for each in tensors), codebook))


@pytest.fixture(scope="session")
def driver_command(require_tools, tmp_path_factory):
    """Builds each driver once, when a test first needs it."""
    folder = tmp_path_factory.mktemp("drivers")

    def command(name):
        build, program = BUILDS[name], folder / name
        require_tools(build.compiler, *build.emulator)
        if not program.exists():
            sources = [Path(__file__).with_name("driver.cpp"), KERNELS / "quantize_error.cpp"]
            sources.append(KERNELS / "bodies" / build.source)
            flags = ["-std=c++17", "-ffp-contract=off", "-pthread", f"-I{KERNELS}", *build.flags]
            subprocess.run([build.compiler, *flags, *sources, "-o", program], check=True)
        return [*build.emulator, program]

    return command


@pytest.fixture(scope="session")
def stand_in_driver(require_tools, tmp_path_factory):
    """Builds the CUDA source for the host, once for each name, as a library that stands in for NVIDIA's driver."""
    folder = tmp_path_factory.mktemp("cuda")

    def library(name):
        require_tools("g++")
        flags = ["-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *DEFINES]
        if name.endswith("asan"):
            flags += ["-O1", "-fsanitize=address,bounds", "-fno-sanitize-recover=all"]
        if not (folder / name).exists():
            subprocess.run(["g++", *flags, f"-I{KERNELS}", CUDA_HOST / "libcuda.cpp", "-o", folder / name], check=True)
        return folder / name

    return library


@pytest.fixture(scope="session")
def cuda_host_command(stand_in_driver, tmp_path_factory):
    """That library under AddressSanitizer, launched by the product's own code through cuda-bindings."""
    pytest.importorskip("cuda.bindings")
    library, cache = stand_in_driver("cuda-host-asan"), tmp_path_factory.mktemp("cubins")
    # Compiled here, since NVRTC cannot find its own libraries under AddressSanitizer.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        cached_image("sm_90")
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    # A stack trace for each allocation, and a long quarantine, would make importing torch very slow.
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8"
    variables = [f"XDG_CACHE_HOME={cache}", f"LD_PRELOAD={runtime} libstdc++.so.6", f"ASAN_OPTIONS={options}"]
    return ["env", *variables, sys.executable, CUDA_HOST / "serve.py", library]


@pytest.fixture(
    scope="session",
    params=["torch", *cpu_bodies(), *BUILDS, "cuda-host-asan", pytest.param("cuda", marks=pytest.mark.gpu)],
)
def backend(request, driver_command):
    """Every body that can be run here, the reference included."""
    name = request.param
    if name in (*BUILDS, "cuda-host-asan"):
        command = driver_command(name) if name in BUILDS else request.getfixturevalue("cuda_host_command")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield DriverBackend(name, process)
    elif name == "cuda":
        yield OnDevice(CudaBackend(0))
    else:
        yield TorchBackend() if name == "torch" else CpuBackend(name)
