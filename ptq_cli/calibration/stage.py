"""Solving the layers that share an input, from the batches that wait before them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ptq_cli.base.arrays import to_torch
from ptq_cli.calibration.statistics.losses import LossEstimate
from ptq_cli.calibration.statistics.moments import Moments
from ptq_cli.calibration.teacher import Teacher
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.quantized import Scales, converted
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.matrices import as_weight, matrix_of, rows_of
from ptq_cli.plan.plan import Layer, Unit
from ptq_cli.release.manifest import RoundingRecord
from ptq_cli.release.records import with_codes
from ptq_cli.release.results import InputStats, QuantizedLayer
from ptq_cli.replay.walk import Stop
from ptq_cli.rounding.feedback import Rounded
from ptq_cli.rounding.fit import Fit, fit
from ptq_cli.rounding.slabs import Problem
from ptq_cli.rounding.solve import placed
from ptq_cli.scales.choose import split_scales

# Beside a residual, the sums are of whole outputs and not of their errors, so their noise would outweigh a fine grid's.
_MOST_BITS_FOR_COARSE_TARGETS = 4


@dataclass(frozen=True)
class Solution:
    """A rounded layer and the weight that it came from."""

    layer: Layer
    module: nn.Module
    weight: Tensor
    """The weight before rounding, as [outputs, inputs]."""
    rounded: Rounded
    inputs: InputStats
    record: RoundingRecord
    fallback: str | None

    def install(self) -> None:
        """Makes the module compute with the rounded weight."""
        self.module.get_parameter("weight").data = as_weight(self.rounded.restored().T, self.module)

    def encoded(self, backend: Backend, is_transformed: bool) -> QuantizedLayer:
        """Packs the codes. Raises CheckError if the scales leave nothing of the weight."""
        scales = converted(self.rounded.scales, partial(placed, backend=backend))
        layer = QuantizedLayer(self.layer, scales, (), self.inputs, is_transformed, self.fallback, self.record)
        return with_codes(layer, placed(self.weight, backend), placed(self.rounded.levels.T, backend))


class Stage:
    """Layers that share an input and their rounding keys, with the Hessian and cross term of that input."""

    def __init__(
        self,
        layers: list[Layer],
        modules: Mapping[str, nn.Module],
        has_residual: bool,
        teacher: Teacher,
        world: ProcessGroup,
    ) -> None:
        self._teacher, self._world = teacher, world
        self.layers, self._modules, self._has_residual = layers, modules, has_residual
        self._keys = layers[0].settings.rounding
        self._weight = torch.cat([matrix_of(modules[layer.name]) for layer in layers])
        dtype = modules[layers[0].name].get_parameter("weight").dtype
        is_coarse = not has_residual or layers[0].scheme.element.bits <= _MOST_BITS_FOR_COARSE_TARGETS
        self._main, self._held_back = (Moments(self._weight, dtype, may_be_coarse=is_coarse) for _ in range(2))
        self._estimate = LossEstimate()

    def add(self, batch: Batch, stop: Stop, inputs: Tensor, original: Tensor | None, held_back_share: float) -> None:
        """Adds a batch: `inputs` after any activation quantization, and their `original` from `record_original`.

        The last `held_back_share` of the positions is held back, for choosing the damping.
        """
        if not self.layers[0].uses_hessian:
            return
        rows, residual, paired_shape = rows_of(inputs, stop.module), None, inputs.shape
        if self._has_residual:
            if stop.residual is not None and stop.residual.shape[:-1] == inputs.shape[:-1]:
                residual, paired_shape = rows_of(stop.residual, stop.module), stop.residual.shape
            else:
                residual, original = rows.new_zeros(len(rows), len(self._weight)), None
        is_paired = original is not None and original.shape == paired_shape
        originals = rows_of(original.to(rows.device), stop.module) if original is not None and is_paired else None
        costs = self._teacher.squared_norms(self.layers, batch)
        by_layer = {layer.name: self._teacher.squared_norms([layer], batch) for layer in self.layers}
        if len(known := {n: x for n, x in by_layer.items() if x is not None and len(x) == len(rows)}) == len(by_layer):
            self._estimate.add(rows, known)
        for moments, part in self._parts(len(rows), held_back_share):
            own_originals = None if originals is None else originals[part]
            own_costs = costs[part] if costs is not None and len(costs) == len(rows) else None
            if residual is None:
                moments.add(rows[part], own_originals, own_costs)
            else:
                moments.add_with_residual(rows[part], residual[part], own_originals, own_costs)

    def add_routed(
        self, inputs: Tensor, factors: Tensor, originals: Tensor | None, wanted: Tensor | None, held_back_share: float
    ) -> None:
        """Adds an expert's tokens, as `Moments.add_weighed` takes them."""
        aims = (originals, wanted) if self._keys.method.corrects else (None, None)
        for moments, part in self._parts(len(inputs), held_back_share) if self.layers[0].uses_hessian else ():
            own = (None if each is None else each[part].float() for each in aims)
            moments.add_weighed(inputs[part].float(), factors[part], *own)

    def _parts(self, count: int, held_back_share: float) -> list[tuple[Moments, slice]]:
        cut = count - int(held_back_share * count)
        parts = (self._main, slice(0, cut)), (self._held_back, slice(cut, count))
        return [(moments, part) for moments, part in parts if part.stop > part.start]

    def pose(
        self,
        units: list[Unit],
        fixed: Mapping[str, Scales],
        stats: Mapping[str, InputStats],
        source: EditedCheckpoint,
        backend: Backend,
    ) -> list[Problem]:
        """Fits the layers, and gives what is left to round for each of the `units` into which they divide.

        A layer with `fixed` scales is a unit of its own.
        """
        self._units, self._stats, self._fitted = units, stats, self._fit()
        columns, correction = stats[self.layers[0].name].importance, self._fitted.correction
        importance = None if columns is None else to_torch(columns).to(self._weight.device)
        target = self._weight if correction is None else correction.add_(self._weight.T).T
        self._targets = {name: part.T for name, part in self._by_layer(target).items()}
        self._couplings = {layer.name: self._teacher.output_hessians(layer, source) for layer in self.layers}

        def problem(unit: Unit) -> Problem:
            first, parts = unit[0], [self._targets[layer.name] for layer in unit]
            stacked = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            scales, tiles = fixed.get(first.name), [self._couplings[layer.name] for layer in unit]
            outputs = [tile for own in tiles for tile in own] if all(tiles) else None
            factored = self._fitted.factored
            return Problem(stacked, first.settings, first.scale_dtype, factored, scales, importance, backend, outputs)

        return list(map(problem, units))

    def solutions(self, solved: Iterator[tuple[Rounded, str | None]]) -> Iterator[Solution]:
        """The layers, given what `solve_together` made of the posed problems. Takes as many results as it posed."""
        fitted, weights = self._fitted, self._by_layer(self._weight)
        record = RoundingRecord(
            kind=self._keys.kind if fitted.factored else "nearest",
            damping=fitted.damping,
            correction_damping=fitted.correction_damping,
            correction_step=fitted.step,
            residual=self._has_residual and fitted.correction is not None,
        )
        is_shrunk = self._by_layer(torch.zeros(len(self._weight)) if fitted.is_shrunk is None else fitted.is_shrunk)
        for unit, (rounded, fallback) in zip(self._units, solved, strict=False):
            heights = [layer.shape[0] for layer in unit]
            parts = rounded.levels.split(heights, dim=1), split_scales(rounded.scales, heights, rounded.scheme)
            for layer, levels, scales in zip(unit, *parts, strict=True):
                name, own = layer.name, Rounded(rounded.scheme, levels.contiguous(), scales)
                end_loss = self._teacher.name if layer.cost_key in self._teacher.costs and fitted.factored else None
                figures: dict[str, object] = {"shrunk_rows": int(is_shrunk[name].sum()), "end_loss": end_loss}
                if couplings := self._couplings[name]:
                    figures["loss"] = self._estimate.loss(
                        name, own.restored().sub_(self._targets[name]), couplings, self._world
                    )
                own_record = record.model_copy(update=figures)
                failure = self._teacher.failures.get(layer.cost_key)
                taken = "; ".join(filter(None, (fallback, fitted.fallback, failure))) or None
                module, inputs = self._modules[name], self._stats[name]
                yield Solution(layer, module, weights[name], own, inputs, own_record, taken)

    def _by_layer(self, rows: Tensor) -> dict[str, Tensor]:
        parts = rows.split([layer.shape[0] for layer in self.layers])
        return {layer.name: part for layer, part in zip(self.layers, parts, strict=True)}

    def _fit(self) -> Fit:
        parts = [found for moments in (self._main, self._held_back) if (found := moments.statistics(self._world))]
        del self._main, self._held_back
        if not parts:
            return Fit()
        held_back = parts[1] if len(parts) > 1 else None
        return fit(self._weight, parts[0], held_back, self._keys, self._world, self.layers[0].scheme)
