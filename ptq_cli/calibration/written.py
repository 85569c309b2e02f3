"""Writing layers while calibration runs, and reading the model as it then stands."""

from dataclasses import replace

from torch import Tensor

from ptq_cli.base.arrays import Array, to_torch
from ptq_cli.base.dtypes import narrow
from ptq_cli.calibration.stage import Solution
from ptq_cli.calibration.unit import write_layer
from ptq_cli.checkpoint.rows import read_edited
from ptq_cli.checkpoint.shards import ShardWriter
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.formats.layout import from_matrix
from ptq_cli.formats.quantized import Scales
from ptq_cli.kernel.backend import Backend
from ptq_cli.models.streamed import Weights, weights_of
from ptq_cli.plan.plan import Plan
from ptq_cli.release.findings import Findings


def write_solutions(
    solutions: list[Solution], findings: Findings, writer: ShardWriter, backend: Backend, world: ProcessGroup
) -> None:
    own = world.partition(solutions, lambda solution: solution.layer.tensor.size)
    for solution in own:
        write_solution(solution, findings, writer, backend)
    findings.finished |= world.merge_dicts({each.layer.name: findings.finished[each.layer.name] for each in own})
    writer.checksums |= world.merge_dicts({name: writer.checksums[name] for each in own for name in each.layer.slots()})


def write_solution(solution: Solution, findings: Findings, writer: ShardWriter, backend: Backend) -> None:
    def placed(tensor: Tensor) -> Array:
        return backend.place(tensor.contiguous().numpy()) if tensor.is_cpu else tensor.contiguous()

    layer, rounded = solution.layer, solution.rounded
    parts = (rounded.scales.values, rounded.scales.zero_points, rounded.scales.outer)
    scales = Scales(*(None if part is None else placed(part) for part in parts))
    findings.rounding[layer.name] = solution.record
    findings.finished[layer.name] = write_layer(
        layer, placed(solution.weight), scales, solution.fallback, findings, writer, placed(rounded.levels.T)
    )


def weights_so_far(plan: Plan, findings: Findings, writer: ShardWriter | None) -> Weights:
    """The source under its transforms. With a writer, what has been or will be written takes its place."""
    layers = {layer.name: layer for layer in plan.layers}

    def read(name: str) -> Tensor:
        tensor = plan.source.tensors[name]
        if writer and name in findings.finished:
            quantized = layers[name].layout.restore(lambda suffix: writer.read(name + suffix))
            return to_torch(from_matrix(quantized.dequantize("F32"), tensor.shape, layers[name].output_axis))
        values = read_edited(tensor, findings.edits.get(name, []))
        return to_torch(narrow(values, tensor.dtype) if name in findings.edits and name in plan.kept else values)

    return replace(weights_of(plan.source), read=read)
