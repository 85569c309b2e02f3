"""Storing the teacher pass's large tensors in few bits. They serve only its gradients, which are noisy anyway."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq_cli.models.spill import Scratch, Stored

_GROUP, _HIGHEST = 32, 127
_LEAST_WIDTH = 256


@dataclass(frozen=True)
class _HiddenState(Stored):
    codes: Stored
    scales: Stored
    dtype: torch.dtype

    def load(self) -> Tensor:
        return (self.codes.load() * self.scales.load()).flatten(-2).to(self.dtype)


@dataclass(frozen=True)
class StoredHessian(Stored):
    correlations: Stored
    roots: Stored

    def load(self) -> Tensor:
        roots = self.roots.load()
        return self.correlations.load() * (roots[:, None] * roots)


def store_hidden_state(scratch: Scratch, states: Tensor) -> Stored:
    """In 8 bits, with a scale for each group of channels. Anything but wide rows of floats is stored as it is."""
    if (
        not states.is_floating_point()
        or not states.ndim
        or states.shape[-1] < _LEAST_WIDTH
        or states.shape[-1] % _GROUP
    ):
        return scratch.store(states)
    groups = torch.unflatten(states.detach().float(), -1, (-1, _GROUP))
    scales = groups.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30).div_(_HIGHEST)
    return _HiddenState(scratch.store((groups / scales).round_().to(torch.int8)), scratch.store(scales), states.dtype)


def store_hessian(scratch: Scratch, hessian: Tensor) -> Stored:
    """In 16 bits, whose error is far below any damping. The diagonal must be positive."""
    if len(hessian) < _LEAST_WIDTH:
        return scratch.store(hessian)
    roots = hessian.diagonal().sqrt()
    return StoredHessian(scratch.store((hessian / (roots[:, None] * roots)).half()), scratch.store(roots))
