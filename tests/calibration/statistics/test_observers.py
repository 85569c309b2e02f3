"""Observers against direct computation and Brevitas, whole and merged, and the scales that come of them."""

from functools import partial

import numpy as np
import pytest
import torch
from brevitas.core.stats import stats_op
from support import randn
from torch import nn

from ptq_cli import InputError
from ptq_cli.calibration.statistics.observers import Hessian, Histogram, MovingAverage, Range, Rows, SecondMoment
from ptq_cli.calibration.statistics.ranges import observers_for, static_scales
from ptq_cli.calibration.statistics.recorder import InputRecorder, ObserverSet
from ptq_cli.formats.elements import IntFormat
from ptq_cli.formats.schemes import TENSOR, Activations
from ptq_cli.recipe.model import ActivationKeys

VALUES = randn(12, 500, 16) ** 3 * torch.logspace(-3, 0, 12)[:, None, None] + 0.01
ROWS = VALUES.flatten(0, 1).double()


def moving_average(momentum):
    ends = torch.stack([VALUES.amin((1, 2)), VALUES.amax((1, 2))], 1).double()
    average = ends[0]
    for each in ends[1:]:
        average = (1 - momentum) * average + momentum * each
    return average


@pytest.mark.parametrize("split", [0, 1, 7, 12])
@pytest.mark.parametrize(
    ("make", "result", "expected"),
    [
        (Range, lambda seen: torch.stack([seen.low, seen.high]), torch.stack(ROWS.aminmax(dim=0))),
        (SecondMoment, lambda seen: seen.mean, ROWS.square().mean(0)),
        (Hessian, lambda seen: seen.mean, ROWS.T @ ROWS / len(ROWS)),
        (partial(MovingAverage, 0.1), lambda seen: seen.ends, moving_average(0.1)),
        (partial(MovingAverage, None), lambda seen: seen.ends[1], VALUES.amax((1, 2)).mean()),
    ],
    ids=["range", "second moment", "hessian", "moving average", "mean"],
)
def test_two_workers_merge_to_the_direct_result(make, result, expected, split):
    first, second = make(), make()
    for observer, share in ((first, VALUES[:split]), (second, VALUES[split:])):
        for batch in share.split(2) if len(share) else ():
            observer.update(batch)
    first.merge(second)
    np.testing.assert_allclose(result(first), expected, rtol=1e-4, atol=1e-6)


def test_a_histogram_counts_exactly_in_any_order_and_stays_one_size():
    values = VALUES * torch.logspace(-12, 6, 12)[:, None, None]
    rising, falling, other = Histogram(), Histogram(), Histogram()
    for index in range(12):
        rising.update(values[index, None])
        (falling if index % 2 else other).update(values[11 - index, None].mT)
    falling.merge(other)
    edges, counts = rising.bins()
    assert all(map(np.array_equal, (edges, counts), falling.bins()))
    assert (len(counts), counts.sum()) == (len(Histogram().bins()[1]), values.numel())
    np.testing.assert_array_equal(counts[4096:], np.histogram(values[values >= 0].double(), edges[4096:])[0])


def test_sampled_rows_are_bounded_and_come_from_all_of_the_input():
    rows = Rows(5)
    for batch in torch.arange(6000.0).reshape(12, 1, 500, 1):
        rows.update(batch)
    assert torch.equal(rows.rows.ravel(), (torch.arange(0.0, 6000, 500)[:, None] + torch.arange(50, 500, 101)).ravel())


def scales_for(values, asymmetric=False, **keys):
    keys = ActivationKeys(**keys)
    seen = ObserverSet("layer", observers={key: make() for key, make in observers_for(keys).items()})
    for sample in values:
        seen.update(sample, 1)
    scales = static_scales(seen, Activations(IntFormat(8), TENSOR, asymmetric=asymmetric), keys, "F32")
    return scales.values.item(), int(scales.zero_points.item()) if asymmetric else 0


def test_batches_of_5_and_15_leave_a_moving_average_of_6():
    assert scales_for(torch.tensor([[[5.0]], [[15.0]]]), strategy="moving_average")[0] == pytest.approx(6 / 127)


def test_percentiles_are_within_a_bin_of_brevitas():
    scale, _ = scales_for(VALUES, strategy="percentile", percentile=99.9)
    assert scale * 127 == pytest.approx(stats_op.AbsPercentile(99.9, None)(VALUES).item(), rel=0.01)
    scale, _ = scales_for(VALUES, asymmetric=True, strategy="percentile", percentile=99.9)
    assert scale * 255 == pytest.approx(stats_op.PercentileInterval(0.1, 99.9)(VALUES).item(), rel=0.01)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_the_histogram_search_is_close_to_one_on_the_values(asymmetric):
    values = torch.nn.functional.silu(randn(4, 2000, 100) * (0.5 * randn(4, 2000, 100, seed=1)).exp())

    def error(scale, zero_point):
        return (torch.fake_quantize_per_tensor_affine(values, scale, zero_point, -128, 127) - values).square().sum()

    widest, _ = scales_for(values, asymmetric, strategy="minmax")
    steps = (widest * factor for factor in np.linspace(0.4, 1, 25))
    least = min(error(step, round(-128 - values.min().item() / step) if asymmetric else 0) for step in steps)
    assert error(*scales_for(values, asymmetric, strategy="mse")) < 1.03 * least


@pytest.mark.parametrize("shape", [torch.relu, lambda values: -values.relu(), torch.clone])
def test_kl_clips_a_far_outlier_and_keeps_the_bulk(shape):
    values = randn(4, 2000, 50)
    values[0, 0, 0] = 30
    assert 3 < 127 * scales_for(shape(values), strategy="kl")[0] < 10


def test_a_nearly_silent_input_keeps_its_range():
    values = torch.zeros(1, 1000, 100)
    values[0, 0, 0] = 127
    assert scales_for(values, strategy="percentile")[0] == 1


def test_layers_share_an_observer_only_where_they_share_the_tensor_and_hooks_go():
    layers = {name: nn.Linear(4, 4) for name in ("q", "k", "other", "changed", "unused")}
    recorder, inputs = InputRecorder(lambda: 1), randn(3, 4)
    with (
        pytest.raises(InputError, match="The input of other holds NaN"),
        recorder.attached({name: (layer, {SecondMoment: SecondMoment}) for name, layer in layers.items()}),
    ):
        for _ in range(2):
            layers["other"](inputs.clone()), layers["q"](inputs), layers["k"](input=inputs)
            layers["changed"](inputs.mul_(2))
        layers["other"](inputs * torch.nan)
    assert [seen.layers for seen in recorder.inputs.values()] == [["other"], ["q", "k"], ["q", "k"], ["changed"]]
    assert recorder.inputs["k"].get(SecondMoment, SecondMoment).count == 6
    assert not any(layer._forward_pre_hooks for layer in layers.values())
