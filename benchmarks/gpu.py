"""All that is to be run on a GPU. It needs no network, and ends within eight minutes.

    python benchmarks/gpu.py [STEP ...]

It times the kernel and a block in Llama-3-8B's shapes, checks that two runs give the same bytes, and runs the GPU
tests. Each step is a process of its own, so the others go on if one fails or hangs. Exits with 1 if any did.
CUDA_VISIBLE_DEVICES chooses the card.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthetic import LLAMA_3_8B, Shapes, generated, random_text, random_tokens

import ptq_cli
from ptq_cli.base.devices import default_threads
from ptq_cli.base.files import sha256
from ptq_cli.base.sizes import format_size
from ptq_cli.kernel.choose import choose_backend

TESTS = Path(__file__).resolve().parent.parent / "tests"
SECONDS = 470
DENSE = Shapes("LlamaForCausalLM", "llama", 256, 512, 1, heads=2)
EXPERTS = Shapes("Qwen3MoeForCausalLM", "qwen3_moe", 256, 64, 1, experts=12, heads=2)
WITHOUT_DATA = {"scheme": "Q4_K", "target": "ptq"}


@dataclass(frozen=True)
class Sizes:
    kernel_weights: int
    block: Shapes
    block_samples: tuple[int, int]
    """How many, and their length."""
    repeated_samples: tuple[int, int]
    repeated_models: tuple[Shapes, ...]
    test_files: str
    test_flags: tuple[str, ...]
    start_method: str
    """Of each step's process. CUDA does not survive a fork."""


_FEW_TESTS = "realign or static or distill or stacked or memory_budget or eval_gives or own_text or small_card"
_ON_A_GPU = "-n", str(min(default_threads(), 4))
_ON_THE_STAND_IN = "-n", "0", "-p", "stand_in_gpu.plugin", "-k", _FEW_TESTS
# Attention's gradients are added up by several threads only in samples of some hundred tokens.
REAL = Sizes(1 << 26, LLAMA_3_8B, (128, 1024), (8, 512), (DENSE, EXPERTS), "test_*.py", _ON_A_GPU, "spawn")
TINY = Sizes(1 << 12, DENSE, (8, 32), (4, 16), (DENSE,), "test_gpu*.py", _ON_THE_STAND_IN, "fork")


def kernel(sizes: Sizes, folder: Path) -> bool:
    """The kernel's share of the card's limit."""
    from kernel import CASES, on_gpu

    on_gpu(0, [case for case in CASES if case.required_speedup], sizes.kernel_weights)
    return True


def block(sizes: Sizes, folder: Path) -> bool:
    """A block's time and peak memory, from a whole job with its verdict."""
    import torch

    # A model of one block has none that repeats, and would be held whole.
    source, (samples, length) = generated(folder / "source", sizes.block, 2), sizes.block_samples
    data = {"data": str(random_tokens(folder, samples, length=length)), "samples": samples}
    jobs = {
        "Q4_K without data": WITHOUT_DATA,
        f"w4a16, realign on {samples} x {length} tokens": {"scheme": "w4a16", "calibration": data},
    }
    print(f"Two blocks, whose layers are {sizes.block.hidden} and {sizes.block.inner} wide.")
    for name, keys in jobs.items():
        job = source, folder / keys["scheme"], ptq_cli.Recipe(**keys)
        estimate = ptq_cli.quantize(*job, device="cuda", dry_run=True)["needs"]["gpu_memory_bytes"]
        torch.cuda.reset_peak_memory_stats(0)
        start = time.perf_counter()
        ptq_cli.quantize(*job, device="cuda")
        seconds = time.perf_counter() - start
        peak, reserved = torch.cuda.max_memory_allocated(0), torch.cuda.max_memory_reserved(0)
        print(
            f"{name}: {seconds / 2:.1f} s a block, peak {format_size(peak)} "
            f"({format_size(reserved)} reserved, estimated as {format_size(estimate)})"
        )
    return True


def repeat(sizes: Sizes, folder: Path) -> bool:
    """Whether two runs give the same bytes. The second keeps its activations on disk, and neither has a cache."""

    def hashes(source: Path, keys: dict[str, Any], memory: int | None) -> dict[str, str]:
        os.environ["XDG_CACHE_HOME"] = (run := tempfile.mkdtemp(dir=folder))
        ptq_cli.quantize(
            source, output := Path(run, "out"), ptq_cli.Recipe(**keys), device="cuda", activation_memory=memory
        )
        return {path.name: sha256(path) for path in output.iterdir()}

    (samples, length), are_same = sizes.repeated_samples, True
    for model in sizes.repeated_models:
        source = generated(folder / model.model_type, model, 2)
        data = {"data": str(random_text(source, 4 * samples * length)), "samples": samples, "seq_len": length}
        jobs = {"without data": {"scheme": "w4a16"}, "calibrated": {"scheme": "w4a16", "calibration": data}}
        if not model.experts:
            jobs["with a budget"] = {"budget": {"bits_per_weight": 4.5}, "calibration": data | {"self_written": 0}}
        for name, keys in jobs.items():
            first, second = (hashes(source, keys, memory) for memory in (None, 1))
            differing = sorted({file for file, _ in first.items() ^ second.items()})
            print(f"{model.model_type}, {name}:", f"DIFFERENT {differing}" if differing else "the same bytes")
            are_same &= not differing
    return are_same


def tests(sizes: Sizes, folder: Path) -> bool:
    """The GPU tests."""
    import pytest

    def has_some(path: Path) -> bool:
        marking = (each for each in (path, path.with_name("conftest.py")) if each.exists())
        return any("mark.gpu" in each.read_text(encoding="utf-8") for each in marking)

    # Other files import tools that have nothing to do with a GPU.
    files = filter(has_some, sorted(TESTS.rglob(sizes.test_files)))
    flags = ["-q", "--tb=short", "-m", "gpu and not hub", f"--basetemp={folder / 'tests'}", *sizes.test_flags]
    return pytest.main([*flags, *map(str, files)]) == 0


# Each with its most seconds. The tests take what the others leave.
STEPS = {"kernel": (kernel, 60), "block": (block, 150), "repeat": (repeat, 120), "tests": (tests, SECONDS)}


def run_step(name: str, sizes: Sizes, folder: Path) -> None:
    sys.stdout.reconfigure(line_buffering=True)
    try:
        backend = choose_backend("cuda", 1, print)
    except ptq_cli.MachineError as error:
        sys.exit(str(error))
    # The step is worth running on torch's body too.
    sys.exit(not (STEPS[name][0](sizes, folder) and backend.name == "cuda"))


def outcome(name: str, sizes: Sizes, seconds: float) -> str:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        context = multiprocessing.get_context(sizes.start_method)
        (process := context.Process(target=run_step, args=(name, sizes, Path(folder)))).start()
        process.join(seconds)
        if process.is_alive():
            process.kill()
            process.join()
            return "FAILED, out of time"
    return f"FAILED, exit code {process.exitcode}" if process.exitcode else "passed"


def install_stand_in() -> None:
    """Also imports what the steps share, once for all of them."""
    sys.path.append(str(TESTS))
    for module in ("ptq_cli.calibration.run", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    importlib.import_module("stand_in_gpu.plugin").install()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--stand-in", action="store_true", help="run tiny, on the tests' stand-in device")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - STEPS.keys():
        parser.error(f"there is no step {min(unknown)}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if arguments.stand_in:
        install_stand_in()
    deadline, outcomes = time.monotonic() + SECONDS, {}
    for name in arguments.steps or STEPS:
        (step, most), start = STEPS[name], time.monotonic()
        print(f"\n== {name}: {step.__doc__}", flush=True)
        result = outcome(name, TINY if arguments.stand_in else REAL, min(most, deadline - start))
        outcomes[name] = result, time.monotonic() - start
    print("", *(f"{name:8}{seconds:5.0f} s  {result}" for name, (result, seconds) in outcomes.items()), sep="\n")
    return int(any(result != "passed" for result, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
