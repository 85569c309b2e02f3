"""Sums of products, against float64 and against themselves in another order."""

import pytest
import torch
from support import randn, relative_error

from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.kernel.products import IntegerProducts, product_bodies


def summed(pairs, is_symmetric):
    found = ProductSum(pairs[0][0].shape[1], pairs[0][1].shape[1], torch.device("cpu"), is_symmetric)
    for left, right in pairs:
        found.add(terms := Terms.of(left), None if is_symmetric else terms.alike(right))
    return found


@pytest.fixture(params=["floats", "integers"])
def tolerance(request, monkeypatch):
    """Takes either kind of product, whichever this processor would choose."""
    products = IntegerProducts(product_bodies()[0]) if request.param == "integers" else None
    monkeypatch.setattr("ptq_cli.kernel.products.integer_products", lambda: products)
    return 1e-4 if products else 1e-6


@pytest.mark.parametrize(("height", "width"), [(1, None), (193, None), (3100, None), (5, 3), (1540, 1537)])
def test_a_sum_is_right_and_has_the_same_bits_however_it_is_divided(height, width, tolerance):
    lefts = [randn(9, height, seed=seed) * (1 + seed) for seed in range(5)]
    pairs = [(left, randn(9, width, seed=10 + seed) if width else left) for seed, left in enumerate(lefts)]
    whole = summed(pairs, width is None).total()
    assert relative_error(whole, sum(left.double().T @ right.double() for left, right in pairs)) < tolerance
    assert width or torch.equal(whole, whole.T)
    first, second = summed(pairs[::-2], width is None), summed(pairs[1::2], width is None)
    first.packed += second.packed
    assert torch.equal(first.total(), whole)


def test_a_symmetric_sum_takes_about_the_memory_of_float32():
    assert ProductSum(4096, 4096, torch.device("meta"), is_symmetric=True).packed.nbytes < 1.3 * 4 * 4096**2
    assert ProductSum(4096, 4096, torch.device("cpu"), is_symmetric=True).packed.nbytes < 1.05 * 4 * 4096**2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hessian_of_bf16_inputs_has_no_negative_eigenvalue(device, tolerance):
    inputs = randn(512, 300)
    inputs[0] *= 3000  # as a first token's activations dwarf the others'
    inputs = inputs.bfloat16()
    found = ProductSum(300, 300, torch.device(device), is_symmetric=True)
    found.add(Terms.of(inputs.to(device)))
    hessian, rounded = found.total().cpu().double(), (inputs.T @ inputs).double()
    least, least_in_bf16 = (torch.linalg.eigvalsh(each)[0] / each.diagonal().mean() for each in (hessian, rounded))
    assert least > -1e-4 and least_in_bf16 < -0.02
    assert relative_error(hessian, inputs.double().T @ inputs.double()) < 10 * tolerance
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
