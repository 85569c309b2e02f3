"""What the gradients at a module's output say about each of its output channels and each position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ptq_cli.calibration.statistics.sums import ProductSum, Terms
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.models.rounded_storage import store_hessian
from ptq_cli.models.spill import Scratch, Stored
from ptq_cli.rounding.slabs import output_tiles

# Of the diagonal. Few positions leave most directions unseen, and errors must not be pushed into those.
_DAMPING, _DAMPING_PER_CHANNEL_AND_POSITION = 0.1, 3.0
# Of the mean diagonal, for a channel that no gradient reached.
_FLOOR = 1e-4
_LEAST_EMPHASIS, _MOST_EMPHASIS = 0.01, 30.0
# A norm of so many medians is no chance. The limit keeps an attention sink from owning the Hessian's trace.
_BEYOND_CHANCE, _MOST_FOR_A_SINK = 8, 2000.0


def token_weights(squared_norms: Tensor) -> Tensor:
    """A weight for each position of a batch. One random gradient is a noisy measure, so it counts by its root.

    An attention sink counts by the square: every position reads its key and its value, in any text.
    """
    norms = squared_norms.sqrt()
    # A classifier's last block has gradients at one position only.
    median, floor = norms.median(), norms.mean() / _MOST_EMPHASIS
    ratios = norms / torch.maximum(median, floor).clamp(min=1e-30)
    as_sinks = (ratios.square() / _BEYOND_CHANCE).clamp(max=_MOST_FOR_A_SINK) * (median > floor)
    return torch.maximum(ratios.clamp(_LEAST_EMPHASIS, _MOST_EMPHASIS), as_sinks)


@dataclass(frozen=True)
class OutputCosts:
    """What an error in a module's output costs in the end loss. It waits in a `Scratch`."""

    hessians: list[Stored]
    """The damped Hessian of the loss in the output channels, as its diagonal tiles."""
    squared_norms: dict[int, Stored]
    """Of the gradient at each position, by the number of the batch."""


class GradientMoments:
    """Sums g g' / |g| over positions. Without the division, a few of them would own the sum."""

    def __init__(self, channels: int, device: str, scratch: Scratch) -> None:
        self._tiles, self._scratch = output_tiles(channels), scratch
        sizes = [tile.stop - tile.start for tile in self._tiles]
        self._sums = [ProductSum(size, size, torch.device(device), is_symmetric=True) for size in sizes]
        self._norm_sums = torch.zeros(2, dtype=torch.float64, device=device)
        self._squared_norms: dict[int, Stored] = {}

    def add(self, batch_number: int, gradients: Tensor) -> None:
        """Takes a batch's gradients, with their channels last."""
        rows = gradients.reshape(-1, gradients.shape[-1])
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
        self._squared_norms[batch_number] = self._scratch.store(norms.square())
        self._norm_sums += torch.stack([norms.sum(), norms.square().sum()])
        factors = norms.clamp(min=1e-30).rsqrt()
        for tile, total in zip(self._tiles, self._sums, strict=True):
            total.add(Terms.of(rows[:, tile], factors, may_be_coarse=True))

    def costs(self, world: ProcessGroup) -> OutputCosts | str:
        """The costs from all workers' batches, or why there are none. All workers must call it."""
        world.all_reduce(self._norm_sums)
        if not self._norm_sums.isfinite().all():
            return "its gradients are not finite"
        norms, squares = self._norm_sums.tolist()
        if not squares:
            return "no gradient reaches it"
        hessians, positions = [], norms**2 / squares
        for total in self._sums:
            world.all_reduce(total.packed)
            hessian = total.total().mul_(self._tiles[-1].stop / norms)  # the mean diagonal is now 1
            hessian.diagonal().mul_(1 + _DAMPING + _DAMPING_PER_CHANNEL_AND_POSITION * len(hessian) / positions)
            hessian.diagonal().add_(_FLOOR)
            hessians.append(store_hessian(self._scratch, hessian))
        return OutputCosts(hessians, self._squared_norms)
