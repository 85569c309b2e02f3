"""The peak memory of large models on the stand-in device, beside the plan's estimate.

    cd tests && python -m stand_in_gpu.peaks [WORD]

Every length is a sixteenth of the real one: the model's, the samples' and ptq's own slices'. Bytes are scaled up again.
"""

import contextlib
import gc
import pkgutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
from stand_in_gpu.plugin import install
from support import save, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ptq_cli
from ptq_cli.base.progress import Progress

SHRINK = 16
LENGTHS = """data.samples.TOKENS_PER_BATCH calibration.statistics.sums._TILES_ON_GPU rounding.slabs._ROWS_ON_GPU
    rounding.slabs.MOST_COUPLED_ROWS rounding.feedback._COPIED_ROWS rounding.fit._TRIAL_COLUMNS rounding.fit._TRIAL_ROWS
    rounding.fit._NOISE_ROWS plan.gpu.MOST_COUPLED_ROWS
    plan.resources.MOST_COUPLED_ROWS plan.resources._JUDGED_POSITIONS evaluation.logits.POSITIONS_AT_ONCE
    calibration.data._TOKENS_FOR_A_VERDICT calibration.teacher._TOKENS_FOR_SENSITIVITIES"""
AREAS = """formats.quantized.GPU_SLICE release.results.SLICE rounding.slabs._BATCH_ON_GPU models.outputs._VALUES_ON_GPU
    models.spill._WORTH_SPILLING calibration.tables._SOLVED_AT_ONCE calibration.data._GPU_BYTES_PER_BATCH
    base.devices.GPU_WORKSPACE plan.gpu.GPU_WORKSPACE plan.gpu.GPU_SLICE plan.gpu._PROBE_BYTES
    evaluation.metrics._LOGITS_AT_ONCE evaluation.tables._VALUES_AT_ONCE"""
BLOCKS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
LLAMA = "llama", {"intermediate_size": 896, "vocab_size": 8016, "tie_word_embeddings": False}
# GGUF's blocks of 256 do not divide 896.
WIDER_LLAMA = "llama", LLAMA[1] | {"intermediate_size": 1024}
MIXTRAL = "mixtral", {"intermediate_size": 896, "vocab_size": 2000, "num_local_experts": 8, "num_experts_per_tok": 2}
_SMALL_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 48, "hidden_size": 128}
# Qwen3-30B-A3B, with half of its experts, which is more than are solved at once.
QWEN = "qwen3_moe", _SMALL_EXPERTS | {"vocab_size": 9496, "tie_word_embeddings": False}
# The model, the card's GB, the samples of 1,024 tokens, and the recipe.
CASES = {
    "8B, Q8_0": (WIDER_LLAMA, 8, 0, {"scheme": "Q8_0"}),
    "8B, Q4_K_M": (WIDER_LLAMA, 8, 0, {"scheme": "Q4_K_M"}),
    "8B, Q2_K": (WIDER_LLAMA, 8, 0, {"scheme": "Q2_K"}),
    "8B, fp8": (LLAMA, 8, 0, {"scheme": "fp8-dynamic", "granularity": "tensor"}),
    "8B, nvfp4": (LLAMA, 8, 0, {"scheme": "nvfp4a16"}),
    "8B, adaptive": (LLAMA, 8, 0, {"scheme": "w4a16", "method": "adaptive"}),
    "8B, calibrated": (LLAMA, 12, 128, {"scheme": "w4a16"}),
    "8B, calibrated, large card": (LLAMA, 80, 128, {"scheme": "w4a16"}),
    "8B, calibrated gptq": (LLAMA, 12, 32, {"scheme": "w4a16", "method": "gptq"}),
    "8B, calibrated mse": (LLAMA, 8, 32, {"scheme": "w4a16", "method": "mse"}),
    "8B, calibrated Q4_K_M": (WIDER_LLAMA, 12, 32, {"scheme": "Q4_K_M"}),
    "Qwen3-30B-A3B, calibrated": (QWEN, 24, 16, {"scheme": "w4a16"}),
    "Mixtral, calibrated": (MIXTRAL, 24, 128, {"scheme": "w4a16"}),
}


@dataclass
class Peaks(Progress):
    """The peak of each step, by its label."""

    memory: object
    label: str = "Planning"
    by_step: dict = field(default_factory=dict)

    def start(self, label, total):
        self.by_step[self.label] = max(self.by_step.get(self.label, 0), self.memory.peak)
        self.label, self.memory.peak = label, self.memory.used

    def warn(self, message):
        assert "memory" not in message, message


@contextlib.contextmanager
def small_card(gigabytes, free_gigabytes=None):
    """Shrinks ptq's sizes and the card. An allocation past its free memory fails."""
    memory = install()
    gc.collect()
    before = memory.total, memory.limit
    with pytest.MonkeyPatch.context() as patch:
        for names, factor in ((LENGTHS, SHRINK), (AREAS, SHRINK**2)):
            modules = [f"ptq_cli.{each}".rpartition(".")[::2] for each in names.split()]
            sizes = {f"{module}.{name}": getattr(pkgutil.resolve_name(module), name) for module, name in modules}
            for name, size in sizes.items():
                patch.setattr(name, size // factor if isinstance(size, int) else [each // factor for each in size])
        memory.total = int(gigabytes * 1e9 / SHRINK**2)
        memory.limit = memory.used + int((free_gigabytes or gigabytes) * 1e9 / SHRINK**2)
        try:
            yield memory
        finally:
            memory.total, memory.limit = before


def save_bytes_tokenizer(folder):
    """One that a GGUF file can hold."""
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {each: number for number, each in enumerate([*sorted(words.alphabet()), "ab"])}
    inner = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    inner.pre_tokenizer, inner.decoder = words, decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def job(folder, model, samples, keys, blocks=2):
    """A source and a recipe."""
    (family, settings), source = model, folder / "source"
    tiny_model(family, torch.bfloat16, **BLOCKS | settings, num_hidden_layers=blocks).save_pretrained(source)
    save_bytes_tokenizer(source)
    if samples:
        shape, generator = (samples, 1024 // SHRINK), torch.Generator().manual_seed(0)
        tokens = {"input_ids": torch.randint(settings["vocab_size"], shape, generator=generator)}
        keys = keys | {"calibration": {"data": str(save(folder / "data.safetensors", tokens)), "samples": samples}}
    return source, ptq_cli.Recipe(**keys)


def measured(folder, model, gigabytes, samples, keys, blocks=2, **options):
    """The estimate and each step's peak, in GB at full size."""
    source, recipe = job(folder, model, samples, keys, blocks)
    with small_card(gigabytes) as memory:
        plan = ptq_cli.quantize(source, folder / "out", recipe, device="cuda", dry_run=True, **options)
        held, memory.peak = memory.used, memory.used
        ptq_cli.quantize(source, folder / "out", recipe, device="cuda", progress=(peaks := Peaks(memory)), **options)
        peaks.start("", 0)
    by_step = {label: (peak - held) * SHRINK**2 / 1e9 for label, peak in peaks.by_step.items()}
    return plan["needs"]["gpu_memory_bytes"] * SHRINK**2 / 1e9, by_step


if __name__ == "__main__":
    for name, case in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    estimate, steps = measured(Path(scratch), *case)
                except ptq_cli.MachineError:
                    print(f"{name}: the plan refuses a card of {case[1]} GB", flush=True)
                    continue
            print(f"{name}: {max(steps.values()):.1f} GB of {case[1]}, estimated as {estimate:.1f}", flush=True)
