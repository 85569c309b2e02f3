"""Measuring sensitivity: the diagonal of the Fisher information, as a product of a row's and a column's factor.

Gradients come from the model's own backward pass. Each block is loaded when a pass reaches it, in either direction, and
is computed again on the way back, so memory holds one block and one batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ptq_cli.base.arrays import to_numpy
from ptq_cli.base.progress import Progress
from ptq_cli.base.user_code import blaming
from ptq_cli.budget.sensitivity import Sensitivity
from ptq_cli.data.samples import Batch
from ptq_cli.evaluation.metrics import main_output
from ptq_cli.models.graph import expert_place
from ptq_cli.models.spill import return_freed_memory, tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.observers.recorder import InputRecorder
from ptq_cli.observers.statistics import Hessian
from ptq_cli.plan.plan import Layer
from ptq_cli.replay.replay import Replay
from ptq_cli.replay.taps import channel_axis
from ptq_cli.rounding.feedback import FactoredHessian

_DAMPING = 0.1
_EXPERTS_WITH_A_HESSIAN = 4
_UNREACHED = Sensitivity(*[np.zeros(0, np.float32)] * 3)


def measure(
    stream: StreamedModel, layers: list[Layer], batches: Sequence[Batch], activation_bytes: int, progress: Progress
) -> dict[str, Sensitivity]:
    """`stream` is prepared, with its head."""
    modules = {layer.name: module for layer in layers if (module := stream.module(layer.role.module))}
    left = _left_by_feedback(stream, modules, batches, activation_bytes, progress)
    sums = {name: _Sums() for name in modules}
    anchor, generator = torch.zeros((), device=stream.device, requires_grad=True), torch.Generator().manual_seed(0)
    predictions = 0
    progress.start("Measuring sensitivity", len(batches))
    with contextlib.ExitStack() as stack, torch.enable_grad():
        stack.enter_context(_loading_on_demand(stream))
        for name, module in modules.items():
            tap = functools.partial(_tap, sums[name], anchor)
            stack.enter_context(module.register_forward_hook(tap, with_kwargs=True))
        for batch in batches:
            with blaming("The model's backward pass"):
                predictions += _backward(batch.run(stream.entry, stream.device, stream.dtype), anchor, generator)
            return_freed_memory()
            progress.advance(1)
    return {
        layer.name: sums.get(layer.name, _Sums()).concluded(layer, predictions, left.get(layer.name))
        for layer in layers
    }


class _Sums:
    def __init__(self) -> None:
        self.rows, self.columns = (torch.zeros((), dtype=torch.float64) for _ in range(2))

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        """Both have their channels last."""
        squares, pulls = (each.reshape(-1, each.shape[-1]).float().square() for each in (inputs, gradients))
        if len(squares) != len(pulls):  # a convolution with a stride
            squares, pulls = squares.mean(dim=0, keepdim=True), pulls.sum(dim=0, keepdim=True)
        self.rows = self.rows + (squares.sum(dim=1) @ pulls).double()
        self.columns = self.columns + (pulls.sum(dim=1) @ squares).double()

    def concluded(self, layer: Layer, predictions: int, left: np.ndarray | None) -> Sensitivity:
        if not 0 < (total := float(self.rows.sum())) < np.inf or self.rows.shape != layer.shape[:1]:
            return _UNREACHED
        columns, width = to_numpy(self.columns) / total, layer.shape[1]
        left = np.ones(len(columns)) if left is None else left
        if len(columns) != layer.tensor.shape[1 - layer.output_axis]:  # a grouped convolution
            columns, left = np.full(1, columns.mean()), np.ones(1)
        parts = to_numpy(self.rows) / (2 * predictions), *(each.repeat(width // len(each)) for each in (columns, left))
        return Sensitivity(*(each.astype(np.float32) for each in parts))


class _Tap(torch.autograd.Function):
    """Passes a layer's output on. What it saves is computed again with its block, which a hook's would not be."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, inputs: Tensor, anchor: Tensor, sums: _Sums, axis: int) -> Tensor:
        context.save_for_backward(inputs)
        context.sums, context.axis = sums, axis
        return outputs.clone()

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        context.sums.add(*(each.movedim(context.axis, -1) for each in (*context.saved_tensors, gradients)))
        return gradients, None, gradients.new_zeros((), dtype=torch.float32), None, None


def _tap(sums: _Sums, anchor: Tensor, module: nn.Module, args: object, kwargs: object, outputs: object) -> object:
    if not isinstance(outputs, Tensor) or not outputs.numel():
        return outputs
    inputs = next(tensors_in((args, kwargs))).detach().clone()
    return _Tap.apply(outputs, inputs, anchor, sums, channel_axis(module))


def _backward(output: Any, anchor: Tensor, generator: torch.Generator) -> int:
    """From classes that are drawn by the model's own probabilities, or for other outputs from a random direction."""
    values = main_output(output)
    has_classes, rows = hasattr(output, "logits") and values.shape[-1] > 1, values.detach().flatten(0, -2).float()
    del output
    if has_classes:
        directions = rows.softmax(dim=1)
        draws = torch.rand(len(rows), 1, generator=generator).to(rows.device)
        drawn = torch.searchsorted(directions.cumsum(dim=1), draws).clamp(max=rows.shape[1] - 1)
        directions.scatter_add_(1, drawn, -torch.ones_like(draws))
    else:
        directions = torch.randn(rows.shape, generator=generator).to(rows.device) / rows.norm(dim=1).mean()
    if values.requires_grad:
        torch.autograd.grad(values, anchor, directions.view(values.shape).to(values.dtype), allow_unused=True)
    return len(rows)


@contextlib.contextmanager
def _loading_on_demand(stream: StreamedModel) -> Iterator[None]:
    def wrapped(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def loaded(keywords: dict[str, Any], *args: Any) -> Any:
            with stream.holding(block):
                return forward(
                    *(each.clone() if isinstance(each, Tensor) else each for each in args[:1]), *args[1:], **keywords
                )

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if stream.resident is not None:
                return forward(*args, **kwargs)
            return checkpoint(functools.partial(loaded, kwargs), *args, use_reentrant=False)

        return call

    # A model may call the parts of a block one by one.
    blocks = {module: block for block in stream.blocks for module in block.modules()}
    own = {module: vars(module).get("forward") for module in blocks}
    for module, block in blocks.items():
        vars(module)["forward"] = wrapped(block, module.forward)
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            vars(module).update({"forward": forward} if forward else {})


class _Directions(Hessian):
    """Of tokens that are scaled to one length, or a few huge ones would own it."""

    def update(self, values: Tensor) -> None:
        super().update(nn.functional.normalize(values, dim=-1))


def _left_by_feedback(
    stream: StreamedModel, modules: dict[str, nn.Module], batches: Sequence[Batch], budget: int, progress: Progress
) -> dict[str, np.ndarray]:
    replay, left = Replay([stream], batches, budget), {}
    recorder, places = InputRecorder(lambda: replay.batch.size), {name: expert_place(name) for name in modules}

    def conclude(_: object = None) -> None:
        for observed in {id(each): each for each in recorder.inputs.values() if each.is_live}.values():
            hessian = observed.get(_Directions, _Directions).mean
            if factored := FactoredHessian.of(hessian.div_(hessian.diagonal().mean()), _DAMPING):
                left.update(dict.fromkeys(observed.layers, to_numpy(factored.pivots / hessian.diagonal())))
        recorder.inputs.clear()

    watched = [name for name, place in places.items() if not place or place.number < _EXPERTS_WITH_A_HESSIAN]
    with recorder.watching({name: (modules[name], {_Directions: _Directions}) for name in watched}):
        replay.run(progress, "Measuring correlations", conclude)
    conclude()
    stand_ins = {(place.layer, place.leaf): left[name] for name in watched if name in left and (place := places[name])}
    for name, place in places.items():
        if place and (place.layer, place.leaf) in stand_ins:
            left.setdefault(name, stand_ins[place.layer, place.leaf])
    return left
