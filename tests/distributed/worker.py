"""Runs jobs from a JSON file as one of three workers, so that torch is imported once for all of them."""

import json
import sys
from pathlib import Path

import ptq_cli
from ptq_cli.distributed.process_group import ProcessGroup
from ptq_cli.distributed.torch_group import joined

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
with joined(ProcessGroup(rank, 3, 0, 1), str(folder / "meeting")) as world:
    for name, (source, keys) in json.loads((folder / "jobs.json").read_text()).items():
        ptq_cli.quantize(source, folder / name, ptq_cli.Recipe(**keys), device="cpu", threads=1, _world=world)
