"""KL against file size: ptq's GGUF files beside llama-quantize's, both judged by llama-perplexity on prose and on code.

    python benchmarks/gguf_curve.py MODEL --calib TRAIN.txt --text TEST.txt --work DIR --plot curve.svg

It needs llama.cpp's programs on the PATH. All work is kept in DIR, so a second run does only what is missing, and the
times count every attempt. The code is that of some modules of Python's own library.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ptq_cli.targets.gguf.float_file import write_float

LENGTH = 512
CODE = ("heapq", "shlex", "graphlib", "netrc", "fnmatch", "sched", "bisect", "glob", "queue", "textwrap", "csv", "ast")
THEIRS, OURS, THEIRS_PLAIN, OURS_PLAIN = "llama-quantize with a matrix", "ptq", "llama-quantize", "ptq without data"
OURS_MATRIX = "ptq with the same matrix"
STYLES = {
    THEIRS: ("#333333", "-"),
    OURS: ("#0868ac", "-"),
    OURS_MATRIX: ("#4eb3d3", "none"),
    THEIRS_PLAIN: ("#999999", "--"),
    OURS_PLAIN: ("#9ecae1", "--"),
}


class Result(NamedTuple):
    size: str
    nbytes: int
    kls: dict[str, float]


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
        library = Path(sysconfig.get_path("stdlib"))
        code = "".join((library / f"{name}.py").read_text("utf-8")[-3000:] for name in CODE)
        self.texts = {
            "prose": arguments.text,
            "code": made(self.work / "code.txt", lambda x: x.write_text(code, "utf-8")),
        }

    def run(self, *command: object, timed_as: str | None = None) -> str:
        began, cache = time.perf_counter(), {"XDG_CACHE_HOME": str(self.work.absolute() / "cache")}
        try:
            done = subprocess.run(
                list(map(str, command)), capture_output=True, errors="replace", env=os.environ | cache
            )
        finally:
            if timed_as:
                with (self.work / "times.jsonl").open("a") as log:
                    print(json.dumps([timed_as, round(time.perf_counter() - began, 1)]), file=log)
        if done.returncode:
            raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    def ptq(self, output: Path, *flags: object) -> None:
        command = [sys.executable, "-m", "ptq_cli", "quantize", self.arguments.model, "--name", "ptq", *flags]
        self.run(
            *command, "--threads", self.arguments.threads, "-o", output, timed_as=f"ptq {flags[1]} -> {output.name}"
        )

    def ladder(self, sizes: list[str]) -> list[Path]:
        files = [self.work / "ladder" / f"ptq-{size}.gguf" for size in sizes]
        if not all(each.exists() for each in files):
            output = files[0].parent if sizes[1:] else files[0]
            self.ptq(
                output, "--scheme", ",".join(sizes), "--calib", self.arguments.calib, *self.arguments.flags.split()
            )
        return files

    def matrix(self, ours: Path) -> Path:
        """By default from as many tokens as ptq took for that file, its self-written ones included."""
        record = json.loads(ours.with_name(f"{ours.name}.ptq_manifest.json").read_text())["calibration"]
        tokens = record["tokens_used"] + (record.get("self_written") or {"tokens": 0})["tokens"]
        windows = self.arguments.matrix_windows or -(-tokens // LENGTH)
        flags = ["-m", self.source, "-f", self.arguments.calib, "--chunks", windows, "--no-ppl"]
        command = ["llama-imatrix", *flags, "--process-output", *self.reading, "-o"]
        return made(self.work / "imatrix.gguf", lambda path: self.run(*command, path, timed_as="llama-imatrix"))

    def theirs(self, size: str, matrix: Path | None) -> Path:
        flags, file = (
            ["--imatrix", matrix] if matrix else [],
            self.work / f"llama-{size}{'-matrix' if matrix else ''}.gguf",
        )
        command = ["llama-quantize", *flags, self.source]
        return made(
            file,
            lambda x: self.run(*command, x, size, self.arguments.threads, timed_as=f"llama-quantize -> {file.name}"),
        )

    def quick(self, size: str, matrix: Path | None) -> Path:
        if not (file := self.work / f"ptq-{size}-{'matrix' if matrix else 'plain'}.gguf").exists():
            self.ptq(file, "--scheme", size, *(["--calib", matrix] if matrix else []))
        return file

    def kl(self, file: Path, text: str) -> float:
        flags = ["-f", self.texts[text], "--chunks", self.arguments.windows, *self.reading, "--kl-divergence-base"]
        base = made(self.work / f"{text}.logits", lambda x: self.run("llama-perplexity", "-m", self.source, *flags, x))
        command = ["llama-perplexity", "-m", file, "--kl-divergence", *flags, base]
        log = made(self.work / f"{file.stem}-{text}.log", lambda path: path.write_text(self.run(*command), "utf-8"))
        if (found := re.search(r"Mean +KLD: +(\S+)", log.read_text("utf-8"))) is None:
            raise SystemExit(f"llama-perplexity printed no KL. Delete {log}, and run this again.")
        return float(found[1])

    def measure(self, series: str, size: str, file: Path) -> Result:
        result = Result(size, file.stat().st_size, {text: self.kl(file, text) for text in self.texts})
        kls = "".join(f"  KL on {text} {kl:.4f}" for text, kl in result.kls.items())
        print(f"{series:30}{size:8}{result.nbytes / 1e6:9.2f} MB{kls}", flush=True)
        return result


def plot(results: dict[str, list[Result]], title: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ptq"}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    for axes, text in zip(panels, ("prose", "code"), strict=True):
        for series, found in ((name, each) for name, each in results.items() if each):
            points, (colour, line) = sorted((x.nbytes / 1e6, x.kls[text], x.size) for x in found), STYLES[series]
            axes.plot(*list(zip(*points, strict=True))[:2], marker="o", color=colour, linestyle=line, label=series)
            for megabytes, kl, size in points if series == OURS else ():
                axes.annotate(size, (megabytes, kl), (0, -14), textcoords="offset points", ha="center", color=colour)
        axes.set(yscale="log", xlabel="File size, MB", title=f"{title}, on {text}")
        axes.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter=ticker.NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.margins(0.12, 0.12)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("KL from the original (lower is better)")
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for flag in ("--calib", "--text", "--work"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--mixes", nargs="*", default=["Q4_K_M", "IQ2_M"], help="for both tools, with data")
    parser.add_argument("--same-matrix", nargs="*", default=[], help="for ptq, with llama.cpp's matrix")
    parser.add_argument("--without-data", nargs="*", default=[], help="for both tools")
    parser.add_argument("--flags", default="", help="more of ptq's, as in --flags='--samples 32 --seq-len 512'")
    parser.add_argument("--windows", type=int, default=16, help="to score")
    parser.add_argument("--matrix-windows", type=int, help="for llama.cpp's matrix, if not as many as ptq takes in all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench, mixes, plain = Bench(arguments), arguments.mixes, arguments.without_data
    ours = bench.ladder(mixes)
    results = {
        OURS: [bench.measure(OURS, size, file) for size, file in zip(mixes, ours, strict=True)],
        THEIRS: [bench.measure(THEIRS, size, bench.theirs(size, bench.matrix(ours[0]))) for size in mixes],
        OURS_MATRIX: [
            bench.measure(OURS_MATRIX, size, bench.quick(size, bench.matrix(ours[0]))) for size in arguments.same_matrix
        ],
        OURS_PLAIN: [bench.measure(OURS_PLAIN, size, bench.quick(size, None)) for size in plain],
        THEIRS_PLAIN: [bench.measure(THEIRS_PLAIN, size, bench.theirs(size, None)) for size in plain],
    }
    for what, seconds in map(json.loads, (arguments.work / "times.jsonl").read_text().splitlines()):
        print(f"{seconds:9.1f} s  {what}")
    if arguments.plot:
        plot(results, Path(arguments.model).name, arguments.plot)


if __name__ == "__main__":
    main()
