"""Quantizing one layer's experts, several at a time, while the batches wait before them."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

import torch

from ptq_cli.calibration.experts import Mixture, Routed, Share, observe_expert
from ptq_cli.calibration.original import OUTPUT, Originals
from ptq_cli.calibration.stage import Solution
from ptq_cli.calibration.stage_solver import Observed, StageSolver, trim_after
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.data.samples import Batch
from ptq_cli.models.experts import SeparateExperts
from ptq_cli.replay.walk import Walk
from ptq_cli.rounding.feedback import panels
from ptq_cli.rounding.slabs import batch_size


@dataclass(frozen=True)
class MixtureSolver:
    stages: StageSolver
    experts: SeparateExperts
    path: str
    names: dict[int, list[str]] = field(default_factory=dict)
    """Of each expert's layers, by its number."""

    @property
    def first_due(self) -> str | None:
        return next((name for names in self.names.values() for name in names if name in self.stages.due), None)

    def solve(
        self,
        walks: list[Walk],
        originals: Originals,
        residuals: Container[str],
        held_back_share: Callable[[Batch], float],
        source: EditedCheckpoint,
    ) -> Iterator[list[Solution]]:
        """Yields the first projections of a run of experts, then their last ones, and so on."""
        stages, numbers, has_residual = self.stages, sorted(self.names), self.path + OUTPUT in residuals
        mixture = Mixture(self.experts, list(self._routed(walks, originals, has_residual)), stages.world)
        size = max(sum(stages.layers[each].tensor.size for each in names) for names in self.names.values())
        for run in panels(len(numbers), max(2 * batch_size(torch.device(stages.backend.device)) // size, 1)):
            shares = {number: list(mixture.shares(number)) for number in numbers[run]}
            for is_last in (False, True):
                observed = (
                    each
                    for number, own in shares.items()
                    for each in self._observe(number, own, is_last, is_last and has_residual, held_back_share)
                )
                yield stages.solve(observed, source)
            trim_after(size)

    def _routed(self, walks: list[Walk], originals: Originals, has_residual: bool) -> Iterator[Routed]:
        for walk in walks:
            if (stop := walk.stop()) and stop.module is self.experts:
                (inputs, chosen, weights), number = stop.args, walk.batch.number
                costs = self.stages.teacher.squared_norms([self.stages.layers[stop.layer]], walk.batch)
                wanted = originals.take(number, self.path + OUTPUT)
                if wanted is not None and stop.residual is not None and stop.residual.numel() == wanted.numel():
                    wanted = wanted.to(inputs.device) - stop.residual.reshape(wanted.shape)
                elif has_residual:
                    wanted = None
                yield Routed(walk.batch, inputs, chosen, weights, costs, originals.take(number, self.path), wanted)

    def _observe(
        self,
        number: int,
        shares: list[Share],
        is_last: bool,
        has_residual: bool,
        held_back_share: Callable[[Batch], float],
    ) -> Iterator[Observed]:
        """Yields the stages of an expert's last projection, or else of its others, unless their inputs are all zero."""
        stages, last = self.stages, self.experts.projection(number, -1)
        names = [each for each in self.names[number] if (stages.modules[each] is last) == is_last]
        shares = [each.activated(self.experts, number) for each in shares] if is_last else shares
        while names := [each for each in names if each in stages.due]:
            stage = stages.stage(stages.sharing(names[0], names), has_residual)
            stages.due -= {layer.name for layer in stage.layers}
            if stats := observe_expert(stage, shares, held_back_share, stages.world):
                yield stage, stats
            else:
                stages.starved |= dict.fromkeys(layer.name for layer in stage.layers)
