"""Losses on a model's outputs, and attention, against torch's own."""

from types import SimpleNamespace

import pytest
import torch
from support import randn, relative_error
from torch.nn import functional

from ptq_cli.models.attention import quick_attention
from ptq_cli.models.outputs import kl_probe, output_error


def kl(wanted, found):
    return functional.kl_div(found.log_softmax(-1), wanted.log_softmax(-1), reduction="sum", log_target=True)


def test_the_probes_covariance_is_the_hessian_of_kl():
    logits = 2 * randn(6)
    _, gradients = kl_probe(SimpleNamespace(logits=logits.expand(1, 40_000, 6)), torch.Generator().manual_seed(0))
    expected = torch.autograd.functional.hessian(lambda found: kl(logits, found), logits)
    assert relative_error(gradients[0].T @ gradients[0] / 40_000, expected) < 0.03


def test_kl_and_its_gradient_are_autograds():
    wanted, found = randn(2, 9, 70_000), randn(2, 9, 70_000, seed=1).requires_grad_()
    (expected := kl(wanted, found)).backward()
    loss, gradient = output_error(wanted, found.detach(), is_kl=True)
    assert loss == pytest.approx(expected.item() / 18, rel=1e-4)
    assert relative_error(gradient, found.grad) < 1e-4


@pytest.mark.parametrize(
    ("positions", "options", "is_ours"),
    [
        (300, {"is_causal": True}, True),
        (300, {"scale": 0.3}, True),
        (1, {}, True),
        (300, {"attn_mask": randn(300, 300)}, False),
    ],
    ids=["causal", "scaled", "one new token", "masked"],
)
def test_attention_by_products_is_torchs(positions, options, is_ours):
    shapes = (2, 6, positions, 16), (2, 2, 300, 16), (2, 2, 300, 8)
    given = [randn(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    expected = functional.scaled_dot_product_attention(*given, enable_gqa=True, **options)
    with quick_attention("cpu", torch.float32, is_writing=True):
        found = functional.scaled_dot_product_attention(*given, enable_gqa=True, **options)
    assert found.grad_fn.name().startswith("Cat") == is_ours
    ours, theirs = ((each, *torch.autograd.grad(each.square().sum(), given)) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
