"""What calibration costs: time beside a plain forward pass, and peak memory as a model gets deeper.

    python benchmarks/calibration.py

Exits with 1 when statistics cost over 1.3 times the plain pass, or twice the blocks take over 1.1 times the memory.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from processes import PTQ, SMOL, local_model, measure
from safetensors.torch import save_file

from ptq_cli import Recipe
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import DEFAULT_ACTIVATION_BYTES
from ptq_cli.calibration.data import CalibrationData
from ptq_cli.calibration.run import Calibration
from ptq_cli.checkpoint.checkpoint import open_checkpoint
from ptq_cli.checkpoint.edited import EditedCheckpoint
from ptq_cli.distributed.process_group import SINGLE_PROCESS
from ptq_cli.distributed.worker import Worker
from ptq_cli.models.code import ModelCode
from ptq_cli.plan.make import make_plan
from ptq_cli.plan.rules import Rules

MOST_OVERHEAD, MOST_GROWTH = 1.3, 1.1
SHAPE = {"vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 2560}
SCHEMES = {"w4a16": "ranges and second moments", "w8a8-static": "those and histograms"}


def random_tokens(path: Path, samples: int, vocabulary: int) -> str:
    generator = torch.Generator().manual_seed(0)
    save_file({"input_ids": torch.randint(vocabulary, (samples, 512), generator=generator)}, path)
    return str(path)


def depth_growth(folder: Path) -> float:
    """Whole runs on random Llamas whose blocks hold 12 M weights each."""
    data, peaks = random_tokens(folder / "few.safetensors", 2, 1000), []
    for blocks in (3, 12, 24):
        script = (
            "import sys, torch, transformers as t\n"
            f"config = t.LlamaConfig(num_hidden_layers={blocks}, **{SHAPE})\n"
            "t.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])"
        )
        measure(sys.executable, "-c", script, folder / f"{blocks}")
        flags = ("--scheme", "w8a8-static", "--calib", data, "--device", "cpu")
        peaks.append(measure(*PTQ, "quantize", folder / f"{blocks}", "-o", folder / f"{blocks}-out", *flags).peak_bytes)
        print(f"{blocks:2} blocks: peak memory {peaks[-1] / 1e6:.0f} MB", flush=True)
    return peaks[-1] / peaks[-2]


def overheads(folder: Path) -> list[float]:
    """The plain pass has its weights in memory already, and like calibration leaves out the head."""
    source = open_checkpoint(local_model(SMOL))
    keys = {"data": random_tokens(folder / "tokens.safetensors", 16, 49_152)}
    model = transformers.AutoModel.from_pretrained(source.folder, dtype=torch.float32)
    seconds = {name: [] for name in ("plain", *SCHEMES)}
    for _ in range(3):
        for scheme in SCHEMES:
            plan = make_plan(source, Recipe(scheme=scheme, method="mse", calibration=keys), ModelCode(), Rules())
            worker = Worker.of(
                SINGLE_PROCESS, 1, "cpu", torch.get_num_threads(), DEFAULT_ACTIVATION_BYTES, None, Progress()
            )
            data = replace(CalibrationData.read(plan, ModelCode(), worker), dtype=torch.float32)
            start = time.perf_counter()
            list(Calibration(plan, data, EditedCheckpoint(source.tensors), [], {}.get).run(worker))
            seconds[scheme].append(time.perf_counter() - start)
        start = time.perf_counter()
        with torch.no_grad():
            for batch in data.given.batches():
                model(**batch.inputs, use_cache=False)
        seconds["plain"].append(time.perf_counter() - start)
    plain = min(seconds["plain"])
    print(f"Plain forward pass over 16 x 512 tokens: {plain:.1f} s")
    for scheme, observers in SCHEMES.items():
        print(f"  with {observers}: {min(seconds[scheme]):.1f} s, {min(seconds[scheme]) / plain:.2f}x")
    return [min(seconds[scheme]) / plain for scheme in SCHEMES]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Memory first: a child's peak starts at its parent's.
        growth = depth_growth(Path(folder))
        return int(max(overheads(Path(folder))) > MOST_OVERHEAD or growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
