"""Rounding observed stages into the model, and keeping track of which layers are done."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.calibration.stage import Solution, Stage
from ptq_cli.calibration.statistics.inputs import is_starved, starved_stats
from ptq_cli.calibration.statistics.recorder import ObserverSet
from ptq_cli.calibration.teacher import Teacher
from ptq_cli.checkpoint.checkpoint import natural_order
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales, converted
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.spill import return_freed_memory
from ptq_cli.plan.plan import Layer, Plan, Unit
from ptq_cli.release.results import InputStats
from ptq_cli.rounding.slabs import Problem, solve_together
from ptq_cli.scales.choose import choose_together

# After a smaller layer, faulting the pages in again costs more than they are worth.
_WORTH_TRIMMING = 1 << 20

Observed = tuple[Stage, dict[str, InputStats]]
"""A stage that has seen all its batches, and the statistics of its layers' input."""


class StageSolver:
    """All workers must make the same calls. `modules` are the layers', by name."""

    def __init__(
        self, plan: Plan, modules: Mapping[str, nn.Module], teacher: Teacher, backend: Backend, world: ProcessGroup
    ) -> None:
        self.layers, self.modules, self.teacher = plan.by_name, modules, teacher
        self.backend, self.world = backend, world
        self._units = {layer.name: unit for unit in plan.units for layer in unit}
        self._shared_scales: dict[str, Scales] = {}
        self.solved: dict[str, InputStats] = {}
        self.due: set[str] = set()
        """The present block's layers that are still to be observed."""
        self.starved: dict[str, ObserverSet | None] = {}
        """Those that saw too little, with what they did see."""

    def sharing(self, name: str, siblings: Iterable[str]) -> list[Layer]:
        """Of the due `siblings`, which are given the same input as `name`, those that can share its Hessian."""

        def needs(layer: Layer) -> object:
            module, settings = self.modules[layer.name], layer.settings
            reading = layer.shape[1] if "linear" in layer.role.kind else module
            solving = settings.rounding, layer.scheme.run_length
            return solving, layer.scheme.activations, settings.activations, layer.scale_dtype, reading

        layers = [self.layers[other] for other in siblings if other in self.due]
        return [layer for layer in layers if needs(layer) == needs(self.layers[name])]

    def stage(self, layers: list[Layer], has_residual: bool) -> Stage:
        return Stage(layers, self.modules, has_residual, self.teacher, self.world)

    def solve(self, observed: Iterable[Observed], source: EditedCheckpoint) -> list[Solution]:
        """Rounds the stages together. Each is fitted as it comes, so that only one holds its sums."""
        posed = [(stage, self._pose(stage, stats, source)) for stage, stats in observed]
        solved = iter(solve_together([each for _, problems in posed for each in problems], self.world))
        solutions = [each for stage, _ in posed for each in stage.solutions(solved)]
        for solution in solutions:
            solution.install()
            self.mark_solved(solution.layer.name, solution.inputs)
        return solutions

    def solve_starved(self, source: EditedCheckpoint) -> Iterator[list[Solution]]:
        """Yields each expert's layer that saw too little, or that no batch has reached."""
        starved, self.starved = self.starved | dict.fromkeys(name for name in self.due if is_starved(name, None)), {}
        for name in sorted(starved, key=natural_order):
            stats = {name: starved_stats(self.layers[name], starved[name], self.solved)}
            yield self.solve([(self.stage([self.layers[name]], False), stats)], source)

    def mark_solved(self, name: str, stats: InputStats) -> None:
        self.solved[name] = replace(stats, importance=None)
        self.due.discard(name)

    def _pose(self, stage: Stage, stats: dict[str, InputStats], source: EditedCheckpoint) -> list[Problem]:
        units, fixed = {}, {}
        for layer in stage.layers:
            unit = self._units[layer.name]
            if not all(each.name in stats for each in unit):
                fixed[layer.name], unit = self._scales_from_weights(unit, source)[layer.name], (layer,)
            units[unit[0].name] = unit
        return stage.pose(list(units.values()), fixed, stats, source, self.backend)

    def _scales_from_weights(self, unit: Unit, source: EditedCheckpoint) -> dict[str, Scales]:
        """Scales by layer, for a unit that spans stages. They are chosen once, before any of its layers is solved."""
        if unit[0].name not in self._shared_scales:
            weights = [source.matrix(layer.name, layer.output_axis, self.backend) for layer in unit]
            found, _ = choose_together(weights, unit[0].settings, unit[0].scale_dtype, self.backend)
            for layer, scales in zip(unit, found, strict=True):
                self._shared_scales[layer.name] = converted(scales, to_torch)
        return self._shared_scales


def trim_after(weights: int) -> None:
    """Returns to the system the memory that solving so many weights has freed."""
    if weights > _WORTH_TRIMMING:
        return_freed_memory()
