"""Products and substitutions with all of float32's digits. MKL uses AVX-512 only on Intel's processors."""

import functools
import math

import torch
from torch import Tensor

from ptq_cli.kernel import _products
from ptq_cli.kernel.products import integer_products

# With fewer multiplications, oneDNN takes long to start and to arrange its matrices.
_FEWEST_FOR_ONEDNN = 1 << 27
_SHORTEST_SIDE = 16


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient."""
    sides = (*left.shape[-2:], right.shape[-1])
    if not (_suits(left) and 1 < left.ndim == right.ndim < 4 and min(sides) >= _SHORTEST_SIDE):
        return left @ right
    if math.prod(sides) < _FEWEST_FOR_ONEDNN:
        return native_product(body, left, right) if (body := _body()) else left @ right
    if left.ndim > 2:
        return torch.stack(list(map(float_product, left, right)))
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], ""))


def substitute(triangle: Tensor, values: Tensor, *, is_upper: bool) -> None:
    """Solves with a unit triangle, in place. The rows of `values` are contiguous."""
    if _suits(values) and (body := _body()):
        native_substitute(body, triangle, values, is_upper=is_upper)
    else:
        values.copy_(torch.linalg.solve_triangular(triangle, values, upper=is_upper, unitriangular=True))


def native_product(body: str, left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices, or of two equally long stacks, with any strides."""
    if left.shape[:-2] != right.shape[:-2] or not left.shape[-1] == right.shape[-2] > 0:
        raise ValueError(f"{tuple(left.shape)} and {tuple(right.shape)} do not multiply.")
    out = left.new_empty(*left.shape[:-1], right.shape[-1])
    arrays = (each.numpy() if each.ndim == 3 else each.numpy()[None] for each in (left, right, out))
    _products.multiply_floats(body, *arrays, torch.get_num_threads())
    return out


def native_substitute(body: str, triangle: Tensor, values: Tensor, *, is_upper: bool) -> None:
    if triangle.shape != (len(values), len(values)) or (values.stride(1) != 1 and values.shape[1] > 1):
        raise ValueError(f"{tuple(triangle.shape)} does not solve {tuple(values.shape)}, or its rows lie apart.")
    if values.numel():
        _products.substitute(body, triangle.numpy()[None], is_upper, values.numpy()[None], torch.get_num_threads())


def _suits(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and _has_wide_floats()


@functools.cache
def _has_wide_floats() -> bool:
    return bool(torch.cpu._is_avx512_supported() and torch.backends.mkldnn.is_available())


def _body() -> str | None:
    return products.body if (products := integer_products()) else None
