"""Compiles and launches with the NVRTC and cuda-bindings in a folder, and prints what happened as JSON.

Arguments: that folder, which also has to be first on PYTHONPATH, the stand-in driver, and the compute capability to
compile machine code for.
"""

import ctypes
import json
import sys
from pathlib import Path

import cuda.bindings

from ptq_cli.base.errors import MachineError
from ptq_cli.kernel import nvrtc
from ptq_cli.kernel.cuda import CudaBackend
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.kernel.selfcheck import mismatch

# As torch loads its own. cuda-bindings then takes the one that is loaded.
for library in (*Path(sys.argv[1]).glob("nvidia/*/lib/libnvrtc*.so.*"), sys.argv[2]):
    ctypes.CDLL(str(library))

backend = CudaBackend(0)
backend.device, backend.stream = "cpu", lambda: 0x5EED
try:
    too_old = nvrtc.architecture_for(35)
except MachineError as error:
    too_old = str(error)
newest = nvrtc.architecture_for(990)
real = nvrtc.architecture_for(int(sys.argv[3])).replace("compute", "sm")
found = {
    "versions": [nvrtc.nvrtc_version(), cuda.bindings.__version__],
    "mismatch": mismatch(backend, TorchBackend()),
    "architectures": [too_old, nvrtc.architecture_for(90), newest],
    "ptx": nvrtc.cached_image(newest).decode(),
    "logs": {real: nvrtc.compile_kernel(real)[1]},
}
print(json.dumps(found))
