"""The vector search, in every body, against a search of all vectors in float64."""

import itertools

import numpy as np
import pytest
import torch
from support import randn

from ptq_cli.formats.elements import CODEBOOKS
from ptq_cli.kernel.cpu import CpuBackend

pytestmark = pytest.mark.xdist_group("kernel-builds")


def problem(codebook, width, rows, matrices):
    size = float(np.sqrt(np.square(codebook.vectors).mean()))
    roots = torch.eye(width) + 0.2 * randn(matrices, 2, width, width, seed=1)
    return size * randn(2, width, rows), 0.8 + 0.4 * randn(2, 2, rows, seed=2).sigmoid(), roots.mT @ roots


def cost_of_group(values, couplings, book, rule):
    """The least cost of one row's group, in units of its scale, and its levels."""
    levels, total, length = np.zeros_like(values), 0, book.shape[1]
    for start in range(0, len(values), length):
        run, octet = slice(start, start + length), start // 8 * 8
        aim = values[run] + couplings[run, :start] @ (values - levels)[:start]
        ahead = np.concatenate([aim, values[run.stop : octet + 8]])
        signs = np.ones_like(ahead) if rule == "in vectors" else np.sign(ahead)
        if rule == "even" and np.prod(signs) * np.prod(np.sign(levels[octet:start])) < 0:
            signs[np.argmin(np.abs(ahead) * couplings.diagonal()[start : octet + 8])] *= -1
        errors = aim - book * signs[:length]
        costs = np.einsum("ki,ij,kj->k", errors, couplings[run, run], errors)
        levels[run], total = book[costs.argmin()] * signs[:length], total + costs.min()
    return total, levels


@pytest.mark.parametrize("name", CODEBOOKS)
def test_each_run_takes_the_best_vector_and_each_group_the_best_scale(backend, name):
    codebook, rows = CODEBOOKS[name].codebook, 6 if backend.name == "cuda-host-asan" else 38
    values, scales, couplings = problem(codebook, 16 if name[2] == "1" else 32, rows, 2)
    levels, chosen, costs = (each.numpy() for each in backend.search_vectors(values, scales, couplings, codebook))
    books, same = np.split(codebook.vectors.astype(np.float64), codebook.books), []
    for group, row in itertools.product(range(2), range(rows)):
        own, metric = values[group, :, row].double().numpy(), couplings[2 * row // rows, group].double().numpy()
        tried = [
            (cost * scale**2, scale, found)
            for scale, book in itertools.product(scales[group, :, row].tolist(), books)
            for cost, found in [cost_of_group(own / scale, metric, book, codebook.signs)]
        ]
        cost, scale, found = min(tried, key=lambda each: each[0])
        same.append(np.array_equal(found, levels[group, :, row]) and scale == chosen[group, row])
        assert not same[-1] or costs[group, row] == pytest.approx(cost, rel=1e-4)
    assert np.mean(same) > 0.9  # near a tie either vector is right, and later ones follow it
    assert codebook.signs != "even" or not ((levels < 0).reshape(2, -1, 8, rows).sum(axis=2) % 2).any()


def test_threads_change_nothing():
    codebook = CODEBOOKS["IQ2_XS"].codebook
    found = [CpuBackend("portable", n).search_vectors(*problem(codebook, 16, 70, 2), codebook) for n in (1, 3)]
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(("width", "rows", "matrices"), [(12, 4, 1), (64, 4, 1), (16, 0, 1), (16, 5, 2)])
def test_shapes_that_a_body_cannot_take_are_refused(width, rows, matrices):
    codebook = CODEBOOKS["IQ2_XS"].codebook
    with pytest.raises(ValueError, match=r"must|may"):
        CpuBackend("portable").search_vectors(*problem(codebook, width, rows, matrices), codebook)
