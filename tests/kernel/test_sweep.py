"""The column sweep, in every body, against its definition in float64 and ml_dtypes' rounding."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from support import randn

from ptq_cli.formats.elements import E2M1, E4M3, E5M2, IQ4, IntFormat
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.reference import TorchBackend

pytestmark = pytest.mark.xdist_group("kernel-builds")
FLOATS = {E2M1: ml_dtypes.float4_e2m1fn, E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
GRIDS = [(IntFormat(4), False), (IntFormat(8, narrow=True), False), (IntFormat(2), True), *((e, False) for e in FLOATS)]
GRIDS.append((IQ4, False))


def rounded(ratios, element):
    if element == IQ4:
        table = torch.tensor(gguf.quants.IQ4_NL.kvalues).double()
        return table[(ratios[..., None] - table).abs().argmin(dim=-1)]
    clipped = ratios.clip(element.lowest, element.highest).numpy()
    return torch.tensor(clipped.astype(FLOATS[element]).astype(np.float64) if element in FLOATS else clipped.round())


def panel(columns, rows, element):
    values, anchors = randn(columns, rows), randn(columns, rows) + 0.1 * randn(columns, rows, seed=1)
    scales = (1 + randn(columns, rows, seed=2).abs()) * randn(columns, rows, seed=3).sign() / element.highest
    return values, anchors, 0.1 * randn(columns, columns, seed=4), scales


@pytest.mark.parametrize(("element", "is_asymmetric"), GRIDS, ids=str)
@pytest.mark.parametrize(("columns", "rows"), [(1, 1), (5, 131), (100, 11), (0, 3), (3, 0)])
def test_each_column_is_rounded_after_taking_the_earlier_errors(backend, element, is_asymmetric, columns, rows):
    check_sweep(backend, element, is_asymmetric, columns, rows, 1)


def test_matrices_side_by_side_each_have_their_own_feedback(backend):
    check_sweep(backend, IntFormat(4), True, 40, 3 * 19, 3)


def test_a_whole_matrix_is_swept_in_one_call(backend):
    # Those two are bare bodies, which take one panel.
    check_sweep(backend, IntFormat(4), False, 128 if backend.name in ("neon-qemu", "scalar") else 600, 10, 2)


def check_sweep(backend, element, is_asymmetric, columns, rows, matrices):
    values, anchors, _, scales = panel(columns, rows, element)
    feedback = randn(matrices, columns, columns, seed=4) / max(columns, 100) ** 0.5
    zero_points = randn(columns, rows, seed=5) if is_asymmetric else None
    poisoned = feedback + torch.full_like(feedback, torch.nan).triu()
    levels, errors, misses = backend.sweep(values, anchors, poisoned, scales, element, zero_points=zero_points)
    torch.testing.assert_close(errors, anchors - levels * scales, rtol=0, atol=2e-6)
    offsets = zero_points.double() if is_asymmetric else 0
    pairs = zip(feedback.double().tril(-1), errors.double().chunk(matrices, dim=1), strict=True)
    reached = values.double() + torch.cat([shares @ own for shares, own in pairs], dim=1)
    torch.testing.assert_close(misses.double(), reached - levels * scales, rtol=0, atol=2e-5)
    # Near a tie either neighbour is right, and later columns follow whichever was taken.
    choices = [rounded((reached + nudge) / scales + offsets, element) - offsets for nudge in (-1e-5, 0, 1e-5)]
    assert (torch.stack(choices) - levels).abs().amin(dim=0).le(1e-5).all()


@pytest.mark.parametrize("element", [IntFormat(3), *FLOATS], ids=str)
def test_ties_go_to_even_and_large_values_saturate(backend, element):
    grid = rounded(torch.linspace(-1, 1, 20001).double() ** 9 * element.highest, element).unique()
    values = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([1e30, -1e30, 0])]).float()[None]
    levels, *_ = backend.sweep(values, values, torch.zeros(1, 1), torch.ones_like(values), element)
    assert torch.equal(levels.double(), rounded(values.double(), element))


@pytest.mark.parametrize("body", cpu_bodies())
def test_the_thread_count_changes_no_bit(body):
    arguments = (*panel(9, 7001, E2M1), E2M1)
    assert all(map(torch.equal, CpuBackend(body, 1).sweep(*arguments), CpuBackend(body, 3).sweep(*arguments)))


@pytest.mark.parametrize("checked", [TorchBackend(), CpuBackend("portable")], ids=lambda backend: backend.name)
def test_shapes_that_do_not_fit_are_refused(checked):
    values, anchors, feedback, scales = panel(4, 6, E2M1)
    for arguments, message in (
        ((values, anchors, feedback.expand(4, 4, 4), scales), "do not divide 6 rows"),
        ((values, anchors[:3], feedback, scales), "anchors"),
        ((values, anchors, feedback[:3], scales), "feedback"),
        ((values, anchors, feedback, scales.double()), "float32"),
    ):
        with pytest.raises(ValueError, match=message):
            checked.sweep(*arguments, E2M1)
