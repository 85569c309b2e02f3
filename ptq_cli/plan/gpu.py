"""The GPU memory that a job needs, and how much work to keep there so that it fits in what is free.

Only the number of units at once and the activations' budget follow from free memory, and neither changes a result.
The factors are from peaks on the stand-in device, which `tests/stand_in_gpu/peaks.py` prints beside the estimates.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

from ptq_cli.base.devices import GPU_WORKSPACE, SHARE_AHEAD, free_gpu_memory, gpu_memory
from ptq_cli.base.sizes import format_size
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.formats.quantized import GPU_SLICE
from ptq_cli.models.graph import is_expert
from ptq_cli.plan.plan import Layer, Plan, Unit
from ptq_cli.plan.resources import (
    Workload,
    block_of,
    distillation_bytes,
    end_loss_disk_bytes,
    hidden_width,
    judging_bytes,
)
from ptq_cli.rounding.methods import MOST_COUPLED_ROWS

_FLOAT32 = 4
# Torch's allocator rounds sizes up, and leaves gaps.
_SLACK = 1.1
# The output Hessians take a third as much again as the activations' budget.
_BUDGET_TAKES = 4 / 3
# For each weight of a slice, each scale in it, and each scale of the layer.
_PER_SLICED_WEIGHT, _PER_SEARCHED_SCALE, _PER_SCALE = 48, 700, 24
# Float32 copies of a Hessian, of a layer, of experts that are rounded in one call and of an input.
_HESSIAN_COPIES, _LAYER_COPIES, _BATCHED_COPIES, _INPUT_COPIES = 3, 6, 8, 4
# Hidden states for each token: of those that wait before experts whatever the budget, and of those within it.
_STATES_BEFORE_EXPERTS, _STATES_IN_BUDGET = 7.5, 12
_PROBE_BYTES = 400_000_000


@dataclass(frozen=True)
class GpuMemory:
    load: Workload
    """With no more units at once, and no more activations, than there is room for."""
    peak_bytes: int
    lack: str | None
    """Why not even the least fits."""

    @classmethod
    def of(cls, plan: Plan, load: Workload, batch_tokens: int = 0, writing_bytes: int = 0) -> "GpuMemory":
        """`batch_tokens` are those of the largest batch, and `writing_bytes` what writing text takes on the GPU."""
        if load.device == "cpu":
            return cls(load, 0, None)
        units = sorted(map(_unit_bytes, plan.units), reverse=True)[: load.units_at_once]
        unit, model = units[0], _calibration_bytes(plan, load, batch_tokens)
        if plan.recipe.has_data or (plan.recipe.gates and plan.recipe.gates.needs_data):
            model = max(model, judging_bytes(plan) + 2 * int(SHARE_AHEAD * gpu_memory(load.device)))
        whole = max(writing_bytes, distillation_bytes(plan, load.itemsize))
        room = (free_gpu_memory(load.device) - GPU_WORKSPACE) / _SLACK
        at_once = max(sum(total <= room for total in accumulate(units)), 1)
        budget = min(load.activation_bytes, max(int((room - model) / _BUDGET_TAKES), 0))
        activations = min(_BUDGET_TAKES * budget, _activation_bytes(plan, load))
        peak = _with_overhead(max(sum(units[:at_once]), model + activations, whole))
        lack = _lack("this job", max(unit, model, whole), load.device)
        if lack and max(unit, model) <= room:
            less = "--self-written 0 with a text file" if whole == writing_bytes else "--method realign"
            lack += f" ({less} would hold one block at a time)"
        return cls(replace(load, units_at_once=at_once, activation_bytes=budget), peak, lack)


def _with_overhead(nbytes: float) -> int:
    return int(_SLACK * nbytes) + GPU_WORKSPACE


def _lack(what: str, nbytes: int, device: str) -> str | None:
    if (needed := _with_overhead(nbytes)) <= (free := free_gpu_memory(device)):
        return None
    return f"{what} needs about {format_size(needed)} on {device}, and {format_size(free)} is free"


@dataclass(frozen=True)
class _Model:
    """A streamed model's sizes, in values."""

    itemsize: int
    outside: int
    """The tensors in no block, such as the embeddings and the head."""
    block: int
    ahead: int
    """What is uploaded of the next block."""
    vocabulary: int
    widest: int
    widths: int
    """The inputs and outputs of a block's layers that one token passes."""

    @classmethod
    def of(cls, source: Checkpoint, itemsize: int, device: str) -> "_Model":
        sizes: Counter[str] = Counter()
        widths: Counter[str] = Counter()
        vocabulary = widest = 0
        for name, tensor in source.tensors.items():
            sizes[block := block_of(name)] += tensor.size
            if len(tensor.shape) > 1:
                vocabulary = vocabulary if block else max(vocabulary, tensor.shape[0])
                widest = max(widest, math.prod(tensor.shape[1:]))
                # A token passes at most about a quarter of the experts.
                widths[block] += sum(tensor.shape) * bool(block) // (4 if is_expert(name) else 1)
        outside, largest = sizes.pop("", 0), max(sizes.values(), default=0)
        ahead = min(largest, int(SHARE_AHEAD * gpu_memory(device)) // itemsize)
        return cls(itemsize, outside, largest, ahead, vocabulary, widest, max(widths.values(), default=0))

    @property
    def held_bytes(self) -> int:
        return self.itemsize * (self.outside + self.block + self.ahead)

    def backward_bytes(self, batch_tokens: int, has_tables: bool) -> int:
        """The model with a batch's logits and their gradient, or with one block's graph."""
        logits = batch_tokens * self.vocabulary * (3 * self.itemsize + 2 * _FLOAT32 * has_tables) + _PROBE_BYTES
        return self.held_bytes + max(logits, 3 * self.itemsize * batch_tokens * self.widths)


def _search_bytes(layer: Layer) -> int:
    """The candidates of one slice, and all the layer's scales."""
    size, scales = layer.tensor.size, math.prod(layer.scheme.block.count(layer.shape))
    sliced = min(size, GPU_SLICE)
    return _PER_SLICED_WEIGHT * sliced + _PER_SEARCHED_SCALE * scales * sliced // size + _PER_SCALE * scales


def _unit_bytes(unit: Unit) -> int:
    is_whole = unit[0].scheme.block.rows is None or unit[0].settings.strategy.sees_whole_tensor
    weights = sum(layer.tensor.nbytes + 2 * _FLOAT32 * layer.tensor.size * is_whole for layer in unit)
    return weights + max(map(_search_bytes, unit))


def _solver_bytes(layer: Layer) -> int:
    return _FLOAT32 * (_HESSIAN_COPIES * layer.shape[1] ** 2 + _LAYER_COPIES * layer.tensor.size) + _search_bytes(layer)


def _experts_bytes(layers: list[Layer], load: Workload, hidden: int) -> tuple[int, int]:
    """What solving a run of small experts takes, and the activations that wait for any, whatever the budget."""
    import torch

    from ptq_cli.rounding.slabs import batch_size

    own = [each for each in layers if each.cost_key == layers[0].cost_key]
    batch, size = batch_size(torch.device(load.device)), max(each.tensor.size for each in own)
    # An expert has three projections, of which two share an input.
    experts, inner = -(-len(own) // 3), size // hidden
    count = min(max(2 * batch // (3 * size), 1), experts)
    stages = count * (_HESSIAN_COPIES * max(hidden, inner) ** 2 + _LAYER_COPIES * size)
    solver = _FLOAT32 * (stages + _BATCHED_COPIES * min(2 * count * size, batch)) + _search_bytes(own[0])
    # A token passes a quarter of the experts, and at most eight. An expert that gets too few borrows others.
    tokens = count * max(load.tokens // max(experts // 8, min(experts, 4)), min(2 * hidden, load.tokens))
    shares = tokens * (load.itemsize * (2 * hidden + inner) + _FLOAT32 * hidden)
    return solver * (count > 1), shares + int(_STATES_BEFORE_EXPERTS * load.tokens * load.itemsize * hidden)


def _calibration_bytes(plan: Plan, load: Workload, batch_tokens: int) -> int:
    """The peak with all activations on disk that can go there."""
    if not plan.recipe.has_data:
        return 0
    model, originals = _Model.of(plan.source, load.itemsize, load.device), int(plan.needs_original)
    solved = [layer for layer in plan.block_layers if layer.uses_hessian]
    solver = max(map(_solver_bytes, solved), default=0)
    if experts := [layer for layer in solved if is_expert(layer.name)]:
        batched, waiting = _experts_bytes(experts, load, hidden_width(plan))
        solver = max(solver, batched) + waiting
    # The head stays behind. Quantized embeddings lie beside the original's.
    heads = sum(each.size for name, each in plan.source.tensors.items() if plan.graph.roles[name].kind == "head")
    forward = model.held_bytes + load.itemsize * (originals * model.ahead - heads)
    forward += load.itemsize * sum(each.tensor.size for each in plan.tables[:1])
    forward += max(solver, load.itemsize * originals * model.block)
    forward += _INPUT_COPIES * _FLOAT32 * batch_tokens * model.widest
    if not (plan.costed_layers or plan.is_draft):
        return forward
    first = block_of(plan.end_loss_layers[0].name) if plan.end_loss_layers else ""
    heights = {each.cost_key: each.shape[0] for each in plan.end_loss_layers if block_of(each.name) == first}
    sums = 2 * _FLOAT32 * sum(rows * min(rows, MOST_COUPLED_ROWS) for rows in heights.values())
    sums += 4 * _FLOAT32 * model.widest**2 * plan.is_draft
    return max(forward, model.backward_bytes(batch_tokens, bool(plan.tables)) + sums)


def _activation_bytes(plan: Plan, load: Workload) -> int:
    """All that a budget without limit would keep."""
    widest = max(layer.shape[1] for layer in plan.layers)
    forward = load.tokens * load.itemsize * (_STATES_IN_BUDGET * hidden_width(plan) + 3 * widest)
    return forward + end_loss_disk_bytes(plan, load.tokens, load.itemsize)
