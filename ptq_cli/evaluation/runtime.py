"""An artifact in the program that its users run it with."""

import contextlib
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset
from ptq_cli.release.figures import figure

SIMULATION = "ptq's simulation"
_TIMED_SECONDS, _TIMED_BATCHES = 1.0, 8


@dataclass(frozen=True)
class Runtime:
    path: Path
    threads: int

    @property
    def title(self) -> str:
        """The program's name and version."""
        raise NotImplementedError

    def load(self) -> None:
        """Raises CheckError if the program does not load the artifact."""

    def run(self, batch: Batch) -> Any:
        """What transformers would return. A language model's logits are -inf where the runtime does not give them."""
        raise NotImplementedError

    def cannot_run(self, dataset: Dataset, reader: Reader) -> str | None:
        """Half a sentence on why it cannot measure these samples, if it cannot."""
        return "takes no pictures from ptq" if any(each.pictures for each in dataset.samples) else None

    def scorer(self) -> "Scorer | None":
        """For a program that gives no outputs, but compares them with the original's itself."""
        return None

    def original(self, reader: Reader, scratch: Path) -> Path:
        """The float model in the form that it loads, which it may write in `scratch`."""
        return reader.folder

    def speed(self, path: Path, batches: list[Batch], scratch: Path) -> dict[str, float]:
        """Of the artifact at `path`, in a process of its own: its `per_second` and `memory_bytes`."""
        import torch

        torch.save((type(self)(path, self.threads), batches[:_TIMED_BATCHES]), file := scratch / "timed")
        done = subprocess.run([sys.executable, "-m", __name__, file], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise MachineError(f"{self.title} failed on {path.name}: {done.stderr.strip().splitlines()[-1:]}.")
        return dict(json.loads(done.stdout.splitlines()[-1]))


class Scorer:
    def windows(self, dataset: Dataset) -> Dataset:
        """The samples in the form that the program reads."""
        raise NotImplementedError

    def add(self, batch: Batch, logits: Any) -> None:
        """Takes the original's logits, in pieces of positions."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        raise NotImplementedError

    def figures_of(self, other: Runtime) -> dict[str, Any] | None:
        """Those of another artifact of the same model, if it still has all of the original's logits."""
        return None


def require_package(module: str, title: str, install: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{title} is not installed, and nothing else can stand in for it. Run: {install}")


def versioned(title: str, package: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"{title} {importlib.metadata.version(package)}"
    return title


def _timed(run: Callable[[Batch], Any], batches: list[Batch]) -> dict[str, float]:
    """The memory is what loading and running add to the process."""
    import psutil

    process = psutil.Process()
    before = peak = process.memory_info().rss
    run(batches[0])
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _TIMED_SECONDS:
        for batch in batches:
            run(batch)
            count, peak = count + batch.size, max(peak, process.memory_info().rss)
    return {"per_second": figure(count / (time.perf_counter() - start)), "memory_bytes": peak - before}


if __name__ == "__main__":
    import torch

    _runtime, _batches = torch.load(sys.argv[1], weights_only=False)  # which the parent has just written
    print(json.dumps(_timed(_runtime.run, _batches)))
