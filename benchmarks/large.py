"""Time and memory on a generated checkpoint with the shapes of Llama-3-8B, at w4a16.

    python benchmarks/large.py --folder SCRATCH [--rows tenth whole one-worker two-workers calibrated]

SCRATCH needs 30 GB, and keeps the checkpoints for the next run. The weights are random, so this says nothing of
quality. Each row is a whole process; with several workers, the peak is that of the largest. Rows take turns, and the
ratios are of medians.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

from processes import PTQ, Run, measure
from synthetic import LLAMA_3_8B, generated, random_tokens

from ptq_cli.checkpoint.checkpoint import open_checkpoint

VOCABULARY = 128256
# The blocks and the vocabulary of each checkpoint.
MODELS = {"tenth": (3, 18432), "whole": (32, VOCABULARY), "four-blocks": (4, VOCABULARY)}
ROWS = {
    "tenth": ("tenth", []),
    "whole": ("whole", []),
    "one-worker": ("whole", ["--threads", "1"]),
    "two-workers": ("whole", ["--threads", "1", "--workers", "2"]),
    "calibrated": ("four-blocks", ["--calib", "{folder}/tokens.safetensors"]),
}


def compare(runs: dict[str, Run], weights: dict[str, int]) -> None:
    if {"tenth", "whole"} <= runs.keys():
        small, large = runs["tenth"], runs["whole"]
        print(
            f"From a tenth to the whole, time grows {large.seconds / small.seconds:.1f} times, "
            f"and memory {large.peak_bytes / small.peak_bytes:.2f} times."
        )
    if {"one-worker", "two-workers"} <= runs.keys():
        print(f"Two workers are {runs['one-worker'].seconds / runs['two-workers'].seconds:.2f} times as fast as one.")
    for row in sorted(runs.keys() & {"whole", "calibrated"}):
        hours = [f"{runs[row].seconds * size * 1e9 / weights[row] / 3600:.1f} h for {size}B" for size in (70, 670)]
        print(f"A projection from {row!r}, by the number of weights, and not a measurement: {', '.join(hours)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--samples", type=int, default=16, help="of 512 random tokens")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    folder, weights = arguments.folder, {}
    runs: dict[str, list[Run]] = {row: [] for row in arguments.rows}
    for row in arguments.rows * arguments.repeats:
        model, flags = ROWS[row]
        generated(folder / model, LLAMA_3_8B, *MODELS[model])
        random_tokens(folder, arguments.samples, VOCABULARY)
        output = folder / f"result-{row}"
        command = [*PTQ, "quantize", folder / model, "-o", output, "--scheme", "w4a16", "--device", "cpu", "--json"]
        command += [flag.format(folder=folder) for flag in flags]
        os.sync()  # or writing the checkpoint out would be timed too
        plan = json.loads(measure(*command, "--dry-run").stdout)
        run, weights[row] = measure(*command), plan["summary"]["quantized_weights"]
        runs[row].append(run)
        shutil.rmtree(output)
        print(
            f"{row:14}{open_checkpoint(folder / model).nbytes / 1e9:5.1f} GB{run.seconds:7.1f} s"
            f"{run.peak_bytes / 1e6:7.0f} MB, estimated as {plan['needs']['memory_bytes'] / 1e6:.0f} MB",
            flush=True,
        )
    compare({row: sorted(each, key=lambda run: run.seconds)[len(each) // 2] for row, each in runs.items()}, weights)


if __name__ == "__main__":
    main()
