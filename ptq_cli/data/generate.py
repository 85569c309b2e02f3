"""`--calib self`: a language model writes its own calibration text."""

import random
from typing import Any

import torch
from transformers import GenerationConfig

from ptq_cli.base.devices import free_memory
from ptq_cli.base.errors import InputError, MachineError
from ptq_cli.base.progress import Progress
from ptq_cli.base.sizes import format_size
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request, Sample
from ptq_cli.models.architecture import quietly

SELF = "self"
_SAMPLES_AT_ONCE = 32


def check_generation(request: Request, reader: Reader, device: str, dtype: torch.dtype) -> None:
    """Raises unless the model is causal, and fits in memory whole with its KV cache, as generating needs."""
    if not reader.is_causal:
        raise InputError("--calib self needs a causal language model. Give this one a file of data.")
    config, seq_len = reader.text_config, reader.seq_len(request.seq_len)
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    cache_width = 2 * getattr(config, "hidden_size", 0) * kv_heads // heads
    cache = min(request.samples, _SAMPLES_AT_ONCE) * seq_len * getattr(config, "num_hidden_layers", 0) * cache_width
    needed = dtype.itemsize * (sum(parameter.numel() for parameter in reader.model.parameters()) + cache)
    free = free_memory() if device == "cpu" else torch.cuda.mem_get_info(device)[0]
    if needed > free:
        raise MachineError(
            f"--calib self holds the whole model in memory: it needs {format_size(needed)}, and {format_size(free)} "
            "is free. Give a text file, which needs one block at a time."
        )


def generated_dataset(model: Any, request: Request, reader: Reader, progress: Progress) -> Dataset:
    """Samples that `model` writes: each starts from a random word, and goes on at temperature 1."""
    seq_len, config = reader.seq_len(request.seq_len), reader.text_config
    before = [] if getattr(config, "bos_token_id", None) is None else reader.tokenizer("").input_ids[:1]
    pool = range(min(config.vocab_size, len(reader.tokenizer), 20_000))
    words = [token for token in pool if reader.tokenizer.decode([token]).strip().isalpha()] or list(pool)
    starts = torch.tensor([[*before, word] for word in random.Random(request.seed).choices(words, k=request.samples)])
    # The model's own settings would narrow the text, and an end token would cut it short.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=seq_len, pad_token_id=0)
    samples: list[Sample] = []
    progress.start("Writing calibration text", len(starts))
    with torch.random.fork_rng([] if model.device.type == "cpu" else [model.device]), quietly():
        torch.manual_seed(request.seed or 0)
        for prompts in starts.to(model.device).split(_SAMPLES_AT_ONCE):
            written = model.generate(prompts, attention_mask=torch.ones_like(prompts))
            samples += [Sample({"input_ids": tokens}) for tokens in written.cpu()]
            progress.advance(len(prompts))
    return Dataset(SELF, samples, None, seq_len)
