"""A release in vLLM, which gives the log-probabilities of each position's likeliest tokens."""

import importlib
from functools import cached_property
from typing import Any

import torch
from transformers.utils.generic import ModelOutput

from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset
from ptq_cli.evaluation.runtime import Runtime, versioned

_LIKELIEST = 128


class VllmEngine(Runtime):
    title = versioned("vLLM", "vllm")

    @cached_property
    def _engine(self) -> Any:
        # Half of a GPU stays free for the original.
        options = {"max_logprobs": _LIKELIEST, "gpu_memory_utilization": 0.5, "enforce_eager": True}
        return importlib.import_module("vllm").LLM(str(self.path), max_model_len=-1, **options)

    def cannot_run(self, dataset: Dataset, reader: Reader) -> str | None:
        return super().cannot_run(dataset, reader) if reader.is_causal else "is asked only about causal language models"

    def run(self, batch: Batch) -> Any:
        tokens = batch.inputs["input_ids"]
        asked = importlib.import_module("vllm").SamplingParams(max_tokens=1, prompt_logprobs=_LIKELIEST)
        answers = self._engine.generate([{"prompt_token_ids": row} for row in tokens.tolist()], asked, use_tqdm=False)
        logits = torch.full((*tokens.shape, self._engine.llm_engine.model_config.get_vocab_size()), -torch.inf)
        for row, answer in zip(logits, answers, strict=True):
            for position, likeliest in zip(row, answer.prompt_logprobs[1:], strict=False):
                position[list(likeliest)] = torch.tensor([each.logprob for each in likeliest.values()])
        return ModelOutput({"logits": logits})
