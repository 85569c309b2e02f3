"""Fixtures that run a test once for each body of the kernel, by name."""

import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies, native_element
from ptq_cli.kernel.reference import TorchBackend

KERNELS = Path(__file__).parents[2] / "kernels"


@dataclass(frozen=True)
class Build:
    compiler: str
    source: str
    flags: tuple[str, ...]
    emulator: tuple[str, ...] = ()


BUILDS = {
    "neon-qemu": Build("aarch64-linux-gnu-g++", "neon.cpp", ("-DPTQ_BODY=kNeonBody", "-static"), ("qemu-aarch64",)),
    # Plain float lanes: the portable body of compilers without generic vectors.
    "scalar": Build("c++", "portable.cpp", ("-DPTQ_BODY=kPortableBody", "-DPTQ_SCALAR_LANES")),
}


@dataclass(frozen=True)
class DriverBackend:
    """A body that runs in driver.cpp."""

    name: str
    process: subprocess.Popen
    device = "cpu"
    place = staticmethod(torch.from_numpy)

    def quantize_error(self, values, scales, element, *, zero_points=None, importance=None, norm=2.0, unit=1.0):
        rows = 0 if importance is None else len(importance)
        sizes = (*values.shape, scales.shape[1], zero_points is not None, rows)
        self.process.stdin.write(struct.pack("=5Q2f2i2d", *sizes, *native_element(element), norm, unit))
        for tensor in (values, scales, zero_points, importance):
            if tensor is not None:
                self.process.stdin.write(tensor.numpy().tobytes())
        self.process.stdin.flush()
        reply = self.process.stdout.read(4 * scales.numel())
        return torch.tensor(np.frombuffer(reply, np.float32).reshape(scales.shape))


@pytest.fixture(scope="session")
def require_tools():
    def require(*tools):
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"needs {' and '.join(missing)}")

    return require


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
            flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-pthread", f"-I{KERNELS}", *build.flags]
            subprocess.run([build.compiler, *flags, *sources, "-o", program], check=True)
        return [*build.emulator, program]

    return command


@pytest.fixture(scope="session", params=["torch", *cpu_bodies(), *BUILDS])
def backend(request, driver_command):
    """Every body that can be run here, the reference included."""
    name = request.param
    if name in BUILDS:
        with subprocess.Popen(driver_command(name), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield DriverBackend(name, process)
    else:
        yield TorchBackend() if name == "torch" else CpuBackend(name)
