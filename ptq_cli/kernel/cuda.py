"""Launching the CUDA bodies of the kernels on torch's tensors and stream."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from ctypes import c_double, c_float, c_int, c_size_t, c_uint, c_void_p

import torch

from ptq_cli.base.arrays import Array
from ptq_cli.base.errors import MachineError
from ptq_cli.formats.elements import Codebook, ElementFormat
from ptq_cli.kernel import nvrtc
from ptq_cli.kernel.backend import Backend, ErrorInputs, Found, SweepInputs, Swept, VectorInputs, codebook_fields
from ptq_cli.kernel.nvrtc import BUNDLE, KERNELS, SEGMENT, SWEEP_ROWS, SWEEP_THREADS, THREADS, VECTOR_THREADS, checked
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.kernel.selfcheck import mismatch

_SHORTEST_STRAND = 16
_MOST_SPANS, _SHORTEST_SPAN = 16, 512
_MOST_TASKS = 1 << 31
_ELEMENT = (("lowest", c_float), ("highest", c_float), ("mantissa_bits", c_int), ("min_exponent", c_int))


class _Launch(ctypes.Structure):
    """`Launch` in kernels/cuda/quantize_error.cu, with its nested structs flattened."""

    _fields_ = (
        *((name, c_void_p) for name in ErrorInputs._fields),
        *((name, c_size_t) for name in ("blocks", "width", "candidates", "importance_rows")),
        *_ELEMENT,
        *(("norm", c_double), ("unit", c_double), ("segments_per_block", c_size_t)),
        *((name, c_float) for name in ("input_factor", "sum_factor", "log2_sum_factor")),
        *(("sums", c_void_p), ("rows_per_tile", c_uint), ("log2_strands", c_uint)),
    )


class _Sweep(ctypes.Structure):
    """`Sweep` in kernels/sweep_job.h."""

    _fields_ = (
        *((name, c_void_p) for name in (*SweepInputs._fields, *Swept._fields)),
        *((name, c_size_t) for name in ("columns", "rows", "matrices")),
        *_ELEMENT,
    )


class _VectorSearch(ctypes.Structure):
    """`VectorSearch` in kernels/vector_job.h, with its codebook flattened."""

    _fields_ = (
        *((name, c_void_p) for name in (*VectorInputs._fields, "levels", "chosen", "costs")),
        *((name, c_size_t) for name in ("groups", "width", "candidates", "rows", "matrices")),
        *((name, c_void_p) for name in ("vectors", "tails", "links")),
        *((name, c_int) for name in ("books", "entries", "length", "tail_count", "signs")),
    )


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self.device = f"cuda:{index}"
        self._driver = driver
        checked(driver.cuInit(0))
        handle = checked(driver.cuDeviceGet(index))
        attributes = driver.CUdevice_attribute
        major = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle))
        minor = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle))
        # The primary context is the one that torch uses.
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle))
        with self._current():
            module = checked(driver.cuModuleLoadData(nvrtc.cached_image(nvrtc.architecture_for(10 * major + minor))))
            self._functions = {name: checked(driver.cuModuleGetFunction(module, name.encode())) for name in KERNELS}

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def _quantize_error(self, inputs: ErrorInputs, element: ElementFormat, norm: float, unit: float) -> Array:
        values, scales, _, importance = inputs
        (blocks, width), candidates = values.shape, scales.shape[1]
        if not (blocks and width and candidates):
            return scales.new_zeros(scales.shape)
        segments = -(-width // SEGMENT)
        rows_per_tile, strands = _tiling(blocks, width, candidates)
        # Torch reuses freed memory in stream order, so these may be dropped as soon as the launch is queued.
        tensors = [None if each is None else each.contiguous() for each in inputs]
        sums = scales.new_empty((blocks, segments, candidates))
        launch = _Launch(
            *(None if each is None else each.data_ptr() for each in tensors),
            *(blocks, width, candidates, 0 if importance is None else len(importance)),
            *(*element.kernel_fields(), norm, unit, segments, *_unit_factors(norm, unit)),
            *(sums.data_ptr(), rows_per_tile, strands.bit_length() - 1),
        )
        self._launch("quantize_error", launch, -(-blocks * segments // rows_per_tile), THREADS)
        return sums[:, 0] if segments == 1 else sums.sum(dim=1, dtype=torch.float64).float()

    def _sweep(self, inputs: SweepInputs, element: ElementFormat) -> Swept:
        """The kernel takes a span of columns at a time, and tensor cores pass errors on between spans."""
        values, feedback = inputs.values.clone(memory_format=torch.contiguous_format), inputs.feedback
        swept = Swept(*(values.new_empty(values.shape) for _ in Swept._fields))
        (columns, rows), matrices = values.shape, len(feedback)
        reached, errors = (
            each.view(columns, matrices, rows // matrices).swapaxes(0, 1) for each in (values, swept.errors)
        )
        size = max(-(-columns // _MOST_SPANS), _SHORTEST_SPAN)
        for start in range(0, columns if rows else 0, size):
            span = slice(start, start + size)
            if start:
                reached[:, span].baddbmm_(feedback[:, span, :start], errors[:, :start])
            given = [None if each is None else each[span].contiguous() for each in (values, *inputs[1:4])]
            tensors = [*given, feedback[:, span, span].contiguous(), *(each[span] for each in swept)]
            addresses = (None if each is None else each.data_ptr() for each in tensors)
            job = _Sweep(*addresses, min(size, columns - start), rows, matrices, *element.kernel_fields())
            self._launch("sweep", job, matrices * -(-rows // (matrices * SWEEP_ROWS)), SWEEP_THREADS)
        return swept

    def _search_vectors(self, inputs: VectorInputs, codebook: Codebook) -> Found:
        (groups, width, rows), empty = inputs.values.shape, inputs.values.new_empty
        found = Found(empty((groups, width, rows)), empty((groups, rows)), empty((groups, rows)))
        tensors = [*(each.contiguous() for each in inputs), *found]
        job = _VectorSearch(
            *(each.data_ptr() for each in tensors),
            *(groups, width, inputs.scales.shape[1], rows, len(inputs.couplings)),
            *(_vectors_on(inputs.values.device, codebook).data_ptr(), None, None, *codebook_fields(codebook)),
        )
        self._launch("search_vectors", job, groups * rows, VECTOR_THREADS)
        return found

    def _launch(self, kernel: str, argument: ctypes.Structure, blocks: int, threads: int) -> None:
        parameters = (c_void_p * 1)(ctypes.addressof(argument))
        with self._current():
            stream, address = self._driver.CUstream(self.stream()), ctypes.addressof(parameters)
            sizes = (blocks, 1, 1, threads, 1, 1)
            checked(self._driver.cuLaunchKernel(self._functions[kernel], *sizes, 0, stream, address, 0))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """A worker thread has no context until it asks for one."""
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()


@functools.cache
def _vectors_on(device: torch.device, codebook: Codebook) -> torch.Tensor:
    return torch.tensor(codebook.vectors, device=device)


def _tiling(blocks: int, width: int, candidates: int) -> tuple[int, int]:
    """Rows in a tile, and the strands that a row is cut into so that every thread has a task."""
    width, bundles = min(width, SEGMENT), -(-candidates // BUNDLE)
    rows, strands = min((SEGMENT // 4 + 1) // (-(-width // 4) | 1), blocks), 1
    if rows * candidates >= _MOST_TASKS:
        raise ValueError(f"{candidates} candidates are too many for one launch.")
    while rows * bundles * strands * 2 <= THREADS and strands * 2 * _SHORTEST_STRAND <= width:
        strands *= 2
    return rows, strands


def _unit_factors(norm: float, unit: float) -> tuple[float, float, float]:
    """The last three floats of `Job` in kernels/body.h."""
    exponent = min(max(math.frexp(unit)[1] - 1, -126), 126)
    log2_sum_factor = norm * (exponent - math.log2(unit))
    return 2.0**-exponent, 2.0 ** min(log2_sum_factor, 1000), log2_sum_factor


@functools.cache
def checked_cuda_backend(index: int) -> CudaBackend:
    """Raises a MachineError that names the cause, unless the kernels build, run and agree with the reference."""
    if torch.version.hip:
        raise MachineError(f"The CUDA kernels do not run on ROCm, which torch {torch.__version__} was built for.")
    try:
        backend = CudaBackend(index)
        problem = mismatch(backend, TorchBackend())
    except MachineError:
        raise
    except ModuleNotFoundError as error:
        raise MachineError("The CUDA kernels need NVIDIA's cuda-bindings package. Install it.") from error
    except Exception as error:  # cuda-bindings has error types of its own for a missing library or function
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise MachineError(f"The CUDA kernels cannot run: {cause}.") from error
    if problem:
        raise MachineError(f"The CUDA kernels failed their self-check: {problem}")
    return backend
