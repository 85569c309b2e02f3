"""Runs the jobs of a JSON file on three workers. It forks them, so that torch is imported only once."""

import gc
import json
import multiprocessing
import sys
from pathlib import Path

import ptq_cli
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.torch_group import joined

folder = Path(sys.argv[1])
jobs = json.loads((folder / "jobs.json").read_text())


def work(rank):
    with joined(ProcessGroup(rank, 3, 0, 1), str(folder / "meeting")) as world:
        for name, (source, keys) in jobs.items():
            ptq_cli.quantize(source, folder / name, ptq_cli.Recipe(**keys), device="cpu", threads=1, _world=world)


gc.set_threshold(100_000)
source, keys = jobs["realign"]
ptq_cli.quantize(source, folder / "imports", ptq_cli.Recipe(**keys), device="cpu", dry_run=True)
gc.freeze()
workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(3)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
assert [worker.exitcode for worker in workers] == [0] * 3
