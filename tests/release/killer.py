"""Kills a run at seeded random moments and reruns it. It forks, so that torch is imported only once."""

import gc
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import ptq_cli
from ptq_cli.base.progress import Progress

source, folder, keys, rounds = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), int(sys.argv[4])


class Log(Progress):
    def warn(self, message):
        with (folder / "log").open("a") as file:
            print(message, file=file)


def quantize(name, **options):
    ptq_cli.quantize(source, folder / name, ptq_cli.Recipe(**keys), device="cpu", threads=1, progress=Log(), **options)


def start(name):
    if child := os.fork():
        return child
    quantize(name)
    os._exit(0)


def finish(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def hashes(path):
    ptq_cli.verify(path)
    return (path / "ptq_manifest.json").read_bytes()


gc.set_threshold(100_000)
quantize("imports")
gc.freeze()
began = time.monotonic()
assert finish(start("unbroken")) == 0
seconds, expected = time.monotonic() - began, hashes(folder / "unbroken")
generator, kills = random.Random(0), 0
while kills < rounds:
    child = start(name := f"run{generator.random()}")
    time.sleep(generator.uniform(0, seconds))
    os.kill(child, signal.SIGKILL)
    kills += finish(child) == -signal.SIGKILL
    for path in (folder / name, *folder.glob(f".ptq-partial-{name}*/new")):
        if (path / "ptq_manifest.json").exists():
            # A staged release is whole before it is judged.
            unjudged = {"quality": None} if path.name == "new" else {}
            assert json.loads(hashes(path)) | unjudged == json.loads(expected) | unjudged
        elif (path / "config.json").exists():
            assert path.name == "new"
            assert (path / "model.safetensors").read_bytes() == (folder / "unbroken/model.safetensors").read_bytes()
    assert (folder / name).exists() or finish(start(name)) == 0
    assert hashes(folder / name) == expected
