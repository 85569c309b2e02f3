"""Products of float matrices on a CPU in 16-bit integers, which x86 multiplies twice as fast, or in bytes.

Each row or column is scaled by its Euclidean norm, which leaves an error 60 to 70 dB below the product: less than
bf16's. Bytes are twice as fast again, and leave one of 38 dB. Every body gives the same bits, on any number of threads.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ptq_cli.base.devices import has_amx
from ptq_cli.kernel import _products

LEAST_SIDE = 192
"""With a smaller matrix, rounding the factors takes what the product saves."""
_PORTABLE, _VNNI = "portable", "avx512_vnni"


@dataclass(frozen=True)
class Packed:
    """Lines of numbers as integer codes, with a scale for each line."""

    codes: np.ndarray
    scales: np.ndarray
    shape: tuple[int, int]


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
        return self._packed(lines, factors, torch.int16, _products.PANEL)

    def pack_int8(self, lines: Tensor) -> Packed:
        """The same in half the memory and with an error of about -40 dB, for `linear` alone."""
        return self._packed(lines.contiguous(), None, torch.int8, _products.PANEL)

    def values(self, packed: Packed) -> Tensor:
        """The lines as they were rounded, in float32."""
        return (self._codes(packed) * torch.from_numpy(packed.scales)[:, None])[: packed.shape[0], : packed.shape[1]]

    def linear(self, inputs: Tensor, weight: Packed) -> Tensor:
        """`inputs` times the transposed weight, in their dtype, which is float32 or bf16."""
        outputs = inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
        if outputs.numel():
            rows = self._packed(inputs.reshape(-1, inputs.shape[-1]).contiguous(), None, torch.int16, 1)
            self._multiply(outputs.view(-1, weight.shape[0]), rows, weight, 0, 0, False)
        return outputs

    def add_window(self, total: Tensor, left: Packed, right: Packed, row: int, column: int) -> None:
        """Adds to the float64 `total` the part of left right' that starts at `row` and `column`.

        Of a square on the diagonal of a symmetric product, it adds the lower triangle.
        """
        if total.dtype != torch.float64 or left.codes.dtype != right.codes.dtype or column % _products.PANEL:
            raise ValueError("A window is in float64, of codes of one type, and starts at a panel.")
        self._multiply(total, left, right, row, column, left is right and row == column)

    def _packed(self, lines: Tensor, factors: Tensor | None, dtype: torch.dtype, panel: int) -> Packed:
        return self._filled(lines, factors, dtype, panel, -(-lines.shape[1] // 2), 2)

    def _codes(self, packed: Packed) -> Tensor:
        return torch.from_numpy(packed.codes).transpose(1, 2).reshape(len(packed.scales), -1)

    def _filled(
        self, lines: Tensor, factors: Tensor | None, dtype: torch.dtype, panel: int, words: int, per_word: int
    ) -> Packed:
        count, lines = -(-len(lines) // panel), lines if lines.dtype == torch.bfloat16 else lines.float()
        # Torch aligns its memory to cache lines.
        codes = torch.empty(count, words, *[panel] * (panel > 1), per_word, dtype=dtype).numpy()
        scales, weights = np.empty(count * panel, np.float32), None if factors is None else factors.flatten().numpy()
        _products.pack(self.body, native_array(lines), weights, codes, scales, torch.get_num_threads())
        return Packed(codes, scales, (len(lines), lines.shape[1]))

    def _multiply(self, out: Tensor, left: Packed, right: Packed, row: int, column: int, is_lower: bool) -> None:
        is_alike = left.shape[1] == right.shape[1] and left.codes.shape[-1] == right.codes.shape[-1]
        if not is_alike or row + len(out) > left.shape[0] or column + out.shape[1] > right.shape[0]:
            raise ValueError(f"{left.shape} by the transpose of {right.shape} does not give {tuple(out.shape)}.")
        sides = left.codes, left.scales, right.codes, right.scales
        _products.multiply(self.body, *sides, native_array(out), row, column, is_lower, torch.get_num_threads())


@dataclass(frozen=True)
class ByteProducts(IntegerProducts):
    """Both sides are bytes. Runs along the depth are first mixed by an orthogonal matrix, which spreads outliers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.body not in (_VNNI, _PORTABLE):
            raise ValueError(f"The body {self.body!r} multiplies no bytes.")

    def _packed(self, lines: Tensor, factors: Tensor | None, dtype: torch.dtype, panel: int) -> Packed:
        words = -(-lines.shape[1] // _products.MIXED) * _products.MIXED // 4 + 1
        return self._filled(lines, factors, torch.int8, panel, words, 4)

    def _codes(self, packed: Packed) -> Tensor:
        # The last word is a sum. A unit vector's codes have the signs of its row of the matrix.
        runs, units = (
            super(ByteProducts, self)._codes(x)[:, :-4].float() for x in (packed, self.pack(torch.eye(_products.MIXED)))
        )
        return torch.matmul(runs.unflatten(1, (-1, len(units))), units.sign().T / len(units) ** 0.5).flatten(1)


def native_array(values: Tensor) -> np.ndarray:
    """A view of float32, float64 or bf16 values. The bodies tell them apart by their size."""
    if values.dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"The products take no {values.dtype}.")
    return values.detach().view(torch.int16 if values.dtype == torch.bfloat16 else values.dtype).numpy()


@functools.cache
def product_bodies() -> list[str]:
    """The bodies that this processor can run, best first."""
    has_vnni = torch.cpu._is_avx512_supported() and torch.cpu._is_vnni_supported()
    return [*[_VNNI] * has_vnni, *["avx2"] * torch.cpu._is_avx2_supported(), _PORTABLE]


@functools.cache
def integer_products() -> IntegerProducts | None:
    """The best body if it beats this processor's float32 and agrees with the portable one, else None."""
    best = IntegerProducts(product_bodies()[0])
    # Without VNNI, AVX-512 multiplies floats as fast as integers.
    if best.body == _PORTABLE or (best.body == "avx2" and torch.cpu._is_avx512_supported()):
        return None
    return best if _agrees_with_portable(best) else None


@functools.cache
def byte_products() -> ByteProducts | None:
    """The same for bytes, which only VNNI multiplies faster."""
    best = ByteProducts(_VNNI) if _VNNI in product_bodies() else None
    return best if best and _agrees_with_portable(best) else None


def fastest_products(dtype: torch.dtype, *, may_be_coarse: bool = False) -> IntegerProducts | None:
    """For factors in `dtype`, or None where floats are faster. With `may_be_coarse`, an error of 1% does no harm."""
    if dtype == torch.bfloat16 and has_amx():
        return None
    return (may_be_coarse and byte_products()) or integer_products()


def _agrees_with_portable(products: IntegerProducts) -> bool:
    left, right = torch.randn(2, 70, 650, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    def outputs(each: IntegerProducts) -> Tensor:
        each.add_window(total := torch.zeros(70, 70).double(), each.pack(left, right[0]), each.pack(right), 0, 0)
        return torch.stack([total, each.linear(left, each.pack(right)), each.linear(left, each.pack_int8(right))])

    return torch.equal(outputs(products), outputs(type(products)(_PORTABLE)))
