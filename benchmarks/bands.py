"""The figures behind the verdicts: weight error, KL, top-1 agreement and perplexity at each width, without data.

    python benchmarks/bands.py --text articles.txt [MODEL ...]

Exits with 1 when the verdict by the weights is more than one band from the verdict by KL.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from processes import SMOL, local_model

import ptq_cli
from ptq_cli.verification.verdict import VERDICTS, verdict_by_kl

MODELS = (SMOL, "EleutherAI/pythia-160m", "distilbert/distilgpt2")
WIDTHS = (8, 6, 5, 4, 3, 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--threads", type=int)
    options, widest_gap = parser.parse_args(), 0
    print("| Model | Bits | Weight SQNR | KL | Top-1 | Perplexity | By weights | By KL |")
    for name in options.models:
        model = local_model(name)
        for bits in WIDTHS:
            with tempfile.TemporaryDirectory() as folder:
                recipe = ptq_cli.Recipe(scheme=f"w{bits}a16")
                quality = ptq_cli.quantize(model, folder, recipe, threads=options.threads)["quality"]
                found = ptq_cli.evaluate(folder, model, options.text, samples=8, seq_len=256, threads=options.threads)
            verdicts = quality["verdict"], verdict_by_kl(found["kl"])
            widest_gap = max(widest_gap, abs(VERDICTS.index(verdicts[0]) - VERDICTS.index(verdicts[1])))
            figures = f"{quality['weight_sqnr_db']:.1f} | {found['kl']:.3g} | {found['top1_agreement']:.0%}"
            ratio = found["perplexity"] / found["original_perplexity"]
            print(f"| {name} | {bits} | {figures} | x {ratio:.3f} | {' | '.join(verdicts)} |", flush=True)
    return int(widest_gap > 1)


if __name__ == "__main__":
    sys.exit(main())
