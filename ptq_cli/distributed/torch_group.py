"""A team on torch.distributed: gloo for objects and CPU tensors, and NCCL for tensors on GPUs.

A member may compute for hours between two exchanges, so those have no time limit. Instead a thread of each member
trades a pulse with the others, which also carries any error. Silence, or a closed connection, is a death.
"""

import contextlib
import io
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ptq_cli.base.errors import CheckError, InputError, MachineError, PtqError
from ptq_cli.distributed.process_group import Item, ProcessGroup

_PULSE_SECONDS = 0.25
_SILENCE = timedelta(seconds=60)
_JOINING_SECONDS = 300
_DONE = "done"
_LOST = "A worker has died, perhaps for lack of memory, or cannot be reached. The same command will carry on from here."


class TorchProcessGroup(ProcessGroup):
    def __init__(self, place: ProcessGroup) -> None:
        super().__init__(**vars(place))
        self._device = "cpu"
        self._status: PtqError | str | None = None
        self._failure: PtqError | None = None
        self._wake = threading.Event()

    def use_device(self, device: str) -> None:
        self._device = device

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def all_gather(self, value: Item) -> list[Item]:
        def here(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=torch.device(self._device))

        torch.save(value, buffer := io.BytesIO())
        gathered: list[Any] = [None] * self.size
        self._exchange(lambda: dist.all_gather_object(gathered, buffer.getvalue()))
        return [
            value if rank == self.rank else torch.load(io.BytesIO(data), here, weights_only=False)
            for rank, data in enumerate(gathered)
        ]

    def all_reduce(self, tensor: Tensor) -> None:
        def reduce() -> None:
            with torch.no_grad(), torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
                dist.all_reduce(tensor)
                if tensor.is_cuda:
                    torch.cuda.synchronize()

        self._exchange(reduce)

    def _exchange(self, action: Callable[[], object]) -> None:
        try:
            _interruptibly(action, self.check)
        except RuntimeError as error:
            self._pulse.join(4 * _PULSE_SECONDS)  # it may bring the cause
            raise self._failure or MachineError(f"{_LOST} ({_first_line(error)})") from error

    @contextlib.contextmanager
    def beating(self, group: Any) -> Iterator[None]:
        """All members leave this together, or all with an error."""
        self._pulse = threading.Thread(target=self._beat, args=(group,), daemon=True)
        self._pulse.start()
        try:
            yield
            self._status = _DONE
        except BaseException as error:
            self._status = _for_others(error, self.rank)
            raise
        finally:
            self._wake.set()
            self._pulse.join(None if self._status == _DONE else 20 * _PULSE_SECONDS)
        if not self.is_leader:  # whose result is in place by now
            self.check()
        if self._failure is None:
            dist.destroy_process_group()

    def _beat(self, group: Any) -> None:
        statuses: list[Any] = [None] * self.size
        while self._failure is None and statuses != [_DONE] * self.size:
            self._wake.wait(_PULSE_SECONDS)
            self._wake.clear()
            try:
                dist.all_gather_object(statuses, self._status, group)
                self._failure = next((each for each in statuses if isinstance(each, PtqError)), None)
            except Exception:
                self._failure = MachineError(_LOST)


@contextlib.contextmanager
def joined(
    place: ProcessGroup, meeting_file: str | None, check: Callable[[], None] = lambda: None
) -> Iterator[ProcessGroup]:
    """Members meet through a file, or without one as torchrun has arranged. `check` raises if one never will."""
    deadline = time.monotonic() + _JOINING_SECONDS

    def meet() -> Any:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo",
            init_method=f"file://{meeting_file}" if meeting_file else "env://",
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(days=20),
        )
        return dist.new_group(backend="gloo", timeout=_SILENCE)

    def check_time() -> None:
        check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all came within {_JOINING_SECONDS} seconds")

    try:
        group = _interruptibly(meet, check_time)
    except (RuntimeError, ValueError, OSError) as error:
        raise MachineError(
            f"The {place.size} workers cannot meet: {_first_line(error)}. "
            "GLOO_SOCKET_IFNAME names the network interface that they use."
        ) from error
    world = TorchProcessGroup(place)
    with world.beating(group):
        yield world


def _interruptibly(action: Callable[[], Item], check: Callable[[], None]) -> Item:
    """torch.distributed cannot be stopped while it waits, so it waits in a thread that can be left behind."""
    future: Future[Item] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], _PULSE_SECONDS).done:
        check()
    return future.result()


def _for_others(error: BaseException, rank: int) -> PtqError:
    if isinstance(error, InputError | CheckError | MachineError):
        return type(error)(f"Worker {rank}: {error}")
    if isinstance(error, KeyboardInterrupt):
        return MachineError(f"Worker {rank} was interrupted. The same command will carry on from here.")
    if isinstance(error, OSError | MemoryError):
        return MachineError(f"Worker {rank} failed: {_first_line(error) or 'out of memory'}.")
    bug = PtqError(
        f"This is a bug in ptq, in worker {rank}: {type(error).__name__}: {error}. --debug shows the traceback."
    )
    bug.add_note("".join(traceback.format_exception(error)))
    return bug


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300]
