"""KL against file size: ptq's GGUF files beside llama-quantize's, both judged by llama-perplexity.

    python benchmarks/gguf_curve.py MODEL --calib TRAIN.txt --text TEST.txt --work DIR --plot curve.svg

It needs llama.cpp's programs on the PATH. Each result is kept in DIR, so a second run only does what is missing.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ptq_cli.targets.gguf.float_file import write_float

Result = dict[str, float]

MIXES = ["Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"]
LENGTH = 512
SERIES = {
    "llama-quantize": ("#999999", "--"),
    "ptq, no data": ("#9ecae1", "--"),
    "llama-quantize, importance matrix": ("#333333", "-"),
    "ptq": ("#0868ac", "-"),
}


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, after `make` has written it, unless an earlier run did."""
    if not path.exists():
        make(partial := path.with_stem(f"{path.stem}-partial"))
        partial.rename(path)
    return path


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.work = arguments, arguments.work
        self.reading = ["-c", LENGTH, "-b", LENGTH, "-t", arguments.threads]
        self.source = made(self.work / "float.gguf", lambda path: write_float(arguments.model, path))

    def matrix(self) -> Path:
        flags = ["-m", self.source, "-f", self.arguments.calib, "--chunks", 2 * self.arguments.samples, "--no-ppl"]
        flags += ["--process-output", *self.reading]
        return made(self.work / "imatrix.gguf", lambda path: run("llama-imatrix", *flags, "-o", path))

    def kl(self, file: Path) -> float:
        flags = ["-f", self.arguments.text, "--chunks", self.arguments.windows, *self.reading, "--kl-divergence-base"]
        base = made(self.work / "float.logits", lambda path: run("llama-perplexity", "-m", self.source, *flags, path))
        found = re.search(r"Mean +KLD: +(\S+)", run("llama-perplexity", "-m", file, "--kl-divergence", *flags, base))
        if found is None:
            raise SystemExit(f"llama-perplexity printed no KL for {file}")
        return float(found[1])

    def command(self, series: str, size: str, file: Path) -> list[object]:
        arguments = self.arguments
        if series.startswith("llama"):
            matrix = ["--imatrix", self.matrix()] if "matrix" in series else []
            return ["llama-quantize", *matrix, self.source, file, size, arguments.threads]
        data = ["--calib", arguments.calib, "--samples", arguments.samples, "--seq-len", LENGTH]
        flags = ["--fit" if size[0].isdigit() else "--scheme", size, "--threads", arguments.threads, "--force"]
        flags += [] if "no data" in series else data
        return [sys.executable, "-m", "ptq_cli", "quantize", arguments.model, *flags, "-o", file]

    def measure(self, series: str, size: str) -> Result:
        file = self.work / f"{re.sub(r'[, ]+', '-', series)}-{size}.gguf"

        def record(path: Path) -> None:
            command, began = self.command(series, size, file), time.perf_counter()
            run(*command)
            seconds = round(time.perf_counter() - began, 1)
            path.write_text(json.dumps({"bytes": file.stat().st_size, "seconds": seconds, "kl": self.kl(file)}))

        result: Result = json.loads(made(file.with_suffix(".json"), record).read_text())
        print(f"{series:34}{size:8}{result['bytes'] / 1e6:8.2f} MB  KL {result['kl']:.4f}{result['seconds']:8} s")
        return result


def plot(results: dict[str, dict[str, Result]], title: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ptq"}
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for series, by_size in ((name, each) for name, each in results.items() if each):
        points = sorted((each["bytes"] / 1e6, each["kl"], size) for size, each in by_size.items())
        colour, line = SERIES[series]
        axes.plot(*list(zip(*points, strict=True))[:2], marker="o", color=colour, linestyle=line, label=series)
        for megabytes, kl, size in points if series == "ptq" else ():
            axes.annotate(size, (megabytes, kl), (0, -14), textcoords="offset points", ha="center", color=colour)
    axes.set(yscale="log", xlabel="File size, MB", ylabel="KL from the original (lower is better)", title=title)
    axes.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter=ticker.NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.08, 0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for flag in ("--calib", "--text", "--work"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--mixes", nargs="*", default=MIXES, help="for llama-quantize with a matrix")
    parser.add_argument("--ours", nargs="*", help="names or sizes for ptq with data; by default the mixes")
    parser.add_argument("--without-data", nargs="*", help="for both tools; by default the mixes")
    parser.add_argument("--samples", type=int, default=32, help="ptq's; the matrix gets twice as many")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench, results = Bench(arguments), {}
    asked = (arguments.without_data, arguments.without_data, arguments.mixes, arguments.ours)
    for series, sizes in zip(SERIES, asked, strict=True):
        results[series] = {size: bench.measure(series, size) for size in (arguments.mixes if sizes is None else sizes)}
    if arguments.plot:
        plot(results, Path(arguments.model).name, arguments.plot)


if __name__ == "__main__":
    main()
