"""Progress on stderr: bars on a terminal, plain lines in a log."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

from ptq_cli.base.progress import Progress
from ptq_cli.cli.terminal import console, tell

_SECONDS_BETWEEN_LINES = 10.0


class _Lines(Progress):
    def start(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._reported = time.monotonic()
        print(f"{label}...", file=sys.stderr, flush=True)

    def advance(self, steps: int) -> None:
        self._done += steps
        now = time.monotonic()
        if now - self._reported >= _SECONDS_BETWEEN_LINES and 0 < self._done < self._total:
            self._reported, share = now, self._done / self._total
            left = timedelta(seconds=round((now - self._started) * (1 - share) / share))
            print(f"{self._label}: {share:.0%}, {left} left", file=sys.stderr, flush=True)

    def tell(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        tell("warning", message)


class _Bars(_Lines):
    def __init__(self) -> None:
        import rich.progress

        # The time left goes by all steps so far. One block of a large model takes longer than rich's own window.
        self.display = rich.progress.Progress(
            console=console(stderr=True), transient=True, redirect_stdout=False, speed_estimate_period=math.inf
        )

    def start(self, label: str, total: int) -> None:
        self.display.start()  # not sooner, since a download draws its own bars
        for task in self.display.task_ids:
            self.display.remove_task(task)
        self._task = self.display.add_task(label, total=total)
        self.display.advance(self._task, 0)  # so that the first step already gives a speed

    def advance(self, steps: int) -> None:
        self.display.advance(self._task, steps)


@contextlib.contextmanager
def reporting(is_shown: bool = True) -> Iterator[Progress]:
    if not (is_shown and sys.stderr.isatty()):
        yield _Lines() if is_shown else Progress()
        return
    bars = _Bars()
    try:
        yield bars
    finally:
        bars.display.stop()
