"""The fastest products of float32 matrices on a CPU. Most are in 16-bit integers, which x86 multiplies twice as fast.

Each row or column is scaled by its Euclidean norm, which leaves an error 60 to 70 dB below the product: less than
bf16's. Every body gives the same bits, on any number of threads.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ptq_cli.kernel import _products

LEAST_SIDE = 192
"""With a smaller matrix, rounding the factors takes what the product saves."""
_LEAST_FOR_ONEDNN = 64
_PORTABLE = "portable"


@dataclass(frozen=True)
class Packed:
    """Lines of numbers as integer codes, with a scale for each line."""

    codes: np.ndarray
    scales: np.ndarray
    shape: tuple[int, int]

    def values(self) -> Tensor:
        codes = torch.from_numpy(self.codes).transpose(1, 2).reshape(len(self.scales), -1)
        return (codes * torch.from_numpy(self.scales)[:, None])[: self.shape[0], : self.shape[1]]


@dataclass(frozen=True)
class IntegerProducts:
    body: str

    def __post_init__(self) -> None:
        if self.body not in product_bodies():
            raise ValueError(f"This processor runs the bodies {product_bodies()}, not {self.body!r}.")

    def pack(self, lines: Tensor, factors: Tensor | None = None) -> Packed:
        """The rows of `lines`, each multiplied by the same `factors`, as either side of a product."""
        if factors is not None and factors.numel() != lines.shape[1]:
            raise ValueError(f"{factors.numel()} factors do not fit lines of {lines.shape[1]}.")
        if lines.stride(0) != 1 and (factors is not None or lines.stride(1) != 1):
            lines = lines.T.contiguous().T
        return self._packed(lines, factors, np.int16, _products.PANEL)

    def pack_int8(self, lines: Tensor) -> Packed:
        """The same in half the memory and with an error of about -40 dB, for `linear` alone."""
        return self._packed(lines.contiguous(), None, np.int8, _products.PANEL)

    def linear(self, inputs: Tensor, weight: Packed) -> Tensor:
        """`inputs` times the transposed weight."""
        outputs = torch.empty(*inputs.shape[:-1], weight.shape[0], dtype=torch.float32)
        if outputs.numel():
            rows = self._packed(inputs.reshape(-1, inputs.shape[-1]).contiguous(), None, np.int16, 1)
            self._multiply(outputs.view(-1, weight.shape[0]), rows, weight, 0, 0, False)
        return outputs

    def add_window(self, total: Tensor, left: Packed, right: Packed, row: int, column: int) -> None:
        """Adds to the float64 `total` the part of left right' that starts at `row` and `column`.

        Of a square on the diagonal of a symmetric product, it adds the lower triangle.
        """
        if total.dtype != torch.float64 or right.codes.dtype != np.int16 or column % _products.PANEL:
            raise ValueError("A window is in float64, of 16-bit codes, and starts at a panel.")
        self._multiply(total, left, right, row, column, left is right and row == column)

    def _packed(self, lines: Tensor, factors: Tensor | None, dtype: type, panel: int) -> Packed:
        count, depth = -(-len(lines) // panel), -(-lines.shape[1] // 2)
        # Torch aligns its memory to cache lines.
        shape = (count, depth, 2) if panel == 1 else (count, depth, panel, 2)
        codes = torch.empty(shape, dtype=torch.int8 if dtype is np.int8 else torch.int16).numpy()
        scales, weights = np.empty(count * panel, np.float32), None if factors is None else factors.flatten().numpy()
        _products.pack(self.body, lines.detach().numpy(), weights, codes, scales, torch.get_num_threads())
        return Packed(codes, scales, (len(lines), lines.shape[1]))

    def _multiply(self, out: Tensor, left: Packed, right: Packed, row: int, column: int, is_lower: bool) -> None:
        if left.shape[1] != right.shape[1] or row + len(out) > left.shape[0] or column + out.shape[1] > right.shape[0]:
            raise ValueError(f"{left.shape} by the transpose of {right.shape} does not give {tuple(out.shape)}.")
        sides = left.codes, left.scales, right.codes, right.scales
        _products.multiply(self.body, *sides, out.numpy(), row, column, is_lower, torch.get_num_threads())


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with all of float32's digits. oneDNN uses AVX-512 on any processor, and MKL only on Intel's."""
    is_large = left.ndim == right.ndim and min(*left.shape[-2:], right.shape[-1]) >= _LEAST_FOR_ONEDNN
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and _has_wide_floats()):
        return left @ right
    if left.ndim > 2:
        return torch.stack(list(map(float_product, left, right)))
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], ""))


@functools.cache
def _has_wide_floats() -> bool:
    return bool(torch.cpu._is_avx512_supported() and torch.backends.mkldnn.is_available())


@functools.cache
def product_bodies() -> list[str]:
    """The bodies that this processor can run, best first."""
    has_vnni = torch.cpu._is_avx512_supported() and torch.cpu._is_vnni_supported()
    return [*["avx512_vnni"] * has_vnni, *["avx2"] * torch.cpu._is_avx2_supported(), _PORTABLE]


@functools.cache
def integer_products() -> IntegerProducts | None:
    """The best body if it beats this processor's float32 and agrees with the portable one, else None."""
    best = IntegerProducts(product_bodies()[0])
    # Without VNNI, AVX-512 multiplies floats as fast as integers.
    if best.body == _PORTABLE or (best.body == "avx2" and torch.cpu._is_avx512_supported()):
        return None
    left, right = torch.randn(2, 70, 650, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    def outputs(each: IntegerProducts) -> Tensor:
        each.add_window(total := torch.zeros(70, 70).double(), each.pack(left, right[0]), each.pack(right), 0, 0)
        return torch.stack([total, each.linear(left, each.pack(right)), each.linear(left, each.pack_int8(right))])

    return best if torch.equal(outputs(best), outputs(IntegerProducts(_PORTABLE))) else None
