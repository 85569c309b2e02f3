"""Running many batches through a model block by block, with no tracing and no knowledge of its forward code.

Each batch runs the model's own forward pass as a coroutine, which pauses on reaching a block whose weights are not in
memory. When all have paused, that block is loaded and they go on. A stream is one model's set of passes.
"""

import contextlib
import copy
import operator
import traceback
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import greenlet
import torch
from torch import Tensor, nn
from transformers import Cache

from ptq_cli.base.progress import Progress
from ptq_cli.data.samples import Batch
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ptq_cli.models.spill import Allowance, Spill, allow_many_files, return_freed_memory, tensors_in
from ptq_cli.models.streamed import StreamedModel

Outputs = tuple[Batch, list[Any]]

# An error in torch records 64 frames of the C stack. Beyond a coroutine's own frames lie stale ones, which would
# crash the process, so each coroutine starts with as many nested calls.
_STACK_PADDING: list[Any] = [operator.call] * 64


@dataclass(frozen=True)
class Call:
    """Where a pass has paused: before `module`, which is `block` or a part of it."""

    block: nn.Module
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors_in((self.args, self.kwargs)))

    def run_on_copy(self) -> object:
        """Calls the module on copies of the hidden state and of any cache, which a block may change in place."""
        first = [each.clone() if isinstance(each, Tensor) else each for each in self.args[:1]]
        kwargs = {key: copy.deepcopy(each) if isinstance(each, Cache) else each for key, each in self.kwargs.items()}
        return self.module(*first, *self.args[1:], **kwargs)


class _Coroutine(greenlet.greenlet):
    owner: "weakref.ref[Pass]"


class Pass:
    """One batch in one stream, as a coroutine."""

    def __init__(self, stream: StreamedModel, batch: Batch, spill: Spill) -> None:
        self.stream, self.batch, self.spill = stream, batch, spill
        self.call: Call | None = None
        self.output: Any = None
        self.held_bytes = 0
        self.notes: dict[object, Tensor | None] = {}
        """Tensors that a hook leaves for a later one in the same block."""
        run = partial(batch.run, stream.entry, stream.device, stream.dtype)
        self._coroutine = _Coroutine(partial(operator.call, *[*_STACK_PADDING, run]))
        self._coroutine.owner = weakref.ref(self)

    def resume(self) -> None:
        self.call = None
        self.spill.bring_back()
        with self.stream.running():
            result = self._coroutine.switch()
        self.call, self.output = (None, result) if self._coroutine.dead else (result, None)

    def pause(self, call: Call) -> None:
        """Hands control back to the replay. Call it from within the pass."""
        assert self._coroutine.parent is not None
        self._coroutine.parent.switch(call)

    def put_away(self) -> None:
        """Spills all that the paused code holds in its variables."""
        variables = [dict(frame.f_locals) for frame, _ in traceback.walk_stack(self._coroutine.gr_frame)]
        self.spill.put_away([each for each in tensors_in(variables) if not isinstance(each, nn.Parameter)])

    def abandon(self) -> None:
        if self._coroutine:
            self._coroutine.throw()


def current_pass() -> Pass | None:
    """The pass that the calling hook runs in, if any."""
    coroutine = greenlet.getcurrent()
    return coroutine.owner() if isinstance(coroutine, _Coroutine) else None


def is_in_real_pass() -> bool:
    """Whether the calling hook runs in a batch's own pass, and not in a trial of one block."""
    return current_pass() is not None


class Replay:
    """Runs the same batches through one or more streams, block by block. `BackwardReplay` also goes back.

    Streams take turns on each batch, so a hook in one can compare with what the one before has just done.
    """

    def __init__(
        self, streams: list[StreamedModel], batches: Sequence[Batch], budget: int, world: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """`batches` are this worker's, and may be none. Activations past `budget` bytes wait on disk."""
        self.streams, self.world, self._batches, self._allowance = streams, world, batches, Allowance(budget)
        self._passes: list[list[Pass]] = []
        self._reserved = 0
        self.batch: Batch
        """The batch that is running."""

    def blocks(self, progress: Progress, label: str) -> Iterator[nn.Module]:
        """Yields each block of the first stream, loaded, while the batches wait before it. All workers go together."""
        return (event for event in self._forward(progress, label) if isinstance(event, nn.Module))

    def outputs(self, progress: Progress, label: str) -> Iterator[Outputs]:
        """Yields each batch with what every stream returned for it."""
        return (event for event in self._forward(progress, label) if not isinstance(event, nn.Module))

    def _forward(self, progress: Progress, label: str, with_gradients: bool = False) -> Iterator[nn.Module | Outputs]:
        allow_many_files()
        models = [stream.model for stream in self.streams]
        own = {tensor for model in models for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta}
        self._passes = [[Pass(stream, batch, Spill(own)) for stream in self.streams] for batch in self._batches]
        progress.start(label, len(self.streams[0].blocks))
        with torch.set_grad_enabled(with_gradients), contextlib.ExitStack() as stack:
            for stream in self.streams:
                for block in stream.blocks:
                    for module in block.modules():
                        if module is block or any(True for _ in module.parameters(recurse=False)):
                            hook = partial(_pause, stream, block)
                            stack.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            for each in chain(*self._passes):
                stack.callback(each.abandon)
            for passes in self._passes:
                yield from self._advance(passes, passes)
            while (position := self.world.first_given(self._next_position())) is not None:
                for stream in self.streams:
                    stream.release_pages()
                return_freed_memory()
                yield from self._through_block(position, progress)

    def _next_position(self) -> int | None:
        return next((each.stream.blocks.index(each.call.block) for each in chain(*self._passes) if each.call), None)

    def sample(self, block: nn.Module, most: int) -> list[int]:
        """The numbers of at most `most` batches, evenly spaced among those of all workers that wait before `block`."""
        numbers = self.world.sorted_union(each.batch.number for each in self._before(block))
        return numbers[:: -(-len(numbers) // most) or 1]

    def calls(self, block: nn.Module, numbers: Container[int]) -> Iterator[Call]:
        """This worker's waiting calls of `block` in the batches with those numbers, for running it aside."""
        for each in [each for each in self._before(block) if each.batch.number in numbers]:
            assert each.call is not None
            self.batch = each.batch
            each.spill.bring_back()
            try:
                yield each.call
            finally:
                self.settle(each)

    def _before(self, block: nn.Module) -> list[Pass]:
        return [each for each in chain(*self._passes) if each.call and each.call.module is block]

    def waiting(self, stream: StreamedModel, uses: Container[str]) -> list[Pass]:
        """The stream's passes that wait for the block that it holds, in the batches with those `uses`."""
        found = (each for each in chain(*self._passes) if each.stream is stream and each.batch.use in uses)
        return [each for each in found if each.call and each.call.block is stream.resident]

    def step(self, paused: Pass) -> None:
        """Runs a pass on to its next pause."""
        self.world.check()
        self.batch = paused.batch
        paused.resume()
        if not (paused.call and paused.call.block is paused.stream.resident):
            paused.notes.clear()
            self.settle(paused)

    def reserve(self, nbytes: int) -> bool:
        """Takes memory from the budget until the end of the block, if there is that much."""
        if fits := self._reserved + nbytes <= self._allowance.left:
            self._reserved += nbytes
        return fits

    def _through_block(self, position: int, progress: Progress) -> Iterator[nn.Module | Outputs]:
        with contextlib.ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(stream.holding(*stream.blocks[position : position + 2]))
            yield self.streams[0].blocks[position]
            self._reserved = 0
            for passes in self._passes:
                if ready := [each for each in passes if each.call and each.call.block is each.stream.resident]:
                    yield from self._advance(passes, ready)
        progress.advance(1)

    def _advance(self, passes: list[Pass], ready: list[Pass]) -> Iterator[Outputs]:
        """Steps those of one batch's `passes` that are `ready`, and yields the outputs once all have ended."""
        for each in ready:
            self.step(each)
        if not any(each.call for each in passes):
            outputs = [each.output for each in passes]
            for each in passes:
                each.output = None
            yield self.batch, outputs
            outputs.clear()  # the loops above still refer to the list, and logits are large

    def settle(self, paused: Pass) -> None:
        """Counts a pass's arguments against the budget, or spills them."""
        self._allowance.add(paused.held_bytes)
        # A forward pass usually keeps its first hidden state alive beside the present one.
        size = 2 * paused.call.nbytes if paused.call else 0
        paused.held_bytes = size if size <= self._allowance.left else 0
        self._allowance.add(-paused.held_bytes)
        if paused.call and size and not paused.held_bytes:
            paused.spill.put_away((paused.call.args, paused.call.kwargs))
            return_freed_memory()


def _pause(
    stream: StreamedModel, block: nn.Module, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    # A module that several blocks share has a hook from each, and is loaded with any of them.
    is_loaded = stream.resident is block or (stream.resident is not None and module in stream.resident.modules())
    if not is_loaded and (running := current_pass()):
        running.pause(Call(block, module, args, kwargs))
