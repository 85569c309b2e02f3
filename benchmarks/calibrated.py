"""The time of `realign` at w4a16, beside llm-compressor's GPTQ or an earlier ptq.

    python benchmarks/calibrated.py smol --folder SCRATCH --calibration ARTICLES.txt --peer-python VENV/bin/python
    python benchmarks/calibrated.py block --folder SCRATCH --earlier-python VENV/bin/python
    python benchmarks/calibrated.py blocks --folder SCRATCH --peer-python VENV/bin/python --device cuda

`block` is one block of random weights in Llama-3-8B's shapes, on a few random tokens. `blocks` is eight, on as many
tokens as ptq takes by default. The row `realign` has just the peer's tokens, `text` adds those that the model writes,
and `plain` has no end loss either.

Each row is a whole process, with empty caches. The share is ptq's count of its own multiplications, over what a large
matrix product would do in the same time. Results stay in SCRATCH, for scoring.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from processes import PTQ, SMOL, Run, local_model, measure
from safetensors.numpy import load_file
from synthetic import LLAMA_3_8B, generated, random_text, random_tokens

from ptq_cli.calibration.duration import SHARE_OF_RATE

OWN_TOKENS_ONLY = {"calibration": {"self_written": 0}}
RECIPES = {"realign": OWN_TOKENS_ONLY, "text": {}, "plain": OWN_TOKENS_ONLY | {"rounding": {"end_loss": False}}}
# The blocks, the samples and their length.
SIZES = {"smol": (None, 64, 512), "block": (1, 16, 512), "blocks": (8, 128, 1024)}


def with_empty_caches(*command: str | Path) -> Run:
    with tempfile.TemporaryDirectory() as cache:
        return measure("env", f"XDG_CACHE_HOME={cache}", f"TRITON_CACHE_DIR={cache}", *command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="for smol")
    parser.add_argument("--blocks", type=int, help="another number of them")
    parser.add_argument("--peer-python", help="of a venv with llmcompressor")
    parser.add_argument("--earlier-python", help="of a venv with the ptq to compare with")
    parser.add_argument("--rows", nargs="*", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = arguments.threads
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if arguments.device == "cpu" else {}
    blocks, samples, length = SIZES[arguments.model]
    if blocks is None:
        from accuracy import windows

        model, data, text = local_model(SMOL), arguments.calibration, arguments.calibration
        tokens = windows(model, data, samples)
    else:
        blocks = arguments.blocks or blocks
        model = generated(folder / f"{blocks}-blocks", LLAMA_3_8B, blocks)
        data, text = random_tokens(folder, samples, length=length), random_text(model, 2 * samples * length)
        tokens = load_file(data)["input_ids"]
    (folder / "tokens.json").write_text(json.dumps(tokens.tolist()))

    def quantize(name: str) -> list[str | Path]:
        (recipe := folder / f"{name}.yaml").write_text(json.dumps(RECIPES.get(name, {"method": "realign"})))
        flags = f"--scheme w4a16 --group-size 64 --samples {samples} --seq-len {length} --force".split()
        flags += ["--device", arguments.device, "--threads", arguments.threads, "--config", recipe]
        return ["quantize", model, "-o", folder / name, "--calib", text if name == "text" else data, *flags]

    others = {}
    if arguments.peer_python:
        script, steps = Path(__file__).with_name("peer_oneshot.py"), ("gptq", "4", "")
        others["peer"] = [arguments.peer_python, script, model, folder / "peer", folder / "tokens.json", *steps]
    if arguments.earlier_python:
        others["earlier"] = [arguments.earlier_python, *PTQ[1:], *quantize("earlier")]
    seconds = {}
    for name, command in others.items():
        seconds[name] = (run := with_empty_caches(*command)).seconds
        print(f"{name:8}{run.seconds:7.1f} s{run.peak_bytes / 1e6:7.0f} MB", flush=True)
    for name in arguments.rows:
        run = with_empty_caches(*PTQ, *quantize(name))
        estimate = json.loads(measure(*PTQ, *quantize(name), "--dry-run", "--json").stdout)["estimated_seconds"]
        ratios = "".join(f", {run.seconds / each:.2f} of the {other}'s time" for other, each in seconds.items())
        share = f"estimated as {estimate} s, {estimate * SHARE_OF_RATE / run.seconds:.0%} of the product rate"
        print(f"{name:8}{run.seconds:7.1f} s{run.peak_bytes / 1e6:7.0f} MB, {share}{ratios}", flush=True)


if __name__ == "__main__":
    main()
