"""The jobs of test_gpu.py, where there is no GPU."""

import subprocess
import sys
from pathlib import Path

JOBS = "realign or static or distill or stacked or memory_budget or eval_gives or own_text"


def test_a_gpus_branches_run_on_a_stand_in_device(require_tools):
    require_tools("g++")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stand_in_gpu.plugin", "-k", JOBS, "test_gpu.py"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0 and "7 passed" in done.stdout, done.stdout + done.stderr
