"""Choosing where the kernel runs, and on how many threads."""

import os
from collections.abc import Callable
from pathlib import Path

from ptq_cli.errors import InputError
from ptq_cli.kernel.backend import Backend
from ptq_cli.kernel.cpu import best_cpu_backend


def default_threads() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


def choose_backend(device: str, threads: int, warn: Callable[[str], None]) -> Backend:
    if device not in ("auto", "cpu"):
        raise InputError(f"There is no device {device!r}. Choose auto or cpu.")
    return best_cpu_backend(threads, warn)
