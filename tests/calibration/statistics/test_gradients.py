"""What the gradients' norms say of each position, and of a rounded layer's loss."""

import pytest
import torch
from support import randn

from ptq_cli.calibration.statistics.gradients import token_weights
from ptq_cli.calibration.statistics.losses import LossEstimate
from ptq_cli.distributed.process_group import SINGLE_PROCESS


def test_a_position_counts_by_its_norm_and_an_attention_sink_by_the_square():
    norms = torch.tensor([1000, 80, 4, 0.5, 0, *[1] * 507])[:, None]
    assert token_weights(norms.square())[:6, 0].tolist() == pytest.approx([2000, 800, 4, 0.5, 0.01, 1])


def test_a_classifiers_only_position_is_no_sink():
    assert token_weights(torch.tensor([1.0, *[0] * 63])[:, None])[:2, 0].tolist() == pytest.approx([30, 0.01])


@pytest.mark.parametrize("size", [32, 256], ids=["floats", "wide enough for integers"])
def test_the_loss_is_half_the_squared_gradient_times_the_outputs_cost(size):
    estimate, row, errors = LossEstimate(), randn(1, size), randn(size, 2 * size, seed=1)
    tiles = [each @ each.T / size for each in randn(2, size, size, seed=2)]
    estimate.add(row.expand(50, -1), {"layer": torch.full((50, 1), 3.0)})
    exact = 3 / 2 * (row @ errors) @ torch.block_diag(*tiles) @ (row @ errors).T / (2 * size)
    assert estimate.loss("layer", errors, tiles, SINGLE_PROCESS) == pytest.approx(exact.item(), rel=0.01)
