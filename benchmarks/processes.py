"""Measuring whole processes, for the benchmarks beside this file."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.source.checkpoint import open_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PTQ = (sys.executable, "-m", "ptq_cli")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str


def local_model(name: str) -> Path:
    """Downloads beforehand, so that no run is timed with the network."""
    return open_checkpoint(name).folder


def measure(*command: str | Path) -> Run:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"A run failed with exit code {process.returncode}:\n{stderr.read()}")
        return Run(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), stdout.read())
