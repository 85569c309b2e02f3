"""The time of calibrated runs at w4a16 in groups of 64, beside llm-compressor's GPTQ or an earlier ptq.

    python benchmarks/calibrated.py smol --folder SCRATCH --calibration ARTICLES.txt --peer-python VENV/bin/python
    python benchmarks/calibrated.py 1.7b --folder SCRATCH --earlier-python VENV/bin/python --rows default
    python benchmarks/calibrated.py 8b --folder SCRATCH --peer-python VENV/bin/python --blocks 8 --device cuda

`1.7b` and `8b` are blocks of random weights in the shapes of SmolLM2-1.7B and Llama-3-8B, on random text. The peer
has 64 samples of 512 tokens, and an earlier ptq its own default. Each row is a whole process, with empty caches.
Results stay in SCRATCH, for scoring.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from processes import PTQ, SMOL, Run, local_model, measure
from synthetic import LLAMA_3_8B, SMOL_1_7B, generated, random_text

SHAPES = {"smol": None, "1.7b": SMOL_1_7B, "8b": LLAMA_3_8B}
ROWS = {"default": "", "64x512": "--samples 64 --seq-len 512", "fast": "--effort fast", "best": "--effort best"}


def with_empty_caches(*command: str | Path) -> Run:
    with tempfile.TemporaryDirectory() as cache:
        return measure("env", f"XDG_CACHE_HOME={cache}", f"TRITON_CACHE_DIR={cache}", *command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="for smol")
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--peer-python", help="of a venv with llmcompressor")
    parser.add_argument("--earlier-python", help="of a venv with the ptq to compare with")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["default", "64x512", "fast"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = arguments.threads
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if arguments.device == "cpu" else {}
    if shapes := SHAPES[arguments.model]:
        model = generated(folder / f"{arguments.model}-{arguments.blocks}", shapes, arguments.blocks)
        text = random_text(model, 300_000)
    else:
        model, text = local_model(SMOL), arguments.calibration

    def quantize(name: str) -> list[str | Path]:
        flags = f"--scheme w4a16 --group-size 64 --force --device {arguments.device} --threads {arguments.threads}"
        return ["quantize", model, "-o", folder / name, "--calib", text, *f"{flags} {ROWS.get(name, '')}".split()]

    others, seconds = {}, {}
    if arguments.peer_python:
        from accuracy import windows

        (folder / "tokens.json").write_text(json.dumps(windows(model, text, 64).tolist()))
        script, steps = Path(__file__).with_name("peer_oneshot.py"), ("gptq", "4", "")
        others["peer"] = [arguments.peer_python, script, model, folder / "peer", folder / "tokens.json", *steps]
    if arguments.earlier_python:
        others["earlier"] = [arguments.earlier_python, *PTQ[1:], *quantize("earlier")]
    for name, command in others.items():
        seconds[name] = (run := with_empty_caches(*command)).seconds
        print(f"{name:8}{run.seconds:7.1f} s{run.peak_bytes / 1e6:7.0f} MB", flush=True)
    for name in arguments.rows:
        run = with_empty_caches(*PTQ, *quantize(name))
        plan = json.loads(measure(*PTQ, *quantize(name), "--dry-run", "--json").stdout)
        ratios = "".join(f", {run.seconds / each:.2f} of the {other}'s time" for other, each in seconds.items())
        estimate = f"estimated as {plan['estimated_seconds']} s and {plan['needs']['memory_bytes'] / 1e6:.0f} MB"
        print(f"{name:8}{run.seconds:7.1f} s{run.peak_bytes / 1e6:7.0f} MB, {estimate}{ratios}", flush=True)


if __name__ == "__main__":
    main()
