"""Reading weights and copying them to a GPU in the background, while it computes with the block before them."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import torch
from torch import Tensor

from ptq_cli.base.devices import SHARE_AHEAD, gpu_memory

_THREADS = 8

Read = Callable[[str], Tensor]
"""Gives a source tensor on the device."""


class Uploads:
    def __init__(self, device: str) -> None:
        self._device, self._room = device, int(SHARE_AHEAD * gpu_memory(device))
        self._started: dict[str, Future[Tensor]] = {}

    @property
    def is_on(self) -> bool:
        """A CPU has no cores or memory to spare for this."""
        return self._room > 0

    def start(self, now: Sequence[str], later: Mapping[str, int], read: Read) -> None:
        """Starts on the tensors needed `now`, and on those needed `later` whose bytes fit. It drops any others.

        A tensor that is needed at both times is read again for the second, since it may have been quantized by then.
        """
        ahead = [name for name, total in zip(later, accumulate(later.values()), strict=True) if total <= self._room]
        pool, earlier = ThreadPoolExecutor(_THREADS), self._started
        self._started = {
            name: earlier.get(name) or pool.submit(contextvars.copy_context().run, self._upload, name, read)
            for name in dict.fromkeys([*now, *ahead])
        }
        pool.shutdown(wait=False)

    def take(self, name: str, read: Read) -> Tensor:
        """Waits for a tensor that was started, or else reads it."""
        if (started := self._started.pop(name, None)) is None:
            return read(name)
        if (tensor := started.result()).is_cuda:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._started.pop(name, None)

    def _upload(self, name: str, read: Read) -> Tensor:
        if self._device == "cpu":
            return read(name)
        # A new thread is on GPU 0, where leaving the stream would open a context.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(stream := _side_stream(self._device)):
            tensor = read(name)
        stream.synchronize()
        return tensor


@functools.cache
def _side_stream(device: str) -> torch.cuda.Stream:
    """One for all uploads, since torch reuses freed memory only within a stream."""
    return torch.cuda.Stream(device)
