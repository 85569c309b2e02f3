"""The time of `realign` at w4a16, beside llm-compressor's GPTQ or an earlier ptq.

    python benchmarks/calibrated.py smol --folder SCRATCH --calibration ARTICLES.txt --peer-python VENV/bin/python
    python benchmarks/calibrated.py block --folder SCRATCH --earlier-python VENV/bin/python [--device cuda]

`block` is one block of random weights in Llama-3-8B's shapes, on random tokens. Each row is a whole process. The share
is ptq's count of its own multiplications, over what a large matrix product would do in the same time. Results stay in
SCRATCH, for scoring.
"""

import argparse
import json
import os
from pathlib import Path

from accuracy import LENGTH, windows
from processes import PTQ, SMOL, local_model, measure
from safetensors.numpy import load_file
from synthetic import LLAMA_3_8B, generated, random_tokens

from ptq_cli.calibration.duration import SHARE_OF_RATE

PLAIN = {"rounding": {"end_loss": False}, "calibration": {"self_written": 0}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=("smol", "block"))
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="for smol")
    parser.add_argument("--peer-python", help="of a venv with llmcompressor")
    parser.add_argument("--earlier-python", help="of a venv with the ptq to compare with")
    parser.add_argument("--rows", nargs="*", choices=("realign", "plain"), default=["realign", "plain"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": arguments.threads} | (
        {"CUDA_VISIBLE_DEVICES": ""} if arguments.device == "cpu" else {}
    )
    if arguments.model == "smol":
        model, data, samples = local_model(SMOL), arguments.calibration, 64
        tokens = windows(model, data, samples)
    else:
        model, data, samples = generated(folder / "one-block", LLAMA_3_8B, 1), random_tokens(folder, 16), 16
        tokens = load_file(data)["input_ids"]
    (folder / "tokens.json").write_text(json.dumps(tokens.tolist()))
    (folder / "plain.yaml").write_text(json.dumps(PLAIN))

    def quantize(name: str) -> list[str | Path]:
        flags = [
            "--scheme",
            "w4a16",
            "--group-size",
            "64",
            "--device",
            arguments.device,
            "--threads",
            arguments.threads,
        ]
        flags += ["--calib", data, "--samples", str(samples), "--seq-len", str(LENGTH), "--force"]
        return [
            "quantize",
            model,
            "-o",
            folder / name,
            *flags,
            *(["--config", folder / "plain.yaml"] * (name == "plain")),
        ]

    others = {}
    if arguments.peer_python:
        script = Path(__file__).with_name("peer_oneshot.py")
        others["peer"] = [
            arguments.peer_python,
            script,
            model,
            folder / "peer",
            folder / "tokens.json",
            "gptq",
            "4",
            "",
        ]
    if arguments.earlier_python:
        others["earlier"] = [arguments.earlier_python, *PTQ[1:], *quantize("earlier")]
    seconds = {}
    for name, command in others.items():
        seconds[name] = (run := measure(*command)).seconds
        print(f"{name:8}{run.seconds:7.0f} s{run.peak_bytes / 1e6:7.0f} MB", flush=True)
    for name in arguments.rows:
        estimate = json.loads(measure(*PTQ, *quantize(name), "--dry-run", "--json").stdout)["estimated_seconds"]
        run = measure(*PTQ, *quantize(name))
        ratios = "".join(f", {run.seconds / each:.2f} of the {other}'s time" for other, each in seconds.items())
        share = f"estimated as {estimate} s, {estimate * SHARE_OF_RATE / run.seconds:.0%} of the product rate"
        print(f"{name:8}{run.seconds:7.0f} s{run.peak_bytes / 1e6:7.0f} MB, {share}{ratios}", flush=True)


if __name__ == "__main__":
    main()
