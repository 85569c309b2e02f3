"""The disk and memory that a plan needs, whether this machine has them, and how to stay under a limit."""

import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.base.devices import free_memory
from ptq_cli.base.errors import InputError
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.header import StoredTensor
from ptq_cli.formats.rows import SLICE
from ptq_cli.models.graph import TOKEN_TABLES, expert_place, is_expert
from ptq_cli.plan.plan import Layer, Plan, Unit
from ptq_cli.rounding.methods import MOST_COUPLED_ROWS

# Bytes, from the peaks of real runs, which benchmarks/large.py prints beside the estimates.
_PROGRAM, _TORCH, _TRANSFORMERS = 70_000_000, 250_000_000, 250_000_000
LIBRARY_BYTES = _PROGRAM + _TORCH + _TRANSFORMERS
_PER_TENSOR = 12_000
_FLOAT32 = 4
_PER_SLICED_WEIGHT, _PER_WHOLE_WEIGHT, _PER_SCALE = 6, 20, 24
_HESSIAN_COPIES, _LAYER_COPIES = 3, 10
_BATCH_TOKENS, _BATCH_COPIES, _LOGIT_COPIES = 1024, 6, 4
_GRAPH_COPIES, _PER_FACTOR = 2, 40
_JUDGED_POSITIONS = 256
_PER_STORED_STATE = 1.125
# Integer products hold a weight once for each direction.
_PER_PACKED_WEIGHT = 2
_TABLES = ("embedding", "head", *TOKEN_TABLES)
# Only a run that is this far short is refused, since an estimate may be too high.
_SURELY_SHORT = 0.6
# Of free memory, what the page cache can be counted on to keep.
_CACHED_SHARE = 0.75


@dataclass(frozen=True)
class Workload:
    """What one process does. `tokens` are its share of the calibration data, in floats of `itemsize` bytes."""

    device: str
    units_at_once: int
    activation_bytes: int
    is_distributed: bool = False
    tokens: int = 0
    itemsize: int = _FLOAT32
    writing_bytes: int = 0
    """The host's memory while the model writes text."""


@dataclass(frozen=True)
class Resources:
    disk_bytes: int
    temporary_disk_bytes: int
    """What one process puts in TMPDIR: its backward pass, and the activations that memory does not hold."""
    distillation_bytes: int
    """The memory that distillation takes on each worker's device, or 0."""
    memory_bytes: int
    """An estimate of one process's peak."""
    least_memory_bytes: int
    """The same with one unit at a time, and all activations on disk."""
    units_at_once: int
    activation_bytes: int
    gpu_memory_bytes: int = 0
    """An estimate of one process's peak on its GPU, or 0."""

    @classmethod
    def of(cls, plan: Plan, other_files: int, load: Workload, limit: int | None) -> "Resources":
        disk = other_files + sum(slot.nbytes for group in plan.slots(plan.graph.tied) for slot in group.values())
        disk *= 2 if plan.target.writes_file else 1  # a GGUF file is written from a folder
        has_model = plan.recipe.has_data or plan.graph.basis in ("meta device", "model factory")
        base = _PROGRAM + _PER_TENSOR * len(plan.source.tensors) + _TRANSFORMERS * has_model
        base += _TORCH * (has_model or load.is_distributed or load.device != "cpu")
        unit = max(_unit_bytes(plan, each, load.device) for each in plan.units)
        model, activations = _calibration_bytes(plan, load) if plan.recipe.has_data and load.device == "cpu" else (0, 0)
        distilling = distillation_bytes(plan, load.itemsize)
        model = max(model, distilling, judging_bytes(plan) * plan.recipe.has_data) * (load.device == "cpu")
        least = base + max(unit, model)
        if limit is not None and limit < least:
            advice = "a method without error feedback" if plan.is_sequential else "a scale per channel or group"
            advice = "--method realign" if distilling else advice
            raise InputError(
                f"--max-memory is {format_size(limit)}, and this needs about {format_size(least)}. Raise it"
                + (f", or use {advice}." if least > 2 * base or distilling else ".")
            )
        room = 1 << 62 if limit is None else limit - base
        units, budget = min(load.units_at_once, room // unit), load.activation_bytes
        budget = min(budget, room - model) if load.device == "cpu" else budget
        peak = max(units * unit, model + min(budget, activations), load.writing_bytes)
        temporary = end_loss_disk_bytes(plan, load.tokens, load.itemsize)
        temporary = max(temporary, activations - budget)
        return cls(disk, temporary, distilling, base + peak, least, units, budget)

    def shortfall(self, work: Path, processes: int) -> str | None:
        """A sentence on what is lacking. What an unfinished run has already put in `work` counts as free."""
        nearest = next(path for path in (work, *work.parents) if path.exists())
        used = sum(_allocated(path) for path in work.rglob("*")) if nearest == work else 0
        disk = shutil.disk_usage(nearest)
        if disk.total and disk.free + used < self.disk_bytes:  # some mounts report no size at all
            return (
                f"The result needs {format_size(self.disk_bytes)} of disk, and {nearest} has "
                f"{format_size(disk.free + used)} free. Free some space, or choose another folder."
            )
        scratch = Path(tempfile.gettempdir() if self.temporary_disk_bytes else nearest)
        room, needed = shutil.disk_usage(scratch), self.temporary_disk_bytes * processes
        needed += max(self.disk_bytes - used, 0) * (scratch.stat().st_dev == nearest.stat().st_dev)
        if room.total and room.free < needed:
            return (
                f"Calibration needs {format_size(needed)} of disk in {scratch}, which has {format_size(room.free)} "
                "free. Set TMPDIR to a larger disk, or ask for less with --samples or --effort fast."
            )
        if (free := free_memory()) < _SURELY_SHORT * (least := self.least_memory_bytes * processes):
            return (
                f"This needs about {format_size(least)} of memory, and {format_size(free)} is free. "
                "Use a larger machine, fewer workers, or "
                + ("--method realign." if self.distillation_bytes else "leave out --calib.")
            )
        return None

    def overflows_cache(self, plan: Plan) -> bool:
        """Whether pages of the source would be lost between hashing it and quantizing it."""
        return plan.source.nbytes + self.disk_bytes > _CACHED_SHARE * free_memory()


def end_loss_disk_bytes(plan: Plan, tokens: int, itemsize: int) -> int:
    """The temporary disk of one process's backward pass: every block's inputs, and the output Hessians."""
    if not (layers := plan.end_loss_layers):
        return 0
    hessians = sum(2 * rows * min(rows, MOST_COUPLED_ROWS) + _FLOAT32 * tokens for rows in _costed_heights(layers))
    per_channel = _block_count(plan) * _PER_STORED_STATE + 2 * itemsize
    return int(tokens * hidden_width(plan) * per_channel) + hessians


def originals_disk_bytes(plan: Plan, tokens: int, itemsize: int) -> int:
    """Of what a block's layers aim at, for every block: two inputs, and two sums with the residual in float32."""
    return 2 * _block_count(plan) * tokens * hidden_width(plan) * (itemsize + _FLOAT32)


def _block_count(plan: Plan) -> int:
    return len({block_of(layer.name) for layer in plan.layers})


def _costed_heights(layers: list[Layer]) -> Iterable[int]:
    heights: dict[str, int] = {}
    for layer in layers:
        heights[layer.cost_key] = max(heights.get(layer.cost_key, 0), layer.shape[0])
    return heights.values()


def distillation_bytes(plan: Plan, itemsize: int) -> int:
    """The memory of distillation on each device: three copies of the model, its factors and one batch's graph."""
    if not plan.recipe.distillation:
        return 0
    weights = sum(tensor.size for tensor in plan.source.tensors.values()) * 2
    weights += sum(layer.tensor.size for layer in plan.layers)
    factors = sum(math.prod(layer.scheme.block.count(layer.shape)) for layer in plan.layers)
    # A token passes only a few of the experts.
    widths = sum(
        sum(layer.shape) for layer in plan.layers if not (place := expert_place(layer.name)) or place.number < 8
    )
    graph = _BATCH_TOKENS * (_GRAPH_COPIES * widths + _LOGIT_COPIES * _vocabulary(plan))
    return itemsize * (weights + graph) + _PER_FACTOR * factors


def judging_bytes(plan: Plan) -> int:
    """The memory of running the result beside its source: a block of each, one head, and a piece of the logits."""
    blocks: Counter[str] = Counter()
    for name, tensor in plan.source.tensors.items():
        blocks[block_of(name)] += tensor.size * (plan.graph.roles[name].kind not in _TABLES)
    weights = blocks.pop("", 0) + max(blocks.values(), default=0)
    is_changed = bool(plan.tables or plan.recipe.transforms or plan.recipe.keep_dtype)
    head = max((each.nbytes + is_changed * (_FLOAT32 + 2) * each.size for each in _tables(plan)), default=0)
    return _FLOAT32 * (2 * weights + 3 * _JUDGED_POSITIONS * _vocabulary(plan)) + head


def _tables(plan: Plan) -> list[StoredTensor]:
    return [tensor for name, tensor in plan.source.tensors.items() if plan.graph.roles[name].kind in _TABLES]


def _vocabulary(plan: Plan) -> int:
    return max((tensor.shape[0] for tensor in _tables(plan) if tensor.shape), default=0)


def block_of(name: str) -> str:
    return match[0] if (match := re.match(r"(.*?\.)?\d+\.", name)) else ""


def hidden_width(plan: Plan) -> int:
    return Counter(layer.shape[1] for layer in plan.layers).most_common(1)[0][0]


def _unit_bytes(plan: Plan, unit: Unit, device: str) -> int:
    def cost(layer: Layer) -> int:
        size, (down, across) = layer.tensor.size, layer.scheme.block.count(layer.shape)
        is_whole = layer.scheme.block.rows is None or layer.settings.strategy.sees_whole_tensor
        is_sliced = device == "cpu" and layer.output_axis == 0 and layer.tensor.is_row_major
        if is_whole or plan.recipe.transforms:
            return _PER_WHOLE_WEIGHT * size
        return _PER_SLICED_WEIGHT * (min(size, SLICE) if is_sliced else size) + _PER_SCALE * down * across

    return sum(map(cost, unit))


def _calibration_bytes(plan: Plan, load: Workload) -> tuple[int, int]:
    """The bytes that the model and the solver hold, and those that all activations would take."""
    blocks: Counter[str] = Counter()
    tables = [0]
    for name, tensor in plan.source.tensors.items():
        if (kind := plan.graph.roles[name].kind) in ("embedding", *TOKEN_TABLES):
            tables.append(tensor.nbytes + tensor.size * load.itemsize * (tensor.nbytes != tensor.size * load.itemsize))
        elif kind not in ("head", "unused"):
            blocks[block_of(name)] += tensor.size
    outside, block = blocks.pop("", 0) * load.itemsize, max(blocks.values(), default=0) * load.itemsize
    solved = [layer for layer in plan.block_layers if layer.uses_hessian]
    streams = 1 + any(each.settings.rounding.method.corrects for each in solved)
    solver = _FLOAT32 * max(
        (_HESSIAN_COPIES * each.shape[1] ** 2 + _LAYER_COPIES * each.tensor.size for each in solved), default=0
    )
    held = max(streams * block, block + solver)
    hidden, widest = hidden_width(plan), max(layer.shape[1] for layer in plan.layers)
    inside = (3 * hidden + widest) * plan.is_sequential
    activations = load.tokens * load.itemsize * (2 * streams * hidden + inside + 4 * hidden * (streams - 1))
    # Batches that wait before experts stay in memory whatever the budget.
    if any(is_expert(layer.name) for layer in solved):
        held += load.tokens * load.itemsize * (inside + 3 * hidden * (streams - 1))
    held += _BATCH_TOKENS * _BATCH_COPIES * _FLOAT32 * widest
    logits = _BATCH_TOKENS * _FLOAT32 * _vocabulary(plan)
    backward = sum(tensor.size for tensor in _tables(plan)) * load.itemsize + block
    backward += backward // load.itemsize * _PER_PACKED_WEIGHT
    if plan.costed_layers or plan.is_draft:
        coupled = plan.end_loss_layers
        first = _costed_heights([each for each in coupled if block_of(each.name) == block_of(coupled[0].name)])
        sums = _FLOAT32 * sum(rows * min(rows, MOST_COUPLED_ROWS) for rows in first)
        pivots = _FLOAT32 * (_HESSIAN_COPIES * widest**2 + 3 * hidden**2) * plan.is_draft
        held = max(held, backward + sums + max(_LOGIT_COPIES * logits * load.itemsize // _FLOAT32, pivots))
    return outside + max(held, *tables), activations


def _allocated(path: Path) -> int:
    status = path.stat()
    return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
