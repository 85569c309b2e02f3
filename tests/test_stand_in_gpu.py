"""benchmarks/gpu.py, and through it a sample of the GPU tests, where there is no GPU."""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_the_gpu_benchmark_passes_on_a_stand_in_device(require_tools):
    require_tools("g++")
    done = subprocess.run([sys.executable, BENCHMARKS / "gpu.py", "--stand-in"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\w+) +\d+ s  passed$", done.stdout, re.M) == ["kernel", "block", "repeat", "tests"]
    assert len(re.findall(r"\d%", done.stdout.partition("== block")[0])) >= 6
    assert len(re.findall(r" s a block, peak [1-9]", done.stdout)) == 2
    assert done.stdout.count(": the same bytes") == 3 and "\n11 passed" in done.stdout


def test_it_goes_on_past_a_step_that_fails_or_hangs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    benchmark = importlib.import_module("gpu")
    steps = {
        "crashes": (lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60),
        "hangs": (lambda *_: time.sleep(60), 0.1),
        "differs": (lambda *_: False, 60),
        "works": (lambda *_: True, 60),
    }
    monkeypatch.setattr(benchmark, "STEPS", steps)
    monkeypatch.setattr(benchmark, "REAL", benchmark.TINY)
    monkeypatch.setattr(benchmark, "choose_backend", lambda *_: SimpleNamespace(name="cuda"))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    assert benchmark.main() == 1
    outcomes = [line.partition(" s  ")[2] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert outcomes == ["FAILED, exit code -9", "FAILED, out of time", "FAILED, exit code 1", "passed"]
