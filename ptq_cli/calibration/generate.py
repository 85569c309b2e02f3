"""A language model writes calibration text: running text from random words, chats from its template, and code."""

import contextlib
import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ptq_cli.base.cache import cache_folder
from ptq_cli.base.devices import gpu_memory
from ptq_cli.base.errors import InputError
from ptq_cli.base.files import replace_file
from ptq_cli.base.progress import Progress
from ptq_cli.base.user_code import blaming
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Sample, sha256_of
from ptq_cli.models.architecture import quietly
from ptq_cli.models.attention import quick_attention
from ptq_cli.models.key_value_cache import AppendInPlace
from ptq_cli.models.products import integer_products_for, large_linears

SELF = "self"
_SAMPLES_AT_ONCE, _GPU_BYTES_PER_BATCH = 64, 40_000_000_000
_CACHE_BYTES, _BYTES_PER_LOGIT = 2_000_000_000, 20
_COMMON_TOKENS = 20_000
_PLACEHOLDER = "ptq0placeholder"
_CODE_OPENINGS = ("def", "#include <", "class", "function", "import", "public class", "def", "fn")


@dataclass(frozen=True)
class SelfGeneratedSamples:
    """The samples that a causal model is to write, at temperature 1."""

    reader: Reader
    count: int
    seq_len: int
    seed: int
    dtype: torch.dtype
    device: str = "cpu"

    @property
    def tokens(self) -> int:
        return self.count * self.seq_len

    @property
    def model_bytes(self) -> int:
        model = self.reader.model
        products = integer_products_for(self.device, self.dtype, may_be_coarse=True)
        narrowed = list(large_linears(model)) if products else []
        others = {weight for each in set(model.modules()).difference(narrowed) for weight in each.parameters(False)}
        return sum(each.weight.numel() for each in narrowed) + self.dtype.itemsize * sum(map(Tensor.numel, others))

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device: the whole model, and a batch's keys, values and logits."""
        return self.model_bytes + min(self.count, self._at_once) * self._bytes_per_sample

    @property
    def _bytes_per_sample(self) -> int:
        def setting(*names: str) -> int:
            return next((each for name in names if (each := getattr(self.reader.text_config, name, None))), 0)

        head = setting("head_dim") or setting("hidden_size") // (setting("num_attention_heads") or 1)
        key, value = (setting(name) or head for name in ("qk_head_dim", "v_head_dim"))
        cached = setting("num_hidden_layers") * setting("num_key_value_heads", "num_attention_heads") * (key + value)
        return self.dtype.itemsize * cached * self.seq_len + _BYTES_PER_LOGIT * setting("vocab_size")

    @property
    def _at_once(self) -> int:
        """It follows from the model and the kind of device, never from what is free: it changes the text."""
        fitting = max(_CACHE_BYTES, gpu_memory(self.device) // 5) // max(self._bytes_per_sample, 1)
        # A large GPU takes as long for a token of many samples as of few.
        return max(min(_SAMPLES_AT_ONCE * max(gpu_memory(self.device) // _GPU_BYTES_PER_BATCH, 1), fitting), 1)

    @cached_property
    def batches(self) -> list[tuple[list[list[int]], int, int]]:
        """All that the model is asked: for each batch, its openings, their length when written, and its seed."""
        openings, step = self._openings(), self._at_once
        return [(openings[at : at + step], self.seq_len, self.seed + at) for at in range(0, self.count, step)]

    def is_cached(self, writer_key: str) -> bool:
        return all(self._file(writer_key, batch).is_file() for batch in self.batches)

    def samples(self, load_model: Callable[[], Any], writer_key: str, progress: Progress) -> list[Sample]:
        """Reads each batch from the cache, or writes it and keeps it there. Raises InputError if the model fails.

        `writer_key` stands for the model and for how it computes.
        """
        model, samples = cache(load_model), []
        progress.start("Writing calibration text", self.count)
        for batch in self.batches:
            if (written := _cached(path := self._file(writer_key, batch))) is None:
                written = _write(model(), *batch)
                with contextlib.suppress(OSError):
                    replace_file(path, save({"input_ids": written}, {"sha256": _hash(written)}))
            samples += [Sample({"input_ids": tokens}) for tokens in written]
            progress.advance(len(written))
        return samples

    def _file(self, writer_key: str, batch: object) -> Path:
        key = hashlib.sha256(json.dumps([writer_key, str(self.dtype), batch]).encode()).hexdigest()
        return cache_folder() / f"text-{key[:24]}.safetensors"

    def _openings(self) -> list[list[int]]:
        """The first tokens of each sample: in turn a word, a user's turn if there is a chat template, and code."""
        tokenizer, config = self.reader.tokenizer, self.reader.text_config
        before = [] if getattr(config, "bos_token_id", None) is None else tokenizer("").input_ids[:1]
        pool = range(min(config.vocab_size, len(tokenizer), _COMMON_TOKENS))
        words = [token for token in pool if tokenizer.decode([token]).strip().isalpha()] or list(pool)
        texts = [[*before, word] for word in random.Random(self.seed).choices(words, k=self.count)]
        turn, codes = _user_turn(tokenizer), tokenizer(list(_CODE_OPENINGS), add_special_tokens=False).input_ids
        others = cycle(each for code in codes for each in ([], turn, [*before, *code]))
        return [
            other if 0 < len(other) <= self.seq_len // 2 and max(other) < config.vocab_size else text
            for text, other in zip(texts, others, strict=False)
        ]


def _cached(path: Path) -> Tensor | None:
    """The tokens in a file of the cache, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        tokens: Tensor = file.get_tensor("input_ids").clone()
        if file.metadata() == {"sha256": _hash(tokens)}:
            return tokens
    return None


def _hash(tokens: Tensor) -> str:
    return sha256_of([Sample({"input_ids": tokens})])


def _user_turn(tokenizer: Any) -> list[int]:
    """The tokens that the chat template puts before a user's first words, or none if it takes no such turn."""
    with contextlib.suppress(InputError), blaming("The chat template"):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": _PLACEHOLDER}], tokenize=False)
        # A word's token carries the space before it.
        return list(tokenizer(chat[: chat.index(_PLACEHOLDER)].rstrip(" "), add_special_tokens=False).input_ids)
    return []


class _Sampler(LogitsProcessor):
    """Draws each row's next token, or holds it to its opening, so that openings of any length need no padding."""

    def __init__(self, openings: list[list[int]], seed: int) -> None:
        self._openings, self._generator = openings, torch.Generator().manual_seed(seed)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # `generate` would draw a number for every token of the vocabulary.
        totals, position = scores.softmax(dim=1).cumsum(dim=1), input_ids.shape[1]
        if not totals[:, -1].isfinite().all():
            raise InputError("The model's logits hold NaN or Inf.")
        draws = torch.rand(len(scores), 1, generator=self._generator).to(scores.device) * totals[:, -1:]
        tokens = torch.searchsorted(totals, draws)
        for row, opening in enumerate(self._openings):
            if position < len(opening):
                tokens[row] = opening[position]
        return torch.zeros_like(scores).scatter_(1, tokens, 1)


def _write(model: Any, openings: list[list[int]], seq_len: int, seed: int) -> Tensor:
    # The model's own settings would narrow the text, and an end token would cut it short.
    model.generation_config = GenerationConfig(max_length=seq_len, pad_token_id=0, use_cache=True)
    starts = torch.tensor([opening[:1] for opening in openings], device=model.device)
    processors = LogitsProcessorList([_Sampler(openings, seed)])
    attention = quick_attention(model.device.type, model.dtype, is_writing=True)
    caching = AppendInPlace(seq_len) if model.device.type == "cpu" else contextlib.nullcontext()
    with quietly(), blaming("`generate`"), attention, caching:
        written: Tensor = model.generate(starts, attention_mask=torch.ones_like(starts), logits_processor=processors)
        return written.view(len(openings), seq_len).cpu()
