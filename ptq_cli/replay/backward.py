"""The model's own backward pass, with one block in memory.

A block is loaded when a pass reaches it, in either direction, and is computed again on the way back.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ptq_cli.data.samples import Batch
from ptq_cli.models.spill import tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.replay.taps import channel_axis, hooked

GradientObserver = Callable[[Tensor, Tensor], None]
"""Takes a layer's input and the gradient of its output, both with their channels last."""
Observers = Mapping[nn.Module, GradientObserver]
OutputGradient = Callable[[Any], tuple[Tensor, Tensor]]
"""From what the model returns to one of its tensors, and the gradient of the loss for that tensor."""


def backpropagate(stream: StreamedModel, batch: Batch, output_gradient: OutputGradient, observers: Observers) -> None:
    """Runs one batch forward and backward, and calls each module's observer on the way back."""
    # No weight needs a gradient, so this stands in for them: asking for its gradient runs every tap.
    anchor = torch.zeros((), device=stream.device, requires_grad=True)
    taps = (m.register_forward_hook(partial(_tap, each, anchor), with_kwargs=True) for m, each in observers.items())
    with hooked(taps), torch.enable_grad(), _loading_on_demand(stream):
        outputs, gradient = output_gradient(batch.run(stream.entry, stream.device, stream.dtype))
        if outputs.requires_grad:
            torch.autograd.grad(outputs, anchor, gradient, allow_unused=True)


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and calls an observer on the way back. Unlike a hook's, its input is recomputed."""

    @staticmethod
    def forward(
        context: Any, outputs: Tensor, inputs: Tensor, anchor: Tensor, observer: GradientObserver, axis: int
    ) -> Tensor:
        context.save_for_backward(inputs)
        context.observer, context.axis = observer, axis
        return outputs.clone()

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        context.observer(*(each.movedim(context.axis, -1) for each in (*context.saved_tensors, gradients)))
        return gradients, None, gradients.new_zeros((), dtype=torch.float32), None, None


def _tap(
    observer: GradientObserver, anchor: Tensor, module: nn.Module, args: object, kwargs: object, outputs: object
) -> object:
    if not isinstance(outputs, Tensor) or not outputs.numel():
        return outputs
    inputs = next(tensors_in((args, kwargs))).detach().clone()
    return _Tap.apply(outputs, inputs, anchor, observer, channel_axis(module))


@contextlib.contextmanager
def _loading_on_demand(stream: StreamedModel) -> Iterator[None]:
    def wrapped(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def loaded(keywords: dict[str, Any], *args: Any) -> Any:
            with stream.holding(block):
                first = [each.clone() if isinstance(each, Tensor) else each for each in args[:1]]
                return forward(*first, *args[1:], **keywords)

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if stream.resident is not None:
                return forward(*args, **kwargs)
            return checkpoint(partial(loaded, kwargs), *args, use_reentrant=False)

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
