"""A model that sees writes captions for pictures that came without text."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ptq_cli.base.progress import Progress
from ptq_cli.base.user_code import blaming
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Sample, sha256_of
from ptq_cli.models.architecture import quietly
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, compute_dtype, weights_of

_CAPTION_TOKENS = 48


def with_captions(samples: list[Sample], reader: Reader, device: str, progress: Progress) -> list[Sample]:
    """The samples, each with the original model's likeliest answer if it lacks one."""
    lacking = {index: sha256_of([x]) for index, x in enumerate(samples) if x.pictures and x.pictures.lacks_caption}
    if due := {key: samples[index] for index, key in lacking.items() if key not in reader.captioned}:
        assert reader.source is not None
        stream = StreamedModel(reader.source, ModelCode(trusts_remote=reader.trusts_remote), weights_of(reader.source))
        # One token at a time, a CPU is far slower in bf16.
        stream.prepare(device, torch.float32 if device == "cpu" else compute_dtype(reader.source, device))
        model = stream.whole()
        progress.start("Writing captions", len(due))
        for key, sample in due.items():
            reader.captioned[key] = _captioned(sample, model, reader.tokenizer.eos_token_id)
            progress.advance(1)
    return [reader.captioned[lacking[index]] if index in lacking else each for index, each in enumerate(samples)]


def _captioned(sample: Sample, model: Any, stop: int | None) -> Sample:
    assert sample.pictures is not None
    given = {key: each[None] for key, each in sample.inputs.items()} | sample.pictures.inputs()
    inputs = {key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in given.items()}
    how = {"max_new_tokens": _CAPTION_TOKENS, "do_sample": False, "use_cache": True, "eos_token_id": stop}
    with quietly(), blaming("`generate`"):
        mask, banned = torch.ones_like(inputs["input_ids"]), list(sample.pictures.token_ids)
        tokens = model.generate(**inputs, attention_mask=mask, suppress_tokens=banned, **how)[0].cpu()
    padded = {key: nn.functional.pad(each, (0, len(tokens) - len(each))) for key, each in sample.inputs.items()}
    return Sample(padded | {"input_ids": tokens}, pictures=replace(sample.pictures, lacks_caption=False))
