"""A speech model's greedy transcripts, from a function that only gives logits."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ptq_cli.checkpoint.checkpoint import read_json_object
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset, Sample
from ptq_cli.models.outputs import main_output

_MOST_TOKENS = 128


def greedy_transcripts(
    samples: list[Sample], run: Callable[[list[Batch]], Iterable[tuple[Batch, Any]]], reader: Reader
) -> list[Tensor]:
    """Each starts as the original's transcript, and is replaced by its own predictions until they agree with it.

    That ends at the greedy transcript, in far fewer passes than it has tokens. Tokens for language and task stay.
    """
    settings = read_json_object(path) if (path := reader.folder / "generation_config.json").exists() else {}
    banned, end = settings.get("suppress_tokens") or [], reader.transcriber.eos_token_id
    special = torch.tensor(reader.transcriber.all_special_ids)
    drafts = [each.inputs["decoder_input_ids"] for each in samples]
    fixed = [max(int(torch.isin(each, special).cumprod(0).sum()), 1) for each in drafts]
    most, due = (
        min(_MOST_TOKENS, getattr(reader.config, "max_target_positions", _MOST_TOKENS)),
        list(range(len(samples))),
    )
    while due:
        asked = (Sample(samples[at].inputs | {"decoder_input_ids": drafts[at]}) for at in due)
        batches = [replace(Dataset("", [x], None).batches()[0], number=at) for at, x in zip(due, asked, strict=True)]
        due = []
        for batch, output in run(batches):
            at, logits = batch.number, main_output(output)[0].cpu().clone()
            logits[:, banned] = -torch.inf
            following = logits.argmax(dim=1)[fixed[at] - 1 :]
            new = torch.cat([drafts[at][: fixed[at]], following[(following == end).cumsum(0) == 0]])[:most]
            due += [] if torch.equal(new, drafts[at]) else [at]
            drafts[at] = new
    return drafts
