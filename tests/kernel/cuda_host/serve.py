"""Serves CudaBackend, on host memory and the stand-in driver, with the protocol of ../driver.cpp."""

import ctypes
import struct
import sys

import numpy as np
import torch

from ptq_cli.formats.elements import E2M1, E4M3, E5M2, IQ4, Codebook, IntFormat
from ptq_cli.kernel.cuda import CudaBackend

HEADER = struct.Struct("=6Q2f2i2d")
ELEMENTS = [E2M1, E4M3, E5M2, IQ4, *(IntFormat(bits, narrow) for bits in range(2, 9) for narrow in (False, True))]


def read(rows, columns):
    """In an allocation of exactly its size, whose ends AddressSanitizer guards."""
    floats = np.frombuffer(sys.stdin.buffer.read(4 * rows * columns), np.float32)
    return torch.tensor(floats).reshape(rows, columns)


def vectors_found():
    groups, width, candidates, rows, matrices, books, entries, length, tails, signs = map(int, read(1, 10)[0])
    values, scales = (read(groups, size * rows).view(groups, size, rows) for size in (width, candidates))
    couplings = read(matrices * groups, width * width).view(matrices, groups, width, width)
    vectors, *_ = read(books * entries, length), read(tails, length // 2), read(books * entries, 2)
    codebook = Codebook.of(vectors.view(books, entries, length).numpy(), ("in vectors", "free", "even")[signs])
    return torch.cat([each.flatten() for each in backend.search_vectors(values, scales, couplings, codebook)])


ctypes.CDLL(sys.argv[1])  # from here on, it is what the name libcuda.so.1 finds
backend = CudaBackend(0)
backend.device, backend.stream = "cpu", lambda: 0x5EED
while header := sys.stdin.buffer.read(HEADER.size):
    kernel, blocks, width, candidates, has_zero_points, importance_rows, *fields, norm, unit = HEADER.unpack(header)
    if kernel == 2:
        sys.stdout.buffer.write(vectors_found().numpy().tobytes())
        sys.stdout.buffer.flush()
        continue
    element = next(known for known in ELEMENTS if list(known.kernel_fields()) == fields)
    values, scales = read(blocks, width), read(blocks, candidates)
    zero_points = read(blocks, candidates) if has_zero_points else None
    if kernel:
        anchors, feedback = read(blocks, width), read(importance_rows * blocks, blocks)
        feedback = feedback.view(importance_rows, blocks, blocks)
        reply = torch.stack(backend.sweep(values, anchors, feedback, scales, element, zero_points=zero_points))
    else:
        importance = read(importance_rows, width) if importance_rows else None
        options = {"zero_points": zero_points, "importance": importance, "norm": norm, "unit": unit}
        reply = backend.quantize_error(values, scales, element, **options)
    sys.stdout.buffer.write(reply.numpy().tobytes())
    sys.stdout.buffer.flush()
