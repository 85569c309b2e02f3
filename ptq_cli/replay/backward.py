"""The model's own backward pass, block by block, with one block in memory.

On the way forward, a block runs without a graph, its arguments are stored, and its outputs start a new graph. On the
way back, each block is loaded once and run again for every batch, and autograd takes the gradients of its arguments
through the code between the blocks, to the outputs that they came from.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.base.user_code import blaming
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.models.rounded_storage import store_hidden_state
from ptq_cli.models.spill import Scratch, Stored, return_freed_memory, tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.replay.replay import Pass, Replay
from ptq_cli.replay.taps import channel_axis, hooked

GradientObserver = Callable[[Tensor, Tensor], None]
"""Takes a module's input and the gradient of its output, both with their channels last."""
Observers = Mapping[nn.Module, GradientObserver]
OutputGradient = Callable[[Any], tuple[Tensor, Tensor]]
"""From what the model returns to one of its tensors, and the gradient of the loss for that tensor."""


@dataclass
class _Gradients:
    """The gradients that have reached the outputs of one call, by each output's position among them."""

    scratch: Scratch
    parts: dict[int, list[Stored]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Call:
    """One call of a block, or of a part that the model calls by itself, with all that is needed to repeat it."""

    batch: Batch
    module: nn.Module
    arguments: list[Any]
    """Flattened, with a `Stored` for each tensor."""
    structure: TreeSpec
    origins: dict[int, GradientEdge]
    """Where the gradient of each argument goes, by its position."""
    gradients: _Gradients


@dataclass(frozen=True)
class _Visit:
    """The calls of all batches while one block was loaded."""

    block: nn.Module
    scratch: Scratch
    calls: list[_Call] = field(default_factory=list)


class BackwardReplay(Replay):
    def __init__(
        self, stream: StreamedModel, batches: Sequence[Batch], budget: int, world: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        super().__init__([stream], batches, budget, world)
        self._stream, self._is_inside = stream, False
        self._visits: list[_Visit] = []
        self._stored = WeakTensorKeyDictionary()
        # No weight needs a gradient, so this stands in for them: asking for its gradient runs every cut and tap.
        self._anchor = torch.zeros((), device=stream.device, requires_grad=True)
        self.failure: str | None = None
        """Why the gradients stop, once they do. Workers agree on it whenever a block is yielded."""

    def backpropagate(
        self, progress: Progress, label: str, output_gradient: OutputGradient, observers: Observers, ends: Observers
    ) -> Iterator[nn.Module]:
        """Yields each block, last first, when the `observers` of its modules have seen every batch's gradients.

        `ends` observe modules that are not to become blocks of their own. They are done when all blocks are.
        """
        self._stream.pause_at(observers)
        with self._recording(), self._tapping(ends):
            for event in self._forward(progress, f"{label}, forward", with_gradients=True):
                if isinstance(event, nn.Module):
                    self._visits.append(_Visit(event, Scratch(self._allowance)))
                elif not self.failure:
                    with self._noting_failure("The model's backward pass"):
                        outputs, gradient = output_gradient(event[1][0])
                        self._send([outputs] if outputs.requires_grad else [], [gradient])
                        del outputs, gradient
        progress.start(f"{label}, backward", len(self._visits))
        with self._tapping({**observers, **ends}):
            while self._visits:
                block, calls = (visit := self._visits.pop()).block, visit.calls
                with self._stream.holding(block, *(each.block for each in self._visits[-1:])), torch.enable_grad():
                    while calls and not self.failure:
                        self.world.check()
                        with self._noting_failure(f"The backward pass of {self._stream.path(block) or 'the model'}"):
                            self._go_back(calls.pop())
                self.failure = self.world.first_given(self.failure)
                return_freed_memory()
                progress.advance(1)
                yield block

    def step(self, paused: Pass) -> None:
        with self._noting_failure("The model's forward pass"):
            super().step(paused)

    def _tapping(self, observers: Observers) -> contextlib.ExitStack:
        tap = partial(_tap, self._anchor)
        return hooked(m.register_forward_hook(partial(tap, each), with_kwargs=True) for m, each in observers.items())

    @contextlib.contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        """The other workers are not waiting for an error, so this one goes on in step with them."""
        try:
            with blaming(what):
                yield
        except InputError as error:
            self.failure = self.failure or str(error)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        def wrapped(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(forward)
            def call(*args: Any, **kwargs: Any) -> Any:
                is_plain = self._is_inside or self._stream.resident is None
                return forward(*args, **kwargs) if is_plain else self._record(module, forward, args, kwargs)

            return call

        # A model may call the parts of a block one by one.
        weighted = (m for block in self._stream.blocks for m in block.modules() if any(True for _ in m.parameters()))
        own = {module: vars(module).get("forward") for module in weighted}
        for module in own:
            vars(module)["forward"] = wrapped(module, module.forward)
        try:
            yield
        finally:
            for module, forward in own.items():
                del vars(module)["forward"]
                vars(module).update({"forward": forward} if forward else {})

    def _record(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        visit, (given, structure) = self._visits[-1], tree_flatten((args, kwargs))
        tensors = {index: each for index, each in enumerate(given) if isinstance(each, Tensor)}
        origins = {index: get_gradient_edge(each) for index, each in tensors.items() if each.requires_grad}
        arguments = [
            self._store(each, visit.scratch, is_hidden_state=index == 0) if isinstance(each, Tensor) else each
            for index, each in enumerate(given)
        ]
        versions = {id(each): each._version for each in tensors.values()}
        visit.calls.append(call := _Call(self.batch, module, arguments, structure, origins, _Gradients(visit.scratch)))
        self._is_inside = True
        try:
            with torch.no_grad():
                outputs, structure = tree_flatten(forward(*args, **kwargs))
        finally:
            self._is_inside = False
        for index, each in enumerate(outputs):
            # What a block only passes on, such as a position bias, is to be stored once.
            if isinstance(each, Tensor) and each.is_floating_point() and versions.get(id(each)) != each._version:
                outputs[index] = _Cut.apply(self._anchor, [each], call.gradients, index)
        return tree_unflatten(outputs, structure)

    def _store(self, tensor: Tensor, scratch: Scratch, *, is_hidden_state: bool) -> Stored:
        """Every block is given the same masks and positions, which are stored once."""
        version, stored = self._stored.get(tensor, (None, None))
        if version != tensor._version:
            stored = store_hidden_state(scratch, tensor) if is_hidden_state else scratch.store(tensor)
            self._stored[tensor] = tensor._version, stored
        assert isinstance(stored, Stored)
        return stored

    def _go_back(self, call: _Call) -> None:
        if not call.gradients.parts:
            return
        self.batch = call.batch
        arguments = [each.load() if isinstance(each, Stored) else each for each in call.arguments]
        leaves = [arguments[index].requires_grad_() for index in call.origins]
        for index in call.origins:
            arguments[index] = arguments[index].clone()  # a block may change it in place
        args, kwargs = tree_unflatten(arguments, call.structure)
        with self._stream.running():
            outputs = tree_leaves(call.module(*args, **kwargs))
        reached = [(outputs[i], part) for i, parts in call.gradients.parts.items() for part in parts]
        if not (loaded := [(output, part.load()) for output, part in reached if output.requires_grad]):
            return
        ends, gradients = zip(*loaded, strict=True)
        _, *found = torch.autograd.grad(ends, [self._anchor, *leaves], gradients, allow_unused=True)
        onward = {edge: each for edge, each in enumerate(found) if each is not None}
        origins = list(call.origins.values())
        self._send([origins[edge] for edge in onward], list(onward.values()))

    def _send(self, ends: Sequence[Any], gradients: Sequence[Tensor]) -> None:
        """Takes `gradients` back from `ends` to the cuts. Other blocks may lead through the same graph later."""
        if ends:
            torch.autograd.grad(ends, self._anchor, gradients, retain_graph=True, allow_unused=True)


class _Cut(torch.autograd.Function):
    """Starts a graph at a block's output, and keeps the gradients that come back to it."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, boxed: list[Tensor], gradients: _Gradients, index: int) -> Tensor:
        context.gradients, context.index = gradients, index
        return boxed[0].detach()  # as an argument, autograd would forbid changing it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.gradients.parts.setdefault(context.index, []).append(context.gradients.scratch.store(gradient))
        return (None,) * 4


class _Tap(torch.autograd.Function):
    """Passes a module's output on, and calls an observer on the way back."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, anchor: Tensor, observe: Callable[[Tensor], None]) -> Tensor:
        context.observe = observe
        return outputs.data  # as it is, autograd would forbid changing it in place

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        context.observe(gradients)
        return gradients, None, None


def _tap(
    anchor: Tensor, observer: GradientObserver, module: nn.Module, args: object, kwargs: object, outputs: Any
) -> object:
    """Taps the module's output, or the first of a tuple, as a block returns."""
    first = outputs[0] if type(outputs) is tuple else outputs
    if not isinstance(first, Tensor) or not first.numel():
        return outputs
    inputs, axis = next(tensors_in((args, kwargs))).detach().clone(), channel_axis(module)
    tapped = _Tap.apply(first, anchor, lambda each: observer(inputs.movedim(axis, -1), each.movedim(axis, -1)))
    return tapped if first is outputs else (tapped, *outputs[1:])
