"""The allocation against trying every choice."""

import itertools

import numpy as np
import pytest

from ptq_cli.budget.solve import cheapest_choice


@pytest.mark.parametrize("seed", range(20))
def test_no_choice_that_fits_loses_less(seed):
    random = np.random.default_rng(seed)
    sizes = [np.sort(random.integers(1, 40, random.integers(1, 5))) * 10**9 for _ in range(5)]
    losses = [10 ** random.uniform(-9, -6) * random.uniform(0.5, 2, len(size)) * 1e18 / size**2.0 for size in sizes]
    room = int(random.integers(sum(size[0] for size in sizes), sum(size[-1] for size in sizes) + 1))

    def total(tables, picks):
        return sum(table[pick] for table, pick in zip(tables, picks, strict=True))

    choices = itertools.product(*(range(len(size)) for size in sizes))
    best = min(total(losses, picks) for picks in choices if total(sizes, picks) <= room)
    found = cheapest_choice(sizes, losses, room)
    assert total(sizes, found) <= room
    assert total(losses, found) == pytest.approx(best, rel=2e-4, abs=0)
