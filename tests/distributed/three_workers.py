"""Runs the jobs of a JSON file on three workers. It forks them, so that torch is imported only once."""

import gc
import json
import multiprocessing
import sys
from pathlib import Path

import ptq_cli
from ptq_cli.base.progress import Progress
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.torch_group import joined
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import ModelCode
from ptq_cli.pipeline.job import Delivery
from ptq_cli.pipeline.quantize import quantize_as

folder = Path(sys.argv[1])
jobs = json.loads((folder / "jobs.json").read_text())


def work(rank):
    with joined(ProcessGroup(rank, 3, 0, 1), str(folder / "meeting")) as world:
        for name, (source, keys) in jobs.items():
            worker = Worker.of(world, 1, "cpu", 1, None, None, Progress())
            quantize_as(worker, source, folder / name, ptq_cli.Recipe(**keys), ModelCode(), Delivery())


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
