"""What matters in whatever a model returns, and the gradients of an error in it."""

from typing import Any

import torch
from torch import Tensor

from ptq_cli.base.errors import InputError
from ptq_cli.models.spill import tensors_in

# Float32 rows of logits that stay in a CPU's cache, or keep a GPU busy.
_VALUES_ON_CPU, _VALUES_ON_GPU = 1 << 18, 1 << 25


def main_output(output: Any) -> Tensor:
    """A model's logits, or else the first float tensor that it returned."""
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if (found := next((each for each in tensors_in(output) if each.is_floating_point()), None)) is None:
        raise InputError("The model returns no float tensor, so there is nothing to compare.")
    return found


def has_classes(output: Any) -> bool:
    return hasattr(output, "logits") and output.logits.shape[-1] > 1


def kl_probe(output: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The logits, and a random gradient for them whose covariance is the Fisher matrix, which is the Hessian of KL.

    With p the softmax and r random signs, it is s - p sum(s), where s = sqrt(p) r.
    """
    logits = main_output(output)
    rows = logits.detach().flatten(0, -2)
    # Each position takes a window of one run of signs: drawing them all would take longer than the model does.
    signs = _signs(sum(rows.shape), generator).to(rows.device).unfold(0, rows.shape[1], 1)
    gradient, step = torch.empty_like(rows), _rows_at_once(rows)
    for part, own_signs, own_gradient in zip(rows.split(step), signs.split(step), gradient.split(step), strict=False):
        probabilities = part.softmax(dim=1, dtype=torch.float32)
        spread = probabilities.sqrt().mul_(own_signs[: len(part)])
        own_gradient.copy_(spread.addcmul_(probabilities, spread.sum(dim=1, keepdim=True), value=-1))
    return logits, gradient.view(logits.shape)


def error_probe(output: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The same for the squared error of the logits, or else of every float output, each relative to its size."""
    main = main_output(output)
    outputs = [main] if hasattr(output, "logits") else [each for each in tensors_in(output) if each.requires_grad]
    total = main.new_zeros((), dtype=torch.float32)
    for values in map(Tensor.float, outputs):
        direction = _signs(values.numel(), generator).to(values.device).view(values.shape)
        total = total + (values * direction).sum() / values.detach().norm().clamp(min=1e-30)
    return total, torch.ones_like(total)


def output_error(wanted: Tensor, found: Tensor, is_kl: bool) -> tuple[float, Tensor]:
    """The mean KL from logits `wanted` to `found`, or else their relative squared error. Also its gradient for `found`.

    The gradient is that of the sum over positions, and takes the memory of `wanted`.
    """
    if not is_kl:
        errors, power = found.float() - wanted, wanted.float().square().mean().clamp(min=1e-30)
        return float(errors.square().mean() / power), wanted.copy_(errors / power)
    rows, total = wanted.reshape(-1, wanted.shape[-1]), wanted.new_zeros((), dtype=torch.float32)
    for part, other in zip(
        *(each.split(_rows_at_once(rows)) for each in (rows, found.reshape(rows.shape))), strict=True
    ):
        log_p, log_q = (each.log_softmax(dim=1, dtype=torch.float32) for each in (part, other))
        probabilities = log_p.exp()
        total += log_p.sub_(log_q).mul_(probabilities).masked_fill_(probabilities == 0, 0).sum()
        part.copy_(log_q.exp_().sub_(probabilities))
    return float(total) / len(rows), rows.view(wanted.shape)


def _rows_at_once(rows: Tensor) -> int:
    return -(-(_VALUES_ON_CPU if rows.is_cpu else _VALUES_ON_GPU) // rows.shape[1])


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, (count,), generator=generator, dtype=torch.float32).mul_(2).sub_(1)
