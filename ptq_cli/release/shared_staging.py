"""The leader's work folder, as every member reaches it."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from ptq_cli.base.errors import InputError
from ptq_cli.checkpoint.checkpoint import Checkpoint
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.release.destination import Staging, staged

_PATIENCE_SECONDS = 5


@contextlib.contextmanager
def staged_together(output: Path, source: Checkpoint, force: bool, world: ProcessGroup) -> Iterator[Staging]:
    """The leader locks the folder and puts the result in place. The others prove that they see the same one."""
    if world.is_leader:
        with staged(output, source, force) as work, source.unchanged():
            if world.size > 1:
                (work.folder / "token").write_text(token := secrets.token_hex())
                world.broadcast((os.path.relpath(work.folder, work.place), token))
            yield work
        return
    relative, token = world.broadcast(("", ""))
    work = Staging(output.resolve(), Path(os.path.normpath(output.resolve() / relative)))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _token_in(work.folder) != token:
        if time.monotonic() > deadline:
            raise InputError(f"{output} is not the folder that worker 0 writes. All need one shared file system.")
        time.sleep(0.1)
    with source.unchanged():
        yield work


def _token_in(folder: Path) -> str | None:
    try:
        list(folder.parent.iterdir())  # makes NFS forget that the folder was absent
        return (folder / "token").read_text()
    except OSError:
        return None
