"""Rounding for the model's output: what the backward pass learns, what that gains, and what happens without it."""

import pytest
import torch
from support import load_in_transformers, mean_kl, randn, relative_error, save, tiny_model
from torch import nn

import ptq_cli

WITHOUT = {"rounding": {"end_loss": False}}


def records_of(document):
    return {name: record for name, record in document["tensors"].items() if record["quantized"]}


@pytest.mark.parametrize(
    "steps", [{}, {"transforms": [{"kind": "smooth", "strength": 0.9}]}], ids=["plain", "smoothed"]
)
def test_a_language_model_loses_less_on_unseen_tokens(tmp_path, tiny, quantized, steps):
    tokens = torch.randint(4, 96, (128, 24), generator=torch.Generator().manual_seed(1))
    data = {"data": str(save(tmp_path / "tokens.safetensors", {"input_ids": tokens}))}
    keys = {"scheme": "w3a16", "calibration": data, **steps}
    aware, blind = (quantized(tiny(), **keys, **more) for more in ({}, WITHOUT))
    losses = [mean_kl(tiny_model(), load_in_transformers(each)) for each in (aware, blind)]
    assert losses[0] < 0.9 * losses[1]
    for folder, expected in ((aware, "kl"), (blind, None)):
        assert {each["rounding"]["end_loss"] for each in records_of(ptq_cli.inspect(folder)).values()} == {expected}


class Funnel(nn.Module):
    """Only four directions of the layer's output count."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("readout", torch.randn(64, 4))

    def forward(self, x):
        return self.layer(x) @ self.readout


class FirstPosition(Funnel):
    """Only the first position counts, as in a classifier."""

    def forward(self, x):
        return self.layer(x)[:, 0]


@pytest.mark.parametrize(
    ("keys", "ratio"),
    [
        ({"scheme": "w4a16"}, 0.7),
        ({"scheme": "w4a16", "asymmetric": True}, 0.7),
        ({"scheme": "nvfp4a16"}, 0.7),
        ({"scheme": "w4a16", "method": "gptq"}, 0.7),
    ],
    ids=str,
)
def test_errors_go_where_the_output_does_not_see_them(own, keys, ratio):
    inputs, fresh = randn(64, 64, 64), randn(500, 64, seed=1)
    results = [own(Funnel, inputs, **keys, rounding={"end_loss": uses}) for uses in (True, False)]
    aware, blind = (relative_error(model(fresh), original(fresh)) for _, original, model in results)
    assert aware < ratio * blind
    assert results[0][0]["tensors"]["layer.weight"]["rounding"]["end_loss"] == "outputs"


def test_the_positions_that_count_are_fitted_best(own):
    def inputs(seed):
        values = randn(256, 16, 64, seed=seed)
        values[:, 0] = values[:, 0, :8] @ randn(8, 64, seed=9) / 3
        return values

    results = [own(FirstPosition, inputs(0), scheme="w4a16", **more) for more in ({}, WITHOUT)]
    aware, blind = (relative_error(model(inputs(1)), original(inputs(1))) for _, original, model in results)
    assert aware < 0.7 * blind


class _Onward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()


class _Poisoned(_Onward):
    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (_Onward.apply, "no end loss: The backward pass of blocks.1 failed: NotImplementedError"),
        (_Poisoned.apply, "no end loss: its gradients are not finite"),
        (torch.detach, "no end loss: no gradient reaches it"),
    ],
    ids=["no backward pass", "not finite", "detached"],
)
def test_layers_before_a_broken_gradient_keep_equal_weights_and_say_why(own, between, reason):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(between(x) if self.is_broken else x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(Block(64, 64) for _ in range(3)))
            for index, block in enumerate(self.blocks):
                block.is_broken = index == 1

        def forward(self, x):
            return self.blocks(x)

    document, _, model = own(Model, randn(16, 32, 64), scheme="w4a16", rounding={"refinements": 3})
    _, _, blind = own(Model, randn(16, 32, 64), scheme="w4a16", **WITHOUT)
    first, _, last = records_of(document).values()
    assert first["fallback"].startswith(reason)
    assert (first["rounding"]["kind"], first["rounding"]["end_loss"]) == ("realign", None)
    assert torch.equal(model.blocks[0].weight, blind.blocks[0].weight)
    assert (last["fallback"], last["rounding"]["end_loss"]) == (None, "outputs")
    assert "A fallback was taken in blocks.0.weight" in str(document["notes"])
