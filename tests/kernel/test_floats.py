"""Float32 products and substitutions, in each body, against torch in float64."""

import pytest
import torch
from support import randn, relative_error

from ptq_cli.base.devices import torch_threads
from ptq_cli.kernel.floats import float_product, native_product, native_substitute
from ptq_cli.kernel.products import product_bodies

each_body = pytest.mark.parametrize("body", product_bodies())


@each_body
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 33, 17), (149, 300, 72)])
def test_a_product_has_the_same_bits_in_any_layout_and_team(body, rows, depth, columns):
    left, right = randn(2, rows, depth + 3)[..., 3:], randn(2, depth, columns, seed=1)
    with torch_threads(1):
        expected = native_product(body, left, right)
    assert relative_error(expected, left.double() @ right.double()) < 1e-6
    with torch_threads(3):
        assert torch.equal(native_product(body, left.mT.contiguous().mT, right.mT.contiguous().mT), expected)
        assert torch.equal(native_product(body, left[1], right[1]), expected[1])
    with pytest.raises(ValueError, match="do not multiply"):
        native_product(body, left, right[:1])


@pytest.mark.parametrize("side", [3, 40, 650])
def test_a_product_of_any_size_keeps_its_digits(side):
    left, right = randn(side, side), randn(side, side, seed=1)
    assert relative_error(float_product(left, right), left.double() @ right.double()) < 1e-6


@each_body
@pytest.mark.parametrize("is_upper", [False, True])
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (6, 32), (77, 70)])
def test_substitution_is_torchs(body, is_upper, size, columns):
    triangle, values = randn(size, size).T / 8, randn(size, columns + 2, seed=1)
    expected = torch.linalg.solve_triangular(triangle.double(), values.double(), upper=is_upper, unitriangular=True)
    expected[:, columns:] = values[:, columns:]
    native_substitute(body, triangle, values[:, :columns], is_upper=is_upper)
    assert relative_error(values, expected) < 1e-6
