"""Integer products and native attention, in each body, against torch in float64."""

import pytest
import torch
from support import randn, relative_error
from torch.nn.functional import scaled_dot_product_attention

from ptq_cli.base.devices import torch_threads
from ptq_cli.kernel.attention import attend, can_attend
from ptq_cli.kernel.products import IntegerProducts, integer_products, product_bodies

each_body = pytest.mark.parametrize("body", product_bodies())
PORTABLE = IntegerProducts("portable")


@each_body
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 33, 17), (97, 701, 130), (3, 1300, 260)])
def test_a_product_is_close_and_has_the_same_bits_in_any_body_layout_and_team(body, rows, depth, columns):
    products, inputs, weight = IntegerProducts(body), randn(rows, depth), randn(columns, depth, seed=1)
    with torch_threads(1):
        expected = PORTABLE.linear(inputs, PORTABLE.pack(weight))
    assert relative_error(expected, inputs @ weight.T) < 1e-3
    with torch_threads(3):
        assert torch.equal(products.linear(inputs, products.pack(weight)), expected)
        assert relative_error(products.linear(inputs, products.pack(weight.T.contiguous().T)), expected) < 1e-4
        narrow = products.pack_int8(weight)
        assert relative_error(products.linear(inputs, narrow), inputs @ narrow.values().T) < 1e-3
    assert relative_error(narrow.values(), weight) < 0.01


@each_body
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_no_sum_overflows_and_a_lone_value_keeps_its_size(body, size):
    products, lines = IntegerProducts(body), torch.stack([torch.ones(20_000), -torch.ones(20_000), torch.zeros(20_000)])
    lines = torch.cat([lines, torch.eye(1, 20_000)])
    found = products.linear(lines * size, products.pack(lines / size))
    assert torch.allclose(found, lines @ lines.T, rtol=5e-3, atol=0)


@each_body
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_own_row_alone(body, bad):
    products, inputs = IntegerProducts(body), randn(4, 40)
    inputs[2, 5] = bad
    assert products.linear(inputs, products.pack(randn(3, 40))).isfinite().tolist() == [[i != 2] * 3 for i in range(4)]
    products.add_window(
        total := torch.zeros(4, 3).double(), products.pack(inputs, torch.ones(40)), products.pack(randn(3, 40)), 0, 0
    )
    assert total.isfinite().all(dim=1).tolist() == [True, True, False, True]


@each_body
def test_windows_add_to_what_is_there(body):
    products, rows, factors = IntegerProducts(body), randn(51, 300), randn(51, seed=1)
    packed, whole = products.pack(rows.T, factors), (rows.T * factors**2) @ rows
    below, corner = torch.ones(200, 96).double(), torch.zeros(204, 204).double()
    products.add_window(below, packed, packed, 100, 0)
    products.add_window(corner, packed, packed, 96, 96)
    assert relative_error(below - 1, whole[100:, :96]) < 1e-3
    assert relative_error(corner, whole[96:, 96:].tril()) < 1e-3
    with pytest.raises(ValueError, match="does not give"):
        products.add_window(corner, packed, packed, 100, 96)


def test_the_best_body_passes_its_check_where_it_is_faster_than_floats():
    best = product_bodies()[0]
    is_faster = best == "avx512_vnni" or (best == "avx2" and not torch.cpu._is_avx512_supported())
    assert integer_products() == (IntegerProducts(best) if is_faster else None)


@each_body
@pytest.mark.parametrize(
    ("key_heads", "queries", "keys", "width", "is_causal"),
    [(4, 32, 32, 32, True), (2, 77, 77, 64, True), (1, 40, 131, 96, False), (4, 33, 1, 32, False)],
)
def test_attention_and_its_gradients_are_torchs(body, key_heads, queries, keys, width, is_causal):
    shapes = (queries, 4), (keys, key_heads), (keys, key_heads)
    given = [
        (3 * randn(2, *shape, width, seed=seed)).transpose(1, 2).requires_grad_() for seed, shape in enumerate(shapes)
    ]
    options, gradient = {"scale": 0.2, "is_causal": is_causal}, randn(2, 4, queries, width, seed=5)
    assert can_attend(*given, **options)
    expected = scaled_dot_product_attention(*(each.double() for each in given), **options, enable_gqa=True).float()
    found = attend(body, *given, **options)
    for ours, theirs in zip(
        *((each, *torch.autograd.grad(each, given, gradient)) for each in (found, expected)), strict=True
    ):
        assert torch.allclose(ours, theirs, rtol=1e-4, atol=2e-4)


def test_attention_with_a_mask_or_of_another_shape_is_left_to_torch():
    usual = randn(1, 2, 64, 32)
    assert not can_attend(usual, usual, usual, attn_mask=torch.ones(64, 64))
    assert not can_attend(usual, usual, usual, dropout_p=0.1)
    assert not can_attend(usual, usual[:, :, :40], usual[:, :, :40], is_causal=True)
    assert not can_attend(usual, usual, randn(1, 2, 64, 64))
    assert not can_attend(*[usual[..., :16]] * 3)
