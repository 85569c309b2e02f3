"""Time, size and loss of every data-free method, at 4 bits, whole process.

    python benchmarks/methods.py [--text wikitext-2-test.txt]

With --text, SmolLM2's KL is measured on 32 windows of 512 tokens of it.
Exits with 1 when a method other than kl and hqq takes over 3 times as long as mse.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from processes import PTQ, SMOL, local_model, measure

METHODS = ("mse", "minmax", "percentile", "sigma", "adaptive", "kl", "hqq")
SLOW_BY_NATURE = ("kl", "hqq")
MODELS = {SMOL: ("--group-size", "64"), "timm/resnet18.a1_in1k": ()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path)
    text = parser.parse_args().text
    missed = False
    for name, flags in MODELS.items():
        model, seconds = local_model(name), {}
        print(name)
        for method in METHODS:
            with tempfile.TemporaryDirectory() as folder:
                command = (*PTQ, "quantize", model, "-o", folder, "--force", "--json", "--device", "cpu", *flags)
                runs = [measure(*command, "--scheme", "w4a16", "--method", method) for _ in range(3)]
                seconds[method], summary = sorted(run.seconds for run in runs)[1], json.loads(runs[0].stdout)["summary"]
                line = f"  {method:11}{seconds[method]:5.1f} s{summary['bits_per_weight']:6.2f} bits"
                line += f"{summary['sqnr_db']:6.1f} dB"
                if text and name == SMOL:
                    windows = ("--data", text, "--samples", "32", "--seq-len", "512")
                    scored = measure(*PTQ, "eval", folder, "--against", model, *windows, "--json")
                    line += f"  KL {json.loads(scored.stdout)['kl']:.3f}"
            print(line, flush=True)
            missed |= method not in SLOW_BY_NATURE and seconds[method] > 3 * seconds["mse"]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
