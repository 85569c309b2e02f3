"""Finding this process's group: the one that torchrun made, or one that it starts on this machine."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.distributed.process_group import SINGLE_PROCESS, ProcessGroup

_RANK, _RENDEZVOUS_FILE = "PTQ_WORKER_RANK", "PTQ_WORKER_MEETING"
_TORCHRUN_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@contextlib.contextmanager
def process_group_for(workers: int | None, arguments: Sequence[str]) -> Iterator[ProcessGroup]:
    """Yields the process group. With `workers`, this process starts the others, each with the same `arguments`."""
    ranks = _ranks(workers)
    if ranks.size == 1:
        yield SINGLE_PROCESS
        return
    with contextlib.ExitStack() as stack:
        rendezvous_file, others = os.environ.get(_RENDEZVOUS_FILE), {}
        if workers and not rendezvous_file:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            rendezvous_file = str(folder / "meeting")
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", _loopback())
            command = [sys.executable, "-P", "-m", "ptq_cli", *arguments]
            for rank in range(1, workers):
                variables = os.environ | {_RANK: str(rank), _RENDEZVOUS_FILE: rendezvous_file}
                with (log := folder / f"{rank}.log").open("wb") as output:
                    worker = subprocess.Popen(
                        command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                    )
                others[log] = stack.enter_context(worker)
                stack.callback(worker.kill)  # by then it has finished its part, or must not go on

        def check() -> None:
            for log, other in others.items():
                if other.poll() is not None:
                    said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise MachineError(f"A worker ended with code {other.returncode} before the job began. {said}")

        from ptq_cli.distributed.torch_group import joined

        yield stack.enter_context(joined(ranks, rendezvous_file, check))


def is_follower() -> bool:
    """Whether this process was started as a worker other than the leader."""
    rank = os.environ.get("RANK" if "TORCHELASTIC_RUN_ID" in os.environ else _RANK, "0")
    return rank != "0"


def _loopback() -> str:
    """The name of the interface that other machines cannot reach, which differs between systems."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address in ("127.0.0.1", "::1") for each in addresses):
            return str(name)
    raise MachineError("Workers talk through the loopback interface, and this machine has none. Leave out --workers.")


def _ranks(workers: int | None) -> ProcessGroup:
    if workers and workers > 1 and _RENDEZVOUS_FILE in os.environ:
        rank = int(os.environ[_RANK])
        return ProcessGroup(rank, workers, rank, workers)
    if "TORCHELASTIC_RUN_ID" in os.environ and workers != 1:
        ranks = ProcessGroup(*(int(os.environ[name]) for name in _TORCHRUN_RANKS))
        if workers and ranks.size > 1:
            raise InputError("torchrun has started the workers already. Use its --nproc-per-node, not --workers.")
        if not workers:
            return ranks
    return ProcessGroup(0, workers or 1, 0, workers or 1)
