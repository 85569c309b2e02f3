"""KL clipping against a slow, direct reading of its definition."""

import math

import numpy as np
import pytest
import torch
from support import randn

import ptq_cli
from ptq_cli.scales.kl import share_to_keep


def smoothed(counts):
    empty = counts.count(0)
    counts = [count - 1e-4 * empty / (len(counts) - empty) if count else 1e-4 for count in counts]
    total = sum(counts)
    return [count / total for count in counts]


def divergence(counts, start, stop, levels):
    window = counts[start:stop]
    if not any(window):
        return math.inf
    clipped = list(window)
    clipped[0] += sum(counts[:start])
    clipped[-1] += sum(counts[stop:])
    length, quantized = len(window) // levels, []
    for level in range(levels):
        run = window[level * length : (level + 1) * length if level < levels - 1 else None]
        quantized += [sum(run) / (len(run) - run.count(0)) if count else 0 for count in run]
    return sum(p * math.log(p / q) for p, q in zip(smoothed(clipped), smoothed(quantized), strict=True))


def direct_share(counts, levels, one_sided):
    bins = len(counts)
    widths = [width for width in range(levels, bins + 1) if one_sided or (bins - width) % 2 == 0]
    starts = {width: 0 if one_sided else (bins - width) // 2 for width in widths}
    return min(widths, key=lambda width: divergence(counts, starts[width], starts[width] + width, levels)) / bins


@pytest.mark.parametrize("draw", ["normal", "laplace", "logistic"])
@pytest.mark.parametrize(("bins", "levels", "samples"), [(201, 15, 20_000), (200, 7, 300), (301, 255, 5000)])
@pytest.mark.parametrize("one_sided", [False, True])
def test_the_vectorized_search_matches_the_definition(draw, bins, levels, samples, one_sided):
    values = getattr(np.random.default_rng(0), draw)(size=samples)
    peak = abs(values).max()
    counts, _ = np.histogram(abs(values) if one_sided else values, bins, (0 if one_sided else -peak, peak))
    assert share_to_keep(counts, levels, one_sided) == direct_share(counts.tolist(), levels, one_sided)


def test_a_tensor_is_clipped_at_that_threshold(quantized):
    weight = randn(100, 200)
    folder = quantized({"a.weight": weight}, method="kl", scheme="w4a16", granularity="tensor", scales={"bins": 257})
    peak = float(weight.abs().max())
    expected = peak * direct_share(torch.histc(weight, 257, -peak, peak).tolist(), 15, one_sided=False)
    assert 2.8 < expected < peak
    assert ptq_cli.inspect(folder)["tensors"]["a.weight"]["scale_max"] * 7 == pytest.approx(expected, rel=1e-5)
