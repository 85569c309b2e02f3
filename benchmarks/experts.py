"""Time and memory of `realign` on one block with 128 experts of Qwen3-30B-A3B's shapes, beside a dense block.

    python benchmarks/experts.py --folder SCRATCH [--samples 16] [--device cuda] [--threads N]

The weights are random, so this says nothing of quality. Each run is a whole process.
"""

import argparse
import json
import tempfile
from pathlib import Path

from processes import PTQ, measure
from synthetic import QWEN3_30B_A3B, QWEN3_DENSE, generated, random_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=16, help="of 512 random tokens")
    arguments, flags = parser.parse_known_args()
    per_weight = {}
    for name, shapes in (("dense", QWEN3_DENSE), ("experts", QWEN3_30B_A3B)):
        model = generated(arguments.folder / f"qwen3-{name}", shapes, blocks=1)
        data = random_tokens(arguments.folder, arguments.samples)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as output:
            run = measure(*PTQ, "quantize", model, "-o", output, "--scheme", "w4a16", "--calib", data, "--json", *flags)
        weights = json.loads(run.stdout)["summary"]["quantized_weights"]
        per_weight[name] = run.seconds / weights
        print(f"{name:8}{weights / 1e6:5.0f} M weights{run.seconds:7.0f} s{run.peak_bytes / 1e6:7.0f} MB", flush=True)
    print(f"For each weight, the experts take {per_weight['experts'] / per_weight['dense']:.2f} times as long.")


if __name__ == "__main__":
    main()
