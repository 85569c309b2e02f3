"""Running a release and its source, side by side, one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from ptq_cli.base.devices import (
    device_failures,
    torch_threads,
)
from ptq_cli.base.errors import InputError
from ptq_cli.base.progress import Progress
from ptq_cli.data.captions import with_captions
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import TOKEN_KEYS, Dataset
from ptq_cli.evaluation.candidates import Candidate
from ptq_cli.evaluation.embeddings import EmbeddingChanges
from ptq_cli.evaluation.layers import LayerErrors
from ptq_cli.evaluation.logits import DeferredLogits
from ptq_cli.evaluation.metrics import Comparison
from ptq_cli.evaluation.reach import Reach
from ptq_cli.evaluation.routing import RoutingChanges
from ptq_cli.evaluation.tables import tables_of
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, weights_of
from ptq_cli.replay.replay import Replay
from ptq_cli.replay.taps import hooked


@dataclass(frozen=True)
class Runner:
    code: ModelCode
    device: str
    threads: int
    activation_bytes: int
    progress: Progress

    def compare(
        self, candidate: Candidate, read: Callable[[Reader], Dataset], per_layer: bool = False
    ) -> dict[str, Any]:
        """`ptq eval`'s document, on the samples that `read` gives."""
        source = candidate.source
        original = StreamedModel(source, self.code, weights_of(source))
        quantized = StreamedModel(candidate.checkpoint, self.code, candidate.weights)
        if quantized.model is original.model:
            raise InputError("The model factory must build a new module each time that it is called.")
        dataset = read(reader := Reader(original.model, source.folder, self.code.trusts_remote, source))
        comparison, embeddings = Comparison(reader), EmbeddingChanges(reader)
        with torch_threads(self.threads), device_failures():
            dataset = replace(dataset, samples=with_captions(dataset.samples, reader, self.device, self.progress))
            self._prepare(original, quantized, candidate, dataset)
            quantizers = candidate.finish(quantized)
            watchers: list[RoutingChanges | LayerErrors] = [RoutingChanges(original, quantized)]
            if per_layer:
                watchers.append(LayerErrors(original, quantized, candidate.layers, candidate.manifest))
            reach = Reach(quantized, candidate.layers)
            predicts_inputs = reader.is_causal and "input_ids" in dataset.samples[0].inputs
            deferred = [DeferredLogits(each) for each in (original, quantized) if predicts_inputs]
            hooks = chain(quantizers, *(each.hooks() for each in (*watchers, *deferred)))
            replay = Replay([original, quantized], dataset.batches(), self.activation_bytes)
            with hooked(hooks):
                for batch, outputs in replay.outputs(self.progress, "Evaluating"):
                    if deferred:
                        comparison.add_text(batch, *map(DeferredLogits.pieces, deferred, [batch] * 2, outputs))
                    else:
                        comparison.add(batch, outputs)
                    embeddings.add(outputs)
        figures = {key: value for each in (comparison, embeddings, *watchers) for key, value in each.figures().items()}
        unmeasured, notes = reach.findings()
        notes = [*dataset.notes, *embeddings.notes, *notes]
        return {**figures, "unmeasured": unmeasured, "data": dataset.describe(), "notes": notes}

    def _prepare(self, original: StreamedModel, quantized: StreamedModel, candidate: Candidate, data: Dataset) -> None:
        ids = [each.flatten() for sample in data.samples for key, each in sample.inputs.items() if key in TOKEN_KEYS]
        likely = torch.cat([torch.zeros(1, dtype=torch.long), *ids]).unique()
        original.stand_ins, own = (tables_of(each, self.device, likely) for each in (original, quantized))
        shared = {name: each for name, each in original.stand_ins.items() if candidate.is_unchanged(name)}
        quantized.stand_ins = own | shared
        for stream in (original, quantized):
            stream.prepare(self.device, torch.float32)
