"""Quality and time of the calibrated methods, beside llm-compressor's.

    python benchmarks/accuracy.py --calibration ARTICLES.txt --test WIKITEXT2.txt --peer-python VENV/bin/python

Each row is a whole process on the CPU. transformers loads each result, and ptq has no part in scoring it. The peer
needs a venv of its own with `llmcompressor`. All rows take some hours on two cores; --rows picks a few. A row's
time includes writing text and measuring sensitivity only if ptq's cache lacks them, so run it twice to leave those out.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from processes import PTQ, SMOL, local_model, measure
from transformers import AutoModelForCausalLM, AutoTokenizer

import ptq_cli

LENGTH = 512
OURS = {
    "gptq": {"method": "gptq", "scheme": "w4a16"},
    "awq": {"method": "awq", "scheme": "w4a16"},
    "realign": {"method": "realign", "scheme": "w4a16"},
    "fast": {"effort": "fast", "scheme": "w4a16"},
    "best": {"effort": "best", "scheme": "w4a16"},
    "best-w3": {"effort": "best", "scheme": "w3a16"},
    "realign-w3": {"method": "realign", "scheme": "w3a16"},
    "realign-w8a8": {"method": "realign", "scheme": "w8a8", "transforms": [{"kind": "smooth"}]},
    "realign-nvfp4": {"method": "realign", "scheme": "nvfp4a16"},
    "realign-mxfp4": {"method": "realign", "scheme": "mxfp4a16"},
    "realign-self": {"method": "realign", "scheme": "w4a16"},
    "mse": {"method": "mse", "scheme": "w4a16"},
    **{f"budget-{bits}": {"method": "realign", "budget": {"bits_per_weight": bits}} for bits in (3.5, 4.25, 5)},
}
# The peer's steps, its scheme as bits or a preset's name, and its weight observer. Times are relative to the first.
THEIRS = {
    "peer-gptq": ("gptq", "4", ""),
    "peer-gptq-imatrix": ("gptq", "4", "imatrix_mse"),
    "peer-autoround": ("autoround", "4", ""),
    "peer-w3": ("gptq", "3", "memoryless_mse"),
    "peer-w8a8": ("smooth+gptq", "W8A8", ""),
    "peer-nvfp4": ("gptq", "NVFP4A16", ""),
    "peer-mxfp4": ("gptq", "MXFP4A16", ""),
}


def windows(model: Path, text: Path, count: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(model)(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
    whole = torch.tensor(tokens.input_ids).unfold(0, LENGTH, LENGTH)
    return whole[[index * len(whole) // count for index in range(count)]]


def in_float32(folder: Path) -> torch.nn.Module:
    is_microscaled = "fp4-pack" in (folder / "config.json").read_text()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if is_microscaled else torch.float32)
    model(torch.ones(1, 1, dtype=torch.long))  # the first pass decodes the weights
    return torch.nn.Module.float(model)


@torch.no_grad()
def divergence(source: Path, folder: Path, test: torch.Tensor) -> float:
    models, total = (in_float32(source), in_float32(folder)), 0.0
    for window in test:
        original, quantized = (model(window[None]).logits[0, :-1].log_softmax(-1) for model in models)
        total += float(torch.nn.functional.kl_div(quantized, original, reduction="batchmean", log_target=True))
    return total / len(test)


def command(row: str, arguments: argparse.Namespace, model: Path, output: Path, scratch: Path) -> list[str | Path]:
    if row in THEIRS:
        (scratch / "tokens.json").write_text(
            json.dumps(windows(model, arguments.calibration, arguments.samples).tolist())
        )
        script = Path(__file__).with_name("peer_oneshot.py")
        return [arguments.peer_python, script, model, output, scratch / "tokens.json", *THEIRS[row]]
    groups = {"group_size": 64} if OURS[row].get("scheme") in ("w3a16", "w4a16") else {}
    (scratch / "recipe.yaml").write_text(json.dumps(groups | OURS[row]))
    data = "self" if row.endswith("self") else arguments.calibration
    samples = arguments.samples // (2 if row == "fast" else 1)
    flags = ["--calib", data, "--samples", str(samples), "--seq-len", str(LENGTH), "--device", "cpu", "--force"]
    return [*PTQ, "quantize", model, "-o", output, "--config", scratch / "recipe.yaml", *flags]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, help="without it, nothing is scored")
    parser.add_argument("--peer-python")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rows", nargs="+", choices=[*THEIRS, *OURS], default=[*THEIRS, *OURS], metavar="ROW")
    parser.add_argument("--samples", type=int, default=64, help="fast gets half as many")
    parser.add_argument("--windows", type=int, default=32, help="of the test text")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    arguments = parser.parse_args()
    if not arguments.peer_python and THEIRS.keys() & arguments.rows:
        sys.exit("The peer's rows need --peer-python.")
    model, baseline = local_model(arguments.model), None
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            output = (arguments.keep or Path(scratch)) / row
            run = measure(*command(row, arguments, model, output, Path(scratch)))
            baseline = run.seconds if row == "peer-gptq" else baseline
            line = f"{row:20}{run.seconds:7.0f} s{run.peak_bytes / 1e6:7.0f} MB"
            line += f"{run.seconds / baseline:7.2f} x" if baseline else ""
            if row.startswith("budget"):
                line += f"{ptq_cli.inspect(output)['summary']['bits_per_weight']:7.3f} bits"
            if arguments.test:
                line += f"   KL {divergence(model, output, windows(model, arguments.test, arguments.windows)):.4f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
