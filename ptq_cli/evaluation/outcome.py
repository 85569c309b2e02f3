"""All that is kept of two models' outputs, whatever ran them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch, Dataset
from ptq_cli.evaluation.embeddings import EmbeddingChanges
from ptq_cli.evaluation.metrics import Comparison
from ptq_cli.evaluation.tasks import TaskScores
from ptq_cli.evaluation.transcripts import greedy_transcripts


class Outcome:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._comparison = reader, Comparison(reader)
        self._embeddings, self._tasks = EmbeddingChanges(reader), TaskScores(reader)
        self.notes = list(self._embeddings.notes)

    def predicts_inputs(self, data: Dataset) -> bool:
        return self._reader.is_causal and "input_ids" in data.samples[0].inputs

    def add(self, batch: Batch, outputs: list[Any]) -> None:
        self._comparison.add(batch, outputs)
        if (embeddings := self._embeddings.add(outputs)) is not None:
            self._tasks.add_answers(batch.samples, *embeddings)
        elif not self._reader.is_language_model:
            self._tasks.add(batch, outputs)

    def add_text(self, batch: Batch, original: Iterable[Tensor], quantized: Iterable[Tensor]) -> None:
        """Greedy decoding gives a completion exactly if each of its tokens is the likeliest after those before it."""
        choices: tuple[list[Tensor], list[Tensor]] = [], []

        def noting(pieces: Iterable[Tensor], kept: list[Tensor]) -> Iterator[Tensor]:
            for piece in pieces:
                kept += [piece.argmax(dim=1).cpu()] if any(each.truth for each in batch.samples) else []
                yield piece

        self._comparison.add_text(batch, *map(noting, (original, quantized), choices))
        tokens = batch.inputs["input_ids"]
        hits = [torch.cat(each).view(tokens.shape).roll(1, dims=1) == tokens for each in choices if each]
        for row, sample in enumerate(batch.samples):
            if sample.truth and (span := sample.truth.completion):
                self._tasks.add_answers([sample], *([bool(each[row, span].all())] for each in hits))

    def transcribe(self, data: Dataset, run: Callable[[list[Batch]], Iterable[tuple[Batch, Any]]]) -> None:
        """For a speech model with a decoder. `run` gives the result's output for each batch."""
        said = [each for each in data.samples if each.truth and each.truth.transcript and each.label is not None]
        if said:
            self._tasks.add_answers(said, [each.label for each in said], greedy_transcripts(said, run, self._reader))

    def figures(self) -> dict[str, Any]:
        figures = self._comparison.figures() | self._embeddings.figures() | self._tasks.figures()
        self.notes += self._tasks.notes
        return figures
