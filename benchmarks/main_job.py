"""Times `ptq quantize` beside llm-compressor's checkpoint-to-checkpoint path, whole process, taking turns.

    python benchmarks/main_job.py --peer-python PEER_VENV/bin/python [--model ID] [--rounds 2] [--device cuda]

Both search 4-bit scales for groups of 64. The peer needs a venv of its own with `llmcompressor`.
Exits with 1 when ptq is less than 25 times as fast.
"""

import argparse
import compileall
import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import PTQ, SMOL, local_model, measure

import ptq_cli
from ptq_cli.base.files import sha256

REQUIRED_SPEEDUP = 25
PEER = """
import sys
import llmcompressor
from compressed_tensors.quantization import QuantizationScheme

weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "observer": "memoryless_mse"}
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
llmcompressor.model_free_ptq(*sys.argv[1:3], scheme=scheme, ignore=["lm_head", "re:.*embed.*"], device=sys.argv[3])
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model = local_model(arguments.model)
    compileall.compile_dir(Path(ptq_cli.__file__).parent, quiet=1)  # as pip has for the peer, but not for a checkout
    flags = ["--method", "mse", "--scheme", "w4a16", "--group-size", "64", "--device", arguments.device]

    runs = {"llm-compressor": [], "ptq quantize": [], "ptq inspect": [], "ptq --help": []}
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            runs["llm-compressor"].append(
                measure(arguments.peer_python, "-c", PEER, model, Path(folder, "peer"), arguments.device)
            )
            for output in (Path(folder, name) for name in "abc"):
                runs["ptq quantize"].append(measure(*PTQ, "quantize", model, "-o", output, *flags))
                runs["ptq inspect"].append(measure(*PTQ, "inspect", output))
                runs["ptq --help"].append(measure(*PTQ, "--help"))

    seconds = {name: statistics.median(run.seconds for run in found) for name, found in runs.items()}
    for name, found in runs.items():
        print(f"{name:16}{seconds[name]:7.2f} s{max(run.peak_bytes for run in found) / 1e6:7.0f} MB")
    speedup = seconds["llm-compressor"] / seconds["ptq quantize"]
    print(f"ptq is {speedup:.1f} times as fast")
    start = time.perf_counter()
    for path in model.glob("*.safetensors"):
        sha256(path)
    print(f"Only hashing the source takes {(time.perf_counter() - start) / seconds['ptq quantize']:.0%} of its time")
    return int(speedup < REQUIRED_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
