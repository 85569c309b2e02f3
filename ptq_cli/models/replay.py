"""Running many batches through a model block by block, with no tracing and no knowledge of its forward code.

Each batch runs the model's own forward pass as a coroutine, which pauses on reaching a block whose weights are not in
memory. When all have paused, that block is loaded and they go on. A stream is one model's set of passes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import greenlet
import torch
from torch import Tensor, nn

from ptq_cli.data.samples import Batch
from ptq_cli.models.spill import Spill, allow_many_files, return_freed_memory, tensors_in
from ptq_cli.models.streamed import StreamedModel
from ptq_cli.progress import Progress
from ptq_cli.user_code import blaming


@dataclass(frozen=True)
class Call:
    """Where a pass has paused: before `module`, which is `block` or a part of it."""

    block: nn.Module
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Pass:
    def __init__(self, stream: StreamedModel, batch: Batch, own_tensors: set[Tensor]) -> None:
        self.stream, self.spill = stream, Spill(own_tensors)
        self.call: Call | None = None
        self.output: Any = None
        self.held_bytes = 0
        self._coroutine = greenlet.greenlet(lambda: batch.run(stream.entry, stream.device, stream.dtype))

    def resume(self) -> None:
        self.call = None
        self.spill.bring_back()
        with blaming("The model's forward pass"):
            result = self._coroutine.switch()
        self.call, self.output = (None, result) if self._coroutine.dead else (result, None)

    def abandon(self) -> None:
        if self._coroutine:
            self._coroutine.throw()


class Replay:
    """Streams take turns on each batch, so a hook in one can compare with what the one before has just done."""

    def __init__(self, streams: Sequence[StreamedModel], batches: Sequence[Batch], budget: int) -> None:
        self._streams, self._batches, self._budget = streams, batches, budget
        own = {t for stream in streams for t in (*stream.model.parameters(), *stream.model.buffers()) if not t.is_meta}
        self._passes = [[_Pass(stream, batch, own) for stream in streams] for batch in batches]
        self._held = 0
        self.batch = batches[0]
        """The one that is running."""

    def run(
        self,
        progress: Progress,
        label: str,
        on_block: Callable[[nn.Module], None] | None = None,
        on_outputs: Callable[[Batch, list[Any]], None] | None = None,
    ) -> None:
        """`on_block` is called with each block of the first stream, loaded, before the batches go through it."""
        allow_many_files()
        progress.start(label, len(self._streams[0].blocks) * len(self._batches))
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for stream in self._streams:
                for block in stream.blocks:
                    for module in block.modules():
                        if module is block or any(True for _ in module.parameters(recurse=False)):
                            hook = partial(_pause, stream, block)
                            stack.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            for passes in self._passes:
                for each in passes:
                    stack.callback(each.abandon)
            for index in range(len(self._batches)):
                self._advance(index, self._passes[index], on_outputs)
            while call := next((each.call for passes in self._passes for each in passes if each.call), None):
                position = next(s.blocks.index(call.block) for s in self._streams if call.block in s.blocks)
                del call  # or it would keep its arguments in memory
                self._run_block(position, progress, on_block, on_outputs)
                return_freed_memory()

    def calls(self, block: nn.Module) -> Iterator[Call]:
        """The calls of `block` that are waiting, for running it aside as often as needed."""
        for self.batch, passes in zip(self._batches, self._passes, strict=True):  # noqa: B020
            for each in passes:
                if each.call and each.call.module is block:
                    each.spill.bring_back()
                    try:
                        yield each.call
                    finally:
                        self._settle(each)

    def _run_block(
        self,
        position: int,
        progress: Progress,
        on_block: Callable[[nn.Module], None] | None,
        on_outputs: Callable[[Batch, list[Any]], None] | None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(stream.holding(stream.blocks[position]))
            if on_block:
                on_block(self._streams[0].blocks[position])
            for index, passes in enumerate(self._passes):
                if ready := [each for each in passes if each.call and each.call.block is each.stream.resident]:
                    self._advance(index, ready, on_outputs)
                    progress.advance(1)

    def _advance(self, index: int, ready: list[_Pass], on_outputs: Callable[[Batch, list[Any]], None] | None) -> None:
        self.batch, passes = self._batches[index], self._passes[index]
        for each in ready:
            each.resume()
            self._settle(each)
        if not any(each.call for each in passes):
            if on_outputs:
                on_outputs(self.batch, [each.output for each in passes])
            for each in passes:
                each.output = None

    def _settle(self, paused: _Pass) -> None:
        """Counts a pass's arguments against the budget, or spills them."""
        self._held -= paused.held_bytes
        arguments = (paused.call.args, paused.call.kwargs) if paused.call else ()
        # A forward pass usually keeps its first hidden state alive beside the present one.
        size = 2 * sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(arguments))
        paused.held_bytes = size if self._held + size <= self._budget else 0
        self._held += paused.held_bytes
        if size and not paused.held_bytes:
            paused.spill.put_away(arguments)
            return_freed_memory()


def _pause(
    stream: StreamedModel, block: nn.Module, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    scheduler = greenlet.getcurrent().parent
    # A module that several blocks share has a hook from each, and is loaded with any of them.
    is_loaded = stream.resident is block or (stream.resident is not None and module in stream.resident.modules())
    if not is_loaded and scheduler is not None:
        scheduler.switch(Call(block, module, args, kwargs))


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
