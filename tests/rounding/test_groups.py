"""Error feedback for the types with a codebook."""

import gguf
import numpy as np
import pytest
import torch
from support import randn

from ptq_cli.base.arrays import to_numpy
from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.formats.encode import round_to_nearest
from ptq_cli.formats.layout import weight_layout
from ptq_cli.formats.quantized import converted
from ptq_cli.formats.schemes import named_scheme
from ptq_cli.kernel.cpu import CpuBackend, cpu_bodies
from ptq_cli.kernel.reference import TorchBackend
from ptq_cli.rounding.feedback import FactoredHessian, Rounded
from ptq_cli.rounding.groups import round_to_vectors
from ptq_cli.rounding.refit_terms import refit_terms, undo_shrinkage
from ptq_cli.scales.codebooks import nearest_vectors

BACKEND, TARGET = CpuBackend(cpu_bodies()[0]), 0.02 * randn(512, 20)
each_type = pytest.mark.parametrize("name", CODEBOOKS)


def factored_for(scheme, seed=0):
    inputs = randn(2000, 512, seed=seed) + randn(2000, 40, seed=seed + 1) @ randn(40, 512, seed=seed + 2) / 4
    inputs *= randn(512, seed=seed + 3).mul(0.5).exp()
    return FactoredHessian.of(inputs.T @ inputs / 2000, 0.01, run_length=scheme.run_length)


def decoded_by_gguf(target, rounded):
    weights, scheme = target.T.numpy(), rounded.scheme
    quantized, _ = round_to_nearest(weights, converted(rounded.scales, to_numpy), scheme, 1e9, rounded.levels.T.numpy())
    stored = weight_layout(scheme, weights.shape, "F16", True).store_codes(quantized)
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[scheme.label])


def nearest(target, scheme, importance=None):
    scales, levels = nearest_vectors(target.T, importance, scheme.codebook_type, BACKEND)
    return Rounded(scheme, levels.T, scales)


@each_type
def test_importance_then_feedback_then_a_refit_each_lower_the_cost(name):
    factored = factored_for(scheme := named_scheme(name))
    steps = [nearest(TARGET, scheme), nearest(TARGET, scheme, factored.hessian.diagonal())]
    steps.append(round_to_vectors(TARGET, scheme, factored, BACKEND))
    steps.append(refit_terms(TARGET, steps[-1], factored.hessian))
    plain, weighed, swept, refitted = (factored.costs(TARGET - each.restored()).sum() for each in steps)
    assert refitted < swept < 0.5 * weighed < 0.48 * plain
    for each in steps:
        np.testing.assert_array_equal(decoded_by_gguf(TARGET, each), each.restored().T)


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_S", "IQ3_XXS"])
def test_a_rows_output_is_not_left_shrunk(name):
    scheme, hessian = named_scheme(name), torch.eye(512)
    target = TARGET * (torch.arange(20) > 0)
    shrunk = refit_terms(target, nearest(target, scheme), hessian)
    grown = undo_shrinkage(target, shrunk, hessian)
    before, after = ((each.restored() * target).sum(0)[1:] / target.square().sum(0)[1:] for each in (shrunk, grown))
    assert before.max() < 0.98
    torch.testing.assert_close(after, (1.125 * before).clamp(max=1), atol=1e-3, rtol=0)
    assert grown.restored()[:, 0].abs().max() < 1e-5
    np.testing.assert_array_equal(decoded_by_gguf(target, grown), grown.restored().T)


@each_type
def test_awkward_rows(name):
    target, scheme = TARGET[:, :7].clone(), named_scheme(name)
    target[:, 0], target[:, 1], target[:256, 2], target[:, 3] = 0, 0.25, 0, target[:, 3].abs()
    target[:, 4] *= 1e4
    target[::64, 5] *= 100
    target[:, 6] *= 1e-30
    factored = FactoredHessian.of(torch.eye(512), 0, run_length=scheme.run_length)
    for rounded in (nearest(target, scheme, torch.zeros(512)), round_to_vectors(target, scheme, factored, BACKEND)):
        errors = np.square(decoded_by_gguf(target, rounded) - target.T.numpy()).mean(axis=1)
        assert errors[0] < 1e-13 and errors[6] < 1e-13
        assert (errors[1:6] < np.array([0.3] * 4 + [0.9]) * target.square().mean(dim=0)[1:6].numpy()).all()


def test_matrices_side_by_side_and_the_reference_body_agree():
    scheme = named_scheme("IQ3_XXS")
    parts = [factored_for(scheme, seed) for seed in (0, 9)]
    alone = torch.cat([round_to_vectors(TARGET, scheme, each, BACKEND).restored() for each in parts], dim=1)
    both, stacked = TARGET.repeat(1, 2), FactoredHessian.stacked(parts)
    for backend in (BACKEND, TorchBackend()):
        found = round_to_vectors(both, scheme, stacked, backend).restored()
        assert float(stacked.costs(both - found).sum() / stacked.costs(both - alone).sum()) == pytest.approx(
            1, abs=0.02
        )


def test_a_run_that_is_no_vector_is_never_stored():
    rounded = nearest(TARGET, named_scheme("IQ2_XS"))
    rounded.levels[0, 0] *= -1
    with pytest.raises(AssertionError, match="no vector"):
        decoded_by_gguf(TARGET, rounded)
