"""One calibrated run of llm-compressor, in float32, which is its fastest dtype on a CPU. accuracy.py starts it."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM

source, output, tokens, steps, name, observer = sys.argv[1:]
if name.isdigit():
    weights = {"num_bits": int(name), "strategy": "group", "group_size": 64}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
else:
    scheme = preset_name_to_scheme(name, ["Linear"])
scheme.weights.observer = observer or scheme.weights.observer

layers = {"config_groups": {"weights": scheme}, "ignore": ["lm_head"]}
recipe = [SmoothQuantModifier(smoothing_strength=0.8)] if "smooth" in steps else []
if "autoround" in steps:
    recipe.append(AutoRoundModifier(iters=200, batch_size=2, enable_torch_compile=False, **layers))
else:
    recipe.append(GPTQModifier(**layers))

rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in json.loads(Path(tokens).read_text())]
oneshot(
    model=AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
    recipe=recipe,
    dataset=Dataset.from_list(rows),
    num_calibration_samples=len(rows),
    max_seq_length=len(rows[0]["input_ids"]),
    shuffle_calibration_samples=False,
    output_dir=output,
)
