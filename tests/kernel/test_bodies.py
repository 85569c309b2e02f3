"""Every body against the definition, worked out in float64 by searching the format's list of values."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ptq_cli.formats.elements import CODEBOOKS, E2M1, E4M3, E5M2, ELEMENTS, IQ4, IntFormat
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.kernel.selfcheck import NORMS, mismatch

pytestmark = pytest.mark.xdist_group("kernel-builds")
INT4 = IntFormat(4)
DTYPES = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2, E2M1: ml_dtypes.float4_e2m1fn}
ALL_ELEMENTS = [each for each in ELEMENTS.values() if each not in CODEBOOKS.values()]
ALL_ELEMENTS += [IntFormat(2, narrow=True), IntFormat(8, narrow=True)]
ALL_NORMS = [*NORMS, 0.05, 1.3, 6.0]
# One shape puts candidates across the lanes, the other weights.
each_layout = pytest.mark.parametrize(("width", "candidates"), [(19, 47), (301, 1)])


def grid_of(element):
    if isinstance(element, IntFormat):
        return np.arange(element.lowest, element.highest + 1)
    if element == IQ4:
        return np.array(gguf.quants.IQ4_NL.kvalues)
    values = np.arange(1 << element.bits, dtype=np.uint8).view(DTYPES[element]).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


def distance_to_grid(points, element):
    grid = grid_of(element)
    above = np.searchsorted(grid, points).clip(1, len(grid) - 1)
    return np.minimum(abs(points - grid[above - 1]), abs(points - grid[above]))


def assert_matches_definition(backend, values, scales, element, **options):
    found = backend.quantize_error(values, scales, element, **options).numpy()
    zero_points, importance = options.get("zero_points"), options.get("importance")
    weights, steps = values.double().numpy()[:, None, :], scales.double().numpy()[:, :, None]
    offsets = 0.0 if zero_points is None else zero_points.double().numpy()[:, :, None]
    errors = distance_to_grid(weights / steps + offsets, element) * abs(steps)
    factors = 1.0 if importance is None else importance.numpy()[np.arange(len(values)) % len(importance), None]

    def total(errors):
        return (factors * (errors / options.get("unit", 1.0)) ** options.get("norm", 2.0)).sum(axis=2)

    # Float32 knows each error only to a few roundings of the numbers that were subtracted.
    offsets = 3e-7 * (abs(weights) + abs(steps * offsets))
    assert found.shape == scales.shape
    np.testing.assert_array_less(total((errors - offsets).clip(0)) * (1 - 1e-4) - 1e-37, found)
    np.testing.assert_array_less(found, total(errors + offsets) * (1 + 1e-4) + 1e-37)


@pytest.mark.parametrize("element", ALL_ELEMENTS, ids=str)
@pytest.mark.parametrize(("width", "candidates"), [(1, 16), (64, 1)])
def test_every_code_and_tie_has_its_exact_error(backend, element, width, candidates):
    grid = grid_of(element).astype(np.float32)
    beyond = np.outer(grid[[0, -1]], np.float32([1.03125, 1.125, 1.5, 2])).ravel()
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, beyond])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    values = torch.full((len(points), width), min(grid, key=abs))
    values[torch.arange(len(points)), torch.arange(len(points)) % width] = torch.from_numpy(points)

    errors = backend.quantize_error(values, torch.ones(len(points), candidates), element, norm=1.0)

    expected = distance_to_grid(points.astype(np.float64), element)
    np.testing.assert_array_equal(errors, expected[:, None].repeat(candidates, axis=1))


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    blocks=st.integers(1, 5),
    width=st.integers(1, 70) | st.sampled_from([129, 255, 577, 2047, 2048, 2049, 4096, 4097, 8300]),
    candidates=st.integers(1, 50),
    element=st.sampled_from(ALL_ELEMENTS),
    norm=st.sampled_from(NORMS) | st.floats(0.1, 8),
    asymmetric=st.booleans(),
    importance_rows=st.integers(0, 3),
    size=st.sampled_from([1e-20, 0.02, 1.0, 3e15]),
    seed=st.integers(0, 1 << 16),
)
def test_odd_shapes_match_the_definition(
    backend, blocks, width, candidates, element, norm, asymmetric, importance_rows, size, seed
):
    generator = torch.Generator().manual_seed(seed)
    values = size * torch.randn(blocks, width, generator=generator)
    scales = size / element.highest * (0.5 + 4 * torch.rand(blocks, candidates, generator=generator))
    scales *= torch.randn(scales.shape, generator=generator).sign()
    options = {"norm": norm, "unit": size / 7}
    if asymmetric and isinstance(element, IntFormat):
        options["zero_points"] = element.highest / 2 * torch.randn(scales.shape, generator=generator)
    if importance_rows:
        options["importance"] = torch.rand(importance_rows, width, generator=generator)
    assert_matches_definition(backend, values, scales, element, **options)


@pytest.mark.parametrize("norm", [*ALL_NORMS, 20.0])
def test_each_power_is_accurate_term_by_term(backend, norm):
    # Under a huge scale every weight rounds to 0, so the error is the weight.
    reach = min(100 / norm, 100)
    values = torch.logspace(-reach, reach, 20_001, base=2)[:, None]
    errors = backend.quantize_error(values, torch.full_like(values, 2.0**110), INT4, norm=norm)
    np.testing.assert_allclose(errors, values.double() ** norm, rtol=5e-5)


@each_layout
@pytest.mark.parametrize("element", [INT4, E4M3], ids=str)
def test_weights_on_the_grid_give_exactly_zero(backend, element, width, candidates):
    levels = torch.from_numpy(np.resize(grid_of(element), (3, width))).float()
    levels[2] = 0
    scales = torch.tensor([[0.75], [-5 / 1024], [2.0**-127]])
    for norm in ALL_NORMS:
        errors = backend.quantize_error(levels * scales, scales.expand(3, candidates), element, norm=norm, unit=9)
        assert not errors.any(), norm


@each_layout
@pytest.mark.parametrize("element", [INT4, E2M1], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_smallest_scale_is_not_flushed_and_does_not_overflow(backend, element, width, candidates, sign):
    values = torch.linspace(-9, 9, width)[None]
    scales = torch.full((1, candidates), sign * 2.0**-127)
    assert_matches_definition(backend, values * 2.0**-127, scales, element, unit=2.0**-120)
    assert_matches_definition(backend, values, scales, element)


@each_layout
@pytest.mark.parametrize(("element", "asymmetric"), [(INT4, False), (INT4, True), (E4M3, False)], ids=str)
def test_a_weight_that_is_not_finite_spoils_its_own_block_only(backend, element, asymmetric, width, candidates):
    values = torch.linspace(-1, 1, width).repeat(5, 1)
    values[0, 0], values[1, -1], values[3, 5], values[4, 5] = torch.nan, -torch.nan, torch.inf, -torch.inf
    scales = torch.full((5, candidates), 0.1)
    zero_points = torch.ones_like(scales) if asymmetric else None
    for norm in ALL_NORMS:
        for importance in (None, torch.zeros(1, width)):
            errors = backend.quantize_error(
                values, scales, element, zero_points=zero_points, importance=importance, norm=norm
            )
            assert errors[:2].isnan().all(), norm
            assert errors[2].isfinite().all(), norm
            assert not (errors[3:] < torch.inf).any(), norm


@pytest.mark.parametrize(("blocks", "width", "candidates"), [(0, 8, 3), (2, 0, 3), (2, 8, 0)])
def test_empty_inputs_give_empty_sums(backend, blocks, width, candidates):
    errors = backend.quantize_error(
        torch.ones(blocks, width), torch.ones(blocks, candidates), INT4, importance=torch.ones(1, width)
    )
    assert torch.equal(errors, torch.zeros(blocks, candidates))


@pytest.mark.parametrize(("blocks", "width", "candidates"), [(700, 16, 5), (131, 64, 33), (9, 1000, 1), (4200, 1, 2)])
def test_many_blocks_keep_their_own_rows(backend, blocks, width, candidates):
    generator = torch.Generator().manual_seed(0)
    values, importance = torch.randn(blocks, width, generator=generator), torch.rand(7, width, generator=generator)
    scales = 0.1 + torch.rand(blocks, candidates, generator=generator)
    assert_matches_definition(backend, values, scales, INT4, importance=importance)


def test_strided_inputs_give_the_same_bits(backend):
    generator = torch.Generator().manual_seed(0)
    values, importance = torch.rand(2, 40, 6, generator=generator).mT
    scales, zero_points = (0.1 + torch.rand(2, 6, 18, generator=generator))[:, :, ::2]

    def run(layout):
        return backend.quantize_error(
            layout(values), layout(scales), INT4, zero_points=layout(zero_points), importance=layout(importance)
        )

    assert torch.equal(run(lambda tensor: tensor), run(torch.Tensor.contiguous))


def test_the_self_check_passes_against_the_reference(backend):
    assert mismatch(backend, TorchBackend()) is None
