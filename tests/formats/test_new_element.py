"""An element that the package has never heard of goes through the generic code, and no kernel takes it for a grid."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest

from ptq_cli.formats.elements import ElementFormat
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.layout import WeightLayout
from ptq_cli.formats.quantized import Quantized, Scales
from ptq_cli.formats.schemes import Block, Scheme
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.cuda import CudaBackend
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.models.graph import Role
from ptq_cli.targets.registry import target_named


@dataclass(frozen=True)
class Table(ElementFormat):
    name = "table3"

    @cached_property
    def levels(self):
        return np.float32([-9, -5, -2, -0.5, 0.5, 2, 4, 8])

    def nearest(self, values):
        return self.decode(self.encode(values))

    def encode(self, levels):
        return np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, levels).astype(np.uint8)


SCHEME = Scheme("table", Table(3), Block(1, 4))
MATRIX = np.float32([[-20, -6.5, -1, 0.1, 2, 6.5, 19, -9], [0.4, 0.9, 2.6, -0.1, -0.3, -0.7, 0.1, 1]])
SCALES = Scales(np.float32([[1, 2], [0.5, 0.25]]))
CODES = [[0, 1, 3, 4, 4, 6, 7, 1], [4, 5, 6, 3, 3, 2, 4, 6]]
RESTORED = [[-9, -5, -0.5, 0.5, 1, 8, 16, -10], [0.25, 1, 2, -0.25, -0.125, -0.5, 0.125, 1]]


def test_it_rounds_and_encodes():
    quantized, errors = round_to_nearest(MATRIX, SCALES, SCHEME, 1e30)
    assert quantized.codes.tolist() == CODES
    assert quantized.dequantize("F32").tolist() == RESTORED
    np.testing.assert_allclose(errors.noise, ((MATRIX - RESTORED) ** 2).sum(axis=1), rtol=1e-6)
    assert errors.clipped == 1  # -20; 19 / 2 is within half of the last step


@pytest.mark.parametrize("packed", [True, False])
def test_it_is_stored_and_restored(packed):
    layout = WeightLayout(SCHEME, MATRIX.shape, "F16", packed)
    stored = layout.store_scales(SCALES) | {
        layout.code_suffix: layout.store_codes(Quantized(SCHEME, np.uint8(CODES), SCALES))
    }
    words = [[sum(code << 3 * place for place, code in enumerate(row))] for row in CODES]
    assert stored[layout.code_suffix].tolist() == (words if packed else CODES)
    assert layout.bits == 4 * 16 + (2 * 32 if packed else 16 * 8)
    assert layout.restore(stored.__getitem__).dequantize("F32").tolist() == RESTORED


def without_a_driver():
    """The CUDA back end refuses before it launches anything."""
    backend = object.__new__(CudaBackend)
    backend.device = "cpu"
    return backend


@pytest.mark.parametrize(
    "backend", [TorchBackend(), *map(CpuBackend, cpu_bodies()), without_a_driver()], ids=lambda backend: backend.name
)
def test_every_back_end_refuses_it(backend):
    square = backend.place(np.ones((4, 4), np.float32))
    with pytest.raises(ValueError, match="no rounding rule for the element table3"):
        backend.quantize_error(square, square, SCHEME.element)
    with pytest.raises(ValueError, match="no rounding rule for the element table3"):
        backend.sweep(square, square, square, square, SCHEME.element)


@pytest.mark.parametrize("target", ["transformers", "vllm", "sglang"])
def test_no_runtime_is_promised_it(target):
    layer = SimpleNamespace(name="fc.weight", role=Role("linear", "fc"), scheme=SCHEME, shape=MATRIX.shape)
    assert list(target_named(target).layer_objections([layer])) == [
        "the compressed-tensors layout has no table3 (fc.weight)"
    ]
