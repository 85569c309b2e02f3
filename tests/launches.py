"""Counts the launches and host syncs that the solver would make on a GPU, by running it on tensors with no values.

`python tests/launches.py` prints them for the layers of Llama-3-8B. Each torch operation that is no view counts as one.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ptq_cli import Recipe
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.cuda import CudaBackend
from ptq_cli.recipe.merge import resolve
from ptq_cli.recipe.settings import settings_for
from ptq_cli.rounding.feedback import FactoredHessian, round_with_feedback
from ptq_cli.rounding.refine import descend
from ptq_cli.rounding.slabs import Problem, output_tiles, solve_together
from ptq_cli.scales.choose import grid_of

FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


class Counting(TorchDispatchMode):
    launches = sweeps = syncs = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        if name.startswith(("_local_scalar_dense", "equal")) and args[0].is_meta:
            self.syncs += 1
            return 0.01 if args[0].is_floating_point() and name != "equal.default" else False
        self.launches += not (operation.is_view or name.startswith(FREE))
        return operation(*args, **kwargs or {})


class CountingBackend(CudaBackend):
    """The real launch code, with no driver under it."""

    device = "meta"

    def __init__(self, counting):
        self._counting = counting

    def _launch(self, kernel, *_):
        self._counting.launches += 1
        self._counting.sweeps += kernel == "sweep"


def empty(*shape):
    return torch.empty(shape, device="meta")


def shapes_only(columns, rows, experts):
    """A target, its scales in groups of 128, and its factored Hessian."""
    one = FactoredHessian(empty(columns, columns), empty(columns).long(), empty(columns, columns), empty(columns))
    return empty(columns, rows), Scales(empty(rows, columns // 128)), FactoredHessian.stacked([one] * experts)


def counts_of(columns, rows):
    settings = settings_for(resolve(Recipe(method="realign", scheme="w4a16", group_size=128)))
    target, scales, factored = shapes_only(columns, rows, 1)
    rounded, _ = round_with_feedback(target, scales, settings.scheme, factored, CountingBackend(Counting()))
    tiles = [empty(*[tile.stop - tile.start] * 2) for tile in output_tiles(rows)]
    steps = {
        "one sweep": lambda backend: round_with_feedback(target, scales, settings.scheme, factored, backend),
        "one descent": lambda backend: descend(target, rounded, factored.hessian, backend),
        "with a refit": lambda backend: descend(
            target, rounded, factored.hessian, backend, grid_of(settings, "BF16", None)
        ),
        "all rounding": lambda backend: solve_together(
            [Problem(target, settings, "BF16", factored, None, None, backend, tiles)], SINGLE_PROCESS
        ),
    }
    for name, step in steps.items():
        with Counting() as counting:
            step(CountingBackend(counting))
        yield f"{name}: {counting.launches} launches ({counting.sweeps} of the sweep), {counting.syncs} syncs"


if __name__ == "__main__":
    for rows, columns in ((1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)):
        print(f"{rows} x {columns}", *counts_of(columns, rows), sep="\n  ")
