"""One calibrated run of llm-compressor, in its fastest dtype: float32 on a CPU. Other benchmarks start it."""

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
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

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
    model=AutoModelForCausalLM.from_pretrained(source, dtype="auto" if torch.cuda.is_available() else torch.float32),
    # It asks for a tokenizer, though the rows are tokens already, and a generated model has none.
    processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"-": 0})), pad_token="-"),
    recipe=recipe,
    dataset=Dataset.from_list(rows),
    num_calibration_samples=len(rows),
    max_seq_length=len(rows[0]["input_ids"]),
    shuffle_calibration_samples=False,
    output_dir=output,
)
