"""Integer products and native attention, in each body, against torch in float64."""

import pytest
import torch
from support import randn, relative_error
from torch.nn.functional import scaled_dot_product_attention

from ptq_cli.base.devices import torch_threads
from ptq_cli.kernel.attention import attend, can_attend
from ptq_cli.kernel.products import ByteProducts, IntegerProducts, byte_products, integer_products, product_bodies

each_body = pytest.mark.parametrize("body", product_bodies())
each_byte_body = pytest.mark.parametrize("body", [each for each in product_bodies() if each != "avx2"])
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
        assert relative_error(products.linear(inputs, narrow), inputs @ products.values(narrow).T) < 1e-3
    assert relative_error(products.values(narrow), weight) < 0.01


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


@each_body
def test_bf16_gives_the_product_of_its_values_rounded_once(body):
    inputs, weight = randn(40, 203).bfloat16(), randn(70, 203, seed=1).bfloat16()
    for products in [IntegerProducts(body), *([ByteProducts(body)] if body != "avx2" else [])]:
        for layout in (weight, weight.T.contiguous().T):
            expected = products.linear(inputs.float(), products.pack(layout.float())).bfloat16()
            assert torch.equal(products.linear(inputs, products.pack(layout)), expected)


@each_byte_body
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 33, 17), (97, 701, 130), (3, 8300, 70)])
def test_bytes_are_close_despite_outliers_and_have_the_same_bits_in_any_body_and_team(body, rows, depth, columns):
    products, portable = ByteProducts(body), ByteProducts("portable")
    inputs, weight = randn(rows, depth), randn(columns, depth, seed=1)
    inputs[:, depth // 2] *= 100
    for layout in (weight, weight.T.contiguous().T):
        with torch_threads(1):
            expected = portable.linear(inputs, portable.pack(layout))
        with torch_threads(3):
            assert torch.equal(products.linear(inputs, packed := products.pack(layout)), expected)
        assert relative_error(expected, inputs @ weight.T) < 0.025
        assert relative_error(products.values(packed), weight) < 0.011


@each_byte_body
def test_a_hessian_of_bytes_is_close_and_has_no_negative_eigenvalue(body):
    products, rows, factors = ByteProducts(body), randn(150, 300), randn(150, seed=1)
    rows[0] *= 1000
    packed, lower = products.pack(rows.T, factors), torch.zeros(300, 300).double()
    products.add_window(lower, packed, packed, 0, 0)
    assert relative_error(lower, ((rows.T * factors**2) @ rows).tril()) < 0.01
    assert torch.linalg.eigvalsh(lower)[0] > -1e-5 * lower.diagonal().mean()
    with pytest.raises(ValueError, match="of one type"):
        products.add_window(lower, packed, PORTABLE.pack(rows.T), 0, 0)


@each_byte_body
def test_no_sum_of_bytes_overflows_and_what_is_not_finite_shows(body):
    products, lines = ByteProducts(body), torch.zeros(4, 262_144)
    lines[:3, ::64] = torch.tensor([[1.0], [-1.0], [1.0]])  # which mixing spreads to the largest code everywhere
    lines[2, 70] = torch.nan
    for layout in (lines, lines.T.contiguous().T):
        found = products.linear(lines, products.pack(layout))
        assert torch.allclose(found, lines @ lines.T, rtol=1e-3, atol=0, equal_nan=True)


def test_the_best_body_passes_its_check_where_it_is_faster_than_floats():
    best = product_bodies()[0]
    is_faster = best == "avx512_vnni" or (best == "avx2" and not torch.cpu._is_avx512_supported())
    assert integer_products() == (IntegerProducts(best) if is_faster else None)
    assert byte_products() == (ByteProducts(best) if best == "avx512_vnni" else None)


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


@each_body
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("key_heads", "keys", "width"), [(6, 1, 32), (2, 64, 64), (1, 77, 96)])
@torch.no_grad()
def test_attention_for_a_new_token_is_torchs_wherever_the_cache_lies(body, dtype, key_heads, keys, width):
    queries, rooms = 3 * randn(3, 6, 1, width).to(dtype), randn(2, 3, key_heads, 80, width, seed=1).to(dtype)
    cached = rooms[:, :, :, :keys]
    expected = scaled_dot_product_attention(queries.double(), *cached.double(), enable_gqa=True)
    for pair in (cached, (cached[0], cached[1].contiguous()), cached.mT.contiguous().mT):
        assert can_attend(queries, *pair)
        found = attend(body, queries, *pair, scale=None, is_causal=False)
        assert found.dtype == dtype and relative_error(found.double(), expected) < 1e-5 + torch.finfo(dtype).eps / 2


def test_attention_with_a_mask_or_of_another_shape_is_left_to_torch():
    usual = randn(1, 2, 64, 32)
    assert not can_attend(usual, usual, usual, attn_mask=torch.ones(64, 64))
    assert not can_attend(usual, usual, usual, dropout_p=0.1)
    assert not can_attend(usual, usual[:, :, :40], usual[:, :, :40], is_causal=True)
    assert not can_attend(usual, usual, randn(1, 2, 64, 64))
    assert not can_attend(*[usual[..., :16]] * 3)
