"""A process group on torch.distributed: gloo for objects and CPU tensors, and NCCL for tensors on GPUs.

A worker may compute for hours between two exchanges, so those have no time limit. Instead a thread of each worker
trades a heartbeat with the others, which also carries any error. Silence, or a closed connection, is a death.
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

from ptq_cli.base.errors import CheckError, InputError, MachineError, PtqError, message_of
from ptq_cli.distributed.process_group import Item, ProcessGroup

_HEARTBEAT_SECONDS = 0.25
_SILENCE = timedelta(seconds=60)
_JOINING_SECONDS = 300
_DONE = "done"
_LOST = "A worker has died, perhaps for lack of memory, or cannot be reached. The same command will carry on from here."


class TorchProcessGroup(ProcessGroup):
    def __init__(self, ranks: ProcessGroup) -> None:
        super().__init__(**vars(ranks))
        self._device = "cpu"
        self._status: PtqError | str | None = None
        self._failure: PtqError | None = None
        self._wake = threading.Event()

    def use_device(self, device: str) -> None:
        self._device = device
        if device != "cpu":
            torch.cuda.set_device(device)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def all_gather(self, value: Item) -> list[Item]:
        def to_own_device(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=torch.device(self._device))

        torch.save(value, buffer := io.BytesIO())
        gathered: list[Any] = [None] * self.size
        self._exchange(lambda: dist.all_gather_object(gathered, buffer.getvalue()))
        return [
            value if rank == self.rank else torch.load(io.BytesIO(data), to_own_device, weights_only=False)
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
            self._heartbeat.join(4 * _HEARTBEAT_SECONDS)  # it may bring the cause
            raise self._failure or MachineError(f"{_LOST} ({message_of(error):.300})") from error

    @contextlib.contextmanager
    def heartbeats(self, group: Any) -> Iterator[None]:
        """Trades heartbeats over `group` while the block runs. All workers leave it together, or all with an error."""
        self._heartbeat = threading.Thread(target=self._beat, args=(group,), daemon=True)
        self._heartbeat.start()
        try:
            yield
            self._status = _DONE
        except BaseException as error:
            self._status = _for_others(error, self.rank)
            raise
        finally:
            self._wake.set()
            self._heartbeat.join(None if self._status == _DONE else 20 * _HEARTBEAT_SECONDS)
        if not self.is_leader:  # whose result is in place by now
            self.check()
        if self._failure is None:
            dist.destroy_process_group()

    def _beat(self, group: Any) -> None:
        statuses: list[Any] = [None] * self.size
        while self._failure is None and statuses != [_DONE] * self.size:
            self._wake.wait(_HEARTBEAT_SECONDS)
            self._wake.clear()
            try:
                dist.all_gather_object(statuses, self._status, group)
                self._failure = next((each for each in statuses if isinstance(each, PtqError)), None)
            except Exception:
                self._failure = MachineError(_LOST)


@contextlib.contextmanager
def joined(
    ranks: ProcessGroup, rendezvous_file: str | None, check: Callable[[], None] = lambda: None
) -> Iterator[ProcessGroup]:
    """Joins the group through a file, or without one as torchrun arranged. `check` raises if a worker has ended."""
    deadline = time.monotonic() + _JOINING_SECONDS

    def meet() -> Any:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo",
            init_method=f"file://{rendezvous_file}" if rendezvous_file else "env://",
            rank=ranks.rank,
            world_size=ranks.size,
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
            f"The {ranks.size} workers cannot meet: {message_of(error):.300}. "
            "GLOO_SOCKET_IFNAME names the network interface that they use."
        ) from error
    world = TorchProcessGroup(ranks)
    with world.heartbeats(group):
        yield world


def _interruptibly(action: Callable[[], Item], check: Callable[[], None]) -> Item:
    """The result of `action`, run in a thread that is left behind if `check` raises: torch cannot stop a wait."""
    future: Future[Item] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], _HEARTBEAT_SECONDS).done:
        check()
    return future.result()


def _for_others(error: BaseException, rank: int) -> PtqError:
    if isinstance(error, InputError | CheckError | MachineError):
        return type(error)(f"Worker {rank}: {error}")
    if isinstance(error, KeyboardInterrupt):
        return MachineError(f"Worker {rank} was interrupted. The same command will carry on from here.")
    if isinstance(error, OSError | MemoryError):
        return MachineError(f"Worker {rank} failed: {message_of(error) or 'out of memory'}.")
    bug = PtqError(
        f"This is a bug in ptq, in worker {rank}: {type(error).__name__}: {error}. --debug shows the traceback."
    )
    bug.add_note("".join(traceback.format_exception(error)))
    return bug
