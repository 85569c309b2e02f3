"""Finding this process's team: the one that torchrun made, or one that it starts on this machine."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup

_RANK, _MEETING_FILE = "PTQ_WORKER_RANK", "PTQ_WORKER_MEETING"
_TORCHRUN_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@contextlib.contextmanager
def process_group_for(workers: int | None, arguments: Sequence[str]) -> Iterator[ProcessGroup]:
    """This process leads the `workers` that it starts, each of which is given the same `arguments`."""
    place = _place(workers)
    if place.size == 1:
        yield SINGLE_PROCESS
        return
    with contextlib.ExitStack() as stack:
        meeting_file, others = os.environ.get(_MEETING_FILE), {}
        if workers and not meeting_file:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            meeting_file = str(folder / "meeting")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            for rank in range(1, workers):
                log = folder / f"{rank}.log"
                others[log] = stack.enter_context(_started(arguments, rank, meeting_file, log))

        def check() -> None:
            for log, other in others.items():
                if other.poll() is not None:
                    said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise MachineError(f"A worker ended with code {other.returncode} before the job began. {said}")

        from ptq_cli.distributed.torch_group import joined

        yield stack.enter_context(joined(place, meeting_file, check))


def is_follower() -> bool:
    """Whether this process was started as a worker other than the leader."""
    rank = os.environ.get("RANK" if "TORCHELASTIC_RUN_ID" in os.environ else _RANK, "0")
    return rank != "0"


def _place(workers: int | None) -> ProcessGroup:
    if workers and workers > 1 and _MEETING_FILE in os.environ:
        rank = int(os.environ[_RANK])
        return ProcessGroup(rank, workers, rank, workers)
    if "TORCHELASTIC_RUN_ID" in os.environ and workers != 1:
        place = ProcessGroup(*(int(os.environ[name]) for name in _TORCHRUN_PLACE))
        if workers and place.size > 1:
            raise InputError("torchrun has started the workers already. Use its --nproc-per-node, not --workers.")
        if not workers:
            return place
    return ProcessGroup(0, workers or 1, 0, workers or 1)


@contextlib.contextmanager
def _started(arguments: Sequence[str], rank: int, meeting_file: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ptq_cli", *arguments],
            env=os.environ | {_RANK: str(rank), _MEETING_FILE: meeting_file},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.kill()  # it has nothing more to do, or nothing more that it should
        process.wait()
