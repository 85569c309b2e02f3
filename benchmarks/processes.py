"""Measuring whole processes, for the benchmarks beside this file."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.checkpoint.checkpoint import open_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
PTQ = (sys.executable, "-m", "ptq_cli")
# A child's peak starts at its parent's, so the parent has to be small.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str


def local_model(name: str) -> Path:
    """Downloads beforehand, so that no run is timed with the network."""
    return open_checkpoint(name).folder


def measure(*command: str | Path) -> Run:
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"A run failed with exit code {done.returncode}:\n{done.stderr}")
    seconds, peak = done.stderr.split()[-2:]
    return Run(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), done.stdout)
